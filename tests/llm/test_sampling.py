"""The sampler, against the training pass, which has no cache."""

import dataclasses
import types
import warnings

import jax
import numpy as np
import pytest

import offload_opt
from offload_opt import _backends
from offload_opt._tools import traffic
from offload_opt._tools.explain import compiled_step
from offload_opt.llm import Sampler, split_mask
from offload_opt.llm.models import lora, presets
from tests.llm.models.test_families import MODELS, made
from tests.support import ROOT, assert_close, count_compiles, make_mesh
from tests.support.runtime import random_weights

KEY = jax.random.key(0)
PROMPTS = [np.random.default_rng(n).integers(0, 256, n).tolist() for n in (1, 3, 11, 7)]


def assert_as_in_training(model, weights, samples):
    tokens, is_answer = split_mask(np.asarray(samples.tokens))
    want = np.where(is_answer[:, 1:], jax.jit(model.log_probs)(weights, tokens), 0)
    assert_close(samples.log_probs, want, rtol=1e-4, atol=1e-4)
    for row, prompt, answer in zip(tokens.tolist(), PROMPTS, samples.answers(), strict=True):
        assert row[: len(prompt) + len(answer)] == prompt + answer


@pytest.mark.parametrize("name", sorted(x.name for x in MODELS.iterdir()))
@pytest.mark.sampled(4)
def test_every_family_samples_with_the_log_probs_that_it_trains_with(name):
    model, weights = made(name)
    samples = Sampler(model, new_tokens=9, prompt_tokens=11)(weights, PROMPTS, KEY)
    assert [len(x) for x in samples.answers()] == [9] * 4
    assert_as_in_training(model, weights, samples)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma3"])
@pytest.mark.sampled(2)
def test_adapters_on_a_mesh_with_prompts_in_pieces(name):
    (model, weights), mesh = made(name), make_mesh(data=2)
    adapters = random_weights(lora.init(model, 2, KEY), seed=1)
    placed = jax.device_put(
        weights, jax.tree.map(lambda x: x.sharding, model.parameters(mesh=mesh))
    )
    sampler = Sampler(model.run_with(piece_tokens=8, attention_block=5), new_tokens=4)
    samples = sampler(lora.joined(placed, adapters), PROMPTS, KEY)
    assert samples.tokens.is_fully_replicated
    assert_as_in_training(model, lora.joined(weights, adapters), samples)


def test_a_model_that_trains_in_fp8_samples_without_it():
    model, weights = made("llama3")
    samples = Sampler(model.run_with(fp8=True), new_tokens=2)(weights, PROMPTS, KEY)
    assert_as_in_training(model, weights, samples)


def test_separate_layers_with_learned_positions_stop_at_a_stop_token():
    model = presets.gpt2(2, 16, 2, vocab=256)
    weights, stops = random_weights(model.parameters(stacked=False)), range(0, 256, 6)
    samples = Sampler(model, new_tokens=5, stop_tokens=stops)(weights, PROMPTS, KEY)
    assert_as_in_training(model, weights, samples)
    assert set(samples.ended.tolist()) == {True, False}
    for row, answer, ended in zip(samples.tokens, samples.answers(), samples.ended, strict=True):
        assert set(answer).isdisjoint(stops)
        assert row[row >= 0][-1] in np.array(stops) if ended else len(answer) == 5


def test_tokens_are_drawn_by_temperature_and_top_p():
    model, weights = made("llama3")
    logits = np.asarray(jax.jit(model.logits)(weights, np.array([[5]]))[0, 0], np.float64)
    temperature, rows = logits.std() / 2.5, 4000
    shares = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    order = np.argsort(-shares)
    shares[order[np.searchsorted(shares[order].cumsum(), 0.7) + 1 :]] = 0
    assert 2 < np.count_nonzero(shares) < 40

    options = {"new_tokens": 1, "prompt_tokens": 1}
    sampler = Sampler(model, temperature=temperature, top_p=0.7, **options)
    drawn = np.ravel(sampler(weights, [[5]] * rows, KEY).answers())
    assert set(drawn) == set(np.flatnonzero(shares))
    counted = np.bincount(drawn, minlength=model.vocab) / rows
    assert_close(counted, shares / shares.sum(), rtol=0, atol=0.03)
    greedy = Sampler(model, temperature=0, **options)
    assert greedy(offload_opt.to_host(weights, min_size=1), [[5]], KEY).answers() == [[order[0]]]


