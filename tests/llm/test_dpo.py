"""DPO: its loss against TRL's, and runs of the command."""

import json
import math

import jax
import numpy as np
import pytest

pytest.importorskip("transformers")
import safetensors.numpy

from offload_opt import llm
from offload_opt.llm import dpo
from offload_opt.llm.data import dataset
from offload_opt.llm.data.encoding import Reading
from offload_opt.llm.run import reference
from tests.support import ROOT
from tests.support.pretrained import (
    MODELS,
    TEMPLATE,
    conversation,
    encoder,
    finetune,
    folder,
    load,
    preferences,
    store,
    write,
)

FIXTURE = ROOT / "tests/fixtures/preferences"


def one_batch(template, pack=True):
    paths, reading = [FIXTURE / "pairs.jsonl"], Reading(as_preferences=True)
    request = dataset.Request(paths, 160, 160, reading, pack, eval_paths=paths)
    (batch,) = dataset.prepare(encoder(template), request).training.in_batches(6)
    return batch


@pytest.mark.parametrize("pack", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_loss_its_figures_and_its_gradients_are_trls(tmp_path, pack):
    trl = json.loads((FIXTURE / "trl.json").read_text())
    model, params = load(MODELS / "qwen3")
    tokens, segments = one_batch(trl["template"], pack)
    assert segments.max() == (6 if pack else 2)

    @jax.jit
    def differentiate(params):
        first = jax.tree.map(lambda x: x * trl["shrinking"], params)
        batch = tokens, 5 / len(tokens), segments, dpo.scores(model, first, tokens, segments)
        return jax.value_and_grad(dpo.loss, 2, has_aux=True)(model, trl["beta"], params, *batch)

    (loss, figures), gradients = differentiate(params)
    found = loss, *(figures[x] for x in ("reward_margin", "reward_accuracy", "chosen_reward"))
    names = "loss", "rewards/margins", "rewards/accuracies", "rewards/chosen"
    assert list(map(float, found)) == pytest.approx([trl[x] for x in names], rel=1e-4)
    theirs = safetensors.numpy.load_file(FIXTURE / "gradients.safetensors")
    expected = load(store(folder(tmp_path / "gradients", "qwen3"), theirs))[1]
    for ours, x in zip(*map(jax.tree.leaves, (gradients, expected)), strict=True):
        np.testing.assert_allclose(ours, x, rtol=0, atol=1e-4 * np.abs(x).max())


def test_stored_scores_outlast_a_kill_and_other_rows_but_not_other_weights(tmp_path):
    packed, apart = one_batch(TEMPLATE), one_batch(TEMPLATE, pack=False)
    scores = -np.random.default_rng(0).random(dpo.scores_shape(packed.tokens.shape), np.float32)
    reference.Reference(tmp_path, "a").add(packed, scores)
    before = reference.Reference(tmp_path, "a").of(apart)
    assert np.isin(before[:5, 0], scores).all()
    assert not reference.Reference(tmp_path, "b").has(packed)

    path = tmp_path / reference.NAME
    path.write_bytes(path.read_bytes()[:-5])
    torn = reference.Reference(tmp_path, "a")
    assert not torn.has(packed)
    torn.add(packed, scores + 10)
    changes = reference.Reference(tmp_path, "a").of(apart) - before
    assert changes[changes != 0] == pytest.approx([10])


def logged(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def curve(out):
    rows = logged(out)
    names = "loss", "grad_norm", "reward_margin"
    return [row[name] for row in rows for name in names] + [rows[-1]["eval_loss"]]


@pytest.fixture
def job(tmp_path):
    model, text = folder(tmp_path / "model"), write(tmp_path / "a.jsonl", *preferences(60))
    flags = "--seq-len 128 --learning-rate 0.003 --schedule constant --warmup-steps 0"
    return "--model", model, "--text", text, *flags.split()


@pytest.mark.slow
def test_a_file_of_pairs_is_learned_as_preferences(tmp_path, job, capsys):
    assert finetune(*job, "--step-tokens", 256, "--out", tmp_path / "run", "--steps", 8) == 0
    assert "before: 0.6931, reward accuracy 50.0%" in capsys.readouterr().out
    first, *_, last = logged(tmp_path / "run")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (last["eval_reward_accuracy"], last["eval_loss"] < 0.6) == (pytest.approx(1), True)


@pytest.mark.exhaustive
def test_a_longer_resumed_run_keeps_its_first_weights_as_the_reference(tmp_path, job, capsys):
    job, whole, resumed = (*job, "--step-tokens", 256), tmp_path / "whole", tmp_path / "resumed"
    assert finetune(*job, "--out", whole, "--steps", 8) == 0
    capsys.readouterr()
    for steps, scores in ((3, True), (3, False), (8, True)):
        assert finetune(*job, "--out", resumed, "--steps", steps) == 0
        assert ("Scoring the reference" in capsys.readouterr().err) == scores
    assert curve(resumed) == pytest.approx(curve(whole), abs=1e-5)
    assert finetune(*job, "--out", resumed, "--beta", 0.5) == 2
    assert "another --beta" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", "--lora 2 --lora-alpha 4", "--no-pack --dtype bfloat16"])
def test_the_placement_the_micro_batch_and_the_devices_change_no_number(tmp_path, job, flags):
    job = *job, *flags.split(), "--step-tokens", 512, "--steps", 3
    assert finetune(*job, "--out", tmp_path / "a", "--offload", "none") == 0
    others = "--out", tmp_path / "b", "--offload", "weights", "--batch", 2
    assert finetune(*job, *others, devices=2) == 0
    tolerance = 0.05 if "bfloat16" in flags else 1e-4
    assert curve(tmp_path / "b") == pytest.approx(curve(tmp_path / "a"), tolerance, tolerance)
    assert logged(tmp_path / "b")[-1]["reward_margin"] > 0


def test_beta_needs_pairs_and_pairs_need_a_run_of_their_own(tmp_path):
    chats = write(tmp_path / "a.jsonl", conversation("a", "b"))
    pairs, prose = write(tmp_path / "b.jsonl", *preferences(1)), tmp_path / "c.txt"
    prose.write_text("Some words.")
    job = {"model": folder(tmp_path / "model"), "show_data": 1}
    for given, message in [
        ({"text": chats, "beta": 0.1}, "no field 'chosen'"),
        ({"text": [chats, pairs]}, "a run of their own"),
        ({"text": [pairs, prose]}, "is plain text"),
        ({"text": pairs, "balancing_loss": 0.1}, "no --balancing-loss"),
    ]:
        with pytest.raises(llm.InputError, match=message):
            llm.finetune(**job, **given)
