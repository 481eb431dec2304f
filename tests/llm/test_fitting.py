"""How a run picks its strategy and its route."""

import os
import types

import jax
import pytest

pytest.importorskip("transformers")
from offload_opt import Placement, hardware
from offload_opt._state import capacity
from offload_opt._trainer import machine
from offload_opt.llm import Settings, sizes
from offload_opt.llm.console import InputError
from offload_opt.llm.fitting import child, steps
from offload_opt.llm.models import configs
from offload_opt.llm.run.scoring import ByToken
from offload_opt.llm.training import Training
from tests.llm import settings
from tests.support import published
from tests.support.pretrained import MODELS


@pytest.mark.parametrize(
    ("rows", "seq_len", "tokens"),
    [
        (10**6, 2048, 65_536),
        (10**6, 768, 61_440),
        (640, 1024, 8192),
        (38, 64, 64),
        (99, 2**17, 2**17),
    ],
)
def test_a_step_is_large_but_leaves_a_small_file_its_updates(rows, seq_len, tokens):
    assert sizes.step_tokens(rows * seq_len, seq_len) == tokens


@pytest.mark.parametrize(
    ("given", "devices", "gib", "rows", "layouts"),
    [
        ("", 1, 23, 32, [(1, 32)]),
        ("", 1, 79, 32, [(2, 16), (1, 32)]),
        ("", 3, 79, 32, [(6, 6), (3, 11)]),
        ("--step-tokens 100", 8, 23, 1, [(8, 1)]),
        ("--batch 8", 1, 23, 32, [(8, 4)]),
        ("--batch 64", 1, 23, 64, [(64, 1)]),
        ("--batch 3 --accumulate 2", 2, 23, 6, [(4, 2)]),
        ("--batch 3 --accumulate 2 --balancing-loss", 2, 23, 6, [(6, 1)]),
        ("--accumulate 2", 1, 79, 8, [(4, 2)]),
    ],
)
def test_the_card_decides_the_micro_batch_and_not_the_step(given, devices, gib, rows, layouts):
    found = sizes.layouts(settings(given), devices, gib * 2**30)
    assert [(x.batch, x.micro_batches) for x in found] == layouts
    assert settings(given).rows_a_step == rows


@pytest.fixture
def model(monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)
    return configs.find(str(MODELS / "qwen2"))


def test_a_micro_batch_that_does_not_fit_gives_way_to_one_row(monkeypatch, model):
    search = steps._search

    def only_one_row_fits(*given):
        found = search(*given)
        does_not_fit = found._replace(plan=types.SimpleNamespace(best=None))
        return does_not_fit if found.training.rows.batch > 1 else found

    monkeypatch.setattr(steps, "_search", only_one_row_fits)
    rows = steps.fitted(settings("--seq-len 64 --step-tokens 512"), model, None).rows
    assert (rows.batch, rows.micro_batches) == (1, 8)


def test_if_nothing_fits_it_names_the_flags_but_takes_a_named_strategy(monkeypatch, model, capsys):
    def tiny_card(mesh, released):
        limits = machine.Limits(hardware.chip("L4"), dict(mesh.shape), 1, None, 1)
        return machine.Machine(limits, mesh, compile=None)

    monkeypatch.setattr(machine, "here", tiny_card)
    monkeypatch.setattr(Settings, "strategies", lambda x, _: x.strategy or ["resident", "host"])
    with pytest.raises(InputError, match="lower --batch"):
        steps.fitted(settings("--seq-len 64 --step-tokens 64"), model, None)
    named = steps.fitted(settings("--seq-len 64 --step-tokens 64 --strategy host"), model, None)
    assert named.placement.state == "host"
    assert "may run out of memory" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ram", "route"),
    [(2**30, {"activations": "host", "update_first": True}), (2**20, {"summed": 8})],
)
def test_the_cpu_takes_a_big_step_if_it_has_the_ram(monkeypatch, model, ram, route):
    monkeypatch.setattr(capacity, "available_ram", lambda: ram)
    found = steps.fitted(settings("--seq-len 512 --accumulate 8"), model, None)
    assert found.placement == Placement(state="host", **route)


def test_a_child_fits_as_this_process_does_and_a_crash_is_reported(capsys):
    given = settings("--seq-len 64 --step-tokens 512"), configs.find(str(MODELS / "qwen2")), None
    found, printed = child.call(steps.fitted, *given), capsys.readouterr().out
    assert (found, printed) == (steps.fitted(*given), capsys.readouterr().out)
    with pytest.raises(RuntimeError, match="status 3"):
        child.call(os._exit, 3)


@pytest.mark.parametrize(("name", "tokens"), [("Llama 3 8B", 65_536), ("Qwen3-30B-A3B", 262_144)])
def test_the_default_step_grows_for_experts(name, tokens):
    assert sizes.step_tokens(10**9, 2048, sizes.most_step_tokens(published.decoder(name))) == tokens


def test_fp8_is_used_only_when_asked_for_and_not_for_held_out_losses(model, capsys):
    for flag in ("", "--fp8"):
        given = settings(f"--seq-len 64 --step-tokens 64 {flag}")
        found = steps.fitted(given, model, None)
        training = Training.of(found.model, found.rows, found.dtype, steps._mesh())
        assert ("FP8" in capsys.readouterr().out) == bool(flag)
        traced = jax.make_jaxpr(training.loss)(training.params, *training.batch(1))
        assert ("f8_e4m3fn" in str(traced)) == bool(flag)
        held_out = ByToken(found, training.mesh)._loss.trace(training.params, training.batch(1))
        assert "f8_e4m3fn" not in str(held_out.jaxpr)


@pytest.mark.parametrize("card", ["RTX3090", "A100", "v5e"])
def test_a_card_without_fp8_is_refused(model, card):
    with pytest.raises(InputError, match=r"has no FP8 matmuls\. Leave out --fp8"):
        steps.plan(settings(f"--fp8 --plan {card}"), model)
