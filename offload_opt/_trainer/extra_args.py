"""Optax's extra arguments to `update`: the loss's value, and the loss as a function."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from offload_opt._flat import PyTree

Names = tuple[str, ...]
_CONVENTIONS: tuple[Names, ...] = (
    (),
    ("value",),  # For step sizes that follow the loss, as on a plateau.
    ("obj_fn",),  # For estimates of curvature.
    ("value", "grad", "value_fn"),  # For line searches.
)


def needed_by(optimizer: optax.GradientTransformation, params: PyTree) -> Names:
    """The fewest with which its update can be traced. A chain's signature does not tell.

    If nothing helps, that is none, and the step then raises the optimizer's own error.
    """
    shapes = stand_ins(params)
    for names in _CONVENTIONS:
        with contextlib.suppress(TypeError, ValueError):
            jax.eval_shape(functools.partial(first_updates, optimizer, names), shapes, shapes)
            return names
    return ()


def calls_the_loss(names: Names) -> bool:
    return "value_fn" in names or "obj_fn" in names


def keywords(
    names: Names, value: jax.Array, grads: PyTree, loss: Callable[[PyTree], jax.Array]
) -> dict[str, Any]:
    offered = {"value": value, "grad": grads, "value_fn": loss, "obj_fn": loss}
    return {name: offered[name] for name in names}


def stand_ins(params: PyTree) -> PyTree:
    """Abstract weights as an optimizer sees them through master weights."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, jnp.promote_types(x.dtype, jnp.float32)), params
    )


def first_updates(
    optimizer: optax.GradientTransformation, names: Names, grads: PyTree, params: PyTree
) -> PyTree:
    """For tracing an optimizer by itself. The norm of the weights stands in for a loss."""
    extra = keywords(names, optax.tree.norm(params), grads, optax.tree.norm)
    return optimizer.update(grads, optimizer.init(params), params, **extra)[0]
