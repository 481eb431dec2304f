"""The programs of one training step, for a strategy and a route."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt import _compat
from offload_opt._backends.record import Backend
from offload_opt._compat import DEVICE_KIND, HOST_KIND
from offload_opt._compiler.ir.graph import ancestors
from offload_opt._compiler.tracing import trace
from offload_opt._flat import PyTree
from offload_opt._hardware.need import Need
from offload_opt._jit.jitted import Jitted, jit
from offload_opt._optimizer.pending import Pending
from offload_opt._optimizer.summing import sum_gradients
from offload_opt._optimizer.transform import OffloadedTransformation, engine_of
from offload_opt._state import capacity, known
from offload_opt._state.transfers import abstract_state, to_device, to_host
from offload_opt._training.choices import Choice
from offload_opt._training.routes import Route, Work
from offload_opt._update_first import Halves


@dataclasses.dataclass(frozen=True)
class Task:
    """What is trained. Its arrays are abstract, and each has a `NamedSharding`."""

    loss: Callable[..., PyTree]
    """`loss(params, *batch)`. The losses of a step's micro-batches add up to the step's."""
    tx: OffloadedTransformation
    """A strategy overrides some of its options."""
    params: PyTree
    batch: tuple[PyTree, ...]
    """One micro-batch. Each array with an axis has the rows along its first."""
    micro_batches: int = 1
    in_pieces: bool = False
    """As for `Work`."""
    frozen: PyTree = None
    """Weights that are read and not trained. The loss then takes them before the batch."""
    logs_norm: bool = False

    def work(self, backend: Backend) -> Work:
        waits = backend.rewrites_steps and _update_waits(engine_of(self.tx).inner, self.params)
        return Work(backend.rewrites_steps, self.micro_batches, self.in_pieces, waits)


def _update_waits(optimizer: optax.GradientTransformation, params: PyTree) -> bool:
    """Whether one weight's update reads the gradient of every other, as under clipping."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)

    def updates(grads: PyTree, params: PyTree) -> PyTree:
        return optimizer.update(grads, optimizer.init(params), params)[0]

    graph = trace.graph_of(jax.make_jaxpr(updates)(shapes, shapes))  # pyright: ignore[reportArgumentType]
    grads = set(graph.inputs[: len(jax.tree.leaves(shapes))])
    largest = max(graph.outputs, key=lambda value: value.size)
    read = {value for node in ancestors(graph.nodes, [largest]) for value in node.inputs}
    return len(grads & read) > 1


