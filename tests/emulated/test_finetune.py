"""`offload-opt finetune` on XLA's CUDA runtime, against no offload and against plain optax."""

import functools
import json

import jax
import numpy as np
import optax
import pytest

pytest.importorskip("transformers")
import offload_opt
from offload_opt.llm import optimizers, split_mask
from offload_opt.llm.hub import loading
from offload_opt.llm.run import tuning
from tests.support.pretrained import conversation, finetune, folder, load, preferences, write

pytestmark = pytest.mark.emulated
RARELY = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def _offload_small_leaves(monkeypatch):
    """Or nothing of a tiny model would go to the host."""
    to_host = functools.partial(offload_opt.to_host, min_size=256)
    monkeypatch.setattr(optimizers, "offload", functools.partial(offload_opt.offload, min_size=256))
    monkeypatch.setattr("offload_opt._trainer.weights.to_host", to_host)
    monkeypatch.setattr(loading, "to_host", to_host)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemma3", "--lora 4"),
        RARELY("qwen3_5_moe", "--balancing-loss"),
        RARELY("qwen3_moe", "--dtype bfloat16"),
        RARELY("gemma3", "--no-pack"),
        RARELY("qwen3_5", ""),
        RARELY("qwen2", "--sample a --export {}/tuned"),
    ],
)
def test_everything_on_the_host_trains_as_no_offload(tmp_path, capsys, name, flags):
    records = (conversation(str(n), "ab" * (n % 4)) for n in range(12))
    common = ["--model", folder(tmp_path / "model", name), "--steps", 3, "--seq-len", 64]
    common += ["--text", write(tmp_path / "a.jsonl", *records), "--learning-rate", 0.01]
    common += ["--batch", 1, "--accumulate", 2, "--dtype", "float32"]
    found = {}
    for level in ("none", "weights"):
        given = *common, *flags.format(tmp_path).split(), "--offload", level
        assert finetune(*given, "--out", tmp_path / level) == 0
        rows = list(map(json.loads, (tmp_path / level / "metrics.jsonl").read_text().splitlines()))
        found[level] = [row[key] for row in rows for key in ("loss", "grad_norm")]
        found[level].append(rows[-1]["eval_loss"])
    printed = capsys.readouterr().out.partition("--strategy weights")[2]
    assert "weights and activations on the host, update first" in printed
    assert " 0 B on the host" not in printed
    assert found["weights"] == pytest.approx(found["none"], rel=0.03 if "bfloat" in flags else 1e-3)


def plain_dpo(model, first, batches):
    """Each step's loss and gradient norm, with a second model as the reference."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.003))

    def loss(params, tokens, segments, signs, is_pair):
        tokens, is_scored = split_mask(tokens)
        ours, theirs = (model.log_probs(x, tokens, segments) for x in (params, first))
        margins = (signs[..., 1:] * is_scored[:, 1:] * (ours - theirs)).sum(-1)
        return -jax.nn.log_sigmoid(0.1 * margins).mean(where=is_pair)

    @jax.jit
    def step(params, state, *batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, (value, optax.tree.norm(gradients))

    params, state = first, optimizer.init(first)
    for tokens, segments in batches:
        signs = np.float32([1 * (segments == n) - (segments == n + 1) for n in (1, 3, 5)])
        params, state, figures = step(params, state, tokens, segments, signs, signs.any(-1))
        yield from map(float, figures)


@pytest.mark.exhaustive
def test_dpo_with_everything_on_the_host_trains_as_plain_optax(tmp_path, monkeypatch):
    batches, step = [], tuning.Tuning.step

    def watched(run, number, batch):
        batches.append(batch)
        return step(run, number, batch)

    monkeypatch.setattr(tuning.Tuning, "step", watched)
    source, text = folder(tmp_path / "model"), write(tmp_path / "a.jsonl", *preferences(20))
    flags = "--steps 3 --seq-len 128 --batch 1 --accumulate 2 --dtype float32 --weight-decay 0"
    flags += " --learning-rate 0.003 --schedule constant --warmup-steps 0 --strategy weights"
    assert finetune("--model", source, "--text", text, "--out", tmp_path, *flags.split()) == 0
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    found = [row[key] for row in rows for key in ("loss", "grad_norm")]
    assert found == pytest.approx(list(plain_dpo(*load(source), batches)), rel=1e-3)
