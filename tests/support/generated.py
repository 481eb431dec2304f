"""Hypothesis strategies for small programs over (x, state), kept as data so that they pickle."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax


def _real(x):
    return jnp.real(x).astype(jnp.float32)


def _mix(a, b):
    if a.ndim != 2 or not a.size:
        return a - b
    return (
        (a @ (b.T @ b > 1).astype(a.dtype))
        if not jnp.iscomplexobj(a)
        else a @ jnp.eye(a.shape[1], dtype=a.dtype)
    )


# None of these rounds on small whole numbers, so every dtype can be compared exactly.
OPERATIONS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "negate": lambda a, b: -a,
    "one": lambda a, b: a * 1,
    "first": lambda a, b: a,
    "zeros": lambda a, b: jnp.zeros_like(a),
    "larger": lambda a, b: jnp.where(_real(a) > _real(b), a, b),
    "clip": lambda a, b: jnp.clip(_real(a * b), -3, 3).astype(a.dtype),
    "count": lambda a, b: a + (jnp.sum(_real(b) > 0) % 2).astype(a.dtype),
    "flip": lambda a, b: jnp.flip(a),
    "matmul": lambda a, b: jnp.clip(_real(_mix(a, b)), -3, 3).astype(a.dtype),
}

_register = st.integers(0, 2)
_assignment = st.tuples(st.sampled_from(sorted(OPERATIONS)), _register, _register, _register)


def _blocks(statement):
    return st.lists(statement, min_size=1, max_size=3)


def _control(statement):
    block = _blocks(statement)
    return st.one_of(
        st.tuples(st.just("cond"), block, block),
        st.tuples(st.just("switch"), block, block, block),
        st.tuples(st.sampled_from(["while", "scan", "vmap"]), block),
    )


programs = _blocks(st.recursive(_assignment, _control, max_leaves=5))
shapes = st.sampled_from([(), (0,), (1,), (5,), (3, 0), (1, 1), (4, 3), (2, 3, 2)])
dtypes = st.sampled_from(["float32", "bfloat16", "int32", "complex64", "float64"])


def _run(block, registers):
    for kind, *rest in block:
        choice = jnp.sum(_real(registers[0]) > 0)
        bodies = [lambda r, body=body: _run(body, r) for body in rest]
        if kind == "cond":
            registers = lax.cond(choice % 2 == 0, *bodies, registers)
        elif kind == "switch":
            registers = lax.switch(choice % 3, bodies, registers)
        elif kind == "while":
            registers = lax.fori_loop(0, choice % 3, lambda _, r, f=bodies[0]: f(r), registers)
        elif kind == "scan":
            registers, _ = lax.scan(lambda r, _, f=bodies[0]: (f(r), None), registers, length=2)
        elif kind == "vmap":
            # The two lanes take different branches, and their loops end at different turns.
            lanes = jax.vmap(bodies[0])([jnp.stack([r, -r]) for r in registers])
            registers = [lanes[0][0], lanes[1][1], lanes[2][0]]
        else:
            target, a, b = rest
            registers = list(registers)
            value = OPERATIONS[kind](registers[a], registers[b])
            registers[target] = (
                jnp.where(jnp.abs(value) > 50, jnp.ones_like(value), value)
                if kind in ("add", "subtract")
                else value
            )
    return list(registers)


def update(program, x, state, params=None):
    """`state` is two arrays like `x`, and a pair of keys."""
    x, a, b = _run(program, [x, state[0], state[1]])
    return x, (a, b, jax.random.split(state[2][0]))


def init(x):
    return jnp.zeros_like(x), x, jax.random.split(jax.random.key(0))


def whole_numbers(shape, dtype, seed):
    return jnp.asarray(np.random.default_rng(seed).integers(-2, 3, shape), dtype)
