"""A run's checkpoints. Only a sound state may replace them."""

import pathlib

import jax
import jax.numpy as jnp
from orbax.checkpoint import v1 as ocp

from offload_opt import checkpoint
from offload_opt._checkpoints import folders, leaves
from offload_opt._compat import DEVICE_KIND, HOST_KIND
from offload_opt._finetune.console import InputError, say
from offload_opt._flat import PyTree
from offload_opt._units import format_bytes


class Saves:
    def __init__(self, out: pathlib.Path) -> None:
        self.folder = out / "checkpoints"
        self._manager = checkpoint.Manager(self.folder, keep=2)

    @property
    def latest(self) -> int:
        """The last step that is saved, or 0."""
        return self._manager.latest_step or 0

    def save(self, step: int, state: PyTree) -> None:
        with jax.profiler.TraceAnnotation("save_checkpoint"):
            self._manager.save(step, state)

    def holds(self, target: PyTree) -> bool:
        """Whether the latest checkpoint has the leaves of this abstract state."""
        stored = ocp.metadata(folders.locate(self.folder / str(self.latest))).metadata
        return not leaves.difference(stored, leaves.in_stored_blocks(stored, target))

    def restore(self, target: PyTree) -> PyTree:
        state = self._manager.restore(target)
        if not is_bounded(state):
            raise InputError(
                f"{self.folder / str(self.latest)} was saved after its run had diverged. Move it "
                "away, and go on from an earlier step with a lower --learning-rate."
            )
        say(f"Resumed from step {self.latest} in {self.folder}.")
        return state


def is_bounded(state: PyTree) -> bool:
    """Whether the arrays on the device, which always include the small ones, are finite.

    So must their squares be: a norm turns larger values into zeros, and the loss stays finite.
    """
    on_device = [x for x in jax.tree.leaves(state) if x.sharding.memory_kind == DEVICE_KIND]
    return bool(
        _has_finite_squares([x for x in on_device if jnp.issubdtype(x.dtype, jnp.floating)])
    )


@jax.jit
def _has_finite_squares(arrays: list[jax.Array]) -> jax.Array:
    return jnp.isfinite(sum(jnp.square(x.astype(jnp.float32)).sum() for x in arrays))


def report_memory(params: PyTree, opt_state: PyTree) -> None:
    def size(tree: PyTree, kind: str) -> str:
        arrays = (x for x in jax.tree.leaves(tree) if x.sharding.memory_kind == kind)
        return format_bytes(sum(x.nbytes for x in arrays))

    say(
        f"Parameters: {size(params, DEVICE_KIND)} on the device, {size(params, HOST_KIND)} on the "
        f"host. Optimizer state: {size(opt_state, HOST_KIND)} on the host, "
        f"{size(opt_state, DEVICE_KIND)} on the device."
    )
