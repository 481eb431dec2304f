"""Runs every example in the README and the docs."""

import re

import jax
import pytest

from tests.support import HOST, ROOT, assert_close, import_nnx, kinds

pytest.importorskip("equinox")
import_nnx()
pytestmark = pytest.mark.slow
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def offloaded_state(names):
    return names["optimizer"].opt_state if "optimizer" in names else names["state"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            id=page.name,
            marks=[pytest.mark.compiler("cuda")] if page.stem == "planning" else [],
        )
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_examples_run(page):
    names = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(block, names)
    assert HOST in kinds(names["offload_opt"].abstract_state(names["tx"], names["params"]))


@pytest.mark.parametrize("diff", blocks(ROOT / "docs/guide.md", "diff"), ids=range(4))
def test_a_conversion_changes_three_lines_and_no_numbers(diff):
    def run(dropped):
        names = {"__name__": "__main__"}
        exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != dropped), names)
        return jax.tree.leaves(offloaded_state(names))

    assert sum(line.startswith("+") for line in diff.splitlines()) <= 3
    after = run("-")
    assert_close(after, run("+"))
    assert HOST in kinds(after)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[^)]*\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
