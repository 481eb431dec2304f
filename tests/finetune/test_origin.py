"""Which checkpoints a run may go on from, and where in its data."""

import dataclasses
import types

import numpy as np
import pytest

pytest.importorskip("transformers")
from offload_opt import checkpoint
from offload_opt._finetune import origin
from offload_opt._finetune.console import InputError
from offload_opt._finetune.origin import Leg, Origin

FLAGS = {"lora": "None", "field": "en", "learning_rate": "0.1"}
OURS = Origin("base", "a.jsonl", "hash", FLAGS)


@pytest.fixture
def out(tmp_path):
    checkpoint.save(tmp_path / "run/checkpoints/2", {"w": np.ones(2)})
    OURS.write(tmp_path / "run")
    return tmp_path / "run"


def claim(out, has_own_out=True, **changes):
    settings = types.SimpleNamespace(out=out, has_own_out=has_own_out)
    return origin.claim(settings, dataclasses.replace(OURS, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "instruct"}, "another --model"),
        ({"flags": FLAGS | {"lora": "8"}}, "another --lora"),
        ({"flags": FLAGS | {"field": "fr"}}, "another --field"),
        ({"text": "b.jsonl", "sha256": "other"}, "another --text"),
        ({"sha256": "edited"}, "has changed"),
        ({"sha256": "edited", "has_own_out": False}, "has changed"),
    ],
)
def test_another_runs_checkpoints_are_refused(out, changes, message):
    with pytest.raises(InputError, match=message):
        claim(out, **changes)


def test_a_file_may_move(out):
    assert claim(out, text="elsewhere.jsonl") == (out, OURS)


def test_with_no_out_another_run_takes_the_next_folder(out):
    assert claim(out, has_own_out=False, model="instruct") == (out.with_name("run-2"), None)


def test_with_no_out_another_rate_goes_on_only_with_a_run_that_has_not_ended(out):
    slower = {"has_own_out": False, "flags": FLAGS | {"learning_rate": "0.01"}}
    assert claim(out, **slower)[0] == out
    dataclasses.replace(OURS, last_step=2).write(out)
    assert claim(out, **slower)[0] == out.with_name("run-2")
    assert claim(out, has_own_out=False)[0] == out


def test_a_leg_begins_at_the_row_of_its_checkpoint():
    first = OURS.with_leg(None, Leg(0, 0, 4), "order")
    second = OURS.with_leg(first, Leg(3, 0, 10, last_row=25), "order")
    assert [second.legs[-1].row_after(step) for step in (3, 4, 5, 6)] == [12, 22, 25, 25]
    assert OURS.with_leg(second, Leg(2, 0, 1), "order").legs == (Leg(0, 0, 4), Leg(2, 8, 1))


def test_rows_in_another_order_start_over_with_a_word(capsys):
    first = OURS.with_leg(None, Leg(0, 0, 4), "seed 0")
    assert OURS.with_leg(first, Leg(3, 0, 4), "seed 1").legs[-1].row == 0
    assert "starts over" in capsys.readouterr().out
