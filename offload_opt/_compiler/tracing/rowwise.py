"""One node for a function that treats each row of its operands alone.

Its arrays share every axis but the last, so it runs on layers and pieces as elementwise work does.
It runs on the device.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from offload_opt._compat import Array, Type

rowwise_p = Primitive("offload_rowwise")


def call(
    fn: Callable[..., Array], *operands: Array, widens: bool = False, **options: object
) -> Array:
    """`fn(*operands, **options)`. If it `widens` them, it is better done again than stored."""
    return rowwise_p.bind(*operands, fn=fn, options=tuple(options.items()), widens=widens)


def _run(*operands: Array, fn: Callable[..., Array], options: tuple, widens: bool) -> Array:
    return fn(*operands, **dict(options))


def _type(*types: Type, **params: object) -> Type:
    return jax.make_jaxpr(lambda *xs: _run(*xs, **params))(*types).out_avals[0]  # pyright: ignore


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: object) -> object:
    return jax.vmap(lambda *xs: _run(*xs, **params), tuple(axes))(*operands), 0  # pyright: ignore


rowwise_p.def_impl(_run)
rowwise_p.def_abstract_eval(_type)
mlir.register_lowering(rowwise_p, mlir.lower_fun(_run, multiple_results=False))
batching.primitive_batchers[rowwise_p] = _batch
