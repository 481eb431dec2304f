"""Reading text as people save it."""

import json
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("tokenizers")
from recipes import data
from tests.support.pretrained import byte_tokenizer

LINES = ["Première ligne, with a comma.", "第二行 🙂", "שורה שלישית"]
TEXT = "".join(line + "\n" for line in LINES)
RECORDS = "".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in LINES)


def load(path, seq_len=4):
    return data.Corpus.load(path, "text", data.encode_bytes, seq_len, path.parent)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n" + TEXT + " \n\n"),
        ("a.txt", TEXT[:-1]),
        ("a.JSONL", RECORDS.replace("\n", "\n\n")),
    ],
)
def test_saved_any_way(tmp_path, name, content, newline, encoding):
    mark = "\ufeff" * (encoding == "utf-16-be")
    (tmp_path / name).write_bytes((mark + content.replace("\n", newline)).encode(encoding))
    assert "".join(data.read_text(tmp_path / name)) == TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\n \n", "a.txt is empty"),
        ("a.txt", b"short", "a.txt is too short for a batch"),
        ("a.txt", "café au lait".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", b"binary\0data", "is not UTF-8"),
        ("a.txt", b'{"messages": []}\n', "For chat, use `offload-opt finetune`"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no text field 'text'"),
        ("a.jsonl", b'{"text": \n', "line 1 is not JSON"),
        ("missing.txt", None, "Cannot read .*missing.txt"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(data.InputError, match=message):
        load(tmp_path / name)


def test_a_corpus_is_never_held_whole_even_as_one_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"word " * 2**21)
    tracemalloc.start()
    corpus = load(tmp_path / "a.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(corpus.training) + len(corpus.held_out) == 5 * 2**21 + 1
    assert peak < 2**21


def test_batches_depend_only_on_seed_and_step(tmp_path):
    corpus = data.Corpus.load(None, "text", data.encode_bytes, 16, tmp_path)
    assert np.array_equal(corpus.batch(0, 5, 3), corpus.batch(0, 5, 3))
    assert not np.array_equal(corpus.batch(0, 5, 3), corpus.batch(0, 6, 3))
    assert corpus.batch(0, 5, 3).shape == (3, 17)


def test_a_limit_saved_in_a_tokenizer_discards_nothing(tmp_path):
    made = byte_tokenizer()
    made.enable_truncation(4)
    made.enable_padding(length=64)
    made.save(str(tmp_path / "tokenizer.json"))
    assert len(data.codec(tmp_path / "tokenizer.json", 300)[0]("twelve bytes")) == 1 + 12
