"""Flax NNX: an `Optimizer` that leaves state on the host, and a `jit` that can donate it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from offload_opt import _donation
from offload_opt._transform import apply_any

__all__ = ["Optimizer", "jit"]


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer` for an offloaded `tx`.

    The stock class shards new state by its parameter's annotation, which on a mesh moves it to
    the device. This one leaves it where `tx.init` put it, and steps with `tx.apply`.
    """

    def __init__(self, model: Any, tx: optax.GradientTransformation, *, wrt: Any) -> None:
        super().__init__(model, optax.identity(), wrt=wrt)
        self.tx = tx
        state = tx.init(nnx.state(model, wrt))
        self.opt_state = nnx.data(jax.tree.map(_as_opt_state, state, is_leaf=_is_variable))

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> None:  # pyright: ignore
        """Updates the model and the state in place. Returns no updates: none outlives its leaf."""
        params, grads = (nnx.as_pure(nnx.state(x, self.wrt)) for x in (model, grads))
        params, state = apply_any(
            self.tx, grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(kwargs)
        )
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state))
        self.step[...] += 1


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def _as_opt_state(x: Any) -> Any:
    if not _is_variable(x):
        return nnx.OptArray(x)
    return nnx.OptVariable(x.get_value(), **{**x.get_metadata(), "eager_sharding": False})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Part:
    """One argument's arrays. All the arguments share one graph, so shared variables stay shared."""

    state: Any
    graph: Any = dataclasses.field(metadata={"static": True})


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any], kind: Any) -> dict[str, Any]:
    named = {str(position): x for position, x in enumerate(args)} | kwargs
    return {name: x for name, x in named.items() if isinstance(x, kind)}


def _call(fun: Callable[..., Any], args: Any, kwargs: Any, replacements: dict[str, Any]) -> Any:
    args = [replacements.get(str(position), x) for position, x in enumerate(args)]
    return fun(*args, **{name: replacements.get(name, x) for name, x in kwargs.items()})


def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`offload_opt.jit` for a step that changes the variables of its NNX arguments in place.

    Donate the model and the optimizer, as in `jit(step, donate_argnums=(0, 1))`. The step may
    change the values of variables, but not add or remove any.
    """
    if fun is None:
        return functools.partial(jit, **options)
    if "out_shardings" in options:
        options["out_shardings"] = (None, options["out_shardings"])

    @functools.wraps(fun)
    def pure(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        parts = _by_name(args, kwargs, _Part)
        states = {name: part.state for name, part in parts.items()}
        objects = nnx.merge(next(iter(parts.values())).graph, states, copy=True) if parts else {}
        result = _call(fun, args, kwargs, objects)
        return nnx.as_pure(nnx.state(objects)), result

    return _Jitted(_donation.jit(pure, **options), fun)


class _Jitted:
    def __init__(self, jitted: Any, fun: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fun)
        self._jitted = jitted

    def _on_parts(self, method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        objects = _by_name(args, kwargs, (nnx.Pytree, nnx.Variable))
        graph, states = nnx.split(objects)
        parts = {name: _Part(states.get(name, {}), graph) for name in objects}
        return objects, _call(method, args, kwargs, parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        objects, (states, result) = self._on_parts(self._jitted, args, kwargs)
        nnx.update(objects, states)
        return result

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        """The lowered step, to compile for `audit` or for its memory analysis."""
        return self._on_parts(self._jitted.lower, args, kwargs)[1]
