"""Keep an optax optimizer's state in host memory, and update it there."""

from offload_opt._backends import cuda as _cuda
from offload_opt._backends import gate as _gate
from offload_opt._chunked import chunked, chunked_sum
from offload_opt._jit.jitted import jit
from offload_opt._optimizer.on_host import on_host
from offload_opt._optimizer.summing import sum_gradients
from offload_opt._optimizer.transform import OffloadedTransformation, offload
from offload_opt._state.placing import place
from offload_opt._state.transfers import abstract_state, to_device, to_host
from offload_opt._tools import parity as _parity
from offload_opt._tools.audit import audit
from offload_opt._tools.explain import explain
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.placement import STRATEGIES, Placement
from offload_opt._trainer.plan import plan
from offload_opt._trainer.report import Plan
from offload_opt._trainer.trainer import Trainer
from offload_opt._update_first import UpdateFirst

_gate.set_check(lambda trial: _parity.is_sound(trial))
_cuda.lift_the_default_limit()

__all__ = [
    "STRATEGIES",
    "Estimate",
    "OffloadedTransformation",
    "Placement",
    "Plan",
    "Trainer",
    "UpdateFirst",
    "abstract_state",
    "audit",
    "chunked",
    "chunked_sum",
    "explain",
    "jit",
    "offload",
    "on_host",
    "place",
    "plan",
    "sum_gradients",
    "to_device",
    "to_host",
]
