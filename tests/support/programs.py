"""Functions of (x, state) that each stress one part of the compiler."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

import offload_opt


def branch(x, s):
    return lax.cond(x.sum() > 0, lambda: (s * x, s + jnp.sin(x)), lambda: (x, s))


def switch(x, s):
    branches = [lambda: (x, s), lambda: (s, 2 * s), lambda: (x * s, jnp.zeros_like(s))]
    return lax.switch((x[0, 0] * 2).astype(jnp.int32), branches)


def loop(x, s):
    limit = 2 + (x.sum() > 0)
    _, s = lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, 0.5 * c[1] + x), (0, s))
    return s - x, s


def scan(x, s):
    (s, total), _ = lax.scan(lambda c, _: ((0.9 * c[0] + x, c[1] + c[0]), None), (s, x), length=3)
    return total, s


def nested(x, s):
    def turn(i, s):
        return lax.cond(i % 2 == 0, lambda: s + x, lambda: jnp.tanh(s))

    s = lax.cond(x.sum() > 0, lambda: lax.fori_loop(0, 3, turn, s), lambda: s)
    return x + s, s


def loop_in_a_switch(x, s):
    branches = [lambda: s * x, lambda: s, lambda: lax.fori_loop(0, 2, lambda _, s: s + x, s)]
    return x, 0.5 * lax.switch((x[0, 0] * 2).astype(jnp.int32), branches)


def loop_on_a_norm(x, s):
    s = lax.while_loop(lambda s: jnp.abs(s).max() > 0.5, lambda s: 0.5 * s + 0.01 * x, s)
    return x, s


def scan_over_slices(x, s):
    s, sums = lax.scan(lambda s, c: (s * c + x, s.sum()), s, jnp.array([0.5, 0.25, 2.0]))
    return x * sums[-1], s


def scan_over_state(x, s):
    _, s = lax.scan(lambda c, row: (c + row, c * row), x[0], s)
    return x, s


def batched_loop(x, s):
    def shrink(row):
        return lax.while_loop(lambda row: jnp.abs(row).max() > 0.5, lambda row: row / 2, row)

    return jax.vmap(shrink)(s + x), s + x


@jax.jit
def _halve_twice(x):
    return lax.fori_loop(0, 2, lambda _, x: 0.5 * x, x)


CONTROL_FLOW = {f.__name__: f for f in (branch, switch, loop, scan, nested)}
ALL = CONTROL_FLOW | {
    **{
        f.__name__: f for f in (loop_in_a_switch, loop_on_a_norm, scan_over_slices, scan_over_state)
    },
    "batched_loop": batched_loop,
    "unchanged": lambda x, s: (x + s, s),
    "simplifies_to_unchanged": lambda x, s: (x * s, s * 1.0 + 0.0),
    "unchanged_in_a_branch": lambda x, s: (x, lax.cond(x.sum() > 0, lambda: s * 1, lambda: s + x)),
    "overwritten": lambda x, s: (s, x),
    "both_sides": lambda x, s: (s + x, s + x),
    "two_visits": lambda x, s: (x, (0.5 * s + x) / jnp.linalg.norm(0.5 * s + x) + s),
    "shared_callee": lambda x, s: (_halve_twice(x), _halve_twice(s)),
    "decomposition": lambda x, s: (x * jnp.linalg.eigvalsh(s @ s.T)[-1], s + x),
}


def conditional(g, s, params=None):
    """Updates only if the logarithms of the gradient sum to more than zero."""
    g = jnp.log(g)
    return lax.cond(g.sum() > 0, lambda: ((s + jnp.sin(g)) * g, s + jnp.sin(g)), lambda: (g, s))


def conditional_as(variant):
    if variant == "inside":
        return offload_opt.on_host(conditional, control_flow="inside")
    return offload_opt.offload(optax.GradientTransformation(jnp.zeros_like, conditional)).update
