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

Shape = tuple[int, ...]
RowShapes = tuple[Shape | None, ...]
"""For each leaf of the auxiliary outputs, its shape with -1 for the rows. None if it has none."""


def checked_aux(task: Task, mesh: AnyMesh) -> PyTree:
    """The abstract auxiliary outputs of a micro-batch. Raises if the loss would train nothing."""
    params, given = task.traceable(mesh)
    closed, outcome = jax.make_jaxpr(task.outcome, return_shape=True)(params, given)
    graph = trace.graph_of(closed)  # pyright: ignore[reportArgumentType]
    weights = graph.inputs[: len(jax.tree.leaves(params))]
    has_effects = any(node.eqn.effects for node in graph.nodes)  # A `Ref` hides what flows where.
    if not has_effects and graph.outputs[0] not in derived(graph.nodes, weights):
        raise ValueError(
            "The loss does not depend on its first argument, so nothing would be trained. Compute "
            "it from the weights that it is given, and not from a model that it closes over."
        )
    return outcome.aux


def row_shapes(task: Task, aux: PyTree, mesh: AnyMesh) -> RowShapes:
    """The rows are what grows with the batch. Size alone cannot tell four rows from four layers."""
    names = [label("aux", at) for at, _ in jax.tree.leaves_with_path(aux)]
    shapes, no_rows = [x.shape for x in jax.tree.leaves(aux)], (None,) * len(names)
    rows = next(x.shape[0] for x in jax.tree.leaves(task.batch) if x.shape)
    may_be_squeezed = rows == 1 and bool(shapes)
    if not (may_be_squeezed or any(size % rows == 0 for shape in shapes for size in shape)):
        return no_rows
    try:
        small = _aux_shapes(task, mesh, times=2) if may_be_squeezed else shapes
        large = _aux_shapes(task, mesh, times=4 if may_be_squeezed else 2)
    except (AssertionError, TypeError, ValueError) as error:
        if not any(shapes):
            return no_rows
        raise ValueError(
            f"The loss takes only {rows} rows, so there is no telling which of its auxiliary "
            "outputs have a value for each row. Let it take any number, or return only scalars."
        ) from error
    return tuple(map(_with_rows_marked, names, small, large))


def _aux_shapes(task: Task, mesh: AnyMesh, *, times: int) -> list[Shape]:
    def longer(x: Leaf) -> Leaf:
        return dataclasses.replace(x, shape=(times * x.shape[0], *x.shape[1:])) if x.shape else x

    task = dataclasses.replace(task, batch=jax.tree.map(longer, task.batch))
    aux = jax.eval_shape(task.outcome, *task.traceable(mesh)).aux
    return [x.shape for x in jax.tree.leaves(aux)]


def _with_rows_marked(name: str, shape: Shape, doubled: Shape) -> Shape | None:
    if doubled == shape:
        return None
    for axis, size in enumerate(shape):
        before, after = shape[:axis], shape[axis + 1 :]
        if doubled == (*before, 2 * size, *after):
            return (*before, -1, *after)
    raise ValueError(
        f"{name} cannot be put together from micro-batches: twice the rows take its shape from "
        f"{shape} to {doubled}. Return a mean, or an array that has the rows along one axis."
    )


def combined(
    outcomes: Sequence[Outcome], shapes: RowShapes, *, stacked: bool
) -> tuple[jax.Array, PyTree]:
    """The loss and the auxiliary outputs of a whole batch.

    If they are `stacked`, each outcome's `aux` has several micro-batches along a first axis.
    """
    if len(outcomes) == 1 and not (stacked and shapes):
        return outcomes[0].loss, outcomes[0].aux
    return _combined([x.loss for x in outcomes], [x.aux for x in outcomes], shapes, stacked)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _combined(
    losses: list[jax.Array], trees: list[PyTree], shapes: RowShapes, stacked: bool
) -> tuple[jax.Array, PyTree]:
    def leaf(shape: Shape | None, *of_each_call: jax.Array) -> jax.Array:
        parts = [part for x in of_each_call for part in (x if stacked else [x])]
        if shape is not None:
            return jnp.concatenate([x.reshape(shape) for x in parts], shape.index(-1))
        if jnp.issubdtype(parts[-1].dtype, jax.dtypes.prng_key):  # Keys have no mean.
            return parts[-1]
        return jnp.stack(parts).mean(0)

    leaves = map(leaf, shapes, *map(jax.tree.leaves, trees))
    return jnp.stack(losses).mean(), jax.tree.structure(trees[0]).unflatten(leaves)
