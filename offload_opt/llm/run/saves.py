"""A run's checkpoints. Only a sound state may replace them."""

import itertools
import pathlib
import shutil

import jax
import jax.numpy as jnp

from offload_opt import checkpoint
from offload_opt.hardware import format_bytes
from offload_opt.llm import processes
from offload_opt.llm.console import InputError, say
from offload_opt.llm.hub.loading import DEVICE_KIND, HOST_KIND
from offload_opt.llm.models.aliases import PyTree

_KEPT = 2


class Saves:
    def __init__(self, out: pathlib.Path) -> None:
        self.folder = out / "checkpoints"
        self._manager = checkpoint.Manager(self.folder, keep=_KEPT)

    @property
    def latest(self) -> int:
        """The last step that is saved, or 0."""
        return self._manager.latest_step or 0

    def save(self, step: int, state: PyTree) -> None:
        with jax.profiler.TraceAnnotation("save_checkpoint"):
            self._manager.save(step, state)

    def holds(self, target: PyTree) -> bool:
        """Whether the checkpoints have the leaves of this abstract state."""
        return self._manager.holds(target)

    def clear_the_way(self) -> None:
        """Before training: makes sure that later steps can be saved under their names."""
        obstacles = self._manager.obstacles
        if obstacles and not self.latest:
            raise InputError(
                f"{self.folder / str(obstacles[-1])} is not a whole checkpoint, and there is no "
                "earlier one. Put back a good copy, or move it away to start over."
            )
        self._set_aside(dict.fromkeys(obstacles, "It is not a whole checkpoint."))

    def require_room(self, state: PyTree) -> None:
        """Before training, which is wasted if its result cannot be written."""
        self._manager.require_writable()
        if (free := self._free_bytes()) < (needed := _bytes_in(state)):
            raise InputError(
                f"A checkpoint takes {format_bytes(needed)}, and {self.folder} has "
                f"{format_bytes(free)} free. Make room, or choose another --out."
            )

    def has_room_to_spare(self, state: PyTree) -> bool:
        """Whether a save now would leave room for the one that ends the run."""
        frees_one = len(self._manager.steps) >= _KEPT
        return self._free_bytes() >= (1 if frees_one else 2) * _bytes_in(state)

    def _free_bytes(self) -> int:
        return processes.on_the_leader(lambda: shutil.disk_usage(self.folder).free)

    def restore(self, target: PyTree) -> PyTree:
        """From the latest checkpoint that is not damaged, which `latest` then names."""
        state = self._latest_readable(target)
        if not is_bounded(state):
            raise InputError(
                f"{self.folder / str(self.latest)} was saved after its run had diverged. Move it "
                "away, and go on from an earlier step with a lower --learning-rate."
            )
        say(f"Resumed from step {self.latest} in {self.folder}.")
        return state

    def _latest_readable(self, target: PyTree) -> PyTree:
        faults: dict[int, str] = {}
        for step in reversed(self._manager.steps):
            try:
                state = self._manager.restore(target, step)
            except checkpoint.UnreadableError as error:
                faults[step] = str(error).partition("\n")[0]
            else:
                # Only now is it sure that the fault was in their files, and not in this machine.
                self._set_aside(faults)
                return state
        raise InputError(
            "\n".join(faults.values()) + f"\nNo checkpoint in {self.folder} can be read. Put back "
            "a good copy, or move that folder away to start over."
        )

    def _set_aside(self, faults: dict[int, str]) -> None:
        """Renames these steps, and deletes nothing. Every process must call it."""

        def rename() -> None:
            for step, fault in faults.items():
                names = (self.folder / f"{step}.damaged-{number}" for number in itertools.count(1))
                aside = next(name for name in names if not name.exists())
                (self.folder / str(step)).rename(aside)
                say(f"Step {step} is now {aside}, which you may delete. {fault}")

        processes.gathered(None)  # Until then, another process may be reading them.
        processes.on_the_leader(rename)


def _bytes_in(state: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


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
