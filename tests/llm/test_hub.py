"""A model by its Hub id: one commit for all files, and no outage taken for a missing file."""

import shutil

import pytest

pytest.importorskip("transformers")
from huggingface_hub import constants

from offload_opt.llm.console import InputError
from offload_opt.llm.hub import stored
from offload_opt.llm.hub.pretrained import Pretrained
from tests.support import assert_equal
from tests.support.hub import NAME, serving
from tests.support.pretrained import TEMPLATE, exported, folder, tensors_in

TOOLS = "additional_chat_templates/tool_use.jinja"
TEMPLATES = {"default": TEMPLATE, "tool_use": "{{ tools }}"}


@pytest.fixture
def model(tmp_path):
    path = folder(tmp_path / "model", "llama3", template=None)
    (path / "chat_template.jinja").write_text(TEMPLATE)
    (path / TOOLS).parent.mkdir()
    (path / TOOLS).write_text(TEMPLATES["tool_use"])
    return path


@pytest.fixture(params=[True, False], ids=["listed", "unlisted"])
def hub(request, tmp_path, monkeypatch, model):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.lists_files = request.param
        hub.push(model)
        yield hub


def assert_exports_all_of(model, out):
    assert Pretrained.open(NAME).tokenizer().chat_template == TEMPLATES
    assert_equal(tensors_in(exported(NAME, out)), tensors_in(model))
    assert Pretrained.open(str(out)).tokenizer().chat_template == TEMPLATES


def test_a_push_changes_neither_an_open_model_nor_one_at_its_revision(hub, tmp_path, model):
    first = Pretrained.open(NAME)
    latest = hub.push(folder(tmp_path / "newer", "qwen3", template="{{ 1 }}"))
    assert Pretrained.open(NAME).revision == latest != first.revision
    for source in (first, Pretrained.open(NAME, first.revision)):
        assert source.config["model_type"] == "llama"
        assert source.tokenizer().chat_template == TEMPLATES
        with stored.opened(source) as weights:
            assert set(weights.entries) == set(tensors_in(model))
            assert weights.identity() == f"commit:{first.revision}"


@pytest.mark.parametrize(
    "file",
    [
        "tokenizer_config.json",
        "chat_template.jinja",
        TOOLS,
        "generation_config.json",
        "model.safetensors",
    ],
)
def test_a_file_that_fails_to_arrive_stops_the_run_until_it_does(hub, tmp_path, model, file):
    hub.failing = f"/{file}$"
    with pytest.raises(InputError, match=f"did not give {file} of {NAME}: .*503"):
        exported(NAME, tmp_path / "out")
    hub.failing = None
    assert_exports_all_of(model, tmp_path / "out")


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_model_that_has_run_once_needs_no_hub(hub, tmp_path, model, monkeypatch, is_offline):
    exported(NAME, tmp_path / "first")
    hub.failing = "."
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert_exports_all_of(model, tmp_path / "second")


def test_a_file_that_the_hub_lacks_is_called_absent(hub, model):
    (model / "model.safetensors").unlink()
    hub.push(model)
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        exported(NAME, model.parent / "out")


@pytest.fixture
def copied(tmp_path, monkeypatch, model):
    """A cache that holds the model's files and no list of them, while the Hub is down."""
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.failing, repository = ".", tmp_path / "cache/models--someone--tiny"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("0" * 40)
        yield shutil.copytree(model, repository / "snapshots" / ("0" * 40))


def test_a_cache_with_no_list_is_trusted_only_in_offline_mode(copied, tmp_path, model, monkeypatch):
    with pytest.raises(InputError, match="set HF_HUB_OFFLINE=1"):
        Pretrained.open(NAME).tokenizer()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_exports_all_of(model, tmp_path / "out")


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"]
)
def test_offline_mode_does_not_do_without_what_a_run_needs(copied, tmp_path, monkeypatch, file):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (copied / file).unlink()
    with pytest.raises(InputError, match=f"did not give {file}(?s:.*)not in the cache"):
        Pretrained.open(NAME).tokenizer()
        exported(NAME, tmp_path / "out")
