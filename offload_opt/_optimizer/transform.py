"""`offload`: the optax face of the compiler."""

from collections.abc import Callable

import jax
import optax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from offload_opt._flat import Path, PyTree
from offload_opt._optimizer import accumulation
from offload_opt._optimizer.engine import Engine
from offload_opt._state import checks
from offload_opt._state.options import Options


class OffloadedTransformation(optax.GradientTransformationExtraArgs):
    """What `offload` returns: optax's `init` and `update`, and `apply`."""

    __slots__ = ()

    def apply(
        self, grads: optax.Updates, state: optax.OptState, params: PyTree, **extra: object
    ) -> tuple[PyTree, optax.OptState]:
        """`update` and `optax.apply_updates` in one: returns new parameters and new state.

        Each update is applied and freed before the next one comes back from the host. Each
        parameter is returned in the memory that it came in.
        """
        return engine_of(self).apply(grads, state, params, **extra)


def engine_of(tx: OffloadedTransformation) -> Engine:
    return tx.update.__self__  # pyright: ignore[reportAttributeAccessIssue]


def apply_any(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, **extra: object
) -> tuple[PyTree, PyTree]:
    """`tx.apply`, or the same from `update` for any other optimizer."""
    if isinstance(tx, OffloadedTransformation):
        return tx.apply(grads, state, params, **extra)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def offload(
    inner: optax.GradientTransformation | optax.MultiSteps,
    *,
    mode: str = "host",
    min_size: int = 65_536,
    select: PyTree = None,
    state_sharding: Callable[[Path, jax.ShapeDtypeStruct], NamedSharding | None] | None = None,
    device_budget: float | None = None,
    wire_dtype: DTypeLike | None = None,
    master_dtype: DTypeLike | None = None,
    gradients: str = "device",
    state_bits: int | None = None,
) -> OffloadedTransformation:
    """Keeps the state of `inner` in `pinned_host` memory.

    The results are those of `inner`, to rounding, and the state is the same pytree, unless
    `wire_dtype`, `master_dtype` or `state_bits` is set.

    Args:
      inner: any optax optimizer. Wrap the outermost one.
      mode: `"host"` updates the state on the host's CPU. `"stream"` brings it to the device a
        piece at a time. `"auto"` gives each leaf to one or the other, by a cost model.
      min_size: leaves of fewer elements stay on the device.
      select: which of the other leaves to offload: a mask over the parameters, as optax takes
        them, or a function of a state leaf's `(path, leaf)`.
      state_sharding: a function of an offloaded leaf's `(path, leaf)` that returns its own
        `NamedSharding`, or None to follow the parameter.
      device_budget: bytes of state that may stay on each device. Only the rest is offloaded.
      wire_dtype: the type in which gradients and updates cross the link.
      master_dtype: keep master weights of this type for narrower parameters. The state becomes
        a named pair, `inner` and `master`.
      gradients: where gradients wait if the update needs all of them first, as clipping by global
        norm does: on the `"device"`, or in `"host"` memory. The results are the same.
      state_bits: 8 keeps moments in 8 bits, and master weights as 16-bit corrections. That changes
        the state and the numbers. It is streamed in every mode. `place` converts state.

    Example:
      >>> tx, params = offload_opt.offload(optax.adamw(1e-3)), {"w": jnp.ones((256, 256))}
      >>> params, state = tx.apply(params, tx.init(params), params)
      >>> state[0].mu["w"].sharding.memory_kind
      'pinned_host'
    """
    checks.require_optimizer(inner, "offload")
    options = Options(
        mode,
        min_size,
        select,
        state_sharding,
        device_budget,
        wire_dtype,
        master_dtype,
        gradients,
        state_bits,
    )
    optimizer = accumulation.with_cheap_micro_steps(inner)
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    engine = Engine(optimizer, options)
    return OffloadedTransformation(engine.init, engine.update)
