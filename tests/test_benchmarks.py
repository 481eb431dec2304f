"""The benchmark suite runs, at a size that says nothing about speed."""

import json
import re

import pytest

from tests.support import ROOT
from tests.support.running import finish, start


@pytest.mark.slow
def test_the_suite_times_its_first_contenders(tmp_path):
    printed = finish(start("benchmarks/__main__.py", "--preset", "smoke", "--out", tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]
    rows = json.loads((tmp_path / "results.json").read_text())["results"]
    timed = {row["contender"]: row for row in rows if "seconds" in row}
    assert timed.keys() == {"ours: host", "optax", "guide streaming"}
    losses = timed["optax"]["losses"]
    assert losses[-1] < losses[0]
    assert timed["ours: host"]["losses"] == pytest.approx(losses, rel=1e-3)
    assert re.search(r"fine-tuning tiny, 2 x 8 tokens +ours: host +[\d,]+ \(", printed)


@pytest.mark.exhaustive
@pytest.mark.compiler("cuda")
def test_a_row_of_the_speed_table_is_read_from_the_commands_plan():
    printed = finish(start("benchmarks/speed.py", "--rows", "h100", "--strategy", "8bit"))
    assert re.search(r"h100 +8bit +[\d.]+ GiB +[\d.]+ GiB +[\d,]+ +\d+% +62%", printed)


def figures_by_optimizer(table):
    figures = {}
    for names, cells in re.findall(r"^\| (`.*?`) \| (.*)", table, re.MULTILINE):
        figures |= dict.fromkeys(names.split(", "), cells)
    return figures


def test_the_optimizer_table_is_current():
    printed = finish(start("tests/tables/optimizers.py", "adamw", "lamb", "contrib.muon"))
    current = figures_by_optimizer(printed)
    assert len(current) == 3
    assert (
        current.items() <= figures_by_optimizer((ROOT / "docs/optimizers.md").read_text()).items()
    )
