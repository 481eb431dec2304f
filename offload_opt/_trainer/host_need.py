"""The pinned memory that a step takes, part by part."""

import dataclasses

import jax

from offload_opt._backends.record import Backend
from offload_opt._compat import HOST_KIND
from offload_opt._flat import PyTree
from offload_opt._hardware.need import Need
from offload_opt._optimizer.transform import engine_of
from offload_opt._state import capacity, known
from offload_opt._state.transfers import to_host
from offload_opt._trainer.routes import update_waits
from offload_opt._trainer.step import Step
from offload_opt._trainer.weights import bytes_in


def itemized(step: Step, need: Need, carried: PyTree, backend: Backend) -> Need:
    """Names the parts of a `need` that knows only the host's arguments and its temporaries."""
    placement, temporaries, passed_on, parked = step.placement, need.gradients, 0, 0
    if placement.update_first:
        passed_on = bytes_in(carried, HOST_KIND)
    elif placement.gradients == "host" and update_waits(step.task):
        parked = bytes_in(to_host(step.params), HOST_KIND)
    activations = max(temporaries - parked, 0) if placement.activations == "host" else 0
    return dataclasses.replace(
        need,
        state=need.state - passed_on,
        gradients=passed_on + temporaries - activations,
        activations=activations,
        other_staging=_staged_between_steps(step, carried) if backend.pool() else (),
    )


def _staged_between_steps(step: Step, carried: PyTree) -> tuple[int, ...]:
    """The arrays that `init` stages, or the update that a checkpoint or an evaluation forces.

    That update has no scan to run in, so it stages whole stacks of gradients and new weights.
    """
    if not bytes_in(step.state, HOST_KIND):
        return ()
    engine = engine_of(step.tx)
    if engine.options.strategy().mode == "stream" or not step.placement.update_first:
        return (engine.init_staging(step.params, step.state),)
    crossing = (x for x in jax.tree.leaves((step.params, carried)) if not known.is_on_host(x))
    return tuple(map(capacity.shard_bytes, crossing))
