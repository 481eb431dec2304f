"""`state_bits=8`: any optimizer, run on state that is decoded before it and encoded after."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offload_opt import _compat
from offload_opt._backends import tiles
from offload_opt._compact import Coded, CompactState, is_coded
from offload_opt._compat import Array
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Value, makers
from offload_opt._compiler.tracing import rowwise
from offload_opt._flat import Flat, Path, PyTree
from offload_opt._optimizer import masters, moments
from offload_opt._optimizer.staging import Traced, weights_in
from offload_opt._state import codes, known, owners
from offload_opt._state.options import Options

_SMALLEST_BLOCK = 8


@dataclasses.dataclass(frozen=True)
class Form:
    """How one leaf of state is kept."""

    block: int = 0
    """0 if it is kept as it is."""
    reason: str = ""
    is_zero: bool = False
    """Whether it starts as zeros."""


def _row_length(x: Array) -> int:
    """On one device."""
    sharding, aval = known.sharding_of(x), _compat.type_of(x)
    return (sharding.shard_shape(x.shape) if sharding else tiles.visible_shard(aval))[-1]


class Compact:
    """`inner` with 8-bit state, for parameters that are sharded as `params` are."""

    def __init__(
        self, inner: optax.GradientTransformationExtraArgs, options: Options, params: Flat
    ) -> None:
        self.inner, self.options = inner, options
        self.rows = {path: _row_length(x) for path, x in params.items() if np.ndim(x)}

    def has_master(self, param: Any) -> bool:
        if not masters.needs_master(param, self.options.master_dtype):
            return False
        if param.dtype.itemsize != 2:
            raise ValueError(
                f"state_bits=8 keeps masters only for 16-bit parameters, and one is {param.dtype}. "
                "Leave it out of the tree, or drop state_bits."
            )
        return True

    def widened(self, params: PyTree) -> PyTree:
        return jax.tree.map(lambda p: p.astype(jnp.float32) if self.has_master(p) else p, params)

    def forms(self, params: PyTree) -> dict[Path, Form]:
        """For each array in the state of `inner`. It follows the data, and knows no names."""
        flat = Flat.of(params, ())
        init = self._traced_init(flat)
        state = init.types(0)
        exact = self._kept_exact(flat, init)
        maker = makers(init.graph.nodes)

        def form(path: Path, value: Value, owner: int | None) -> Form:
            if not (value.shape and jnp.issubdtype(value.aval.dtype, jnp.floating)):
                return Form(reason="counters, or not real numbers")
            if value.size < self.options.min_size or value.itemsize == 1:
                return Form(reason="small")
            if path in exact:
                return Form(reason=exact[path])
            if owner is None or np.shape(flat.arrays[owner]) != value.shape:
                return Form(reason="not shaped like a parameter")
            block = math.gcd(self.rows.get(flat.paths[owner], value.shape[-1]), codes.BLOCK)
            if block < _SMALLEST_BLOCK:
                return Form(reason=f"a shard's rows do not divide by {_SMALLEST_BLOCK}")
            fill = maker.get(value)
            filler = fill.inputs[0] if fill and rules.is_fill(fill) else None
            return Form(block, is_zero=bool(filler and filler.literal and not filler.constant))

        leaves = zip(init.outputs[0].items(), owners.find(state, flat), strict=True)
        return {path: form(path, value, owner) for (path, value), owner in leaves}

    def _traced_init(self, params: Flat) -> Traced:
        return Traced.of(lambda p: (self.inner.init(self.widened(p)),), params)

    def _traced_update(self, params: Flat, init: Traced) -> Traced:
        """One update of `inner`, to see what it does with its state."""

        def update(grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
            wide = self.widened(grads), state, self.widened(params)
            try:
                return self.inner.update(*wide)
            except TypeError:  # Such as `reduce_on_plateau`, which takes the loss.
                return self.inner.update(*wide, value=jnp.ones(()))

        try:
            return Traced.of(update, params, init.types(0), params, keep=(1, 2))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                "state_bits=8 cannot tell which of this optimizer's state holds weights, because "
                f"update(grads, state, params) does not run as it is: {str(error).rstrip('.')}. "
                "Drop state_bits."
            ) from error

    def _kept_exact(self, params: Flat, init: Traced) -> dict[Path, str]:
        """The state that rounding would harm, and why."""
        traced = self._traced_update(params, init)
        state, weights = traced.inputs[1], weights_in(traced, init)
        opposed = moments.cancelling(traced.graph, (x for x in state.arrays if x not in weights))
        reasons = dict.fromkeys(opposed, "a root is taken of their difference")
        reasons |= dict.fromkeys(weights, "made from the weights")
        return {path: reasons[value] for path, value in state.items() if value in reasons}

    def init(self, params: PyTree) -> CompactState:
        forms, state = self.forms(params), self.inner.init(self.widened(params))
        clock = jnp.zeros((), jnp.uint32)

        def pack(path: Path, x: Array) -> Array | Coded:
            form = forms.get(path, Form())
            if not form.is_zero:
                return _encoded(x, form.block, clock) if form.block else x
            # Fills are made on the host, so the device never holds them.
            scales = rowwise.call(codes.scales, x, block=form.block)
            return Coded(jnp.zeros_like(x, jnp.uint8), jnp.zeros_like(scales))

        zeros = jax.tree.map(
            lambda p: jnp.zeros_like(p, jnp.int16) if self.has_master(p) else None, params
        )
        return CompactState(jax.tree.map_with_path(pack, state), zeros, clock)

    def _capped(self, state: PyTree, params: Flat, init: Traced) -> PyTree:
        """The encoded `state`, with each moment that is divided by another bounded by that one."""
        traced = self._traced_update(params, init)
        leaves, structure = jax.tree.flatten_with_path(state, is_coded)
        by_path = dict(leaves)
        paths = {x: path for path, x in traced.inputs[1].items() if is_coded(by_path.get(path))}
        for pair, quotient in moments.quotients(traced.graph, paths).items():
            x, divisor = (by_path[paths[value]] for value in pair)
            if x.scales.shape == divisor.scales.shape:  # The bound is from a block's own divisor.
                capped = rowwise.call(codes.capped, *x, *divisor, **quotient._asdict())
                by_path[paths[pair[0]]] = x._replace(codes=capped)
        return structure.unflatten(by_path.values())

    def update(
        self, grads: PyTree, state: CompactState, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, CompactState]:
        flat = Flat.of(grads if params is None else params, ())
        init = self._traced_init(flat)
        types, corrections = dict(init.types(0).items()), state.corrections

        def unpack(path: Path, x: Any) -> Array:
            if not is_coded(x):
                return x
            return rowwise.call(codes.decode, *x, widens=True, dtype=types[path].dtype)

        inner = jax.tree.map_with_path(unpack, state.inner, is_leaf=is_coded)
        if self.options.master_dtype is None:
            updates, inner = self.inner.update(grads, inner, params, **extra)
        else:
            wide = masters.each(_master, corrections, params)
            updates, inner, wide = masters.advance(self.inner, grads, inner, wide, params, extra)
            corrections = masters.each(_correction, wide, params)
        clock = state.clock + 1

        def pack(old: Any, new: Array) -> Array | Coded:
            if not is_coded(old):
                return new
            return _encoded(new, old.codes.shape[-1] // old.scales.shape[-1], clock)

        inner = jax.tree.map(pack, state.inner, inner, is_leaf=is_coded)
        return updates, CompactState(self._capped(inner, flat, init), corrections, clock)


def _encoded(x: Array, block: int, clock: Array) -> Coded:
    scales = rowwise.call(codes.scales, x, block=block)
    return Coded(rowwise.call(codes.encode, x, scales, clock), scales)


def _master(correction: Array | None, param: Array) -> Array | None:
    return (
        None if correction is None else rowwise.call(codes.master, param, correction, widens=True)
    )


def _correction(master: Array | None, param: Array) -> Array | None:
    return None if master is None else rowwise.call(codes.correction, master, dtype=param.dtype)
