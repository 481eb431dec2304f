"""One offloaded optimizer: its `init`, `update` and `apply`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from offload_opt import _capacity, _checks, _compat, _observer, _selection, _split, _wrappers
from offload_opt._compiler import hints, host_call, rewrite
from offload_opt._compiler.graph import Value
from offload_opt._flat import REAL_NUMBERS, Flat
from offload_opt._initial import initial_state
from offload_opt._master import add_update
from offload_opt._options import Options
from offload_opt._split import Traced
from offload_opt._state_sharding import Overrides, typed_like


def apply_updates(params: Any, updates: Any) -> Any:
    """`optax.apply_updates`, but a parameter whose update is None stays as it is."""
    return jax.tree.map(
        lambda p, u: p if p is None or u is None else add_update(p, u),
        params,
        updates,
        is_leaf=lambda x: x is None,
    )


class Engine:
    def __init__(self, optimizer: Any, options: Options) -> None:
        self.optimizer, self.options = optimizer, options
        self._staged = {
            applying: _split.Staged(functools.partial(self._split_step, applying))
            for applying in (False, True)
        }

    def init(self, params: Any) -> Any:
        flat = Flat.of(params, ())
        if _split.is_nested() or not jax.tree.leaves(params):
            return self.optimizer.init(params)
        _checks.refuse_pmap()
        _wrappers.refuse_multi_steps()
        if self.options.master_dtype is not None:
            _wrappers.warn_of_later_links()
        _capacity.require_host_memory(jax.local_devices()[0])
        return initial_state(self.optimizer, self.options, flat).tree()

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return self._step(False, updates, state, params, extra)

    def apply(self, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise TypeError("apply needs the parameters: apply(grads, state, params).")
        return self._step(True, grads, state, params, extra)

    def _step(self, applying: bool, grads: Any, state: Any, params: Any, extra: Any) -> Any:
        if _split.is_nested():
            updates, state = self.optimizer.update(grads, state, params, **extra)
            return apply_updates(params, updates) if applying else updates, state
        _checks.refuse_pmap()
        staging = _compat.is_staging()
        # Run eagerly, a float is an argument, so that a new value compiles nothing.
        args = (
            Flat.of(grads),
            Flat.of(state),
            Flat.of(params, ()),
            Flat.of(extra, () if staging else REAL_NUMBERS),
        )
        if not staging:
            self._placement(*args[:3])
        # A function among the arguments may close over values that change between eager calls.
        cache = not any(callable(leaf) for *_, leaf in args[3].others)
        first, new_state = self._staged[applying](*args, cache=cache)
        return first.tree(), new_state.tree()

    def _placement(self, grads: Flat, state: Flat, params: Flat) -> tuple[list[bool], Overrides]:
        types = state.holding(map(jax.typeof, state.arrays))
        model = params if params.arrays else grads
        on_host = _selection.choose(self.options, types, model)
        overrides = Overrides.find(self.options, types, on_host, model)
        for root, others in (("params", params), ("grads", grads)):
            _checks.require_matching_shardings(state, on_host, overrides.of_state, root, others)
        return on_host, overrides

    def _split_step(
        self, applying: bool, grads: Flat, state: Flat, params: Flat, extra: Flat
    ) -> list[Flat]:
        on_host, overrides = self._placement(grads, state, params)
        for x, flag in zip(state.arrays, on_host, strict=True):
            if flag and not host_call.is_on_host(x):
                _observer.current().slipped[id(x)] = x
        traced = self._trace(applying, overrides, grads, state, params, extra)
        for value in traced.inputs[2].arrays:
            value.kept = not applying
        if self.options.wire_dtype is not None:
            self._mark_weights(traced, params)

        was_on_host = dict(zip(state.paths, on_host, strict=True))
        types = traced.types(1)
        if not was_on_host.keys() >= set(types.paths):
            chosen = _selection.choose(self.options, types, params if params.arrays else grads)
            was_on_host = dict(zip(types.paths, chosen, strict=True)) | was_on_host
        ends_on_host = [was_on_host[path] for path in types.paths]
        first, new_state = traced.run(
            (grads, state, params, extra),
            {1: on_host},
            {1: ends_on_host},
            self.options.strategy(),
            None if applying else _sequels(traced.outputs[0], params),
        )
        return [_sharded_like(first, params), _sharded_like(new_state, state)]

    def _trace(self, applying: bool, overrides: Overrides, *args: Flat) -> Traced:
        grads, state, params, _ = args

        def step(grads: Any, state: Any, params: Any, extra: Any) -> tuple[Any, Any]:
            spread = overrides.spread
            updates, state = self.optimizer.update(spread(grads), state, spread(params), **extra)
            if overrides.of_params:
                updates = jax.tree.map(typed_like, updates, grads)
            return apply_updates(params, updates) if applying else updates, state

        def check() -> None:
            for model in filter(lambda flat: flat.arrays, (params, grads)):
                init = functools.partial(self._initial_types, model)
                _checks.require_matching_state(init, state)

        try:
            traced = Traced.of(step, *args)
        except (AttributeError, TypeError, ValueError):
            check()
            raise
        # Broadcasting lets many a wrong state through without an error.
        if _reshaped(traced.types(1), state) or _reshaped(
            traced.types(0), params if params.arrays else grads
        ):
            check()
        return traced

    def _initial_types(self, params: Flat) -> Flat:
        return Traced.of(lambda p: (self.optimizer.init(p),), params).types(0)

    def _mark_weights(self, traced: Traced, params: Flat) -> None:
        """Parameters, and state that starts as them or is computed from them, keep their type."""
        state = dict(traced.inputs[1].items())
        for value in traced.inputs[2].arrays:
            value.exact = True
        if params.arrays:
            init = Traced.of(lambda p: (self.optimizer.init(p),), params)
            for value in init.graph.inputs:
                value.exact = True
            rewrite.mark_exact(init.graph, {})
            for path, value in init.outputs[0].items():
                if path in state:
                    state[path].exact = value.exact
        position = {value: index for index, value in enumerate(traced.graph.inputs)}
        new_state = enumerate(traced.outputs[1].paths, len(traced.outputs[0].paths))
        rewrite.mark_exact(
            traced.graph, {o: position[state[p]] for o, p in new_state if p in state}
        )


def _reshaped(new: Flat, old: Flat) -> bool:
    shapes = {path: np.shape(x) for path, x in old.items()}
    return any(shapes.get(path, x.shape) != x.shape for path, x in new.items())


def _sharded_like(new: Flat, old: Flat) -> Flat:
    """Left to itself, XLA may shard a result otherwise, and the next step would compile again."""
    models = dict(old.items())
    return new.holding(hints.shard_like(x, models[p]) if p in models else x for p, x in new.items())


def _sequels(updates: Flat, params: Flat) -> dict[Value, Callable[[Any], Any]]:
    """The sums that the caller of `update` will compute next, for later transfers to wait on."""
    by_path = dict(params.items())
    return {
        value: functools.partial(add_update, by_path[path])
        for path, value in updates.items()
        if path in by_path
        and np.shape(by_path[path]) == value.shape
        and not host_call.is_on_host(by_path[path])
    }
