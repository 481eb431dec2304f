"""Lets layers of different kinds share one stack, and so one `scan`, whose savings then hold.

Each leaf of the stack is as large as the largest weight of its name. A kind reads its own corner of
it, and the rest is zero and has no gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from offload_opt.llm.models.aliases import PyTree, Shapes, Weights
from offload_opt.llm.models.parts import DOWN, UP

_Part = TypeVar("_Part")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Choice(Generic[_Part]):
    """The kinds of one part, such as the mixer, that some layers have."""

    kinds: tuple[_Part, ...] = dataclasses.field(metadata={"static": True})
    number: np.ndarray | jax.Array | None = None
    """Of each layer's kind, or within the scan of one layer's. None if there is only one kind."""

    @classmethod
    def among(cls, each_layers: Sequence[_Part]) -> Self:
        kinds = tuple(dict.fromkeys(each_layers))
        # Not in JAX, whose backend must not start when a model is only counted.
        numbers = np.array([kinds.index(part) for part in each_layers], np.int32)
        return cls(kinds, numbers if len(kinds) > 1 else None)

    @property
    def only(self) -> _Part:
        (kind,) = self.kinds
        return kind

    def switch(self, fn: Callable[[_Part], PyTree]) -> PyTree:
        """`fn` of this layer's kind."""
        if self.number is None:
            return fn(self.only)
        return jax.lax.switch(self.number, [functools.partial(fn, kind) for kind in self.kinds])


def corners(shapes: Shapes, weights: Weights) -> Weights:
    """With the weights that `shapes` names, and their adapters, cut to those shapes."""
    own = dict(weights)
    for name, shape in shapes.items():
        corner = tuple(map(slice, shape))
        own[name] = weights[name][corner]
        if name + DOWN in weights:
            own[name + DOWN] = weights[name + DOWN][corner[0]]
            own[name + UP] = weights[name + UP][:, corner[1]]
    return own


def widened(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """With zeros for the rows of `matrix` that only another kind uses."""
    spare = len(matrix) - x.shape[-1]
    return jnp.pad(x, ((0, 0), (0, 0), (0, spare))) if spare else x


def zeros_from(fn: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """For a kind that skips `fn`, since every branch of a switch must return the same shapes."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fn, *arguments))
