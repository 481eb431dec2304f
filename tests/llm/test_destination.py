"""An export replaces what an export wrote, and nothing else."""

import json
import os
import pathlib

import numpy as np
import pytest

pytest.importorskip("transformers")
from safetensors.numpy import save_file

from offload_opt.llm.console import InputError
from offload_opt.llm.hub import export, loading
from tests.support import assert_equal
from tests.support.pretrained import exported, folder, load, tensors_in


@pytest.fixture
def model(tmp_path):
    return folder(tmp_path / "model", "llama3")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def contents(path):
    return {x.relative_to(path): x.read_bytes() for x in path.rglob("*") if x.is_file()}


def assert_refused(model, out, message):
    before = contents(out)
    with pytest.raises(InputError, match=message):
        exported(model, out)
    assert contents(out) == before


def test_another_model_is_left_as_it_is(tmp_path, model, out):
    assert_refused(model, folder(tmp_path / "other"), "holds another model")
    own = exported(model, out)
    assert_refused(own, own, "holds the model to be tuned")


@pytest.mark.parametrize("is_an_export", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "adapter_config.json",
        "pytorch_model.bin",
        "extra.safetensors",
    ],
)
def test_a_models_file_that_no_export_wrote_is_kept(model, out, name, is_an_export):
    if is_an_export:
        exported(model, out)
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("{}")
    assert_refused(model, out, name)


def test_an_export_of_any_model_is_replaced_and_other_files_stay(tmp_path, model, out):
    (model / "chat_template.jinja").write_text("{{ messages }}")
    exported(model, out)
    notes = {pathlib.Path("README.md"): b"mine", pathlib.Path("model.gguf"): b"converted"}
    for name, data in notes.items():
        (out / name).write_bytes(data)
    other = folder(tmp_path / "other")
    exported(other, out)
    assert contents(out).keys() == (contents(exported(other, tmp_path / "fresh")) | notes).keys()
    assert contents(out).items() >= notes.items()
    assert_equal(tensors_in(out), tensors_in(other))


def test_an_export_that_was_signed_without_a_list_is_replaced(tmp_path, model):
    out = folder(tmp_path / "old", "qwen3")
    signature = {"format": "pt", "exported_by": "offload_opt"}
    save_file({"old": np.ones(1)}, out / "model.safetensors", signature)
    later = (out / "model.safetensors").stat().st_mtime + 60
    (out / "vocab.json").write_text("{}")
    os.utime(out / "vocab.json", (later, later))
    assert_refused(model, out, "vocab.json was added or changed")
    os.utime(out / "vocab.json", (0, 0))
    os.utime(out / "tokenizer.json", (later, later))  # The same as the source's.
    assert_equal(tensors_in(exported(model, out)), tensors_in(model))


def test_unsigned_shards_are_replaced_only_if_each_holds_one_leaf(model, out):
    """That was the first release's layout. Other models have as many shards, by the same names."""
    tensors, leaves = tensors_in(model), sorted(loading.tensors_by_leaf(load(model)[0]).items())

    def save(groups):
        for number, names in enumerate(groups, 1):
            file = out / f"model-{number:05}-of-{len(groups):05}.safetensors"
            save_file({name: tensors[name] for name in names}, file, {"format": "pt"})

    (out / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save(np.array_split(sorted(tensors), len(leaves)))
    assert_refused(model, out, "holds another model")
    save([[tensor.name for tensor in own] for _, own in leaves])
    assert [x.name for x in exported(model, out).glob("model*")] == ["model.safetensors"]


def test_a_model_that_arrives_during_the_training_is_kept(tmp_path, model, monkeypatch):
    monkeypatch.setattr(export, "prepare", lambda *_: None)
    before = contents(out := folder(tmp_path / "late"))
    with pytest.raises(FileExistsError, match="holds another model"):
        exported(model, out)
    assert contents(out) == before


@pytest.mark.parametrize("action", ["unlink", "replace"])
@pytest.mark.parametrize("done", [1, 3, 5, 7])
def test_an_interrupted_replacement_does_not_load_and_can_be_repeated(
    model, out, monkeypatch, action, done
):
    monkeypatch.setattr(export, "SHARD_BYTES", 10_000)
    whole, real, calls = contents(exported(model, out)), getattr(pathlib.Path, action), []

    def interrupted(*paths):
        if len(calls) == done:
            raise KeyboardInterrupt
        calls.append(real(*paths))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pathlib.Path, action, interrupted)
        exported(model, out)
    assert not (out / "config.json").exists()
    assert contents(exported(model, out)).keys() == whole.keys()
