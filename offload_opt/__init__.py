"""Keep an optax optimizer's state in host memory, and update it there."""

from offload_opt._donation import jit
from offload_opt._explain import explain
from offload_opt._on_host import on_host
from offload_opt._placement import abstract_state, place, to_device
from offload_opt._planner.audit import audit
from offload_opt._planner.plan import plan
from offload_opt._transform import OffloadedTransformation, offload

__all__ = [
    "OffloadedTransformation",
    "abstract_state",
    "audit",
    "explain",
    "jit",
    "offload",
    "on_host",
    "place",
    "plan",
    "to_device",
]
