"""Small donated steps, compared with plain optax on this machine's first device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offload_opt._compat import Array
from offload_opt._jit.jitted import jit
from offload_opt._optimizer.transform import apply_any, offload
from offload_opt._state.placement import abstract_state, place

_ELEMENTS = 2**17  # Enough for two threads.


def pass_is_sound() -> bool:
    """Takes every form that the XLA pass rewrites: a whole leaf, and layers in a `scan`."""
    ramp = np.linspace(-1, 1, 4 * _ELEMENTS, dtype=np.float32).reshape(4, -1)
    return matches(optax.adam(0.1), "host", [ramp[0], ramp[1:]])


def matches(inner: optax.GradientTransformation, mode: str, start: Sequence[np.ndarray]) -> bool:
    """Whether two steps agree, the second of which reads state that the first wrote in place.

    `start` is a vector, and a stack of such vectors.
    """

    def loss(params: Sequence[Array]) -> Array:
        return jax.lax.scan(lambda x, w: (x + w * w * x, None), params[0], params[1])[0].sum()

    def train(tx: optax.GradientTransformation) -> list[np.ndarray]:
        step = jit(lambda p, s: apply_any(tx, jax.grad(loss)(p), s, p), donate_argnums=(0, 1))
        params = jax.device_put([x.copy() for x in start], jax.local_devices()[0])
        # From NumPy, which saves compiling `init`.
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract_state(tx, params))
        return list(map(np.array, jax.tree.leaves(step(*step(params, place(tx, zeros, params))))))

    pairs = zip(train(offload(inner, mode=mode)), train(inner), strict=True)
    return all(np.allclose(got, want, rtol=1e-3, atol=1e-5, equal_nan=True) for got, want in pairs)


def non_finite_values_match(mode: str) -> bool:
    ramp = np.linspace(-1, 1, 3 * _ELEMENTS, dtype=np.float32).reshape(3, -1)
    ramp[0, :3] = jnp.nan, jnp.inf, -jnp.inf
    return all(matches(x, mode, [ramp[0], ramp[1:]]) for x in (optax.adamw(0.1), optax.adamax(0.1)))
