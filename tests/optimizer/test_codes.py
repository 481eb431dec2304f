"""The 8-bit codes of moments, and the corrections that stand for master weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from offload_opt._state import codes
from tests.support import assert_equal, examples


@jax.jit
def through(x, count=0):
    scales = codes.scales(x, block=codes.BLOCK)
    return codes.decode(codes.encode(x, scales, jnp.uint32(count)), scales, dtype=jnp.float32)


magnitudes = st.one_of(st.just(0.0), st.floats(2.0**-100, 2.0**100, width=32))
blocks = arrays(np.float32, (2, 64), elements=magnitudes)
signs = st.one_of(st.just(1), arrays(np.int8, (2, 64), elements=st.sampled_from([-1, 1])))


@examples(100)
@given(blocks, signs, st.integers(0, 1000))
def test_a_value_is_near_its_code_and_a_code_stays_itself(sizes, signs, count):
    x = sizes * signs
    y = np.asarray(through(x, count))
    largest = np.repeat(sizes.reshape(2, -1, codes.BLOCK).max(-1), codes.BLOCK, -1)
    assert np.all(np.abs(y - x) <= largest / 60)
    assert np.all(np.sign(y) * np.sign(x) >= 0)
    assert np.all(y[x == 0] == 0)
    assert_equal(through(y, count + 1), y)


@examples(100)
@given(blocks)
def test_a_second_moment_never_rounds_to_zero(x):
    assert np.array_equal(through(x) > 0, x > 0)


@pytest.mark.parametrize("first", [1.0, -1.0])
def test_nan_and_infinity_stay_where_they_are(first):
    x = np.full(64, 0.5, np.float32)
    x[[0, 3, 4, 40]] = first / 2, np.nan, np.inf, first * np.inf
    assert_equal(through(x), x)


@pytest.mark.parametrize("sign", [1, -1])
def test_slow_decay_still_decays(sign):
    """Each step is a twentieth of the gap between codes, beside a value that holds the scale."""
    x = sign * np.random.default_rng(0).uniform(0.2, 0.9, (64, 64)).astype(np.float32)
    x[:, :: codes.BLOCK] = 1
    rate = np.where(x == 1, 1, 0.999).astype(np.float32)
    y = jax.lax.fori_loop(0, 1000, lambda n, y: through(y * rate, n), x)
    assert (y / x)[x != 1].mean() == pytest.approx(0.999**1000, rel=0.02)


def test_a_coarse_divisor_has_the_right_reciprocal_on_average():
    x = np.full((1, 2**16), 6 * 253.0**-4, np.float32)  # Between codes 1 and 2.
    x[:, :: codes.BLOCK] = 1
    assert (x / through(x))[x != 1].mean() == pytest.approx(1, rel=0.05)


def test_a_float16_master_is_exact_down_to_the_documented_size():
    master = np.geomspace(1e-10, 1e-3, 4096, dtype=np.float32) * np.float32([[1], [-1]])
    kept = codes.master(master.astype(jnp.float16), codes.correction(master, dtype=jnp.float16))
    is_tiny, error = np.abs(master) < 2**-17, np.abs(kept - master)
    assert error[is_tiny].max() <= 2**-25
    assert np.all(error[~is_tiny] <= np.spacing(np.abs(master[~is_tiny])))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_weight_and_its_correction_are_the_master(dtype):
    master = np.random.default_rng(0).normal(size=4096).astype(np.float32)
    master = master[np.abs(master) > 1e-3]
    correction = jax.jit(functools.partial(codes.correction, dtype=dtype))(master)
    assert_equal(jax.jit(codes.master)(master.astype(dtype), correction), master)
    loaded = np.array([0, np.inf, -3, np.nan], dtype)
    assert_equal(codes.master(loaded, correction[:4]).astype(dtype), loaded)
