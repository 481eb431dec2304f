"""What a loss returns: a check of it, and one result from those of several micro-batches."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from offload_opt._compiler.ir.graph import derived
from offload_opt._compiler.tracing import trace
from offload_opt._flat import PyTree, label
from offload_opt._trainer.task import AnyMesh, Leaf, Outcome, Task

RowAxes = tuple[int | None, ...]
"""For each leaf of the auxiliary outputs, the axis that has the batch's rows, if any."""


def checked_aux(task: Task, mesh: AnyMesh) -> PyTree:
    """The abstract auxiliary outputs of a micro-batch. Raises if the loss would train nothing."""
    params, given = task.traceable(mesh)
    closed, outcome = jax.make_jaxpr(task.outcome, return_shape=True)(params, given)
    graph = trace.graph_of(closed)  # pyright: ignore[reportArgumentType]
    weights = graph.inputs[: len(jax.tree.leaves(params))]
    if graph.outputs[0] not in derived(graph.nodes, weights):
        raise ValueError(
            "The loss does not depend on its first argument, so nothing would be trained. Compute "
            "it from the weights that it is given, and not from a model that it closes over."
        )
    return outcome.aux


def row_axes(task: Task, aux: PyTree, mesh: AnyMesh) -> RowAxes:
    """Those that grow with the batch. Size alone cannot tell four rows from four layers."""
    leaves = jax.tree.leaves_with_path(aux)
    rows = next(x.shape[0] for x in jax.tree.leaves(task.batch) if x.shape)
    if not any(size % rows == 0 for _, x in leaves for size in x.shape):
        return (None,) * len(leaves)
    larger = dataclasses.replace(task, batch=jax.tree.map(_with_twice_the_rows, task.batch))
    try:
        grown = jax.tree.leaves(jax.eval_shape(larger.outcome, *larger.traceable(mesh)).aux)
    except (AssertionError, TypeError, ValueError) as error:
        raise ValueError(
            f"The loss takes only {rows} rows, so there is no telling which of its auxiliary "
            "outputs have a value for each row. Let it take any number, or return only scalars."
        ) from error
    pairs = zip(leaves, grown, strict=True)
    return tuple(_doubled_axis(label("aux", at), x.shape, y.shape) for (at, x), y in pairs)


def _with_twice_the_rows(x: Leaf) -> Leaf:
    return dataclasses.replace(x, shape=(2 * x.shape[0], *x.shape[1:])) if x.shape else x


def _doubled_axis(name: str, shape: tuple[int, ...], grown: tuple[int, ...]) -> int | None:
    if grown == shape:
        return None
    for axis, size in enumerate(shape):
        if grown == (*shape[:axis], 2 * size, *shape[axis + 1 :]):
            return axis
    raise ValueError(
        f"{name} cannot be put together from micro-batches: twice the rows take its shape from "
        f"{shape} to {grown}. Return a mean, or an array that has the rows along one axis."
    )


def combined(outcomes: Sequence[Outcome], axes: RowAxes, *, stacked: bool) -> tuple[PyTree, PyTree]:
    """The loss and the auxiliary outputs of a whole batch. Rows are joined, and the rest averaged.

    If they are `stacked`, each outcome's `aux` has several micro-batches along a first axis.
    """
    if len(outcomes) == 1 and not (stacked and axes):
        return outcomes[0].loss, outcomes[0].aux
    return _combined([x.loss for x in outcomes], [x.aux for x in outcomes], axes, stacked)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _combined(
    losses: list[jax.Array], trees: list[PyTree], axes: RowAxes, stacked: bool
) -> tuple[jax.Array, PyTree]:
    def one(axis: int | None, *of_each_call: jax.Array) -> jax.Array:
        parts = [part for x in of_each_call for part in (jnp.unstack(x) if stacked else [x])]
        return jnp.stack(parts).mean(0) if axis is None else jnp.concatenate(parts, axis)

    leaves = map(one, axes, *map(jax.tree.leaves, trees))
    return jnp.stack(losses).mean(), jax.tree.structure(trees[0]).unflatten(leaves)