class Logged(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array | None
    """Before any clipping. None unless the task asks for it."""


class Step:
    """Pure functions, and their abstract arguments. Nothing here allocates."""

    def __init__(self, task: Task, choice: Choice, route: Route) -> None:
        self.task, self.route = task, route
        self.tx = choice.applied_to(task.tx)
        self.params, self.frozen = task.params, task.frozen
        if choice.weights and task.frozen is None:
            self.params = to_host(task.params)
        elif choice.weights:  # What is trained beside frozen weights is small.
            self.frozen = to_host(task.frozen)
        self.summing = sum_gradients(select=choice.mode is not None)

    def _differentiate(self, params: PyTree, batch: tuple) -> tuple[jax.Array, PyTree]:
        if self.frozen is not None:
            batch = to_device(batch[0]), *batch[1:]
        with jax.named_scope("gradients"):
            return jax.value_and_grad(self.task.loss)(to_device(params), *batch)

    def _logged(self, loss: jax.Array, grads: PyTree) -> Logged:
        if not self.task.logs_norm:
            return Logged(loss, None)
        return Logged(loss, optax.tree.norm(optax.tree.cast(grads, jnp.float32)))

    def gradient(self, params: PyTree, *batch: PyTree) -> tuple[Logged, PyTree]:
        loss, grads = self._differentiate(params, batch)
        return self._logged(loss, grads), grads

    def earlier(self, total: PyTree, params: PyTree, batch: tuple, first: jax.Array) -> PyTree:
        """A summed micro-batch before the last."""
        loss, grads = self._differentiate(params, batch)
        return self.summing.update(grads, total, first=first)[1], loss

    def last(self, params: PyTree, state: PyTree, total: PyTree, batch: tuple) -> PyTree:
        """The last summed micro-batch and the update. With no `total`, that is the whole step."""
        loss, grads = self._differentiate(params, batch)
        with jax.named_scope("optimizer"):
            if total is not None:
                grads, total = self.summing.update(grads, total, last=True)
            return *self.tx.apply(grads, state, params), total, self._logged(loss, grads)

    def main(self, params: PyTree, state: PyTree, carried: PyTree, batch: tuple) -> PyTree:
        """The program that needs the most memory. It takes `arguments`."""
        if self.route.update_first:
            return Halves(self.gradient, self.tx).step(params, state, carried, (), batch)
        return self.last(params, state, carried, batch)

    def jitted(self) -> Jitted:
        return jit(self.main, donate_argnums=(0, 1, 2), activations=self.route.activations)

    def arguments(self) -> tuple[PyTree, PyTree, PyTree, tuple]:
        """Abstract. The third is the waiting gradients, or the sum over micro-batches, or None."""
        state, carried = abstract_state(self.tx, self.params), None
        if self.route.update_first:
            carried = self._waiting_gradients(state)
        elif self.route.summed > 1:
            carried = abstract_state(self.summing, self.params)
        together = self.task.micro_batches // self.route.summed

        def joined(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return x.update(shape=(together * x.shape[0], *x.shape[1:])) if x.shape else x

        batch = jax.tree.map(joined, self.task.batch)
        return self.params, state, carried, batch if self.frozen is None else (self.frozen, *batch)

    def itemized(self, need: Need, carried: PyTree) -> Need:
        """Names the parts of a `need` that knows only the host's arguments and its temporaries."""
        temporaries, passed_on, parked = need.gradients, 0, 0
        if self.route.update_first:
            passed_on = bytes_in(carried, HOST_KIND)
        elif engine_of(self.tx).options.gradients == "host":
            waits = _update_waits(engine_of(self.tx).inner, self.params)
            parked = bytes_in(to_host(self.params), HOST_KIND) if waits else 0
        activations = max(temporaries - parked, 0) if self.route.activations == "host" else 0
        return dataclasses.replace(
            need,
            state=need.state - passed_on,
            gradients=passed_on + temporaries - activations,
            activations=activations,
        )

    def staged_between_steps(
        self, state: PyTree, carried: PyTree, backend: Backend
    ) -> tuple[int, ...]:
        """The arrays that `init` stages, or the update that a checkpoint or an evaluation forces.

        That update has no scan to run in, so it stages whole stacks of gradients and new weights.
        """
        if not (backend.pool() and bytes_in(state, HOST_KIND)):
            return ()
        engine = engine_of(self.tx)
        if engine.options.strategy().mode == "stream" or not self.route.update_first:
            return (engine.init_staging(self.params, state),)
        crossing = (x for x in jax.tree.leaves((self.params, carried)) if not known.is_on_host(x))
        return tuple(map(capacity.shard_bytes, crossing))

    def _waiting_gradients(self, state: PyTree) -> PyTree:
        # Their types do not depend on the loss, so the weights stand in for its gradients.
        halves = Halves(lambda params: (jnp.zeros(()), params), self.tx)
        jaxpr, waiting = jax.make_jaxpr(
            lambda params, state: halves.differentiate(params, state, ())[0], return_shape=True
        )(self.params, state)
        shardings = [x.sharding for x in jax.tree.leaves(self.params)]
        if isinstance(waiting, Pending):
            replicated = NamedSharding(shardings[0].mesh, PartitionSpec())
            shardings += [replicated] * len(waiting.reductions)
        types = cast(Sequence[_compat.Type], jaxpr.out_avals)
        arrays = []
        for aval, sharding in zip(types, shardings, strict=True):
            kind = HOST_KIND if aval.memory_space == _compat.HOST else DEVICE_KIND
            arrays.append(_compat.typed_struct(aval, sharding.with_memory_kind(kind)))
        return jax.tree.structure(waiting).unflatten(arrays)


def bytes_in(tree: PyTree, kind: str) -> int:
    """What one device has of these abstract arrays, in the memory of this kind."""
    leaves = (x for x in jax.tree.leaves(tree) if x.sharding.memory_kind == kind)
    return sum(map(capacity.shard_bytes, leaves))
