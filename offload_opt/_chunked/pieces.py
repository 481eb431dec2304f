"""Cuts arrays into pieces of rows, and joins the results."""

import dataclasses
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from offload_opt._compat import Array
from offload_opt._flat import Flat, label

REDUCE_OUTSIDE = "Return a value for each row or token, and reduce outside."


def checked_size(name: str, fn: object, size: int) -> int:
    if not callable(fn):
        raise TypeError(f"{name} needs a function fn(x, *shared), not {type(fn).__name__}.")
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"size must be a whole number from 1, not {size!r:.40}.")
    return operator.index(size)


def lengths_of(arrays: Flat, axis: int, root: str) -> dict[str, int]:
    found = {}
    for path, x in arrays.items():
        if not -jnp.ndim(x) <= axis < jnp.ndim(x):
            remedy = (
                "Pass an array that is not to be cut after x." if root == "x" else REDUCE_OUTSIDE
            )
            raise ValueError(
                f"chunked works along axis {axis}, and {label(root, path)} has the shape "
                f"{jnp.shape(x)}. {remedy}"
            )
        found[label(root, path)] = jnp.shape(x)[axis]
    return found


@dataclasses.dataclass(frozen=True)
class Pieces:
    """An axis as `ways` shares, of which each piece takes an equal part. No row changes device."""

    axis: int
    length: int
    size: int
    ways: int

    @classmethod
    def of(cls, rows: Flat, size: int, axis: int) -> "Pieces":
        lengths = lengths_of(rows, axis, "x")
        if len(set(lengths.values())) != 1:
            raise ValueError(
                f"chunked needs arrays of one length along axis {axis}, and x has "
                f"{lengths or 'none'}. Pass an array that is not to be cut after x."
            )
        (length,) = set(lengths.values())
        types = list(map(jax.typeof, rows.arrays))
        explicit = math.lcm(*(_shards(x, axis) for x in types if x.size))
        size = min(explicit * math.ceil(size / explicit), length)
        # Types do not show Auto axes, so any of them may divide this one.
        meshes = [x.sharding.mesh for x in types]
        auto = max(math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes)
        return cls(axis, length, size, math.gcd(explicit * auto, length, size))

    @property
    def count(self) -> int:
        return self.length // self.size

    @property
    def rest(self) -> int:
        return self.length % self.size

    def whole_ones(self, x: Array) -> Array:
        """The pieces of full size, stacked along a new first axis."""
        at, each = self.axis % x.ndim, self.size // self.ways
        shares = regrouped(x, at, 1, (self.ways, self.length // self.ways))
        shares = lax.slice_in_dim(shares, 0, self.count * each, axis=at + 1)
        stacked = jnp.moveaxis(regrouped(shares, at + 1, 1, (self.count, each)), at + 1, 0)
        return regrouped(stacked, at + 1, 2, (self.size,))

    def last(self, x: Array) -> Array:
        at, share = self.axis % x.ndim, self.length // self.ways
        shares = regrouped(x, at, 1, (self.ways, share))
        ends = lax.slice_in_dim(shares, share - self.rest // self.ways, share, axis=at + 1)
        return regrouped(ends, at, 2, (self.rest,))

    def join(self, stacked: Array, last: Array | None = None) -> Array:
        """Undoes the two above. A result may be longer or shorter than its piece."""
        at, ways = self.axis % (stacked.ndim - 1), self.ways
        length = stacked.shape[at + 1]
        shares = jnp.moveaxis(regrouped(stacked, at + 1, 1, (ways, length // ways)), 0, at + 1)
        shares = regrouped(shares, at + 1, 2, (self.count * length // ways,))
        if last is not None:
            ends = regrouped(last, at, 1, (ways, last.shape[at] // ways))
            shares = jnp.concatenate([shares, ends], at + 1)
        return regrouped(shares, at, 2, (ways * shares.shape[at + 1],))


def _shards(aval: Any, axis: int) -> int:
    """Into how many the mesh's Explicit axes divide this axis."""
    names = jax.tree.leaves(aval.sharding.spec[axis % aval.ndim])
    return math.prod(aval.sharding.mesh.shape[name] for name in names)


def regrouped(x: Array, at: int, count: int, lengths: tuple[int, ...]) -> Array:
    """`x` with `count` axes from `at` reshaped to `lengths`. The first keeps their sharding."""
    shape, sharding = (*x.shape[:at], *lengths, *x.shape[at + count :]), jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.reshape(shape)
    spec = tuple(sharding.spec)
    first = spec[at] if lengths[0] % _shards(jax.typeof(x), at) == 0 else None
    spec = (*spec[:at], first, *[None] * (len(lengths) - 1), *spec[at + count :])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=PartitionSpec(*spec)))
