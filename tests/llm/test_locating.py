"""Folders, globs and Hub datasets in `--text`."""

import json
import pathlib

import pytest

pytest.importorskip("transformers")
import pyarrow.parquet
from huggingface_hub import constants

from offload_opt import llm
from offload_opt.llm.run import preparing
from tests.llm import settings
from tests.support.hub import NAME, serving
from tests.support.pretrained import conversation, folder, write

SHARDS = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]
SPLITS = [*SHARDS, "data/test-00000-of-00001.jsonl", "README.md", "dataset_infos.json"]


def made(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write(root / name, conversation("q", f"{root.name}/{name}"))
    return root


def found(text, flags=""):
    """What the files to learn say that they are, and then those to evaluate."""
    chosen = preparing.with_files(settings(flags, text))
    paths = *chosen.text, *chosen.eval_text
    return [json.loads(x.read_text())["messages"][1]["content"].split("/", 1)[1] for x in paths]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def test_a_folder_gives_its_data_in_order_and_each_file_once(tmp_path):
    made(tmp_path / "d", "b.txt", "a/c.JSON", "a.png", "README.md", ".git/e.json", "held.csv")
    (tmp_path / "d/empty.txt").touch()
    assert found("d", "--text d/b.txt --eval-text d/held.csv") == ["a/c.JSON", "b.txt", "held.csv"]


def test_a_folders_test_set_is_not_learned(tmp_path, capsys):
    made(tmp_path / "d", "train.jsonl", "test.jsonl", "latest.jsonl")
    assert found("d") == ["latest.jsonl", "train.jsonl"]
    assert "other splits: test.jsonl" in capsys.readouterr().err
    assert found("d", "--eval-text d") == ["latest.jsonl", "train.jsonl", "test.jsonl"]


def test_a_glob_gives_what_it_matches_unless_it_is_a_files_name(tmp_path):
    made(tmp_path / "d", "a.jsonl", "e/b.jsonl", "c.csv", "[a].jsonl")
    assert found("d/**/?.jsonl") == ["a.jsonl", "e/b.jsonl"]
    assert found("d/[a].jsonl") == ["[a].jsonl"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("d/*.csv", "", "no such file"),
        ("d/chat", "", "no such file"),
        ("other/chat.jsonl", "", "no such file"),
        ("d/pictures", "", "no file whose name ends in"),
        ("d", "--eval-text d/a.jsonl", "nothing of it is left"),
        ("someone/absent", "", "no file or folder, and the Hub did not give it"),
    ],
)
def test_a_name_that_gives_nothing_is_refused(tmp_path, text, flags, message):
    made(tmp_path / "d", "a.jsonl", "pictures/a.png")
    with pytest.raises(llm.InputError, match=message):
        found(text, flags)


def test_a_hub_dataset_gives_one_split_of_one_commit_also_offline(tmp_path, hub, monkeypatch):
    first = hub.push(made(tmp_path / "old", *SPLITS))
    assert found(NAME) == SHARDS
    assert not list(tmp_path.glob("cache/**/test-*"))
    assert found(NAME, f"--eval-text {NAME}") == SPLITS[:3]
    hub.push(made(tmp_path / "new", "chats.jsonl", "README.md"))
    assert (found(NAME), found(f"{NAME}@{first}")) == (["chats.jsonl"], SHARDS)
    hub.failing = "."
    assert found(NAME) == ["chats.jsonl"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert found(NAME) == ["chats.jsonl"]


def test_a_hub_dataset_with_subsets_asks_which(tmp_path, hub):
    hub.push(made(tmp_path / "d", "en/train-0.jsonl", "en/test-0.jsonl", "fr/train-0.jsonl"))
    with pytest.raises(llm.InputError, match=rf"{NAME}/en/train-\*, {NAME}/fr/train-\*"):
        found(NAME)
    assert found(f"{NAME}/en") == ["en/train-0.jsonl"]
    assert found(f"{NAME}/*/train-*") == ["en/train-0.jsonl", "fr/train-0.jsonl"]


@pytest.mark.slow
def test_a_run_on_a_hub_dataset_resumes_with_its_columns_and_its_test_set(tmp_path, hub):
    (source := tmp_path / "d").mkdir()
    for split in ("train", "test"):
        table = pyarrow.table({"q": ["a", "b", split], "r": ["c", "d", "e"]})
        pyarrow.parquet.write_table(table, source / f"{split}.parquet")
    hub.push(source)
    job = {"model": folder(tmp_path / "model"), "text": NAME, "out": pathlib.Path("run")}
    job |= {"column": ["prompt=q", "completion=r"], "offload": "none"}
    first = llm.finetune(**job, steps=1, eval_text=NAME)
    assert llm.finetune(**job).held_out_loss == pytest.approx(first.held_out_loss)
    with pytest.raises(llm.InputError, match="another --column"):
        llm.finetune(**job | {"column": ["prompt=r", "completion=q"]})
    with pytest.raises(llm.InputError, match="must be FIELD=NAME"):
        llm.finetune(**job | {"column": "q=prompt"}, show_data=1)
