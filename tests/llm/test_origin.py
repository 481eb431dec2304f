"""Which folder and checkpoints a run may go on from, with which settings, and where in its data."""

import dataclasses
import json
import pathlib

import numpy as np
import pytest

pytest.importorskip("transformers")
from offload_opt import checkpoint
from offload_opt.llm.console import InputError
from offload_opt.llm.run import claims
from offload_opt.llm.run.origin import Leg, Origin
from tests.llm import settings
from tests.support import ROOT

OURS = Origin("base", "a.jsonl", "hash")
FIRST, SECOND = "runs/finetune", "runs/finetune-2"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    for name in ("a", "b", "base/config.json"):
        (tmp_path / name).write_text(name)


def saved_run(given="", out=FIRST, *, last_step=2):
    """Of 6 rows of 128 tokens a step, with a checkpoint of step 2."""
    asked, out = settings(f"--model base {given}"), pathlib.Path(out)
    chosen = {"seq_len": 128, "step_tokens": 768, "steps": last_step, "dtype": "bfloat16"}
    record = Origin.of(asked).with_settings(dataclasses.replace(asked, **chosen))
    leg = Leg(0, 0, 6, asked.epochs and 6 * last_step)
    checkpoint.save(out / "checkpoints/2", {"w": np.ones(2)})
    record.with_leg(None, leg, f"{6 * last_step} rows and seed 0").write(out)
    return Origin.read(out, record)


def folder_for(given="", text="a"):
    asked = settings(f"--model base {given}", text)
    with claims.claimed(asked, Origin.of(asked)) as out:
        return str(out)


@pytest.mark.parametrize(
    ("given", "edited", "message"),
    [
        (f"--out {FIRST} --model instruct", None, "another --model"),
        (f"--out {FIRST} --lora 8", None, "another --lora"),
        (f"--out {FIRST} --field fr", None, "another --field"),
        (f"--out {FIRST} --dtype float32", None, "another --dtype"),
        (f"--out {FIRST} --text b", None, "another --text"),
        (f"--out {FIRST}", "a", "has changed"),
        (f"--out {FIRST}", "base/config.json", "config or tokenizer has changed"),
        ("", "a", "has changed"),
    ],
)
def test_another_runs_checkpoints_are_refused(given, edited, message):
    saved_run(last_step=9)
    if edited:
        pathlib.Path(edited).write_text("edited")
    with pytest.raises(InputError, match=message):
        folder_for(given)


def test_a_file_may_move():
    saved_run()
    assert folder_for(text=pathlib.Path("a").rename("moved")) == FIRST


@pytest.mark.parametrize(
    ("first", "last_step", "second", "folder"),
    [
        ("", 2, "", FIRST),
        ("", 9, "--model instruct", SECOND),
        ("", 9, "--learning-rate 0.01", FIRST),
        ("", 2, "--learning-rate 0.01", SECOND),
        ("--learning-rate 0.01", 2, "", SECOND),
        ("", 2, "--epochs 2", FIRST),
        ("", 2, "--steps 1", SECOND),
        ("--steps 2", 2, "--steps 5", FIRST),
        ("--steps 2", 2, "", SECOND),
    ],
)
def test_with_no_out_only_the_same_run_shares_a_folder(first, last_step, second, folder):
    saved_run(first, last_step=last_step)
    assert folder_for(second) == folder


def test_runs_at_the_same_time_stay_apart_and_each_finds_its_own_folder_again():
    with claims.locked(pathlib.Path(FIRST)):
        assert folder_for("--seed 1") == SECOND
        saved_run(last_step=9)
        for given in ("", f"--seed 1 --out {FIRST}"):
            with pytest.raises(InputError, match="Another run is using"):
                folder_for(given)
    saved_run("--seed 1", SECOND, last_step=9)
    assert [folder_for(given) for given in ("", "--seed 1")] == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("given", "rows", "batch"),
    [("", 6, 2), ("--batch 1", 6, 1), ("--accumulate 5", 10, 2), ("--step-tokens 512", 4, None)],
)
def test_a_resumed_run_keeps_what_no_flag_changes(given, rows, batch):
    first = "--batch 2 --accumulate 3 --no-pack --seed 7 --learning-rate 0.5 --eval-text b"
    found = saved_run(first).resuming(settings(given))
    assert (found.rows_a_step, found.batch, found.seq_len, found.pack) == (rows, batch, 128, False)
    assert (found.seed, found.learning_rate, found.dtype, found.epochs) == (7, 0.5, "bfloat16", 1)
    assert found.eval_text == (pathlib.Path("b").resolve(),)


def test_a_leg_begins_at_the_row_of_its_checkpoint():
    first = OURS.with_leg(None, Leg(0, 0, 4), "order")
    second = OURS.with_leg(first, Leg(3, 0, 10, last_row=25), "order")
    assert [second.legs[-1].row_after(step) for step in (3, 4, 5, 6)] == [12, 22, 25, 25]
    assert OURS.with_leg(second, Leg(2, 0, 1), "order").legs == (Leg(0, 0, 4), Leg(2, 8, 1))


def test_rows_in_another_order_start_over_with_a_word(capsys):
    first = OURS.with_leg(None, Leg(0, 0, 4), "seed 0")
    assert OURS.with_leg(first, Leg(3, 0, 4), "seed 1").legs[-1].row == 0
    assert "starts over" in capsys.readouterr().out


def opened(record, given=""):
    """A run folder with this `run.json`, and the settings with which a command goes on from it."""
    out, asked = pathlib.Path(FIRST), settings(f"--model base {given}")
    checkpoint.save(out / "checkpoints/2", {"w": np.ones(2)})
    paths = {name: str(pathlib.Path(x).resolve()) for name, x in (("model", "base"), ("text", "a"))}
    (out / "run.json").write_text(json.dumps(record | paths))
    stored = Origin.read(out, Origin.of(asked))
    assert Origin.of(asked).difference(stored) is None
    assert stored.holds_a_tenth
    return stored, stored.resuming(asked)


def test_a_record_of_only_the_model_and_the_text_takes_the_rest_from_the_command():
    stored, found = opened({}, "--batch 3 --steps 9 --optimizer lion")
    assert (found.rows_a_step, found.seq_len, found.pack, found.steps) == (3, 512, False, 9)
    assert (found.learning_rate, found.dtype) == (2e-5, None)
    assert OURS.with_leg(stored, Leg(2, 0, 3), "any order").legs[-1].row == 6


def test_a_record_that_does_not_say_which_flags_were_given_has_them_worked_out():
    record = json.loads((ROOT / "tests/fixtures/finetune-v3/run.json").read_text())
    record["flags"] |= {"learning_rate": "None", "seed": "5"}
    stored, found = opened(record | {"sha256": Origin.of(settings("")).sha256}, "--lora 1")
    assert (stored.given, stored.base) == (["seed"], f"first-rows:{record['base']}")
    assert (found.seed, found.learning_rate, found.steps, found.drop_long) == (5, 2e-4, 30, True)
    assert (found.decay_gains, found.schedule, found.warmup_steps) == (True, "soft_cosine", 0.1)


def test_a_resumed_run_keeps_its_optimizers_settings():
    stored = saved_run("--schedule linear --warmup-steps 3 --weight-decay 0.1 --adam-beta2 0.9")
    found = stored.resuming(settings("--max-grad-norm 2"))
    assert (found.schedule, found.warmup_steps, found.weight_decay) == ("linear", 3, 0.1)
    assert (found.adam_beta2, found.decay_gains, found.max_grad_norm) == (0.9, False, 2)
    assert stored.unused_flag(found) == "--max-grad-norm"
