"""Every optimizer that optax ships, found by introspection, and a way to step each one."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax import contrib

_ARGUMENTS: dict[str, Callable[[], Any]] = {
    "learning_rate": lambda: 0.01,
    "step_size": lambda: 0.5,
    "step_size_fn": lambda: optax.linear_schedule(1.0, 0.1, 5),
    **dict.fromkeys(("decay", "eta", "gamma", "slow_step_size", "noise_multiplier"), lambda: 0.5),
    **dict.fromkeys(
        ("clipping", "max_delta", "threshold", "max_norm", "l2_norm_clip"), lambda: 0.5
    ),
    **dict.fromkeys(("sync_period", "max_consecutive_errors", "every_k_schedule"), lambda: 2),
    **dict.fromkeys(("max_backtracking_steps", "max_linesearch_steps"), lambda: 5),
    **dict.fromkeys(
        ("inner", "tx", "opt", "optimizer", "fast_optimizer"), lambda: optax.adam(0.01)
    ),
    "base_optimizer": lambda: optax.rmsprop(0.01),
    "adv_optimizer": lambda: optax.sgd(0.01, momentum=0.5),
    **dict.fromkeys(("mask", "freeze_mask"), lambda: {"w": True, "v": False, "b": False}),
    "transforms": lambda: {"x": optax.adam(0.01), "y": optax.lion(0.01), "none": optax.adam(1.0)},
    "param_labels": lambda: {"w": "x", "v": "y", "b": "x"},
    "should_transform_fn": lambda: lambda step, **_: step % 2 == 0,
    "measure": lambda: lambda updates: updates,
    "measure_name": lambda: "updates",
    "f": lambda: lambda updates, params: updates,
    "key": lambda: jax.random.key(0),
}

_BY_HAND: dict[str, Callable[[], Any]] = {
    "chain": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01)),
    "named_chain": lambda: optax.named_chain(("a", optax.trace(0.5)), ("b", optax.adam(0.01))),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(learning_rate=0.01),
    "inject_stateful_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(
        optax.constant_schedule(0.01)
    ),
    "sgd": lambda: optax.sgd(0.01, momentum=0.9),
    "adafactor": lambda: optax.adafactor(0.01, min_dim_size_to_factor=8),
    "contrib.galore": lambda: contrib.galore(0.01, rank=4),
    "contrib.scale_by_muon": lambda: optax.masked(
        contrib.scale_by_muon(
            weight_dimension_numbers=lambda p: jax.tree.map(
                lambda _: contrib.MuonDimensionNumbers(), p
            )
        ),
        {"w": True, "v": True, "b": False},
    ),
}


def factories() -> dict[str, Callable[..., Any]]:
    """Every public function of `optax` and `optax.contrib` that returns an optimizer."""
    found: dict[str, Callable[..., Any]] = {"MultiSteps": optax.MultiSteps}
    for prefix, module in (("", optax), ("contrib.", contrib)):
        for name, fn in vars(module).items():
            public = inspect.isfunction(fn) and not name.startswith("_")
            if public and "GradientTransformation" in str(inspect.signature(fn).return_annotation):
                found[prefix + name] = fn
    return dict(sorted(found.items()))


def build(name: str) -> Any:
    """One optimizer. A new factory that needs an argument not listed above raises KeyError."""
    if name in _BY_HAND:
        return _BY_HAND[name]()
    factory = factories()[name]
    wanted = (
        p.name
        for p in inspect.signature(factory).parameters.values()
        if p.default is p.empty or p.name in ("learning_rate", "key")
    )
    return factory(**{argument: _ARGUMENTS[argument]() for argument in wanted})


def loss(params: Any) -> jax.Array:
    return jnp.asarray(sum(jnp.mean(jnp.sin(p) + p * p) for p in jax.tree.leaves(params)))


def parameters(name: str, tree: Any) -> Any:
    return optax.LookaheadParams(tree, tree) if name == "lookahead" else tree


def arguments(name: str, params: Any) -> tuple[Any, dict[str, Any]]:
    """The gradients and the keywords that this optimizer's `update` takes."""
    value, grads = jax.value_and_grad(loss)(params.fast if name == "lookahead" else params)
    if name in ("contrib.dpsgd", "contrib.differentially_private_aggregate"):
        return jax.tree.map(lambda g: jnp.stack([g, 2 * g]), grads), {}
    if "linesearch" in name or name == "lbfgs":
        return grads, {"value": value, "grad": grads, "value_fn": loss}
    if name == "contrib.sophia":
        return grads, {"obj_fn": loss}
    if any(part in name for part in ("polyak", "momo", "plateau")):
        return grads, {"value": value}
    return grads, {}