def test_host_weights_are_fetched_a_layer_at_a_time_for_each_token():
    model, weights = made("qwen3_5")
    sampler = Sampler(model, new_tokens=5)
    on_host = weights | {"layers": offload_opt.to_host(weights["layers"], min_size=0)}
    with warnings.catch_warnings(action="error"):  # As of a whole stack on the device.
        assert_as_in_training(model, weights, sampler(on_host, PROMPTS, KEY))

    def draw(params):
        return sampler.draw(offload_opt.to_device(params), sampler.padded(PROMPTS), KEY)

    backend = _backends.named("cuda")
    moved = traffic.count(compiled_step(draw, (on_host,), backend), backend)
    assert moved.to_device == 5 * sum(x.nbytes for x in weights["layers"].values())


@pytest.mark.compiler("cuda")
@pytest.mark.slow
def test_a_plan_counts_every_token_and_holds_no_whole_stack():
    model = dataclasses.replace(presets.PRESETS["tiny"], layers=16, width=512, hidden=2048)
    params = model.parameters("bfloat16")
    params["layers"] = offload_opt.to_host(params["layers"], min_size=0)
    layers = sum(2 * x.size for x in params["layers"].values())
    found = Sampler(model, new_tokens=20, prompt_tokens=8).plan(params, 2, target="RTX4090").best
    assert found.link_bytes == pytest.approx(20 * layers, rel=0.07)
    assert found.device_peak < layers / 2


def test_prompts_go_in_batches_of_one_shape_with_weights_fetched_once():
    model, weights = made("llama3")
    on_host = offload_opt.to_host(weights, min_size=1)
    sampler = Sampler(model, new_tokens=6, rows=3, stream_weights=False)
    assert_as_in_training(model, weights, sampler(on_host, PROMPTS, KEY))
    with count_compiles() as compiles:  # So the program is the one for weights on the device.
        sampler(offload_opt.to_device(on_host), PROMPTS, KEY)
    assert compiles.count == 0
    assert len({tuple(x) for x in sampler(on_host, PROMPTS[2:3] * 7, KEY).answers()}) == 7


@pytest.mark.parametrize(
    ("options", "prompts", "message"),
    [
        ({"new_tokens": 0}, [[1]], "new_tokens must be a whole number"),
        ({"rows": 0}, [[1]], "rows must be a whole number"),
        ({"temperature": float("nan")}, [[1]], "temperature must be 0 or more"),
        ({"top_p": 0}, [[1]], "top_p must be above 0"),
        ({"stop_tokens": ["</s>"]}, [[1]], "stop_tokens must be a list of token ids"),
        ({}, [], "no prompts"),
        ({}, ["Hello"], r"prompts\[0\] must be a list of token ids from 0 to 255"),
        ({}, [1, 2], r"prompts\[0\] must be a list"),
        ({}, [[1], [256]], r"prompts\[1\] must be a list"),
        ({}, [[1], []], r"prompts\[1\] has 0 tokens"),
        ({"prompt_tokens": 2}, [[1, 2, 3]], "has 3 tokens. It may have 1 to 2"),
    ],
)
def test_bad_input_is_refused_by_name(options, prompts, message):
    with pytest.raises(ValueError, match=message):
        Sampler(presets.PRESETS["tiny"], **options)(None, prompts, KEY)


@pytest.mark.exhaustive
def test_the_manuals_example_answers_both_prompts():
    section = (ROOT / "docs/models.md").read_text().partition("## Sampling\n")[2]
    model, weights = made("llama3")
    names = {"jax": jax, "model": model, "trainer": types.SimpleNamespace(params=weights)}
    exec(section.split("```")[1].removeprefix("python"), names)
    assert [0 < len(answer) <= 8 for answer in names["samples"].answers()] == [True, True]
