"""Takes a model apart into arrays, and puts it together again. It may be NNX's, or any pytree."""

import dataclasses
import operator
import sys
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from offload_opt._flat import PyTree, is_array

_SET_BY_EVAL = ("deterministic", "use_running_average")


class Skeleton(Protocol):
    """All of a model but its arrays. Those are its `weights`, and a list of the `rest`."""

    def join(self, weights: PyTree, rest: list[Any]) -> Any: ...

    def rest_of(self, model: Any) -> list[Any]:
        """After a call that may have changed it, such as batch statistics and random streams."""
        ...


def split(model: Any) -> tuple[Skeleton, PyTree, list[Any]]:
    # A model that is NNX's has imported it, and the core does not depend on Flax.
    nnx = sys.modules.get("flax.nnx")
    if nnx and any(isinstance(x, nnx.Module) for x in _objects(model, nnx.Module)):
        graph, weights, others = nnx.split(model, nnx.Param, ...)
        rest, structure = jax.tree.flatten(nnx.as_pure(others))
        return _Nnx(graph, structure), nnx.as_pure(weights), rest
    leaves, structure = jax.tree.flatten(model)
    weights = structure.unflatten(x if _is_weight(x) else None for x in leaves)
    others = {at: x for at, x in enumerate(leaves) if not is_array(x)}
    skeleton = _Tree(structure, tuple(map(_is_weight, leaves)), others)
    return skeleton, weights, skeleton.rest_of(model)


def require_still(skeleton: Skeleton, frozen: Any, rest: list[Any]) -> None:
    """After a call of a frozen model, whose `rest` is not kept: it would reuse one dropout mask."""
    if not isinstance(skeleton, _Nnx):
        return
    from flax import nnx

    # New arrays alone do not tell, since `nnx.scan` also renews those that it leaves as they were.
    modes = (getattr(x, name, None) for _, x in nnx.iter_graph(frozen) for name in _SET_BY_EVAL)
    is_training = any(mode is False for mode in modes)
    if is_training and not all(map(operator.is_, split(frozen)[2], rest)):
        raise ValueError(
            "The frozen model changes its own state, as Dropout and BatchNorm do in training mode, "
            "and such a change is not kept. Call its eval() before you pass it."
        )


class Mirror:
    """Keeps the user's model in step with a trainer. Only an NNX model can change in place."""

    def __init__(self, skeleton: Skeleton, model: Any) -> None:
        self.skeleton = skeleton
        self._model = model if isinstance(skeleton, _Nnx) else None
        self._shown: list[Any] | None = None
        """The weights that it was last given."""

    @property
    def is_mutable(self) -> bool:
        return self._model is not None

    def show(self, weights: PyTree, rest: list[Any]) -> Any:
        """The model with these arrays. If it is mutable, that is the user's own object."""
        if not isinstance(self.skeleton, _Nnx):
            return self.skeleton.join(weights, rest)
        from flax import nnx

        nnx.update(self._model, weights, self.skeleton.rest_structure.unflatten(rest))
        self._shown = jax.tree.leaves(weights)
        return self._model

    def as_it_is_now(self) -> Skeleton | None:
        """Its skeleton, if the user has changed that, as `eval()` does. Edited weights raise."""
        if self._model is None or self._shown is None:
            return None
        skeleton, weights, _ = split(self._model)
        leaves = jax.tree.leaves(weights)
        if len(leaves) != len(self._shown) or not all(map(operator.is_, leaves, self._shown)):
            raise ValueError(
                "The model's weights were edited, and the Trainer has its own. Edit them after "
                "reading trainer.params, and then call trainer.load(model) to start a new run from "
                "them, or load(model, state=trainer.state, steps=trainer.steps) to go on with this."
            )
        return None if skeleton == self.skeleton else skeleton


def _objects(tree: PyTree, kind: type) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))


def _is_weight(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


@dataclasses.dataclass(frozen=True)
class _Tree:
    """Its weights have None for every other leaf, as Equinox's `filter` gives them."""

    structure: Any
    is_weight: tuple[bool, ...]
    others: dict[int, object]
    """The leaves that are no arrays, by position."""

    def join(self, weights: PyTree, rest: list[Any]) -> PyTree:
        arrays = {True: iter(jax.tree.leaves(weights)), False: iter(rest)}
        return self.structure.unflatten(
            self.others[at] if at in self.others else next(arrays[is_weight])
            for at, is_weight in enumerate(self.is_weight)
        )

    def rest_of(self, model: PyTree) -> list[Any]:
        return [x for x in jax.tree.leaves(model) if is_array(x) and not _is_weight(x)]


@dataclasses.dataclass(frozen=True)
class _Nnx:
    graph: Any
    rest_structure: Any

    def join(self, weights: PyTree, rest: list[Any]) -> Any:
        from flax import nnx

        return nnx.merge(self.graph, weights, self.rest_structure.unflatten(rest), copy=True)

    def rest_of(self, model: Any) -> list[Any]:
        rest = split(model)[2]
        if len(rest) != self.rest_structure.num_leaves:
            raise ValueError(
                "The loss adds variables to the model, as sow does. Remove them with nnx.pop, and "
                "return them with has_aux=True."
            )
        return rest
