"""Flax NNX: an `Optimizer` that leaves state on the host, and a `jit` that can donate it."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from offload_opt import _compat
from offload_opt._flat import PyTree
from offload_opt._jit import jitted
from offload_opt._jit.arguments import Choice
from offload_opt._optimizer.interrupts import uninterrupted
from offload_opt._optimizer.transform import apply_any
from offload_opt._state import owners

__all__ = ["Optimizer", "jit"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer` for an offloaded `tx`.

    The stock class shards new state by its parameter's annotation, which on a mesh moves it to
    the device. This one leaves it where `tx.init` put it, and steps with `tx.apply`.

    Example:
      >>> model, tx = nnx.Linear(256, 256, rngs=nnx.Rngs(0)), offload_opt.offload(optax.adam(1e-3))
      >>> optimizer = offload_opt.nnx.Optimizer(model, tx, wrt=nnx.Param)
      >>> optimizer.opt_state[0].mu["kernel"].get_value().sharding.memory_kind
      'pinned_host'
    """

    def __init__(
        self, model: PyTree, tx: optax.GradientTransformation, *, wrt: nnx.filterlib.Filter
    ) -> None:
        super().__init__(model, optax.identity(), wrt=wrt)
        self.tx = tx
        params = nnx.state(model, wrt)
        state = tx.init(params)
        self.opt_state = nnx.data(jax.tree.map(_as_opt_state, state, is_leaf=_is_variable))
        # A restore binds a loose counter to one device, and it could then not join a mesh's step.
        arrays = filter(_compat.is_concrete, jax.tree.leaves(params))
        if (bound := [x for x in arrays if x.committed]) and not _compat.is_transforming():
            self.step.set_value(jax.device_put(self.step[...], owners.default_sharding(bound)))

    def update(self, model: PyTree, grads: PyTree, /, **kwargs: object) -> None:  # pyright: ignore
        """Updates the model and the state in place. Returns no updates: none outlives its leaf."""
        params, grads = (nnx.as_pure(nnx.state(x, self.wrt)) for x in (model, grads))
        params, state = apply_any(
            self.tx, grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(kwargs)
        )
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state))
        self.step[...] += 1


def _is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def _as_opt_state(x: Any) -> Any:
    if not _is_variable(x):
        return nnx.OptArray(x)
    return nnx.OptVariable(x.get_value(), **{**x.get_metadata(), "eager_sharding": False})


def _is_object(x: object) -> bool:
    return _is_variable(x) or nnx.graph.is_graph_node(x)


def _split(context: Any, _: object, sharding: object, node: object) -> nnx.NodeStates:
    if isinstance(sharding, nnx.StateSharding):
        return nnx.NodeStates.from_split(*context.split(node, *sharding.filters), metadata=sharding)
    return nnx.NodeStates.from_split(*context.split(node))


def _for_jax(shardings: PyTree) -> PyTree:
    """`shardings` as a prefix of what `_split` makes."""

    def convert(x: Any) -> Any:
        is_filtered = isinstance(x, nnx.StateSharding)
        return nnx.NodeStates.from_prefixes(x.shardings, metadata=x) if is_filtered else x

    return jax.tree.map(convert, shardings)


def jit(fun: Callable[..., object] | None = None, /, **options: Any) -> Any:
    """`nnx.jit`, with the safe donation of `offload_opt.jit`.

    NNX objects may be anywhere in the arguments and the results, and the step may change them as
    it likes. Donate the model and the optimizer. Ctrl-C waits until they hold a running step's
    results, so they can still be saved.

    Example:
      >>> model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
      >>> tx = offload_opt.offload(optax.adam(1e-3))
      >>> optimizer = offload_opt.nnx.Optimizer(model, tx, wrt=nnx.Param)
      >>> @offload_opt.nnx.jit(donate_argnums=(0, 1))
      ... def step(model, optimizer, x):
      ...     optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))
      >>> step(model, optimizer, jnp.ones(256))
      >>> int(optimizer.step[...])
      1
    """
    if fun is None:
        return functools.partial(jit, **options)
    return _Jitted(fun, options)


class _Jitted:
    """Follows Flax's protocol for transforms: objects are split and merged under one tag."""

    def __init__(self, fun: Callable[..., object], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._options = fun, options
        self._static = Choice(fun, options.get("static_argnums"), options.get("static_argnames"))
        given, results = options.get("in_shardings"), options.get("out_shardings")
        self._in_shardings = given

        @functools.wraps(fun, updated=())
        def pure(*args: object, **kwargs: object) -> PyTree:
            args, kwargs = nnx.from_tree((args, kwargs), ctxtag=self, is_inner=True)
            result = fun(*args, **kwargs)
            objects = jax.tree.map(
                lambda x: x if _is_object(x) else None, (args, kwargs), is_leaf=_is_object
            )
            return self._to_arrays((objects, result), (None, results))

        converted = {"in_shardings": _for_jax(given), "out_shardings": (None, _for_jax(results))}
        # Named as in `nnx.jit`, because trainers read its cache size.
        self.jitted_fn = jitted.jit(pure, **options | converted)

    def __reduce__(self) -> tuple[object, ...]:
        return _Jitted, (self._fun, self._options)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self.run(self.jitted_fn, args, kwargs)

    def run(self, pure: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        # The objects hold donated arrays until the results are written back into them.
        with uninterrupted(donated=(args, kwargs)), nnx.update_context(self):
            results = self._on_arrays(pure, args, kwargs)
            return nnx.from_tree(results, ctxtag=self, is_inner=False)[1]

    def eval_shape(self, *args: object, **kwargs: object) -> PyTree:
        return self.run(self.jitted_fn.eval_shape, *nnx.clone((args, kwargs)))

    def trace(self, *args: object, **kwargs: object) -> PyTree:
        with nnx.update_context(self):
            return _Stage(self._on_arrays(self.jitted_fn.trace, args, kwargs), self)

    def lower(self, *args: object, **kwargs: object) -> PyTree:
        """The lowered step, to compile for `audit` or for its memory analysis."""
        return self.trace(*args, **kwargs).lower()

    def _on_arrays(self, method: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        prefix = self._in_shardings
        if isinstance(prefix, tuple | list):  # It lists only the arguments that are not static.
            rest, count = iter(prefix), len(args)
            prefix = tuple(
                None if self._static.holds(at, count) else next(rest, None) for at in range(count)
            )
        args, kwargs = self._to_arrays((args, kwargs), (prefix, None))
        return method(*args, **kwargs)

    def _to_arrays(self, tree: PyTree, shardings: PyTree) -> PyTree:
        is_filtered = any(isinstance(x, nnx.StateSharding) for x in jax.tree.leaves(shardings))
        prefix = shardings if is_filtered else None
        return nnx.to_tree(tree, prefix=prefix, split_fn=_split, ctxtag=self, check_aliasing=False)


class _Stage:
    """A traced, lowered or compiled step. The last is called with NNX objects, as the step is."""

    def __init__(self, stage: Any, step: _Jitted) -> None:
        self._stage, self._step = stage, step

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stage"), name)

    def lower(self, **options: object) -> "_Stage":
        return _Stage(self._stage.lower(**options), self._step)

    def compile(self, *args: object, **options: object) -> "_Stage":
        return _Stage(self._stage.compile(*args, **options), self._step)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        return self._step.run(self._stage, args, kwargs)
