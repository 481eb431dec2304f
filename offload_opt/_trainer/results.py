"""What a loss returns: a check of it, and one result from those of several micro-batches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from offload_opt._compiler.ir.graph import derived
from offload_opt._compiler.tracing import trace
from offload_opt._flat import PyTree, label
from offload_opt._trainer.task import AnyMesh, Leaf, Outcome, Task

Shape = tuple[int, ...]


class RowAxis(NamedTuple):
    """Where an output has its rows. It holds no sizes, since a later batch may have others."""

    axis: int
    ndim: int
    """With several rows. A loss may squeeze a single one away."""

    def joined(self, parts: Sequence[jax.Array]) -> jax.Array:
        is_squeezed = parts[0].ndim < self.ndim
        return jnp.stack(parts, self.axis) if is_squeezed else jnp.concatenate(parts, self.axis)


RowAxes = tuple[RowAxis | None, ...]
"""For each leaf of the auxiliary outputs. None if it has no rows."""


def require_trainable(task: Task, mesh: AnyMesh) -> None:
    params, given = task.traceable(mesh)
    graph = trace.graph_of(jax.make_jaxpr(task.outcome)(params, given))  # pyright: ignore[reportArgumentType]
    weights = graph.inputs[: len(jax.tree.leaves(params))]
    has_effects = any(node.eqn.effects for node in graph.nodes)  # A `Ref` hides what flows where.
    if not has_effects and graph.outputs[0] not in derived(graph.nodes, weights):
        raise ValueError(
            "The loss does not depend on its first argument, so nothing would be trained. Compute "
            "it from the weights that it is given, and not from a model that it closes over."
        )


def row_axes(task: Task, mesh: AnyMesh) -> RowAxes:
    """The rows are what grows with the batch. Size alone cannot tell four rows from four layers."""
    if not task.has_aux:
        return ()
    aux = _abstract_aux(task, mesh, times=1)
    names = [label("aux", at) for at, _ in jax.tree.leaves_with_path(aux)]
    shapes, no_rows = _shapes(aux), (None,) * len(names)
    rows = next(x.shape[0] for x in jax.tree.leaves(task.batch) if x.shape)
    may_be_squeezed = rows == 1 and bool(shapes)
    if not (may_be_squeezed or any(size % rows == 0 for shape in shapes for size in shape)):
        return no_rows
    try:
        small = _shapes(_abstract_aux(task, mesh, times=2)) if may_be_squeezed else shapes
        large = _shapes(_abstract_aux(task, mesh, times=4 if may_be_squeezed else 2))
    except (AssertionError, TypeError, ValueError) as error:
        if not any(shapes):
            return no_rows
        raise ValueError(
            f"The loss takes only {rows} rows, so there is no telling which of its auxiliary "
            "outputs have a value for each row. Let it take any number, or return only scalars."
        ) from error
    return tuple(map(_row_axis, names, small, large))


def _abstract_aux(task: Task, mesh: AnyMesh, *, times: int) -> PyTree:
    def longer(x: Leaf) -> Leaf:
        return dataclasses.replace(x, shape=(times * x.shape[0], *x.shape[1:])) if x.shape else x

    task = dataclasses.replace(task, batch=jax.tree.map(longer, task.batch))
    return jax.eval_shape(task.outcome, *task.traceable(mesh)).aux


def _shapes(aux: PyTree) -> list[Shape]:
    return [x.shape for x in jax.tree.leaves(aux)]


def _row_axis(name: str, shape: Shape, doubled: Shape) -> RowAxis | None:
    if doubled == shape:
        return None
    for axis, size in enumerate(shape):
        if doubled == (*shape[:axis], 2 * size, *shape[axis + 1 :]):
            return RowAxis(axis, len(shape))
    raise ValueError(
        f"{name} cannot be put together from micro-batches: twice the rows take its shape from "
        f"{shape} to {doubled}. Return a mean, or an array that has the rows along one axis."
    )


def combined(
    outcomes: Sequence[Outcome], axes: RowAxes, *, stacked: bool
) -> tuple[jax.Array, PyTree]:
    """The loss and the auxiliary outputs of a whole batch.

    If they are `stacked`, each outcome's `aux` has several micro-batches along a first axis.
    """
    if len(outcomes) == 1 and not (stacked and axes):
        return outcomes[0].loss, outcomes[0].aux
    return _combined([x.loss for x in outcomes], [x.aux for x in outcomes], axes, stacked)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _combined(
    losses: list[jax.Array], trees: list[PyTree], axes: RowAxes, stacked: bool
) -> tuple[jax.Array, PyTree]:
    def leaf(rows: RowAxis | None, *of_each_call: jax.Array) -> jax.Array:
        parts = [part for x in of_each_call for part in (x if stacked else [x])]
        if rows is not None:
            return rows.joined(parts)
        if jnp.issubdtype(parts[-1].dtype, jax.dtypes.prng_key):  # Keys have no mean.
            return parts[-1]
        return jnp.stack(parts).mean(0)

    leaves = map(leaf, axes, *map(jax.tree.leaves, trees))
    return jnp.stack(losses).mean(), jax.tree.structure(trees[0]).unflatten(leaves)
