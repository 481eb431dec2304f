"""Which primitives may run on the host. One that is not listed runs on the device."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from offload_opt._compiler.ir import Node, Value
from offload_opt._compiler.ir.graph import read_by
from offload_opt._compiler.tracing.rowwise import rowwise_p


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp
    convert_element_type copy cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le log log1p log2 logistic lt max min mul ne neg not or pow pvary reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt square stop_gradient sub tan tanh xor
""")

# These mix elements, which on a sharded array would put a collective in host code.
_WHOLE_ARRAY = _names("""
    argmax argmin broadcast_in_dim concatenate dot_general dynamic_slice dynamic_update_slice iota
    pad reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape rev slice squeeze
    transpose
""")


REDUCTIONS = _names("reduce_and reduce_max reduce_min reduce_or reduce_sum")
_VIEWS = _names("broadcast_in_dim convert_element_type reshape sharding_constraint transpose")

_BINARY_ARITHMETIC = frozenset(["add", "div", "mul", "sub"])
_ARITHMETIC = _BINARY_ARITHMETIC | {"abs", "convert_element_type", "neg", "rsqrt", "sqrt", "square"}


def irreducible(nodes: Sequence[Node], stored: Collection[Value]) -> set[Value]:
    """Floating-point results that no simplification turns into an operand, whatever is constant.

    They join two values that both vary with `stored`, or add to a decayed one. With `m` and `v`
    stored, `m / v` and `0.9 * m + g` are such results. `m + g` is not, since `g` may be zero.
    """
    varying = {value for value in read_by(nodes) if value in stored}
    decayed: set[Value] = set()
    found: set[Value] = set()
    for node in nodes:
        if node.name not in _ARITHMETIC or varying.isdisjoint(node.inputs):
            continue
        (result,) = node.outputs
        if not jnp.issubdtype(result.aval.dtype, jnp.floating):
            continue
        if node.name in _BINARY_ARITHMETIC and varying.issuperset(node.inputs):
            found.add(result)
        elif node.name == "mul" and all(v in stored or _is_fraction(v) for v in node.inputs):
            decayed.add(result)
        elif node.name in ("add", "sub") and not decayed.isdisjoint(node.inputs):
            found.add(result)
        varying.add(result)
    return found


def _is_fraction(value: Value) -> bool:
    """A constant that is neither 0 nor 1 in its own type, and is too large to be flushed to 0."""
    return value.literal and 2**-14 < float(np.asarray(value.constant, value.aval.dtype)) < 1


def is_retyping(node: Node) -> bool:
    """Whether the node only changes a weak type, which XLA does not have."""
    return node.name == "convert_element_type" and len({v.aval.dtype for v in node.values}) == 1


def is_fill(node: Node) -> bool:
    """Whether the node spreads one scalar over an array."""
    return node.name == "broadcast_in_dim" and not node.inputs[0].shape


def is_elementwise(node: Node) -> bool:
    """Whether each element of the result needs only scalars and the same element of others."""
    if not (node.name in ELEMENTWISE or is_fill(node)):
        return False
    shape = node.outputs[0].shape
    return all(_has_host_type(v) and v.shape in ((), shape) for v in node.values)


def is_array_elementwise(node: Node) -> bool:
    """Elementwise work on an array. Scalar work is too small to be worth a trip."""
    return is_elementwise(node) and bool(node.outputs[0].shape) and node.outputs[0].size > 0


def is_rowwise(node: Node) -> bool:
    return node.eqn.primitive is rowwise_p and bool(node.outputs[0].shape)


def can_be_cut(node: Node) -> bool:
    """Whether it can run on pieces of its arrays."""
    return is_array_elementwise(node) or is_rowwise(node)


def is_total(node: Node) -> bool:
    """Whether it reduces a whole array to a scalar, which can be done a piece at a time."""
    is_reduction = node.name in REDUCTIONS and bool(node.inputs[0].shape)
    return is_reduction and not node.outputs[0].shape


def is_view(node: Node) -> bool:
    """Whether it gives the same numbers in another shape, order or type."""
    return node.name in _VIEWS and len(node.inputs) == 1


def is_cheap(node: Node) -> bool:
    """A fill or a widening cast, which is better done again than stored or sent."""
    if is_rowwise(node):
        return node.eqn.params["widens"]
    if not is_array_elementwise(node):
        return False
    if node.name in ("convert_element_type", "pvary"):
        return node.outputs[0].itemsize >= node.inputs[0].itemsize
    return is_fill(node)


def obstacle_to_host(node: Node, *, may_be_sharded: bool) -> str | None:
    """The primitive that keeps a control-flow node out of a host region, if there is one."""
    if not node.bodies:
        whole = node.name in _WHOLE_ARRAY and all(map(_has_host_type, node.values))
        return None if is_elementwise(node) or (whole and not may_be_sharded) else node.name
    if not all(_has_host_type(v) and v.size for v in node.values):
        return node.name
    if node.name == "scan" and may_be_sharded:
        # An array that has another shape inside is sliced or stacked, which mixes its shards.
        (body,) = node.bodies
        pairs = zip(node.values, body.inputs + body.outputs, strict=True)
        if any(outer.shape != inner.shape for outer, inner in pairs):
            return "scan along an axis"
    for body in node.bodies:
        for inner in body.nodes:
            if obstacle := obstacle_to_host(inner, may_be_sharded=may_be_sharded):
                return obstacle
    return None


def is_complex(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.complexfloating)


def _has_host_type(value: Value) -> bool:
    return _is_host_type(getattr(value.aval, "dtype", None))


@functools.cache
def _is_host_type(dtype: np.dtype | None) -> bool:
    if dtype is None or jnp.issubdtype(dtype, jax.dtypes.extended):
        return False
    # The TPU compiler fails on some host code with complex numbers.
    return dtype != jax.dtypes.float0 and not jnp.issubdtype(dtype, jnp.complexfloating)
