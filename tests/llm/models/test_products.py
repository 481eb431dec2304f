"""Matmuls whose weight gradient is summed in float32, and those in FP8."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

from offload_opt.llm.models import lora
from offload_opt.llm.models.config import Experts
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.products import Matrix
from tests.support import assert_close
from tests.support.decoders import loss_of
from tests.support.runtime import random_weights

DENSE = Decoder(2, 32, 48, 2, 1, 32).run_with(piece_tokens=8)
TOKENS = np.random.default_rng(0).integers(0, 32, (3, 9)).astype(np.int32)


def rounded(x, dtype):
    scale = 2.0 ** (np.floor(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(dtype).max))) + 1)
    return (x / scale).astype(dtype).astype(np.float32) * np.float32(scale)


def product_and_gradients(x, w, gradient, fp8):
    result, pull_back = jax.vjp(lambda x, w: x @ Matrix.of(w, fp8=fp8), x, w)
    return result, *pull_back(gradient)


def arrays(size=1.0):
    random = np.random.default_rng(0)
    return [size * random.normal(size=x).astype("f") for x in ((24, 16), (16, 8), (24, 8))]


def test_without_fp8_it_is_a_matmul():
    x, w, gradient = arrays()
    want = x @ w, gradient @ w.T, x.T @ gradient
    assert_close(product_and_gradients(x, w, gradient, False), want, atol=1e-5)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
def test_fp8_rounds_each_operand_once_at_any_size(size):
    given = arrays(size)
    x, w = (rounded(x, ml_dtypes.float8_e4m3fn) for x in given[:2])
    gradient = rounded(given[2], ml_dtypes.float8_e5m2)
    got = [x / size**2 for x in product_and_gradients(*given, True)]
    assert_close(got, [x / size**2 for x in (x @ w, gradient @ w.T, x.T @ gradient)], atol=1e-4)


def test_fp8_keeps_zeros_and_shows_an_overflow():
    x, w, gradient = arrays()
    assert not any(map(np.any, product_and_gradients(0 * x, w, 0 * gradient, True)))
    gradient[0, 0] = np.inf
    assert not np.isfinite(product_and_gradients(x, w, gradient, True)[2]).all()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "model",
    [
        DENSE,
        DENSE.run_with(piece_tokens=4, saved=("q", "attention")),
        dataclasses.replace(DENSE, experts=Experts(4, 4, 16)),
    ],
    ids=["dense", "long rows", "experts"],
)
def test_a_models_gradients_in_fp8_are_near_the_exact_ones(model):
    weights = random_weights(model.parameters())
    exact, got = (
        jax.jit(jax.grad(loss_of(model.run_with(fp8=x))))(weights, TOKENS) for x in (False, True)
    )
    for name, want in exact["layers"].items():
        error = np.linalg.norm(got["layers"][name] - want) / np.linalg.norm(want)
        assert 1e-3 < error < 0.3, name


def test_adapters_learn_beside_frozen_weights_in_fp8():
    weights = jax.device_put(random_weights(DENSE.parameters()))
    adapters = lora.init(DENSE, 2, jax.random.key(0))

    def gradient(model):
        loss = jax.grad(lambda own: loss_of(model)(lora.joined(weights, own), TOKENS))
        return jax.jit(loss)(adapters)

    exact, got = gradient(DENSE), gradient(DENSE.run_with(fp8=True))
    assert 1e-3 < optax.tree.norm(optax.tree.sub(got, exact)) / optax.tree.norm(exact) < 0.3


def test_the_head_and_the_router_keep_their_types():
    model = dataclasses.replace(DENSE, vocab=56, experts=Experts(5, 2, 16)).run_with(fp8=True)
    gradient = jax.jit(jax.grad(loss_of(model))).lower(model.parameters(jnp.bfloat16), TOKENS)
    matmuls = [x for x in gradient.as_text().splitlines() if "dot_general" in x and "f8E" in x]
    assert matmuls
    assert not any(f"{mark}{size}x" in x for x in matmuls for size in (56, 5) for mark in "<x")
