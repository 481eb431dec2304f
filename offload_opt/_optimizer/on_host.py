"""`on_host`: offloading for any function with state."""

import functools
from collections.abc import Callable

import jax

from offload_opt._compiler.ir.update import Strategy
from offload_opt._flat import REAL_NUMBERS, Flat, PyTree
from offload_opt._optimizer import staging
from offload_opt._state import capacity, checks
from offload_opt._state.selection import can_offload


def on_host(
    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], control_flow: str = "auto"
) -> Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]:
    """Splits `fn(inputs, state) -> (outputs, state)` between the device and the host.

    Every non-empty array of rank 1 or more in `state` comes back in `pinned_host` memory, and
    elementwise work on it runs on the host. `outputs` are on the device.

    Args:
      fn: a function that JAX can trace.
      control_flow: `"inside"` keeps a `cond`, `switch`, `while` or `scan` over state within one
        host region. `"auto"` lets the compiler choose.

    Example:
      >>> average = offload_opt.on_host(lambda x, mean: (None, 0.9 * mean + 0.1 * x))
      >>> _, mean = average(jnp.ones(4), jnp.zeros(4))
      >>> mean.sharding.memory_kind
      'pinned_host'
    """
    if not callable(fn):
        raise TypeError(f"on_host needs a function fn(inputs, state), not {type(fn).__name__}.")
    if control_flow not in ("auto", "inside"):
        raise ValueError(f'Unknown control_flow={control_flow!r}. Use "auto" or "inside".')

    def pair(inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        results = fn(inputs, state)
        if not isinstance(results, tuple | list) or len(results) != 2:
            raise TypeError("The function given to on_host must return a pair: (outputs, state).")
        return results[0], results[1]

    def stage(inputs: Flat, state: Flat) -> list[Flat]:
        traced = staging.Traced.of(pair, inputs, state, keep=[1])
        before = [can_offload(jax.typeof(x)) for x in state.arrays]
        after = [can_offload(aval) for aval in traced.types(1).arrays]
        strategy = Strategy(control_flow=control_flow)
        return traced.run(traced.update({1: before}, {1: after}, strategy, {1: 1}), [inputs, state])

    staged = staging.Staged(stage)

    @functools.wraps(fn)
    def wrapped(inputs: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        if staging.is_nested():
            return fn(inputs, state)
        checks.refuse_pmap()
        capacity.require_host_memory(jax.local_devices()[0])
        outputs, new_state = staged(Flat.of(inputs, REAL_NUMBERS), Flat.of(state))
        return outputs.tree(), new_state.tree()

    return wrapped
