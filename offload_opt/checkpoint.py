"""Orbax checkpoints that go from host memory to disk and back, never through the device.

The files are plain Orbax v1 checkpoints: Orbax reads ours, and these functions read Orbax's.
Ours also hold a checksum of each file, which `restore` verifies first.
"""

import concurrent.futures
import contextlib
import operator
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Self

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from offload_opt import _compat
from offload_opt._checkpoints import checksums, folders, leaves
from offload_opt._checkpoints.folders import PathLike
from offload_opt._flat import Flat, PyTree
from offload_opt._state import capacity, placing, transfers

__all__ = ["CheckpointError", "Manager", "UnreadableError", "restore", "save"]

_WRITE_ADVICE = (
    "Check the folder, its permissions and the free disk space. Earlier checkpoints are whole."
)
_READ_ADVICE = "It is missing, truncated or damaged. Restore an earlier one."
_REFUSED = "Nothing was written."


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read. Other checkpoints are untouched."""


class UnreadableError(CheckpointError):
    """Its files are at fault and not the target, so an earlier checkpoint may do."""


def save(path: PathLike, tree: PyTree) -> None:
    """Writes a pytree of arrays, numbers and strings to a new folder, whole or not at all.

    Example:
      >>> path = tempfile.mkdtemp() + "/first"
      >>> checkpoint.save(path, {"w": jnp.ones(2), "epoch": 3})
      >>> checkpoint.restore(path, {"w": jnp.zeros(2), "epoch": 0})
      {'epoch': 3, 'w': Array([1., 1.], dtype=float32)}
    """
    finish = _start(path, tree, wait=True)
    with _reporting(f"write {path}", _WRITE_ADVICE):
        finish()


def restore(path: PathLike, target: PyTree) -> PyTree:
    """Reads a checkpoint into the shardings and memories of `target`.

    Args:
      path: the checkpoint's folder.
      target: a pytree of arrays or abstract arrays. Take the optimizer's part from
        `offload_opt.abstract_state`, which says what goes to the host.

    Example:
      >>> tx, params = offload_opt.offload(optax.adam(1e-3)), jnp.ones((256, 256))
      >>> checkpoint.save(path := tempfile.mkdtemp() + "/state", tx.init(params))
      >>> state = checkpoint.restore(path, offload_opt.abstract_state(tx, params))
      >>> state[0].mu.sharding.memory_kind
      'pinned_host'
    """
    if target is None:
        raise TypeError(
            "restore needs a target, because Orbax does not store memory kinds. Pass a pytree such "
            'as {"params": params, "opt_state": offload_opt.abstract_state(tx, params)}.'
        )
    folder, wanted = folders.locate(path), jax.tree.map(leaves.abstract, target)
    with _reporting(f"read {path}", _READ_ADVICE):
        checksums.verify(folder)
        stored = ocp.metadata(folder).metadata
    abstract = leaves.in_stored_blocks(stored, wanted)
    # Orbax lists nothing if a leaf was stored as a bool. It can still load that, or say why not.
    if jax.tree.leaves(stored) and (difference := leaves.difference(stored, abstract)):
        raise CheckpointError(
            f"{path} holds another model or optimizer: {difference}. Restore it with the settings "
            "that saved it, or choose another folder."
        )
    _require_room([x for x in jax.tree.leaves(abstract) if isinstance(x, jax.ShapeDtypeStruct)])
    with _context(abstract), _reporting(f"read {path}", _READ_ADVICE):
        loaded = ocp.load(folder, abstract)
        return jax.tree.map(leaves.restored, target, placing.recoded(loaded, wanted))


class Manager:
    """A folder of numbered checkpoints, of which the latest `keep` are kept. A context manager.

    Opening one changes nothing, so other jobs may read the folder while one saves to it.

    Example:
      >>> with checkpoint.Manager(tempfile.mkdtemp(), keep=2) as saves:
      ...     saves.save(100, {"w": jnp.ones(2)})
      ...     saves.latest_step
      100
    """

    def __init__(self, directory: PathLike, *, keep: int = 3) -> None:
        if operator.index(keep) < 1:
            raise ValueError(f"keep must be 1 or more, not {keep}.")
        self._directory, self._keep = folders.locate(directory), keep
        self._writing: tuple[int, Callable[[], None]] | None = None
        if not self._directory.exists():  # One that exists may hold checkpoints to read.
            with _reporting(f"open {directory}", _REFUSED):
                folders.require_plain_name(self._directory)
        with _reporting(f"open {directory}", _WRITE_ADVICE):
            self._directory.mkdir(parents=True, exist_ok=True)

    @property
    def steps(self) -> list[int]:
        """Those that were saved whole, from the earliest."""
        self.wait()
        with _reporting(f"list {self._directory}", "Check the folder and its permissions."):
            return folders.steps(self._directory)

    @property
    def obstacles(self) -> list[int]:
        """The later steps that cannot be saved, since something else there has their names."""
        self.wait()
        return folders.obstacles(self._directory)

    def require_writable(self) -> None:
        """Raises now, before any training is wasted, if a save could not begin in this folder."""
        with _reporting(f"save in {self._directory}", _REFUSED):
            folders.require_plain_name(self._directory)
            if "://" not in str(self._directory):
                tempfile.TemporaryFile(dir=self._directory).close()

    def holds(self, target: PyTree) -> bool:
        """Whether the latest checkpoint that can be read has the leaves of this abstract tree."""
        for step in reversed(self.steps):
            # Orbax raises all kinds of errors for a damaged one, which `restore` then reports.
            with contextlib.suppress(Exception):
                stored = ocp.metadata(self._directory / str(step)).metadata
                return not leaves.difference(stored, leaves.in_stored_blocks(stored, target))
        return False

    @property
    def latest_step(self) -> int | None:
        """The last step that was saved whole, by this job or another."""
        return max(self.steps, default=None)

    def save(self, step: int, tree: PyTree, *, wait: bool = True) -> None:
        """Writes `tree` as checkpoint `step`, which must be later than all in the folder.

        With `wait=False` the files are written in the background, and the arrays may be donated
        at once. That takes a copy of the host state until the write ends. If the host has no
        room for that, it warns and waits.
        """
        if (number := int(step)) < 0:
            raise ValueError(f"step must be 0 or more, not {step}.")
        if later := [found for found in self.steps if found >= number]:
            raise CheckpointError(
                f"Cannot save step {number}: {self._directory} already has steps {later}, and a "
                f"restart would resume from {later[-1]}. To roll back, move those folders away, "
                f"or save to another directory. {_REFUSED}"
            )
        wait = wait or not _has_room_for_a_copy(tree)
        self._writing = number, _start(self._directory / str(number), tree, wait=wait)
        if wait:
            self.wait()

    def restore(self, target: PyTree, step: int | None = None) -> PyTree:
        """As the function `restore`, for `step` or else the latest."""
        steps = self.steps
        chosen = max(steps, default=None) if step is None else int(step)
        if chosen not in steps:
            raise CheckpointError(
                f"{self._directory} has no such checkpoint. Its steps are {steps}."
            )
        try:
            return restore(self._directory / str(chosen), target)
        except CheckpointError:
            if step is not None or chosen in self.steps:
                raise
        return self.restore(target)  # Another job replaced it with a later one as we read.

    def wait(self) -> None:
        """Waits for a background save, and raises its error if it failed."""
        if self._writing is None:
            return
        (step, finish), self._writing = self._writing, None
        with _reporting(f"write step {step} to {self._directory}", _WRITE_ADVICE):
            finish()
        if jax.process_index() == 0:
            with _reporting(f"delete old steps in {self._directory}", f"Step {step} is whole."):
                folders.prune(self._directory, step, self._keep)

    def close(self) -> None:
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _require_room(arrays: list[jax.ShapeDtypeStruct]) -> None:
    """An array on the device that is shaped like host state is taken for its parameter."""
    on_host = [x for x in arrays if _compat.is_host_sharding(x.sharding)]
    shapes = {x.shape for x in on_host}
    params = (x for x in arrays if x.shape in shapes and not _compat.is_host_sharding(x.sharding))
    capacity.require_room(on_host, staging=capacity.staging_for(params))


def _has_room_for_a_copy(tree: PyTree) -> bool:
    arrays = (x for x in jax.tree.leaves(tree) if _compat.is_concrete(x))
    if shortage := capacity.shortage_for_a_copy(arrays):
        warnings.warn(
            f"This save waits, because a background save copies the host state and {shortage}",
            stacklevel=3,
        )
    return not shortage


def _start(path: PathLike, tree: PyTree, *, wait: bool) -> Callable[[], None]:
    """Checks everything that can be checked, and begins to write. Call the result to finish."""
    folder = folders.locate(path)
    with _reporting(f"write {path}", _REFUSED):
        folders.require_plain_name(folder)
        if folder.exists():
            raise ValueError("it exists already. Choose another name, or move it away.")
        tree = leaves.storable(tree)
    if not wait:
        tree = jax.tree.map(
            lambda x: x.copy() if isinstance(x, np.ndarray) else transfers.snapshot(x), tree
        )
    with _context(tree, throttle=wait), _reporting(f"write {path}", _WRITE_ADVICE):
        writing = ocp.save_async(folder, tree)

    def finish() -> None:
        writing.result()
        checksums.write(folder)

    if wait:
        return finish
    background = concurrent.futures.ThreadPoolExecutor(1)
    finishing = background.submit(finish)
    background.shutdown(wait=False)
    return finishing.result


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
        # TensorStore appends its source locations and its whole specification, in brackets.
        cause = str(root) if advice == _REFUSED else str(root).split(" [")[0]
        kind = UnreadableError if advice == _READ_ADVICE else CheckpointError
        raise kind(f"Could not {action}: {' '.join(cause.split())[:400]}\n{advice}") from error


def _context(tree: PyTree, throttle: bool = True) -> PyTree:
    """Keeps the buffers in flight to a small part of the tree, and no less than one shard."""
    arrays = Flat.of(tree, ()).arrays
    sizes = [capacity.shard_bytes(x) if hasattr(x, "sharding") else x.nbytes for x in arrays]
    limit = max([sum(sizes) // 32, *sizes, 2**20]) + 1
    context = ocp.Context()
    context.array.saving.use_compression = False  # Moments are as good as random.
    context.array.saving.storage_options.chunk_byte_size = 2**22
    context.memory.read_concurrent_bytes = context.memory.write_concurrent_bytes = limit
    if throttle:
        context.memory.transfer_concurrent_bytes = limit
    return context
