"""The benchmark suite runs, at a size that says nothing about speed."""

import json

import pytest

from benchmarks import __main__ as suite
from benchmarks import optimizer_table, steps


@pytest.mark.slow
def test_the_suite_reports_every_contender(tmp_path, monkeypatch):
    monkeypatch.setitem(suite.PRESETS, "smoke", ([(1, 128)], [], 1))
    suite.main(["--preset", "smoke", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {row["contender"] for row in rows if row["seconds"]} >= set(steps.CONTENDERS)
    assert "x optax" in (tmp_path / "results.txt").read_text()


@pytest.mark.parametrize("name", ["adamw", "lamb", "contrib.muon"])
def test_the_optimizer_table_is_current(name):
    assert optimizer_table.row(name) in optimizer_table.PAGE.read_text().splitlines(keepends=True)
