"""`on_host`: the splitter for any function with state."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from offload_opt import _capacity, _checks, _observer, _split
from offload_opt._compiler import hints, host_call
from offload_opt._compiler.strategy import Strategy
from offload_opt._flat import REAL_NUMBERS, Flat
from offload_opt._selection import can_offload


def on_host(
    fn: Callable[[Any, Any], tuple[Any, Any]], control_flow: str = "auto"
) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Splits `fn(inputs, state) -> (outputs, state)` between the device and the host.

    Every non-empty array of rank 1 or more in `state` comes back in `pinned_host` memory, and
    elementwise work on it runs on the host. `outputs` are on the device.

    Args:
      fn: a function that JAX can trace.
      control_flow: `"inside"` keeps a `cond`, `switch`, `while` or `scan` over state within one
        host region. `"auto"` lets the splitter choose.
    """
    if not callable(fn):
        raise TypeError(f"on_host needs a function fn(inputs, state), not {type(fn).__name__}.")
    if control_flow not in ("auto", "inside"):
        raise ValueError(f'Unknown control_flow={control_flow!r}. Use "auto" or "inside".')

    def pair(inputs: Any, state: Any) -> tuple[Any, Any]:
        results = fn(inputs, state)
        if not isinstance(results, tuple | list) or len(results) != 2:
            raise TypeError("The function given to on_host must return a pair: (outputs, state).")
        return results[0], results[1]

    def split(inputs: Flat, state: Flat) -> list[Flat]:
        traced = _split.Traced.of(pair, inputs, state)
        before = [can_offload(jax.typeof(x)) for x in state.arrays]
        after = [can_offload(aval) for aval in traced.types(1).arrays]
        for x, on_host in zip(state.arrays, before, strict=True):
            if on_host and not host_call.is_on_host(x):
                _observer.current().slipped[id(x)] = x
        strategy = Strategy(control_flow=control_flow)
        outputs, new = traced.run([inputs, state], {1: before}, {1: after}, strategy)
        old = dict(state.items())
        return [outputs, new.holding(hints.shard_like(x, old.get(p, x)) for p, x in new.items())]

    staged = _split.Staged(split)

    @functools.wraps(fn)
    def wrapped(inputs: Any, state: Any) -> tuple[Any, Any]:
        if _split.is_nested():
            return fn(inputs, state)
        _checks.refuse_pmap()
        _capacity.require_host_memory(jax.local_devices()[0])
        outputs, new_state = staged(Flat.of(inputs, REAL_NUMBERS), Flat.of(state))
        return outputs.tree(), new_state.tree()

    return wrapped
