"""One offloaded optimizer: its `init`, `update` and `apply`."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from offload_opt import _compat
from offload_opt._backends import hints
from offload_opt._compact import CompactState
from offload_opt._compiler.ir.graph import Value
from offload_opt._compiler.ir.update import Facts, Sum, Update
from offload_opt._flat import REAL_NUMBERS, Flat, PyTree
from offload_opt._optimizer import compact, exact, initial, masters, pending, staging
from offload_opt._optimizer.masters import add_update, apply_updates
from offload_opt._optimizer.staging import Traced
from offload_opt._state import capacity, checks, known, selection
from offload_opt._state.options import Options
from offload_opt._state.overrides import Overrides, typed_like

_GRADS, _STATE, _PARAMS = range(3)


class Engine:
    def __init__(self, optimizer: Any, options: Options) -> None:
        self.inner, self.options = optimizer, options
        self._staged = {
            applying: staging.Staged(functools.partial(self._stage, applying))
            for applying in (False, True)
        }

    def _optimizer(self, params: Flat) -> Any:
        """`inner`, with what the options put around it for parameters that are placed as these."""
        if self.options.state_bits:
            return self.compaction(params)
        if self.options.master_dtype is None:
            return self.inner
        on_host = {path for path, x in params.items() if known.is_on_host(x)}
        return masters.with_masters(self.inner, self.options.master_dtype, on_host)

    def compaction(self, params: Flat) -> compact.Compact:
        return compact.Compact(self.inner, self.options, params)

    def init(self, params: PyTree) -> PyTree:
        flat = Flat.of(params, ())
        if staging.is_nested() or not jax.tree.leaves(params):
            return self._optimizer(flat).init(params)
        checks.refuse_pmap()
        if self.options.master_dtype is not None:
            exact.warn_of_later_links()
        capacity.require_host_memory(jax.local_devices()[0])
        return initial.initial_state(self._optimizer(flat), self.options, flat).tree()

    def init_staging(self, params: PyTree, state: PyTree) -> int:
        """The bytes a device that a GPU pins for transfers while `init` builds this `state`."""
        flat = Flat.of(params, ())
        on_host = list(map(known.is_on_host, Flat.of(state).arrays))
        return initial.staged_bytes(self._traced_init(flat), flat, on_host)

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra: object
    ) -> tuple[PyTree, PyTree]:
        return self._run(False, updates, state, params, extra)

    def apply(
        self, grads: PyTree, state: PyTree, params: PyTree, **extra: object
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise TypeError("apply needs the parameters: apply(grads, state, params).")
        return self._run(True, grads, state, params, extra)

    def set_aside(
        self, grads: PyTree, state: PyTree, params: PyTree, **extra: object
    ) -> pending.Pending:
        """The part of `apply` that needs only the gradients. It runs under `jit`."""
        args = _flattened(grads, state, params, extra)
        traced, update = self._update_for(True, *args)
        return pending.set_aside(update, traced.inputs[_GRADS].arrays, args[_GRADS])

    def apply_pending(
        self, waiting: pending.Pending, state: PyTree, params: PyTree, **extra: object
    ) -> tuple[PyTree, PyTree]:
        """The rest of it."""
        args = _flattened(waiting.grads, state, params, extra)
        traced, update = self._update_for(True, *args)
        given = zip(traced.inputs[_GRADS].arrays, args[_GRADS].arrays, strict=True)
        rest = pending.resumed(update, {value for value, x in given if hints.is_on_host(x)})
        new_params, new_state = traced.run(rest, args, waiting.reductions)
        return new_params.tree(), new_state.tree()

    def _run(
        self, applying: bool, grads: PyTree, state: PyTree, params: PyTree, extra: PyTree
    ) -> PyTree:
        if self.options.state_bits and not isinstance(state, CompactState):
            raise TypeError(
                "This optimizer has state_bits=8, and its state is not compact. Pass what its init "
                "gave, or convert the state: offload_opt.place(tx, state, params)."
            )
        if self.options.master_dtype is not None and params is None:
            raise ValueError(
                "master_dtype needs the parameters: call update(grads, state, params)."
            )
        if staging.is_nested():
            optimizer = self._optimizer(Flat.of(params, ()))
            updates, state = optimizer.update(grads, state, params, **extra)
            return apply_updates(params, updates) if applying else updates, state
        checks.refuse_pmap()
        args = _flattened(grads, state, params, extra)
        if not _compat.is_staging():
            self._locate_state(*args[:3])  # Under a `jit`, the shardings would be hidden.
            args[3] = Flat.of(extra, REAL_NUMBERS)  # So that a new value compiles nothing.
        # A function among the arguments may close over values that change between eager calls.
        cache = not any(callable(leaf) for *_, leaf in args[3].others)
        first, new_state = self._staged[applying](*args, cache=cache)
        return first.tree(), new_state.tree()

    def _locate_state(self, grads: Flat, state: Flat, params: Flat) -> tuple[list[bool], Overrides]:
        """Which state is offloaded, and how it is sharded. Raises if the arguments disagree."""
        types = state.holding(map(jax.typeof, state.arrays))
        like = params if params.arrays else grads
        on_host = selection.choose(self.options, types, like)
        overrides = Overrides.find(self.options, types, on_host, like)
        checks.require_matching_shardings(grads, state, params, on_host, overrides.of_state)
        return on_host, overrides

    def _stage(self, applying: bool, *args: Flat) -> list[Flat]:
        traced, update = self._update_for(applying, *args)
        return traced.run(update, args)

    def _update_for(
        self, applying: bool, grads: Flat, state: Flat, params: Flat, extra: Flat
    ) -> tuple[Traced, Update]:
        on_host, overrides = self._locate_state(grads, state, params)
        traced = self._trace(applying, overrides, grads, state, params, extra)
        # Each result goes to the memory of the leaf that it replaces. A leaf of state may be new.
        new_state, state_on_host = traced.types(1), dict(zip(state.paths, on_host, strict=True))
        if not state_on_host.keys() >= set(new_state.paths):
            chosen = selection.choose(self.options, new_state, params if params.arrays else grads)
            state_on_host = dict(zip(new_state.paths, chosen, strict=True)) | state_on_host
        params_on_host = {path: hints.is_on_host(x) for path, x in params.items()}
        host_inputs = {_STATE: on_host, _PARAMS: list(params_on_host.values())}
        host_outputs = {1: [state_on_host[path] for path in new_state.paths]}
        if applying and any(params_on_host.values()):
            host_outputs[0] = [params_on_host.get(path, False) for path in traced.outputs[0].paths]

        check_shardings = functools.partial(
            checks.require_matching_shardings, *traced.inputs[:3], on_host, overrides.of_state
        )
        facts = Facts(
            kept=frozenset(() if applying else traced.inputs[_PARAMS].arrays),
            weights=self._weights(traced, params),
            gradients=frozenset(traced.inputs[_GRADS].arrays),
        )
        update = dataclasses.replace(
            traced.update(
                host_inputs, host_outputs, self.options.strategy(), {0: _PARAMS, 1: _STATE}
            ),
            facts=facts,
            sums={} if applying else self._sums(traced, params),
            check_shardings=lambda found: check_shardings(found.get),
            check_step=exact.check_step if exact.returns_updates(traced.graph) else None,
        )
        return traced, update

    def _sums(self, traced: Traced, params: Flat) -> dict[Value, Sum]:
        """What the caller of `update` will compute next."""
        given = zip(traced.inputs[_PARAMS].items(), params.arrays, strict=True)
        by_path = {path: value for (path, value), x in given if not hints.is_on_host(x)}
        return {
            value: Sum(by_path[path], add_update)
            for path, value in traced.outputs[0].items()
            if path in by_path and by_path[path].shape == value.shape
        }

    def _trace(self, applying: bool, overrides: Overrides, *args: Flat) -> Traced:
        grads, state, params, _ = args
        optimizer = self._optimizer(params)

        def update(
            grads: PyTree, state: PyTree, params: PyTree, extra: PyTree
        ) -> tuple[PyTree, PyTree]:
            like_state = overrides.constrained
            updates, state = optimizer.update(like_state(grads), state, like_state(params), **extra)
            if overrides.of_params:
                updates = jax.tree.map(typed_like, updates, grads)
            return apply_updates(params, updates) if applying else updates, state

        try:
            traced = Traced.of(update, *args, keep=(_STATE, _PARAMS))
        except (AttributeError, TypeError, ValueError):
            self._require_own_state(grads, state, params)
            raise
        # Broadcasting lets many a wrong state through without an error.
        like = params if params.arrays else grads
        if _reshaped(traced.types(1), state) or _reshaped(traced.types(0), like):
            self._require_own_state(grads, state, params)
        return traced

    def _require_own_state(self, grads: Flat, state: Flat, params: Flat) -> None:
        """Raises if `state` is not what `init` gives. Only called once something looks wrong."""
        for like in filter(lambda flat: flat.arrays, (params, grads)):
            try:
                expected = self._traced_init(like).types(0)
            except Exception:  # The optimizer's own error is then the better one.
                continue
            checks.require_matching_state(state, expected)

    def _traced_init(self, params: Flat) -> Traced:
        return Traced.of(lambda p: (self._optimizer(params).init(p),), params)

    def _weights(self, traced: Traced, params: Flat) -> frozenset[Value]:
        """Parameters, and state that starts as them or is computed from them, keep their type."""
        if self.options.wire_dtype is None:
            return frozenset()
        init = self._traced_init(params) if params.arrays else None
        return frozenset(staging.weights_in(traced, init))


def _reshaped(new: Flat, old: Flat) -> bool:
    shapes = {path: np.shape(x) for path, x in old.items()}
    return any(shapes.get(path, x.shape) != x.shape for path, x in new.items())


def _flattened(grads: PyTree, state: PyTree, params: PyTree, extra: PyTree) -> list[Flat]:
    """A Python number is traced among the gradients and the state, and is a constant elsewhere."""
    return [Flat.of(grads), Flat.of(state), Flat.of(params, ()), Flat.of(extra, ())]
