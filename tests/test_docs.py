"""Runs every example in the README and the docs."""

import doctest
import importlib
import re
import tempfile

import jax
import numpy as np
import optax
import pytest

import offload_opt
from tests.support import HOST, ROOT, assert_close, count_compiles, import_nnx, kinds

pytest.importorskip("equinox")
import_nnx()
pytestmark = pytest.mark.slow
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    # Tunix needs an environment of its own, so `test_tunix.py` runs the guide's last section.
    text = page.read_text().partition("### Tunix\n")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_diff(diff, dropped):
    names = {"__name__": "__main__"}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != dropped), names)
    return names


def offloaded_state(names):
    return names["optimizer"].opt_state if "optimizer" in names else names["state"]


def pages_with_examples():
    for page in PAGES:
        code = "".join(blocks(page, "python"))
        # `test_families.py` runs the first, and the next test the second.
        if code and page.stem not in ("models", "finetune"):
            marks = [pytest.mark.compiler("cuda")] if "offload_opt.plan(" in code else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, trainers = {"__name__": "__main__"}, set()
    for block in blocks(page, "python"):
        exec(block, names)
        trainers |= {x for x in names.values() if isinstance(x, offload_opt.Trainer)}
    assert all(trainer.steps for trainer in trainers)
    if "tx" in names:
        assert HOST in kinds(offload_opt.abstract_state(names["tx"], names["params"]))
    else:
        assert any(HOST in kinds((trainer.state, trainer.frozen)) for trainer in trainers)


def test_the_fine_tuning_example_trains_and_exports(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from tests.support import pretrained

    monkeypatch.chdir(tmp_path)
    pretrained.folder(tmp_path / "Qwen/Qwen3-0.6B", "qwen3")  # A tiny one, in place of the Hub's.
    chats = (pretrained.conversation(f"Say {n}.", str(n)) for n in range(8))
    pretrained.write(tmp_path / "chat.jsonl", *chats)
    names = {}
    for block in blocks(ROOT / "docs/finetune.md", "python"):
        exec(block, names)
    assert np.isfinite(names["result"].losses[-1])
    assert list(tmp_path.glob("tuned/*.safetensors"))


@pytest.mark.parametrize("diff", blocks(ROOT / "docs/guide.md", "diff"), ids=range(4))
def test_a_conversion_changes_three_lines_and_no_numbers(diff):
    def run(dropped):
        return jax.tree.leaves(offloaded_state(run_diff(diff, dropped)))

    assert sum(line.startswith("+") for line in diff.splitlines()) <= 3
    after = run("-")
    assert_close(after, run("+"))
    assert HOST in kinds(after)


def test_the_equinox_example_updates_the_state_in_place():
    (diff,) = (x for x in blocks(ROOT / "docs/guide.md", "diff") if "equinox" in x)
    names, x = run_diff(diff, "-"), jax.numpy.ones(256)
    step, model, state = names["step"], names["model"], names["state"]
    offload_opt.audit(step.lower(x, model, state).compile().compiled).check()
    old = state[0].mu.weight, state[0].nu.weight
    buffers = [moment.unsafe_buffer_pointer() for moment in old]
    _, (new, *_) = step(x, model, state)
    assert [moment.weight.unsafe_buffer_pointer() for moment in (new.mu, new.nu)] == buffers
    assert [leaf.is_deleted() for leaf in (*old, model.weight, x)] == [True, True, True, False]


@pytest.mark.parametrize("bits", [None, 8])
def test_the_guides_ema_and_new_rate_in_a_donating_step_with_masters(bits):
    (block,) = (x for x in blocks(ROOT / "docs/guide.md", "python") if "keep_ema" in x)
    exec(block, names := {"jnp": jax.numpy, "optax": optax, "offload_opt": offload_opt})
    sgd = optax.inject_hyperparams(optax.sgd)(learning_rate=0.0)
    inner = optax.chain(sgd, names["keep_ema"])
    tx = offload_opt.offload(inner, master_dtype=np.float32, state_bits=bits)
    step = offload_opt.jit(lambda p, s: tx.apply(p, s, p), donate_argnums=(0, 1))
    params = jax.numpy.ones((256, 256), jax.numpy.bfloat16)
    params, state = step(params, tx.init(params))
    state.inner[0].hyperparams["learning_rate"] = np.float32(0.001)
    with count_compiles() as compiles:
        params, state = step(params, state)
    assert (compiles.count, kinds(state.inner[-1])) == (0, [HOST])
    # The parameters still round to 1, so only the masters can have moved the average.
    np.testing.assert_allclose(state.inner[-1], 0.99 + 0.01 * 0.999, rtol=1e-6)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    modules = (importlib.import_module(f"offload_opt{x}") for x in ("", ".hardware", ".llm"))
    public = [name for module in modules for name in module.__all__]
    assert [name for name in public if not re.search(rf"[`.]{name}\b", page)] == []


WITHOUT_EXAMPLES = {"CheckpointError", "OffloadedTransformation", "STRATEGIES", "UnreadableError"}
"""Nobody calls these."""


def documented():
    modules = (
        offload_opt,
        *(importlib.import_module(f"offload_opt.{x}") for x in ("checkpoint", "linen", "nnx")),
    )
    for module in modules:
        for name in sorted(set(module.__all__) - WITHOUT_EXAMPLES):
            marks = [pytest.mark.compiler("cuda")] if name in ("plan", "Plan", "Estimate") else []
            yield pytest.param(getattr(module, name), id=f"{module.__name__}.{name}", marks=marks)


@pytest.mark.parametrize("public", list(documented()))
def test_each_public_name_has_an_example_that_runs(public):
    names = {
        "jax": jax,
        "jnp": jax.numpy,
        "optax": optax,
        "tempfile": tempfile,
        "nnx": import_nnx(),
    }
    names |= {"offload_opt": offload_opt, "checkpoint": offload_opt.checkpoint}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0
