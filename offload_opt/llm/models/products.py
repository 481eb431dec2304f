"""A weight made ready for a loop of matmuls, which sum its gradient in float32, and may use FP8.

In FP8, each operand is divided by one power of two, chosen from its current largest value. Weights
and activations then take the format E4M3, and gradients the wider range of E5M2. The products are
summed in float32, and the result has the type of the activations.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

_VALUES, _GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
_SMALLEST_EXPONENT = -60
"""Of a scale. The product of two is then still a normal float."""
_FULL_SUMS = lax.Precision.HIGHEST
"""Without it, cuBLASLt sums products of FP8 in fewer bits than float32 has."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """It stands where the weight would, in `x @ matrix`."""

    values: jax.Array
    total: jax.Array
    """Takes the gradient, in float32. Nothing reads its values, so they are never made."""
    scale: jax.Array | None = None
    transposed: jax.Array | None = None
    """Only in FP8, where each operand of a matmul must have the summed axis last."""

    @classmethod
    def of(cls, weight: jax.Array, *, fp8: bool) -> Self:
        values, total = lax.stop_gradient(weight), weight.astype(jnp.float32)
        if not fp8:
            return cls(values, total)
        values, scale = _quantized(values, _VALUES)
        # Without the barrier XLA would undo the transposition here, and redo it for each matmul.
        return cls(values, total, scale, lax.optimization_barrier(values.T))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, corner: tuple[slice, slice]) -> Self:
        transposed = None if self.transposed is None else self.transposed[corner[::-1]]
        return type(self)(self.values[corner], self.total[corner], self.scale, transposed)

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return _product(x.reshape(-1, x.shape[-1]), self).reshape(*x.shape[:-1], -1)


def _quantized(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The values, and their scale. A power of two adds no rounding of its own.

    An infinity stays one or becomes a NaN, so an overflow is not hidden from the optimizer.
    """
    largest = jnp.abs(x).max().astype(jnp.float32)
    _, exponent = jnp.frexp(largest / float(jnp.finfo(dtype).max))
    scale = lax.bitcast_convert_type((exponent.clip(_SMALLEST_EXPONENT) + 127) << 23, jnp.float32)
    return (x.astype(jnp.float32) / scale).astype(dtype), scale


def _by_rows(a: jax.Array, b: jax.Array, scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`scale * a @ b.T`, for operands in FP8."""
    product = lax.dot_general(a, b, (((1,), (1,)), ((), ())), _FULL_SUMS, dtype)
    return product * scale.astype(dtype)


@jax.custom_vjp
def _product(x: jax.Array, matrix: Matrix) -> jax.Array:
    return _forward(x, matrix)[0]


_Saved = tuple[jax.Array, jax.Array | None, jax.Array, jax.Array | None]
"""The activations and their scale, and then the weight and its scale."""


def _forward(x: jax.Array, matrix: Matrix) -> tuple[jax.Array, _Saved]:
    if matrix.scale is None or matrix.transposed is None:
        return (x @ matrix.values).astype(x.dtype), (x, None, matrix.values, None)
    values, scale = _quantized(x, _VALUES)
    product = _by_rows(values, matrix.transposed, scale * matrix.scale, x.dtype)
    return product, (values, scale, matrix.values, matrix.scale)


def _backward(saved: _Saved, gradient: jax.Array) -> tuple[jax.Array, Matrix]:
    x, x_scale, weight, weight_scale = saved
    if x_scale is None or weight_scale is None:
        of_x = (gradient @ weight.T).astype(x.dtype)
        of_weight = jnp.matmul(x.T, gradient, preferred_element_type=jnp.float32)
    else:
        values, scale = _quantized(gradient, _GRADIENTS)
        of_x = _by_rows(values, weight, scale * weight_scale, gradient.dtype)
        # In this form XLA gives cuBLASLt the scales, so the matmul can add straight to the sum.
        left, right = x.T.astype(jnp.float32) * x_scale, values.T.astype(jnp.float32) * scale
        of_weight = lax.dot_general(left, right, (((1,), (1,)), ((), ())), _FULL_SUMS)
    return of_x, Matrix(None, of_weight)  # pyright: ignore[reportArgumentType]


_product.defvjp(_forward, _backward)
