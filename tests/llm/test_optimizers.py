"""The optimizer's settings, and the figures that go to wandb."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("transformers")
import offload_opt
from offload_opt import checkpoint
from offload_opt.llm import InputError, finetune, muon, optimizers
from offload_opt.llm.run.metrics import Metrics
from tests.llm import settings
from tests.support import assert_close, assert_equal

PARAMS = {
    "embed": jnp.ones((5, 4)),
    "gain": jnp.ones(4),
    "layers": {
        "q": jnp.ones((2, 4, 4)),
        "q_gain": jnp.ones((2, 4)),
        "log_rate": jnp.ones((2, 4)),
        "experts_up_bias": jnp.ones((2, 3, 4)),
    },
}


def built(flags):
    chosen = settings(flags)
    return optimizers.build(chosen, make=muon.on_stacks if chosen.optimizer == "muon" else None)


def after(tx, *sizes):
    """The parameters after a step for each size of gradient."""
    params, state, update = PARAMS, tx.init(PARAMS), jax.jit(tx.update)
    for size in sizes:
        updates, state = update(optax.tree.scale(size, PARAMS), state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--schedule linear --warmup-steps 2", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("--schedule cosine --warmup-steps 0.4", [0, 1 / 3, 2 / 3, 1, 0.75, 0.25]),
        ("--schedule constant --warmup-steps 0", [1] * 6),
        ("--schedule linear --warmup-steps 10", [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ("", [0.1, 1, 0.93971, 0.775, 0.55, 0.325]),
    ],
)
def test_the_schedules(flags, rates):
    rate = optimizers.schedule(settings(f"--steps 6 --learning-rate 1 {flags}"))
    assert [float(rate(step)) for step in range(6)] == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "decayed"),
    [
        ("", {"embed", "q"}),
        ("--optimizer lion", {"embed", "q"}),
        ("--optimizer muon", {"q"}),
        ("--decay-gains", {"embed", "gain", *PARAMS["layers"]}),
    ],
)
def test_only_matrices_decay(flags, decayed):
    found = after(built(f"--weight-decay 0.5 --learning-rate 0.1 {flags}"), 0.0)
    assert {at[-1].key for at, x in jax.tree.leaves_with_path(found) if (x < 1).all()} == decayed


@pytest.mark.parametrize("norm", [0, 3])
def test_the_betas_and_the_clipping_are_optaxs(norm):
    flags = "--schedule constant --warmup-steps 0 --learning-rate 0.1 --weight-decay 0"
    tx = built(f"{flags} --adam-beta1 0.5 --adam-beta2 0.7 --max-grad-norm {norm}")
    plain = optax.chain(optax.clip_by_global_norm(norm or np.inf), optax.adam(0.1, 0.5, 0.7))
    assert_close(after(tx, 0.2, -5.0), after(plain, 0.2, -5.0))


def test_a_checkpoint_opens_whatever_decays_or_is_clipped(tmp_path):
    state = built("--decay-gains").init(PARAMS)
    checkpoint.save(tmp_path / "state", state)
    target = offload_opt.abstract_state(built("--max-grad-norm 0"), PARAMS)
    found = checkpoint.restore(tmp_path / "state", target)
    assert_equal(jax.tree.leaves(found), jax.tree.leaves(state))


def test_adafactor_refuses_what_it_would_ignore():
    with pytest.raises(InputError, match="Adafactor takes no --weight-decay"):
        settings("--optimizer adafactor --weight-decay 0.1")


def test_a_missing_wandb_is_named_before_anything_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="the 'wandb' extra"):
        finetune(model="absent", text="absent", report_to="wandb")


def test_wandb_gets_the_settings_and_the_figures_of_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    wandb, runs = pytest.importorskip("wandb"), []
    finish = wandb.Run.finish

    def noting(run):
        runs.append((run.id, run.offline, run.config["lora"], run.summary["step"]))
        assert (run.summary["loss"], run.summary["eval_loss"]) == (0.5, 0.25)
        finish(run)

    monkeypatch.setattr(wandb.Run, "finish", noting)
    chosen = dataclasses.replace(settings("--report-to wandb --lora 2"), out=tmp_path)
    try:
        for start in (0, 1):
            metrics = Metrics(chosen, start)
            metrics.log(start + 1, {"loss": 0.5})
            metrics.amend(start + 1, {"eval_loss": 0.25})
            metrics.close()
    finally:
        wandb.teardown()
    assert runs == [(runs[0][0], True, 2, 1), (runs[0][0], True, 2, 2)]
    logs = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert logs and all(b"eval_loss" in log for log in logs)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])["step"] == 2
