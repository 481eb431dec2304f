"""When a run saves, and what it does about checkpoints that are damaged or cannot be written."""

import json
import shutil
import types

import jax.numpy as jnp
import pytest

pytest.importorskip("transformers")
from offload_opt.llm.console import InputError
from offload_opt.llm.run import loop
from offload_opt.llm.run.saves import Saves


def state(step):
    return {"w": jnp.full(2**12, float(step))}


def damage(folder, kind):
    if kind == "no mark":
        (folder / "_CHECKPOINT_METADATA").unlink()
        return
    values = max(folder.rglob("d/*"), key=lambda file: file.stat().st_size)
    data = values.read_bytes()
    values.write_bytes(data[:999] + bytes(999) + data[1998:] if kind == "zeros" else data[:999])
    if kind == "cut, with no checksums":
        (folder / "checksums-0.json").unlink()


def resumed(saved):
    saved.clear_the_way()
    return saved.restore(state(0))["w"][0]


@pytest.mark.parametrize("kind", ["zeros", "cut, with no checksums", "no mark"])
def test_a_damaged_checkpoint_gives_way_to_the_earlier_one_if_there_is_one(tmp_path, kind):
    saved = Saves(tmp_path)
    for step in (1, 2):
        saved.save(step, state(step))
    damage(saved.folder / "2", kind)
    assert resumed(saved) == saved.latest == 1
    saved.save(2, state(2))
    for step in ("1", "2"):
        damage(saved.folder / step, kind)
    with pytest.raises(InputError, match="away to start over"):
        resumed(saved)
    assert {x.name for x in saved.folder.iterdir()} == {"1", "2", "2.damaged-1"}


def with_free_space(monkeypatch, checkpoints):
    usage = types.SimpleNamespace(free=checkpoints * state(0)["w"].nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_a_run_whose_result_has_no_room_is_refused_at_once(tmp_path, monkeypatch):
    with_free_space(monkeypatch, 0.9)
    with pytest.raises(InputError, match="Make room"):
        Saves(tmp_path).require_room(state(0))


class SixMinutesAStep(loop.Run):
    now = 0

    def load(self, number):
        return None

    def step(self, number, batch):
        self.now += 360
        return {"loss": 1.0, "tokens": 5}

    def state(self):
        return state(0)

    def finish(self):
        return {"eval_loss": 0.5}


@pytest.mark.parametrize(
    ("every", "room", "steps"),
    [(None, 9, [3, 6, 7]), (None, 1.5, [7]), (4, 9, [4, 7]), (0, 9, [7])],
)
def test_it_saves_by_the_clock_unless_told_otherwise(tmp_path, monkeypatch, every, room, steps):
    run, saved, found = SixMinutesAStep(), Saves(tmp_path), []
    clock = types.SimpleNamespace(monotonic=lambda: run.now, perf_counter=lambda: run.now)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(saved, "save", lambda step, _: found.append(step))
    with_free_space(monkeypatch, room)
    given = {
        "out": tmp_path,
        "steps": 7,
        "profile": False,
        "skip_nonfinite": False,
        "report_to": None,
    }
    loop.drive(run, types.SimpleNamespace(**given, checkpoint_every=every), saved, saves_last=True)
    assert found == steps
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["tokens"], last["eval_loss"]) == (7, 5, 0.5)
