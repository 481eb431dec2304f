"""A conditional update of host state, timed beside a device-only version."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import offload_opt

SIZE = 1024 * 1024
# The logarithms of these are finite, and sum to either side of zero.
GRADIENTS = {"update": 2.0, "skip": 0.5}

Step = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def step(g: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
    g = jnp.log(g)

    def update() -> tuple[jax.Array, jax.Array]:
        new = s + jnp.sin(g)
        return new * g, new

    return lax.cond(jnp.sum(g) > 0, update, lambda: (g, s))


def _as_optimizer() -> Step:
    def update(g: Any, s: Any, params: Any = None) -> tuple[Any, Any]:
        return step(g, s)

    return offload_opt.offload(optax.GradientTransformation(jnp.zeros_like, update)).update  # pyright: ignore


VARIANTS: dict[str, Callable[[], Step]] = {
    "device": lambda: step,
    "inside": lambda: offload_opt.on_host(step, control_flow="inside"),
    "optax": _as_optimizer,
}


def runner(variant: str, gradient: float) -> Callable[[], tuple[jax.Array, jax.Array]]:
    """Compiles ahead of time. Each call makes a gradient, donates it with the state, and waits."""
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    memory = device.with_memory_kind("device" if variant == "device" else "pinned_host")
    fresh = jax.jit(functools.partial(jnp.full, SIZE, gradient, jnp.float32), out_shardings=device)
    state = jax.device_put(np.ones(SIZE, np.float32), memory)
    compiled = (
        offload_opt.jit(VARIANTS[variant](), donate_argnums=(0, 1)).lower(fresh(), state).compile()
    )

    def run() -> tuple[jax.Array, jax.Array]:
        nonlocal state
        delta, state = jax.block_until_ready(compiled(fresh(), state))
        return delta, state

    return run


def main() -> None:
    print(
        f"Executed on {jax.devices()[0].device_kind}, JAX {jax.__version__}. Milliseconds a call."
    )
    print(f"{'branch':8}{'variant':9}{'timeit(10)':>11}  repeat(5, 10)")
    for branch, gradient in GRADIENTS.items():
        for variant in VARIANTS:
            run = runner(variant, gradient)
            run()
            timer = timeit.Timer(run)
            once, repeats = timer.timeit(10), timer.repeat(5, 10)
            if not np.isfinite(np.asarray(run()[0])).all():
                raise RuntimeError(f"The {branch} branch of {variant} gave a non-finite result.")
            print(f"{branch:8}{variant:9}{100 * once:11.3f} ", *(f"{100 * t:.3f}" for t in repeats))


if __name__ == "__main__":
    main()
