"""Orbax checkpoints that go from host memory to disk and back, never through the device.

The files are plain Orbax v1 checkpoints: Orbax reads ours, and these functions read Orbax's.
"""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from offload_opt import _capacity, _compat, _observer, _placement
from offload_opt._flat import Flat, is_array

__all__ = ["CheckpointError", "Manager", "restore", "save"]

_PathLike = str | os.PathLike[str]


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read. Other checkpoints are untouched."""


def save(path: _PathLike, tree: Any) -> None:
    """Writes a pytree of arrays to a new folder, which appears whole or not at all."""
    with _context(tree), _reporting(f"write {path}", _WRITE_ADVICE):
        ocp.save(_absolute(path), tree)


def restore(path: _PathLike, target: Any) -> Any:
    """Reads a checkpoint into the shardings and memories of `target`.

    Args:
      path: the checkpoint's folder.
      target: a pytree of arrays or abstract arrays. Take the optimizer's part from
        `offload_opt.abstract_state`, which says what goes to the host.
    """
    if target is None:
        raise TypeError(
            "restore needs a target, because Orbax does not store memory kinds. Pass a pytree such "
            'as {"params": params, "opt_state": offload_opt.abstract_state(tx, params)}.'
        )
    abstract = jax.tree.map(_abstract, target)
    with _reporting(f"read {path}", _READ_ADVICE):
        stored = ocp.metadata(_absolute(path)).metadata
        if not jax.tree.leaves(stored):
            raise ValueError("it lists no arrays.")
    if difference := _difference(stored, abstract):
        raise CheckpointError(
            f"{path} holds another model or optimizer: {difference}. Restore it with the settings "
            "that saved it, or choose another folder."
        )
    _capacity.require_room(
        x for x in Flat.of(abstract, ()).arrays if isinstance(x, jax.ShapeDtypeStruct)
    )
    with _context(abstract), _reporting(f"read {path}", _READ_ADVICE):
        return jax.tree.map(_compat.retyped, ocp.load(_absolute(path), abstract))


class Manager:
    """A folder of numbered checkpoints, of which the latest `keep` are kept. A context manager."""

    def __init__(self, directory: _PathLike, *, keep: int = 3) -> None:
        if keep < 1:
            raise ValueError(f"keep must be 1 or more, not {keep}.")
        self._directory = _absolute(directory)
        with _reporting(f"open {directory}", _WRITE_ADVICE):
            self._checkpointer = ocp.training.Checkpointer(
                self._directory,
                preservation_policy=ocp.training.preservation_policies.LatestN(keep),  # pyright: ignore
                cleanup_tmp_directories=True,
            )

    @property
    def latest_step(self) -> int | None:
        """The last step that was saved whole."""
        self.wait()
        latest = self._checkpointer.latest
        return None if latest is None else latest.step

    def save(self, step: int, tree: Any, *, wait: bool = True) -> None:
        """Writes `tree` as checkpoint `step`.

        With `wait=False` the files are written in the background, and the arrays may be donated
        at once. That takes a copy of the host state until the write ends.
        """
        self.wait()
        if not wait:
            tree = jax.tree.map(_placement.snapshot, tree)
        with (
            _context(tree, throttle=wait),
            _reporting(f"write step {step} to {self._directory}", _WRITE_ADVICE),
        ):
            self._checkpointer.save_async(int(step), tree, force=True)
        if wait:
            self.wait()

    def restore(self, target: Any, step: int | None = None) -> Any:
        """As the function `restore`, for `step` or else the latest."""
        latest = self.latest_step
        steps = [checkpoint.step for checkpoint in self._checkpointer.checkpoints]
        step = latest if step is None else step
        if step not in steps:
            raise CheckpointError(
                f"{self._directory} has no such checkpoint. Its steps are {steps}."
            )
        return restore(f"{self._directory}/{step}", target)

    def wait(self) -> None:
        """Waits for a background save, and raises its error if it failed."""
        with _reporting(f"write to {self._directory}", _WRITE_ADVICE):
            try:
                self._checkpointer.wait()
            except Exception:
                self._checkpointer.reload()  # Or Orbax would go on listing the failed step.
                raise

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._checkpointer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_WRITE_ADVICE = (
    "Check the folder, its permissions and the free disk space. Earlier checkpoints are whole."
)
_READ_ADVICE = "It is missing, truncated or damaged. Restore an earlier one."


@contextlib.contextmanager
def _reporting(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        root = error
        while isinstance(root.__cause__, Exception):
            root = root.__cause__
        cause = " ".join(str(root).split(" [")[0].split())[:400]
        raise CheckpointError(f"Could not {action}: {cause}\n{advice}") from error


def _absolute(path: _PathLike) -> str:
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else str(pathlib.Path(text).expanduser().absolute())


def _abstract(x: Any) -> Any:
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        return x
    sharding = _observer.sharding_of(x) or getattr(x, "sharding", None)
    sharding = sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _context(tree: Any, throttle: bool = True) -> Any:
    """Keeps the buffers in flight to a small part of the tree, and no less than one shard."""
    sizes = [
        _capacity.shard_bytes(x) if hasattr(x, "sharding") else x.nbytes
        for x in Flat.of(tree, ()).arrays
    ]
    limit = max([sum(sizes) // 32, *sizes, 2**20]) + 1
    context = ocp.Context()
    context.array.saving.use_compression = False  # Moments are as good as random.
    context.array.saving.storage_options.chunk_byte_size = 2**22
    context.memory.read_concurrent_bytes = context.memory.write_concurrent_bytes = limit
    if throttle:
        context.memory.transfer_concurrent_bytes = limit
    return context


def _difference(stored: Any, target: Any) -> str | None:
    """Orbax stores every container as a dict or a list, so leaves are compared by name."""

    def by_name(tree: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}

    found, wanted = by_name(stored), by_name(target)
    for name, x in wanted.items():
        if name not in found:
            return f"it has no {name}"
        if not (is_array(x) and is_array(found[name])) or jax.numpy.issubdtype(
            x.dtype, jax.dtypes.extended
        ):
            continue
        theirs, ours = ((np.dtype(y.dtype).name, tuple(y.shape)) for y in (found[name], x))
        if theirs != ours:
            return f"its {name} is {theirs[0]}{list(theirs[1])}, not {ours[0]}{list(ours[1])}"
    return next((f"it also has {name}" for name in found if name not in wanted), None)
