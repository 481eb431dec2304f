"""Which nodes treat each layer of a stack alone, and how to run them on one layer.

A slice keeps its rank: it is the array's share along one axis, the layer axis.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, Array, Shape, Type
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Node, Slab, Value
from offload_opt._compiler.tracing import replay

Axis = int | None
Read = tuple[Value, Axis]
"""An operand, and the axis along which it is cut. None if it is taken whole."""

_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}
_BROADCASTING = ("add", "broadcast_in_dim", "div", "max", "min", "mul", "sub")
_AS_IS = ("bitcast_convert_type", "name", "offload_on_mesh", "reshard", "sharding_constraint")


@dataclasses.dataclass(frozen=True)
class Cut:
    """The layer axis of each operand and of the result. None where it is taken whole."""

    inputs: tuple[Axis, ...]
    output: Axis
    """If None, each layer gives a part of the result, and `combine` joins two parts."""

    def reads(self, node: Node) -> list[Read]:
        return list(zip(node.inputs, self.inputs, strict=True))

    def divides(self, node: Node, count: int) -> bool:
        """Whether each of the axes of `node` that it cuts has `count` equal parts."""
        cuts = zip(node.values, (*self.inputs, self.output), strict=True)
        return all(axis is None or value.shape[axis] % count == 0 for value, axis in cuts)


def from_operand(node: Node, position: int, axis: int) -> Cut | None:
    """How `node` is cut if one operand is cut along `axis`. None if it mixes the layers."""
    if len(node.outputs) != 1 or node.eqn.effects or node.bodies:
        return None
    params, shape = node.eqn.params, node.inputs[position].shape
    if _is_pointwise(node) or rules.is_rowwise(node):
        return from_result(node, axis)
    if node.name in _REDUCTIONS:
        return Cut((axis,), None if axis in params["axes"] else _without(axis, params["axes"]))
    match node.name:
        case "transpose":
            return Cut((axis,), params["permutation"].index(axis))
        case "broadcast_in_dim":
            return Cut((axis,), params["broadcast_dimensions"][axis])
        case "squeeze":
            return Cut((axis,), _without(axis, params["dimensions"]))
        case "reshape" if params["dimensions"] is None:
            at = _axis_after_reshape(shape, axis, node.outputs[0].shape)
            return None if at is None else Cut((axis,), at)
        case "dot_general":
            return _dot(node, position, axis)
    return None


def from_result(node: Node, axis: int) -> Cut | None:
    """The same from its result, for nodes that are cheap to run again inside a loop."""
    if len(node.outputs) != 1:
        return None
    length, params = node.outputs[0].shape[axis], node.eqn.params
    if rules.is_rowwise(node) and axis == len(node.outputs[0].shape) - 1:
        return None
    if _is_pointwise(node) or rules.is_rowwise(node):
        spec = getattr(params.get("sharding") or params.get("dst_sharding"), "spec", ())
        if node.name in _AS_IS and axis < len(spec) and spec[axis] is not None:
            return None
        has_layers = [value.shape[axis:][:1] == (length,) for value in node.inputs]
        return Cut(tuple(axis if has else None for has in has_layers), axis)
    match node.name:
        case "iota":
            return Cut((), axis)
        case "transpose":
            return Cut((params["permutation"][axis],), axis)
        case "reshape" if params["dimensions"] is None:
            at = _axis_after_reshape(node.outputs[0].shape, axis, node.inputs[0].shape)
            return None if at is None else Cut((at,), axis)
        case "broadcast_in_dim":
            kept = zip(params["broadcast_dimensions"], node.inputs[0].shape, strict=True)
            found = (at for at, pair in enumerate(kept) if pair == (axis, length))
            return Cut((next(found, None),), axis)
    return None


def _axis_after_reshape(old: Shape, axis: int, new: Shape) -> Axis:
    """The layers stay apart if an axis still begins with them."""
    before = math.prod(old[:axis])
    found = (at for at, length in enumerate(new) if math.prod(new[:at]) == before and length > 1)
    return next(found, None)


def _is_pointwise(node: Node) -> bool:
    """Elementwise, where an operand may also have length one along some axes."""
    ranks = {len(value.shape) for value in node.values} - {0}
    return (node.name in rules.ELEMENTWISE or node.name in _AS_IS) and len(ranks) == 1


def _without(axis: int, removed: Sequence[int]) -> int:
    return axis - sum(other < axis for other in removed)


def _dot(node: Node, position: int, axis: int) -> Cut:
    contracted, batch = node.eqn.params["dimension_numbers"]
    for pairs in (batch, contracted):
        if axis in pairs[position]:
            at = list(pairs[position]).index(axis)
            return Cut((pairs[0][at], pairs[1][at]), at if pairs is batch else None)
    earlier = len(node.inputs[0].shape) - len(contracted[0]) if position else len(batch[0])
    free = earlier + _without(axis, (*contracted[position], *batch[position]))
    return Cut((None, axis) if position else (axis, None), free)


def sliced(value: Value, axis: Axis, layers: int) -> Type:
    """The type of one layer of `value`."""
    return value.aval if axis is None else Slab(value, axis, layers).type


def run(node: Node, cut: Cut, operands: Sequence[Array], index: Array, layers: int) -> Array:
    """Stages `node` for layer `index`, on operands that are cut already."""
    shape = sliced(node.outputs[0], cut.output, layers).shape
    changes = {key: shape for key in ("shape", "new_sizes") if key in node.eqn.params}
    if node.name in _BROADCASTING and math.prod(shape) > 1:
        # One number for the layer, such as its learning rate, lets the node run on the host.
        operands = [x.reshape(()) if getattr(x, "ndim", 0) and x.size == 1 else x for x in operands]
    if node.name == "broadcast_in_dim" and not jnp.ndim(operands[0]):
        changes["broadcast_dimensions"] = ()
    (result,) = replay.bind(node, operands, changes=changes)
    if node.name == "iota" and node.eqn.params["dimension"] == cut.output:
        return result + (index * shape[node.eqn.params["dimension"]]).astype(result.dtype)
    return result


def no_parts(node: Node) -> Array:
    """What `combine` starts from. A narrow float is summed in 32 bits, as XLA sums it."""
    aval = node.outputs[0].aval
    is_real = jnp.issubdtype(aval.dtype, jnp.floating)
    is_widened = is_real and aval.dtype.itemsize > 1
    dtype = jnp.promote_types(aval.dtype, jnp.float32) if is_widened else aval.dtype
    zeros = blank(aval.update(dtype=dtype))
    if node.name in ("reduce_max", "reduce_min") and dtype != jnp.bool_:
        low, high = (-jnp.inf, jnp.inf) if is_real else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
        return lax.full_like(zeros, low if node.name == "reduce_max" else high)
    return ~zeros if node.name in ("reduce_and", "reduce_min") else zeros


def combine(node: Node, total: Array, part: Array) -> Array:
    return _REDUCTIONS.get(node.name, lax.add)(total, part.astype(total.dtype))


def blank(aval: Type, fill: Callable[..., Array] = jnp.zeros) -> Array:
    """An array of this type, to write slices into.

    XLA allocates one in host memory, and fills in nothing, once it sees slices sent there.
    """
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return hints.retag(fill(aval.shape, aval.dtype, out_sharding=sharding), aval.memory_space)


def blank_like(x: Array, value: Value) -> Array:
    """A device array with the shape and sharding of `x`, and the dtype of `value`."""
    return jnp.zeros_like(hints.retag(x, DEVICE), value.aval.dtype)


def read(whole: Array, index: Array, axis: int, count: int) -> Array:
    size = jax.typeof(whole).shape[axis] // count
    return read_from(whole, start_of(index, size), size, axis)


def start_of(index: Array, size: int) -> Array:
    return index if size == 1 else index * size


def read_from(whole: Array, start: Array, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(whole, start, size, axis, allow_negative_indices=False)


def write(whole: Array, x: Array, index: Array, axis: int) -> Array:
    size, sharding = jax.typeof(x).shape[axis], jax.typeof(x).sharding
    if sharding.mesh.explicit_axes and jax.typeof(whole).sharding.mesh.empty:
        whole = jax.sharding.reshard(whole, sharding)  # Outside `set_mesh`, a fill has no mesh.
    start = start_of(index, size)
    return lax.dynamic_update_slice_in_dim(whole, x, start, axis, allow_negative_indices=False)
