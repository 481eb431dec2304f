"""What LoRA can learn with a frozen head, and what of it reaches the export."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("transformers")
import offload_opt
from offload_opt.llm.console import InputError
from offload_opt.llm.hub import loading, stored
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.models import lora
from offload_opt.llm.models.tensors import EMBEDDING, HEAD, Tensor
from offload_opt.llm.run import stopping
from tests.support import assert_close, assert_equal, kinds, make_mesh
from tests.support.pretrained import (
    MODELS,
    conversation,
    exported,
    finetune,
    folder,
    load,
    store,
    tensors_in,
    write,
)

END, UNUSED = 257, [258, 259, 260]


@pytest.mark.parametrize("weight", [0.25, -0.25, 0.3, -3.0])
@pytest.mark.parametrize("change", [0, 1e-4, -1e-4, 0.01])
def test_a_bfloat16_merge_keeps_a_change_on_average(monkeypatch, weight, change):
    """At 0.25 the neighbours are 0.001 and 0.002 away, so the nearest value loses 1e-4 entirely."""
    monkeypatch.setattr(lora, "_ELEMENTS_AT_ONCE", 300_000)
    tensor = Tensor("w", ("layers", "q"), (1100, 1000), (0,))
    before = np.full(tensor.shape, weight, jnp.bfloat16)
    factors = np.ones((1, 1100, 1), "f"), np.full((1, 1, 1000), change, "f")
    adapters = {"layers": dict(zip(("q_lora_down", "q_lora_up"), factors, strict=True))}
    after = lora.merged(tensor, before, adapters)
    moved = after.astype(np.float64) - before.astype(np.float64)
    assert after.dtype == before.dtype
    assert moved.mean() == pytest.approx(change, rel=0.05)
    assert np.abs(moved - change).max() < abs(weight) / 128


@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe"])
def test_the_merged_weights_are_the_export_wherever_they_lie(tmp_path, name):
    model, frozen = load(MODELS / name, make_mesh(data=2), jnp.bfloat16)
    frozen["layers"] = offload_opt.to_host(frozen["layers"], min_size=0)
    random, placement = np.random.default_rng(0), kinds(frozen)
    shapes = jax.eval_shape(lambda: lora.init(model, 2, jax.random.key(0)))
    adapters = jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype("f"), shapes)
    merged = loading.merge(model, frozen, adapters)
    assert kinds(merged) == placement
    assert all(frozen["layers"][name].is_deleted() for name in model.dense_names())

    on_one_device = loading.merge(model, load(MODELS / name, dtype=jnp.bfloat16)[1], adapters)
    out = exported(MODELS / name, tmp_path, merged)
    assert_equal(load(out, dtype=jnp.bfloat16)[1], on_one_device)
    up, factors = load(MODELS / name)[1]["layers"]["up"], adapters["layers"]
    exact = up + factors["up_lora_down"] @ factors["up_lora_up"]
    assert_close(on_one_device["layers"]["up"].astype("f"), exact, rtol=0, atol=0.012)


@pytest.mark.parametrize(("name", "bits"), [("llama3", None), ("qwen3_5_moe", 8)])
def test_a_bfloat16_export_keeps_what_only_the_masters_hold(name, bits):
    model, params = load(MODELS / name, make_mesh(data=2), jnp.bfloat16)
    start = np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)]).astype(np.float64)
    tx = offload_opt.offload(optax.sgd(1.0), master_dtype="float32", min_size=0, state_bits=bits)
    # A thousandth is less than half of any gap, so the weights themselves stay as they are.
    step = offload_opt.jit(lambda p, s: tx.apply(optax.tree.scale(-1e-3, p), s, p))
    params, state = step(params, tx.init(params))
    rounded = loading.from_masters(model, params, state)
    end = np.concatenate([np.ravel(x) for x in jax.tree.leaves(rounded)]).astype(np.float64)
    assert (end[start != 0] / start[start != 0]).mean() - 1 == pytest.approx(1e-3, rel=0.1)
    assert not end[start == 0].any()


@pytest.mark.sampled(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [("--lora", 2, "--offload=none"), ("--offload=weights",)], ids=str
)
def test_the_loss_that_a_run_prints_last_is_its_exports(tmp_path, capsys, method):
    text = write(tmp_path / "a.jsonl", *(conversation(str(n), "ab") for n in range(8)))

    def losses(model, out, *flags):
        given = "--model", model, "--text", text, "--out", tmp_path / out, "--steps", 2
        assert finetune(*given, *method, "--dtype", "bfloat16", *flags) == 0
        return re.findall(r"Held-out loss [^:]+: (\S+)", capsys.readouterr().out)

    model, tuned = folder(tmp_path / "model", "llama3"), tmp_path / "tuned"
    before, after = losses(model, "first", "--learning-rate", 0.01, "--export", tuned)
    assert losses(tuned, "second")[0] == after != before


def check_ends(tmp_path, name, edit, ends=()):
    path = folder(tmp_path / "model", name)
    tensors, source = tensors_in(path), Pretrained.open(str(path))
    edit(tensors[EMBEDDING if source.model.tied else HEAD])
    store(path, tensors)
    with stored.opened(source) as weights:
        stopping.require_learnable_ends(weights, source.model, {END}, ends, lambda x: f"<{x[0]}>")


def like_the_unused(head):
    head[UNUSED] = head[END] + np.random.default_rng(0).normal(0, 0.003, head[UNUSED].shape)


def zero(head):
    head[END] = 0


def average(head):
    head[END] = np.delete(head, END, axis=0).mean(0)


@pytest.mark.parametrize("name", ["llama3", "mistral"], ids=["tied", "untied"])
@pytest.mark.parametrize("edit", [like_the_unused, zero, average])
def test_an_untrained_end_of_turn_is_refused_by_name(tmp_path, monkeypatch, name, edit):
    monkeypatch.setattr(stopping, "_ROWS_AT_ONCE", 100)
    with pytest.raises(InputError, match=r"ends its answers with <257>.*leave out --lora"):
        check_ends(tmp_path, name, edit)


def only_others_unused(head):
    head[UNUSED] = 0


def all_small(head):
    head *= 0.01


def close_but_decisive(head):
    """As after instruction tuning: the row has moved little, and far enough to win."""
    like_the_unused(head)
    head *= 100
    head[END] += 2


@pytest.mark.parametrize("edit", [only_others_unused, all_small, close_but_decisive])
def test_an_end_of_turn_that_can_win_is_accepted(tmp_path, edit):
    check_ends(tmp_path, "mistral", edit)


def test_an_end_of_turn_may_be_a_copy_of_another_end(tmp_path):
    check_ends(tmp_path, "mistral", like_the_unused, ends=[*UNUSED, 10**6])
