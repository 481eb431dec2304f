"""Master weights: any optimizer, run on a wider copy of low-precision parameters."""

import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from offload_opt._compat import Array
from offload_opt._compiler.tracing.control_flow import is_cache_current
from offload_opt._flat import Path, PyTree, is_array
from offload_opt._master import Masters, MasterState
from offload_opt._optimizer import exact
from offload_opt._state.codes import rounded, scramble

_PRIME = np.uint32(0x01000193)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates`, but a parameter whose update is None stays as it is."""
    return each(lambda p, u: p if p is None or u is None else add_update(p, u), params, updates)


def add_update(param: Array, update: Array) -> Array:
    """What `optax.apply_updates` computes for one leaf."""
    return cast(Array, optax.apply_updates(param, update))


def needs_master(param: Any, dtype: np.dtype | None) -> bool:
    is_floating = is_array(param) and jnp.issubdtype(param.dtype, jnp.floating)
    return is_floating and dtype is not None and param.dtype.itemsize < dtype.itemsize


def each(fn: Callable[..., object], weights: PyTree, *others: PyTree) -> PyTree:
    """`jax.tree.map`, which also visits the None of each parameter that has no master."""
    return jax.tree.map(fn, weights, *others, is_leaf=lambda x: x is None)


def _fingerprint(weights: PyTree, params: PyTree) -> jax.Array:
    """Within a leaf, a sum of hashes of elements and positions, so no order of adding matters."""
    leaves = jax.tree.leaves(each(lambda w, p: None if w is None else p, weights, params))
    total = jnp.zeros((), jnp.uint32)
    for leaf in leaves:
        position = jnp.zeros((), jnp.uint32)
        for axis in range(leaf.ndim):
            position = position * _PRIME + lax.broadcasted_iota(jnp.uint32, leaf.shape, axis)
        bits = lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
        hashes = scramble(bits.astype(jnp.uint32) + scramble(position + np.uint32(1)))
        total = total * _PRIME + hashes.sum(dtype=jnp.uint32)
    return total


def _reload(weight: Array | None, param: Array) -> Array | None:
    """The master of a parameter that something else may have changed. It rounds to `param`.

    After a small change, such as another optimizer's update, the master keeps what rounding had
    left over, so that neither optimizer's progress is lost.
    """
    if weight is None:
        return None
    wide, narrow = param.astype(weight.dtype), rounded(weight, param.dtype)
    moved = wide + (weight - narrow)
    is_small = (jnp.abs(wide - narrow) < jnp.abs(wide) / 8) & (rounded(moved, param.dtype) == wide)
    return jnp.where(narrow == wide, weight, jnp.where(is_small, moved, wide))


def _warn_if_widened(weight: Array | None, param: Array) -> None:
    if weight is not None and param.dtype.itemsize >= weight.dtype.itemsize:
        warnings.warn(
            f"A parameter with a master weight has become {param.dtype}. Updates have the "
            "master's type: add them with optax.apply_updates, which casts, or call tx.apply.",
            stacklevel=1,
        )


def advance(
    inner: optax.GradientTransformationExtraArgs,
    grads: PyTree,
    state: PyTree,
    weights: PyTree,
    params: PyTree,
    extra: Mapping[str, object],
) -> tuple[PyTree, PyTree, PyTree]:
    """The updates of the parameters, the new state, and the new master `weights`."""
    wide = each(lambda w, g: g if w is None or g is None else g.astype(w.dtype), weights, grads)
    current = each(lambda w, p: p if w is None else w, weights, params)
    updates, state = inner.update(wide, state, current, **extra)
    weights = each(lambda w, u: w if w is None or u is None else add_update(w, u), weights, updates)
    return each(_catch_up, weights, params, updates), state, weights


def _catch_up(weight: Array | None, param: Array, update: Array | None) -> Array | None:
    if weight is None or update is None:
        return update
    narrow, wide = weight.astype(param.dtype).astype(weight.dtype), param.astype(weight.dtype)
    is_there = narrow == wide
    with jax.named_scope(exact.SCOPE):
        difference = narrow - wide
    return jnp.where(is_there, 0, difference)  # An infinity minus itself is NaN.


def with_masters(
    inner: optax.GradientTransformationExtraArgs, dtype: np.dtype, on_host: Container[Path] = ()
) -> optax.GradientTransformationExtraArgs:
    """`inner` on master weights. Its updates take the parameters to the rounded masters.

    Parameters `on_host` are beside their masters, so they are compared there on every step, and
    are left out of the fingerprint.
    """

    def watched(weights: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, w: None if path in on_host else w, weights)

    def widen(param: Array) -> Array | None:
        return param.astype(dtype) if needs_master(param, dtype) else None

    def init(params: PyTree) -> MasterState:
        weights = jax.tree.map(widen, params)
        wide = jax.tree.map(lambda p: p if (w := widen(p)) is None else w, params)
        return MasterState(
            inner.init(wide), Masters(weights, _fingerprint(watched(weights), params))
        )

    def update(grads: PyTree, state: MasterState, params: PyTree, **extra: object) -> PyTree:
        old = state.master.weights
        each(_warn_if_widened, old, params)
        # Parameters that something else has changed win over their masters.
        stored = current = watched(old)
        if jax.tree.leaves(stored):
            unchanged = is_cache_current(
                stored=state.master.fingerprint, current=_fingerprint(stored, params)
            )
            current = lax.cond(unchanged, lambda: stored, lambda: each(_reload, stored, params))
        weights = each(
            lambda w, new, p: _reload(w, p) if new is None else new, old, current, params
        )
        updates, inner_state, weights = advance(inner, grads, state.inner, weights, params, extra)
        with jax.named_scope(exact.SCOPE):  # The parameters as the next step should find them.
            applied = each(
                lambda w, p, u: p if w is None or u is None else add_update(p, u),
                weights,
                params,
                updates,
            )
        return updates, MasterState(
            inner_state, Masters(weights, _fingerprint(watched(weights), applied))
        )

    return optax.GradientTransformationExtraArgs(init, cast(Any, update))
