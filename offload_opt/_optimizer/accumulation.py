"""`optax.MultiSteps`, the one wrapper that is known by name."""

import copy
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax import lax

from offload_opt._compat import Array
from offload_opt._flat import PyTree


def with_cheap_micro_steps(inner: Any) -> Any:
    """`inner`, but a `MultiSteps` runs its optimizer only on the last micro-step."""
    wrapper = getattr(inner.update, "__self__", None)
    if type(wrapper) is not optax.MultiSteps or inner.update != wrapper.update:
        return inner
    accumulator = copy.copy(wrapper)
    accumulator._opt = optax.with_extra_args_support(optax.set_to_zero())

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        skip, skip_state = wrapper._should_skip_update_fn(grads, state.gradient_step, params)

        @jax.jit  # Traced once, for the updates' types and for the branch, and then inlined.
        def last_micro_step() -> tuple[PyTree, PyTree]:
            add = functools.partial(wrapper._acc_update, n_acc=state.mini_step)
            total = jax.tree.map(add, grads, state.acc_grads)
            updates, inner_state = wrapper.inner_opt.update(
                optax.tree.cast_like(total, grads), state.inner_opt_state, params=params, **extra
            )
            return updates, state._replace(
                mini_step=jnp.zeros_like(state.mini_step),
                gradient_step=optax.safe_increment(state.gradient_step),
                inner_opt_state=jax.tree.map(_cast_like, inner_state, state.inner_opt_state),
                acc_grads=jax.tree.map(
                    lambda x, old: _cast_like(0 * x, old), total, state.acc_grads
                ),
                skip_state=skip_state,
            )

        types = last_micro_step.eval_shape()[0]

        def accumulate() -> tuple[PyTree, PyTree]:
            _, new = accumulator.update(
                grads, state._replace(inner_opt_state=optax.EmptyState()), params
            )
            zeros = jax.tree.map(jnp.zeros_like, types)
            return zeros, new._replace(inner_opt_state=state.inner_opt_state)

        is_last = state.mini_step == wrapper._every_k_schedule(state.gradient_step) - 1
        return lax.cond(is_last & jnp.logical_not(skip), last_micro_step, accumulate)

    return optax.GradientTransformationExtraArgs(inner.init, cast(Any, update))


def _cast_like(x: Array, old: Array) -> Array:
    return x if jax.typeof(x).dtype == old.dtype else jnp.astype(x, old.dtype)
