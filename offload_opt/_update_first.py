"""`UpdateFirst`: a training loop in which each update hides behind the next forward pass."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offload_opt import _backends
from offload_opt._backends import hints
from offload_opt._compat import Array
from offload_opt._flat import Flat, Path, PyTree
from offload_opt._jit.jitted import jit
from offload_opt._optimizer.engine import Engine
from offload_opt._optimizer.interrupts import uninterrupted
from offload_opt._optimizer.transform import OffloadedTransformation, apply_any, engine_of
from offload_opt._state import checks, known
from offload_opt._state.transfers import to_device

Gradient = Callable[..., tuple[PyTree, PyTree]]
Extra = Callable[..., Mapping[str, object]]


@dataclasses.dataclass(frozen=True)
class Halves:
    """A step in two pure functions, which can run in either order."""

    gradient: Gradient
    tx: optax.GradientTransformation
    extra: Extra | None = None
    parks: bool = True
    """Whether to honour `gradients="host"` between them."""

    @property
    def _parking_engine(self) -> Engine | None:
        """That of `tx`, if the gradients wait on the host between the halves."""
        if not (self.parks and isinstance(self.tx, OffloadedTransformation)):
            return None
        engine = engine_of(self.tx)
        return engine if engine.options.gradients == "host" else None

    def _keywords(self, grads: PyTree, seen: tuple) -> Mapping[str, object]:
        return self.extra(seen[0], to_device(grads), *seen[1]) if self.extra else {}

    def differentiate(
        self, params: PyTree, state: PyTree, batch: tuple, given: PyTree = None
    ) -> tuple[PyTree, PyTree]:
        """What the update will need, and what the user gets.

        `given` are the step's own parameters, whose sharding is known, if `params` are newer.
        """
        results = self.gradient(to_device(params), *batch)
        is_pair = isinstance(results, tuple) and len(results) == 2
        # `jax.grad` with `has_aux` also gives a pair, with the gradients first.
        if not is_pair or _count(results[1]) < _count(results[0]) == _count(params):
            raise TypeError(
                "UpdateFirst needs a function that returns (value, gradients), such as "
                "jax.value_and_grad(loss)."
            )
        value, grads = results[0], _sharded_like(results[1], params if given is None else given)
        if not (engine := self._parking_engine):
            return grads, value
        keywords = self._keywords(grads, (value, batch))
        return engine.set_aside(grads, state, params, **keywords), value

    def update(
        self, params: PyTree, state: PyTree, pending: PyTree, seen: tuple
    ) -> tuple[PyTree, PyTree]:
        """`seen` is the value and the batch that went with `pending`, if `extra` needs them."""
        if not (engine := self._parking_engine):
            return apply_any(self.tx, pending, state, params, **self._keywords(pending, seen))
        keywords = self._keywords(pending.grads, seen)
        return engine.apply_pending(pending, state, params, **keywords)

    def step(
        self, params: PyTree, state: PyTree, pending: PyTree, seen: tuple, batch: tuple
    ) -> tuple[PyTree, PyTree, PyTree, PyTree]:
        new = self.update(params, state, pending, seen)
        return *new, *self.differentiate(*new, batch, params)

    def ordinary_step(self, params: PyTree, state: PyTree, batch: tuple) -> tuple[PyTree, ...]:
        grads, value = self.differentiate(params, state, batch)
        return *self.update(params, state, grads, (value, batch)), value


def _count(tree: PyTree) -> int:
    return sum(map(jnp.size, Flat.of(tree).arrays))


def _sharded_like(grads: PyTree, params: PyTree) -> PyTree:
    """No update follows in this step to decide that, and XLA could choose otherwise."""
    flat, by_path = Flat.of(grads), dict(Flat.of(params, ()).items())

    def like_its_parameter(path: Path, x: Array) -> Array:
        param = by_path.get(path)
        if param is None or param.shape != jnp.shape(x):
            return x
        x = hints.on_mesh_of(jax.typeof(param), x)
        return hints.shard_exactly(x, getattr(known.sharding_of(param), "spec", None))

    return flat.holding(itertools.starmap(like_its_parameter, flat.items())).tree()


def _detached(x: Any) -> Any:
    """A leaf of a batch, safe from a loader that refills its NumPy buffers."""
    if isinstance(x, np.ndarray):
        return x.copy()
    if isinstance(x, jax.Array) and all(device.platform == "cpu" for device in x.devices()):
        # On the CPU, an array that was made from NumPy can share its memory.
        return x if known.is_on_host(x) else jnp.copy(x)
    return x


class UpdateFirst:
    """Trains as the ordinary loop does, but applies each update at the start of the next step.

    There, each scanned layer is updated just ahead of its forward pass. That hides an update that
    needs all the gradients first, as clipping does. With `gradients="host"`, they wait there.

    Reading `params` or `state` first applies the waiting update, so neither is ever stale. That
    costs one update with nothing to hide it, so read them to evaluate or save, and not every step.
    They are donated to the next `step`, as are the two that are passed in. Ctrl-C waits until a
    running step has handed over the new ones, so they can still be read and saved afterwards.

    Args:
      gradient: `gradient(params, *batch)` returns `(value, gradients)`, as `jax.value_and_grad`
        does. Weights on the host are fetched for it.
      tx: any optax optimizer.
      extra: `extra(value, gradients, *batch)` returns keywords for `tx.update`, if it needs any.
        It gets the batch as it was, even if the loader has refilled its buffers since.
      activations: as for `offload_opt.jit`.

    Example:
      >>> clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
      >>> tx, params = offload_opt.offload(clipped, gradients="host"), jnp.ones((256, 256))
      >>> gradient = jax.value_and_grad(lambda params, x: (x @ params).mean())
      >>> training = offload_opt.UpdateFirst(gradient, tx, params, tx.init(params))
      >>> losses = [training.step(jnp.ones((8, 256))) for _ in range(3)]
      >>> bool(training.params.mean() < 1)
      True
    """

    def __init__(
        self,
        gradient: Gradient,
        tx: optax.GradientTransformation,
        params: PyTree,
        state: PyTree,
        *,
        extra: Extra | None = None,
        activations: str = "device",
    ) -> None:
        if not callable(gradient):
            raise TypeError(f"UpdateFirst needs a function first, not {type(gradient).__name__}.")
        checks.require_optimizer(tx, "UpdateFirst")
        backend = _backends.likely()
        self._is_on, self._keeps_batch = backend.rewrites_steps, extra is not None
        if not self._is_on:
            warnings.warn(
                f"UpdateFirst is off on the {backend.platform} backend, whose compiler has not "
                "checked it. Each step applies its own update, with the same results.",
                stacklevel=2,
            )
        halves = Halves(gradient, tx, extra, parks=self._is_on)
        with_gradient = functools.partial(jit, activations=activations)
        self._first = with_gradient(halves.differentiate)
        self._middle = with_gradient(halves.step, donate_argnums=(0, 1, 2))
        self._last = jit(halves.update, donate_argnums=(0, 1))
        self._ordinary = with_gradient(halves.ordinary_step, donate_argnums=(0, 1))
        self._params, self._state = params, state
        self._waiting: tuple[PyTree, tuple] | None = None

    def step(self, *batch: PyTree) -> Any:
        """Trains on one batch, and returns the value that `gradient` gave for it."""
        if self._keeps_batch:
            batch = jax.tree.map(_detached, batch)
        with uninterrupted(donated=(self._params, self._state, self._waiting)):
            return self._step(batch)

    def _step(self, batch: tuple) -> Any:
        current = self._params, self._state
        if not self._is_on:
            self._params, self._state, value = self._ordinary(*current, batch)
            return value
        if self._waiting is None:
            pending, value = self._first(*current, batch)
        else:
            self._params, self._state, pending, value = self._middle(
                *current, *self._waiting, batch
            )
        self._waiting = pending, (value, batch) if self._keeps_batch else ()
        return value

    @property
    def params(self) -> PyTree:
        """The weights after every step so far."""
        self._catch_up()
        return self._params

    @property
    def state(self) -> PyTree:
        """The optimizer's state after every step so far."""
        self._catch_up()
        return self._state

    def _catch_up(self) -> None:
        with uninterrupted(donated=(self._params, self._state)):
            if self._waiting is not None:
                self._params, self._state = self._last(self._params, self._state, *self._waiting)
                self._waiting = None
