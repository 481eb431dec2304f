"""Shows arrays to host code in the order that a TPU stores them.

A TPU keeps the last two axes in 8 x 128 tiles, in host memory too, while host code is linear.
Elementwise work does not depend on the order, so it gets a view that lists the tiles one after
another. That view is the same bytes, and neither side has anything to rearrange.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from offload_opt._compiler import rules
from offload_opt._compiler.graph import Node, Value

Shape = tuple[int, ...]
TILE = (8, 128)


def is_for_tpu(aval: Any) -> bool:
    """A guess from the type's mesh, or else from this machine. A wrong one only costs time."""
    device = aval.sharding.mesh.abstract_device
    return (jax.default_backend() if device is None else device.platform) == "tpu"


def suitable_shapes(
    nodes: Collection[Node], stored: Collection[Value], ports: Mapping[Value, Shape | None]
) -> set[Shape]:
    """The shapes of host arrays among `stored` that `nodes` can work on in tiles.

    `ports` holds all their operands and results, each with the shape of a shard if that is known.
    """
    shapes = {v.shape for v in stored if len(v.shape) > 1 and is_for_tpu(v.aval)}
    if not (shapes and all(map(rules.is_elementwise, nodes))):
        return set()
    # Narrower types have other tiles, which differ between chips.
    shapes -= {value.shape for value in stored if value.itemsize != 4}
    candidates = ((value, shard) for value, shard in ports.items() if value.shape in shapes)
    return shapes - {v.shape for v, shard in candidates if not _has_whole_tiles(v.aval, shard)}


def stored_order(aval: Any) -> tuple[int, ...] | None:
    """An array's axes from major to minor, or None if that depends on a hidden sharding.

    A TPU puts last whichever two axes need the least padding to fill its tiles.
    """
    axes = range(len(aval.shape))
    if len(axes) < 2 or not is_for_tpu(aval) or _has_whole_tiles(aval, None):
        return tuple(axes)
    if _hidden_ways(aval) > 1:
        return None
    shard = _visible_shard(aval)

    def padding(pair: tuple[int, ...]) -> float:
        columns, rows = (shard[axis] for axis in pair)
        height = min(TILE[0], 1 << (rows - 1).bit_length())
        return (-columns % TILE[1] + columns) * (-rows % height + rows) / (columns * rows)

    minor, second = min(itertools.permutations(reversed(axes), 2), key=padding)
    return (*(axis for axis in axes if axis not in (minor, second)), second, minor)


def _has_whole_tiles(aval: Any, shard: Shape | None) -> bool:
    """If `shard` is unknown, all the Auto axes might divide either of the last two axes."""
    lengths, ways = (shard, 1) if shard else (_visible_shard(aval), _hidden_ways(aval))
    return all(n % (side * ways) == 0 for n, side in zip(lengths[-2:], TILE, strict=True))


def _hidden_ways(aval: Any) -> int:
    mesh = aval.sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def _visible_shard(aval: Any) -> Shape:
    """`Sharding.shard_shape` fails inside a `shard_map`."""
    sizes = aval.sharding.mesh.shape
    names = (entry if isinstance(entry, tuple) else [entry] for entry in aval.sharding.spec)
    ways = (math.prod(sizes[name] for name in entry if name) for entry in names)
    return tuple(length // n for length, n in zip(aval.shape, ways, strict=True))


def split(x: Any) -> Any:
    """(..., rows, columns) as (..., rows / 8, columns / 16, 128), one tile after another."""
    *lead, rows, columns = x.shape
    *spec, down, across = jax.typeof(x).sharding.spec
    grid = (*lead, rows // TILE[0], TILE[0], columns // TILE[1], TILE[1])
    x = jnp.swapaxes(_reshape(x, grid, (*spec, down, None, across, None)), -3, -2)
    # Host code would inherit a transposed layout from the swap, but not from a reshape.
    return _reshape(x, _split_shape((*lead, rows, columns)), (*spec, down, across, None))


def join(x: Any) -> Any:
    """The inverse of `split`."""
    *lead, bands, lines, _ = x.shape
    *spec, down, across, _ = jax.typeof(x).sharding.spec
    x = _reshape(x, (*lead, bands, lines // TILE[0], *TILE), (*spec, down, across, None, None))
    shape = (*lead, bands * TILE[0], lines // TILE[0] * TILE[1])
    return _reshape(jnp.swapaxes(x, -3, -2), shape, (*spec, down, across))


def split_type(aval: Any) -> Any:
    """The type of `split`'s result."""
    sharding = aval.sharding.update(spec=PartitionSpec(*aval.sharding.spec, None))
    return aval.update(shape=_split_shape(aval.shape), sharding=sharding)


def _split_shape(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-2] // TILE[0], shape[-1] // TILE[1] * TILE[0], TILE[1])


def _reshape(x: Any, shape: Shape, spec: tuple[Any, ...]) -> Any:
    sharding = jax.typeof(x).sharding.update(spec=PartitionSpec(*spec)) if any(spec) else None
    return jax.lax.reshape(x, shape, out_sharding=sharding)
