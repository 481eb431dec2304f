"""The programs of one training step, for a placement. Nothing here allocates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt import _compat
from offload_opt._compat import DEVICE_KIND, HOST_KIND
from offload_opt._flat import PyTree
from offload_opt._jit.jitted import Jitted, jit
from offload_opt._optimizer.engine import Engine
from offload_opt._optimizer.pending import Pending
from offload_opt._optimizer.summing import sum_gradients
from offload_opt._optimizer.transform import OffloadedTransformation
from offload_opt._state.transfers import abstract_state, to_device
from offload_opt._trainer import extra_args, weights
from offload_opt._trainer.batches import Division
from offload_opt._trainer.layerwise import Layerwise
from offload_opt._trainer.placement import Placement
from offload_opt._trainer.task import AnyMesh, Given, Leaf, Outcome, Task
from offload_opt._update_first import Halves


class Step:
    """Pure functions, and their abstract arguments."""

    def __init__(self, task: Task, placement: Placement, mesh: AnyMesh) -> None:
        if task.accumulate % placement.summed:
            raise ValueError(
                f"This placement sums {placement.summed} parts of a step, which "
                f"accumulate={task.accumulate} is no multiple of. Plan with the same accumulate."
            )
        if placement.update_first and task.extra_args:
            raise ValueError(
                "This optimizer reads the loss, so its update cannot wait for the next step. Use a "
                "placement without update_first."
            )
        self.task, self.mesh = task, mesh
        self.params, self.frozen = jax.tree.map(
            lambda x: x.as_weight(mesh), (task.params, task.frozen)
        )
        self.rest = [x.as_a_whole(mesh) for x in task.rest]
        kept = 0
        if placement.weights == "host":
            self.params, self.frozen, kept = weights.on_the_host(
                self.params, self.frozen, placement.weights_on_device
            )
        self.placement = dataclasses.replace(placement.given(task.options), weights_on_device=kept)

        engine = Engine(task.optimizer, self.placement.options(task.options))
        self.tx = OffloadedTransformation(engine.init, engine.update)
        self.summing = sum_gradients(select=placement.offloads)
        each = task.accumulate // placement.summed
        self.goes_layer_by_layer = each > 1 and not task.takes_whole_batch
        self.division = Division(placement.summed, each, self.goes_layer_by_layer)

    def outcome(self, params: PyTree, given: Given) -> Outcome:
        """Of one call, whose arrays must all be on the device. The loss is its micro-batches' mean.

        If it `goes_layer_by_layer`, the auxiliary outputs have those along a first axis.
        """
        if not self.goes_layer_by_layer:
            return self.task.outcome(params, given)
        first = jax.tree.map(lambda x: x[0], given.batch)
        shared, layerwise = traced_by_layer(self.task, params, given._replace(batch=first))
        if jax.tree.leaves(layerwise.results.rest):
            raise ValueError(
                "The loss changes the model's state, so its micro-batches must go one after the "
                f"other. Use a placement with summed={self.task.accumulate}."
            )
        of_each = layerwise(shared, given.batch)
        return of_each._replace(loss=of_each.loss.mean(0))

    def _differentiate(self, params: PyTree, given: Given) -> tuple[Outcome, PyTree]:
        given, calls = given._replace(frozen=to_device(given.frozen)), self.placement.summed

        def share_of_the_loss(params: PyTree) -> tuple[jax.Array, Outcome]:
            outcome = self.outcome(params, given)
            return outcome.loss / calls if calls > 1 else outcome.loss, outcome

        with jax.named_scope("gradients"):
            grads, outcome = jax.grad(share_of_the_loss, has_aux=True)(to_device(params))
        return outcome, grads

    def _with_norm(self, outcome: Outcome, grads: PyTree) -> Outcome:
        if not self.task.logs_norm:
            return outcome
        return outcome._replace(gradient_norm=optax.tree.norm(optax.tree.cast(grads, jnp.float32)))

    def gradient(self, params: PyTree, given: Given) -> tuple[Outcome, PyTree]:
        outcome, grads = self._differentiate(params, given)
        return self._with_norm(outcome, grads), grads

    def summands(self, grads: PyTree, loss: Any) -> PyTree:
        """What is summed over a step's calls. The loss is too, if the optimizer reads it."""
        return (grads, loss) if self.task.extra_args else grads

    def earlier(self, total: PyTree, params: PyTree, given: Given, first: jax.Array) -> PyTree:
        """A summed call before the last."""
        outcome, grads = self._differentiate(params, given)
        _, total = self.summing.update(self.summands(grads, outcome.loss), total, first=first)
        return total, outcome

    def last(self, params: PyTree, state: PyTree, total: PyTree, given: Given) -> PyTree:
        """The last summed call and the update. With no `total`, that is the whole step."""
        outcome, grads = self._differentiate(params, given)
        loss = outcome.loss
        with jax.named_scope("optimizer"):
            if total is not None:  # The next step's first call discards it, so it is not cleared.
                sums: PyTree = self.summing.update(self.summands(grads, loss), total, last=True)[0]
                grads, loss = sums if self.task.extra_args else (sums, loss)
            extra = self._extra_args(loss, grads, given)
            params, state = self.tx.apply(grads, state, params, **extra)
            return params, state, total, self._with_norm(outcome, grads)

    def _extra_args(self, summed_loss: Any, grads: PyTree, given: Given) -> dict[str, Any]:
        if not self.task.extra_args:
            return {}

        def loss_at(params: PyTree) -> jax.Array:
            # A line search moves the master weights, and the model reads them rounded.
            rounded = optax.tree.cast_like(params, self.params)
            fetched = given._replace(frozen=to_device(given.frozen))
            return _widened(self.outcome(rounded, fetched).loss)

        mean = _widened(summed_loss) / self.placement.summed
        return extra_args.keywords(self.task.extra_args, mean, grads, loss_at)

    def main(self, params: PyTree, state: PyTree, carried: PyTree, given: Given) -> PyTree:
        """The program that needs the most memory. It takes `arguments`."""
        if self.task.is_step:
            model = self.task.model.join(params, given.rest)
            return self.task.fn(self.tx, model, state, *given.batch)
        if self.placement.update_first:
            return Halves(self.gradient, self.tx).step(params, state, carried, (), (given,))
        return self.last(params, state, carried, given)

    def jitted(self) -> Jitted:
        return jit(self.main, donate_argnums=(0, 1, 2), activations=self.placement.activations)

    @functools.cached_property
    def state(self) -> PyTree:
        return abstract_state(self.tx, self.params)

    def arguments(self) -> tuple[PyTree, PyTree, PyTree, Given]:
        """Abstract. The third is the waiting gradients, or the sum over calls, or None."""
        carried = None
        if self.placement.update_first:
            carried = self._waiting_gradients()
        elif self.placement.summed > 1:
            loss = Leaf((), jnp.dtype(jnp.float32), PartitionSpec()).as_a_whole(self.mesh)
            carried = abstract_state(self.summing, self.summands(self.params, loss))
        batch = jax.tree.map(lambda x: self.division.abstract(x, self.mesh), self.task.batch)
        return self.params, self.state, carried, Given(self.rest, self.frozen, batch)

    def _waiting_gradients(self) -> PyTree:
        # Their types do not depend on the loss, so the weights stand in for its gradients.
        halves = Halves(lambda params: (jnp.zeros(()), params), self.tx)
        jaxpr, waiting = jax.make_jaxpr(
            lambda params, state: halves.differentiate(params, state, ())[0], return_shape=True
        )(self.params, self.state)
        shardings = [x.sharding for x in jax.tree.leaves(self.params)]
        if isinstance(waiting, Pending):
            shardings += [NamedSharding(self.mesh, PartitionSpec())] * len(waiting.reductions)
        types = cast(Sequence[_compat.Type], jaxpr.out_avals)
        arrays = []
        for aval, sharding in zip(types, shardings, strict=True):
            kind = HOST_KIND if aval.memory_space == _compat.HOST else DEVICE_KIND
            arrays.append(_compat.typed_struct(aval, sharding.with_memory_kind(kind)))
        return jax.tree.structure(waiting).unflatten(arrays)


def _widened(loss: jax.Array) -> jax.Array:
    """An optimizer keeps its last loss in the type of the master weights."""
    return loss.astype(jnp.promote_types(loss.dtype, jnp.float32))


def traced_by_layer(task: Task, params: PyTree, given: Given) -> tuple[PyTree, Layerwise]:
    """What the micro-batches share, and the loss as traced for the one in `given`."""

    def outcome(shared: PyTree, batch: tuple) -> Outcome:
        return task.outcome(shared[0], Given(shared[1], shared[2], batch))

    shared = params, given.rest, given.frozen
    return shared, Layerwise(outcome, shared, given.batch)
