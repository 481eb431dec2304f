"""Optimizers that Hypothesis writes, against plain JAX."""

import functools

import jax
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt._tools.planner.targets import Target
from tests.support import (
    assert_close,
    assert_equal,
    assert_on_host,
    examples,
    generated,
    optimizers,
    random_tree,
    train,
)
from tests.support.compiling import assert_sound, both_targets, compile_step

pytestmark = pytest.mark.slow
modes = st.sampled_from(["host", "stream"])


def optimizer(program):
    return optax.GradientTransformation(
        generated.init, functools.partial(generated.update, program)
    )


@examples(30)
@given(generated.programs, generated.shapes, generated.dtypes, modes)
def test_programs(program, shape, dtype, mode):
    with jax.enable_x64(dtype == "float64"):
        inner = optimizer(program)
        tx = offload_opt.offload(inner, mode=mode, min_size=0)
        start = generated.whole_numbers(shape, dtype, 0)
        got, want, plain = (None, tx.init(start)), (None, inner.init(start)), jax.jit(inner.update)
        for seed in range(1, 4):
            x = generated.whole_numbers(shape, dtype, seed)
            got, want = tx.update(x, got[1]), plain(x, want[1])
            assert_equal(got, want)
            assert_on_host(got[1])


LINKS = [
    "scale_by_adam",
    "scale_by_rms",
    "scale_by_belief",
    "trace",
    "ema",
    "clip_by_global_norm",
    "clip_by_block_rms",
    "add_decayed_weights",
    "scale_by_trust_ratio",
    "scale_by_schedule",
    "add_noise",
    "apply_every",
    "centralize",
    "masked",
    "apply_if_finite",
    "scale_by_novograd",
]


@examples(12)
@given(st.lists(st.sampled_from(LINKS), min_size=2, max_size=4), modes, st.sampled_from([0, 100]))
def test_chains(names, mode, min_size):
    inner = optax.chain(*map(optimizers.build, names), optax.scale(-0.01))
    got = train(offload_opt.offload(inner, mode=mode, min_size=min_size), random_tree())
    assert_close(got, train(inner, random_tree()), rtol=1e-3, atol=1e-5)
    assert_on_host(got[1], min_size)


def compile_program(name, program, dtype, devices):
    target = Target(name, {"data": devices})
    with jax.enable_x64(dtype == "float64"):
        tx = offload_opt.offload(optimizer(program), min_size=0)
        x = target.abstract(jax.ShapeDtypeStruct((32, 128), dtype), P("data"))
        return compile_step(target, tx.update, x, offload_opt.abstract_state(tx, x))


@pytest.mark.compiler
@both_targets
@examples(15)
@given(generated.programs, generated.dtypes, st.sampled_from([1, 4]))
def test_programs_compile(compiler, target, program, dtype, devices):
    assert assert_sound(
        compiler(compile_program, target, program, dtype, devices)
    ).host_parameters()
