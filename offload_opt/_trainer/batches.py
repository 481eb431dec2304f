"""Divides a step's rows among the calls that take them, and puts them on the devices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt._flat import label
from offload_opt._trainer.task import AnyMesh, Leaf


@dataclasses.dataclass(frozen=True)
class Division:
    """How the micro-batches of one step reach the loss."""

    calls: int
    each: int
    """Micro-batches in a call."""
    stacked: bool
    """Whether a call has them along a new first axis. If not, their rows are joined."""

    def abstract(self, micro_batch: Leaf, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
        """An array of one call."""
        x = micro_batch.as_rows(mesh)
        if self.stacked:
            sharding = NamedSharding(mesh, PartitionSpec(None, *x.sharding.spec))
            return x.update(shape=(self.each, *x.shape), sharding=sharding)
        return x.update(shape=(self.each * x.shape[0], *x.shape[1:])) if x.shape else x

    def divide(self, batch: tuple, example: tuple, mesh: AnyMesh) -> list[tuple]:
        """The batch of each call. `example` is a micro-batch, whose shardings they take."""
        leaves, structure = jax.tree.flatten(batch)
        if structure != jax.tree.structure(example):
            raise TypeError(
                f"A batch must be like the example, whose arrays are {_names(example)}. This one "
                f"has {_names(batch)}."
            )
        shapes = jax.tree.leaves(micro_batch(batch, self.calls * self.each))
        columns = []
        for x, own, like in zip(leaves, shapes, jax.tree.leaves(example), strict=True):
            target = self.abstract(dataclasses.replace(own, spec=like.spec, on_host=False), mesh)
            columns.append([_put(part, target) for part in self._parts(x, target)])
        return [structure.unflatten(x[call] for x in columns) for call in range(self.calls)]

    def _parts(self, x: Any, target: jax.ShapeDtypeStruct) -> list[Any]:
        if self.calls == 1 and not self.stacked:
            return [x]
        if isinstance(x, jax.Array):
            x = jax.device_put(x, NamedSharding(target.sharding.mesh, PartitionSpec()))
        shape = self.calls, *target.shape
        if np.ndim(x):
            return list(x.reshape(shape))
        if _is_key(target):  # Or each micro-batch would drop out the same units.
            return list(jax.random.split(x, shape))
        return list((jnp if isinstance(x, jax.Array) else np).broadcast_to(x, shape))


def micro_batch(batch: tuple, count: int) -> tuple:
    """One of `count` equal parts, as `Leaf`s. A scalar goes to each of them whole."""
    leaves = jax.tree.map(Leaf.of, batch)
    rows = {
        label("batch", at): x.shape[0] for at, x in jax.tree.leaves_with_path(leaves) if x.shape
    }
    if rows and not any(rows.values()):
        raise ValueError(f"This batch has no rows, and so no loss: {', '.join(rows)} is empty.")
    if count > 1 and (len(set(rows.values())) != 1 or min(rows.values()) % count):
        raise ValueError(
            f"accumulate={count} divides the rows of a batch, so its arrays need one length that "
            f"is a multiple of {count}. They have {rows or 'no rows'}. Pad a short batch, and pass "
            "an array that has no rows as frozen. Random keys must come from jax.random.key."
        )

    def part(x: Leaf) -> Leaf:
        return dataclasses.replace(x, shape=(x.shape[0] // count, *x.shape[1:])) if x.shape else x

    return jax.tree.map(part, leaves)


def count_in(batch: tuple, example: tuple) -> int:
    """The fewest equal parts of `batch` that have no more rows than the micro-batch `example`."""
    rows, most = ({x.shape[0] for x in leaves if x.shape} for leaves in _leaves_of(batch, example))
    if len(rows) != 1 or len(most) != 1:
        return 1
    (length,), (limit,) = rows, most
    return next((n for n in range(1, length + 1) if length % n == 0 and length <= n * limit), 1)


def _leaves_of(batch: tuple, example: tuple) -> tuple[list[Leaf], list[Leaf]]:
    return list(map(Leaf.of, jax.tree.leaves(batch))), jax.tree.leaves(example)


def _names(batch: tuple) -> str:
    return ", ".join(label("batch", at) for at, _ in jax.tree.leaves_with_path(batch)) or "none"


def _is_key(x: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _put(x: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(x, jax.Array):
        return jax.device_put(x, target.sharding)
    # The copy is safe from a loader that refills its buffers while the step is still running.
    values = np.array(x, target.dtype)
    return jax.make_array_from_callback(values.shape, target.sharding, values.__getitem__)
