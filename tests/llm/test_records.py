"""The formats of records, and of the files that hold them."""

import gzip
import inspect
import json
import math
import tracemalloc

import pytest

pytest.importorskip("transformers")
import pyarrow.parquet
import tokenizers
from tokenizers import pre_tokenizers

from offload_opt.llm.console import InputError
from offload_opt.llm.data import files, tokenizing
from offload_opt.llm.data.encoding import Source
from tests.support.pretrained import byte_tokenizer, conversation, encoder, shown, write

CHAT = {"text": "<s>user:hi</s>\n<s>assistant:salut é</s>\n", "learned": "salut é</s>"}
RECORD = conversation("hi", "salut é")
LINES = (json.dumps(RECORD, ensure_ascii=False) + "\n") * 3
ARRAY = json.dumps([RECORD] * 3, indent=2, ensure_ascii=False)


def said(role, content):
    return {"role": role, "content": content}


def share_gpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


PARTS = [{"type": "text", "text": "sal"}, {"type": "text", "text": "ut é"}]
WITHOUT_SYSTEM = [
    RECORD,
    share_gpt(("human", "hi"), ("gpt", "salut é")),
    {"instruction": "hi", "input": "", "output": "salut é"},
    {"instruction": "hi", "output": "", "response": "salut é"},
    {"prompt": "hi", "completion": "salut é", "messages": []},
    {"question": "hi", "answer": "salut é"},
    {"Question": "hi", "ANSWER": "salut é"},
    {"question": "hi", "Response": "salut é"},
    {"prompt": RECORD["messages"][:1], "completion": RECORD["messages"][1:]},
    {"messages": [said("user", ["hi"]), said("assistant", PARTS)]},
    {"messages": json.dumps(RECORD["messages"])},
]


@pytest.mark.parametrize("record", WITHOUT_SYSTEM)
def test_every_format_gives_one_chat_and_keeps_its_system_field(tmp_path, record):
    found, notes = shown(write(tmp_path / "a.jsonl", record, record | {"system": "Be French."}))
    assert found == [CHAT, CHAT | {"text": "<s>system:Be French.</s>\n" + CHAT["text"]}]
    assert notes == ""


def test_an_alpaca_record_has_its_input_and_its_history(tmp_path):
    record = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["a", "b"]]}
    (found,), _ = shown(write(tmp_path / "a.jsonl", record))
    assert "<s>user:Add.\n\n1 2</s>" in found["text"]
    assert found["learned"] == "b</s>3</s>"


def test_only_the_last_answer_can_be_learned(tmp_path):
    alpaca = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    path = write(tmp_path / "a.jsonl", conversation(*"abcd"), alpaca, conversation(*"abcde"))
    found, _ = shown(path, last_answer_only=True)
    assert [row["learned"] for row in found] == ["d</s>"] * 3
    assert all("<s>assistant:b</s>" in row["text"] for row in found)


def test_named_columns_may_swap_two_fields(tmp_path):
    path = write(tmp_path / "a.jsonl", {"prompt": "salut é", "completion": "hi"})
    assert shown(path, columns={"prompt": "completion", "completion": "prompt"}) == ([CHAT], "")


def test_a_text_outranks_a_question(tmp_path):
    path = write(tmp_path / "a.jsonl", {"question": "a", "answer": "b", "text": "c"})
    assert shown(path)[0][0]["learned"] == "c</s>"


def test_field_outranks_an_alpaca_records_own(tmp_path):
    path = write(tmp_path / "a.jsonl", {"instruction": "a", "output": "b", "text": "c"})
    assert [shown(path, field=x)[0][0]["learned"] for x in (None, "text")] == ["b</s>", "c</s>"]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "ab"},
        {"text": " <s>ab</s>\n", "conversation": 7},
        {"prompt": "<s>a", "completion": "b</s>"},
    ],
)
def test_a_text_gets_one_start_and_one_end(tmp_path, record):
    assert shown(write(tmp_path / "a.jsonl", record), None)[0][0]["text"] == "<s>ab</s>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [LINES, ARRAY], ids=["lines", "array"])
@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.csv", "a.jsonl.gz"])
def test_records_are_found_however_they_are_saved(tmp_path, name, content, encoding):
    raw = f"\n{content}\n \n".replace("\n", "\r\n").encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith("gz") else raw)
    assert shown(tmp_path / name) == ([CHAT] * 3, "")


@pytest.mark.parametrize("limit", [7, 2**16], ids=["streamed", "whole"])
def test_an_array_gives_what_json_gives(tmp_path, monkeypatch, limit):
    values = [{"a": 0.1, "b": 2**70, "c": "\ud83d é ],"}, 12345, [], {}, RECORD]
    values += [float("inf")] * (limit > 7)
    (tmp_path / "a.json").write_text(json.dumps(values, indent=1), "utf-16")
    monkeypatch.setattr(files, "LONGEST_RECORD", limit)
    monkeypatch.setattr(files, "_CHUNK", 7)
    assert [value for _, value in files.records(tmp_path / "a.json")] == values


def test_a_large_array_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_RECORD", 2**16)
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 400}] * 1500))
    tracemalloc.start()
    count = sum(1 for _ in files.records(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < path.stat().st_size / 2) == (1500, True)


@pytest.mark.parametrize(
    "splitting",
    [pre_tokenizers.ByteLevel(add_prefix_space=True), pre_tokenizers.Metaspace(split=False)],
    ids=["bytes", "sentencepiece"],
)
def test_a_long_text_gets_the_tokens_that_it_would_get_whole(monkeypatch, splitting):
    text = inspect.getsource(json.decoder) + "7" * 3001 + " é語" * 400 + " " * 1500
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.post_processor = splitting, tokenizers.processors.ByteLevel()
    learning = tokenizers.trainers.BpeTrainer(vocab_size=400, max_token_length=9)
    backend.train_from_iterator([text], learning)
    monkeypatch.setattr(tokenizing, "_WINDOW", 500)
    monkeypatch.setattr(tokenizing, "_MARGIN", 100)
    for part in (text, text[: len(text) // 500 * 500]):
        (found,), whole = tokenizing.tokenized(backend, [part]), backend.encode(part)
        assert found.ids == whole.ids
        assert list(map(tuple, found.offsets)) == whole.offsets


def test_records_without_known_fields_are_noted_in_plain_text(tmp_path):
    assert "look like records" in shown(write(tmp_path / "a.txt", {"q": "a"}, {"q": "b"}))[1]


def test_parquet_adds_no_nulls_to_a_call(tmp_path):
    def calling(**arguments):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [said("user", "q"), call]}

    table = pyarrow.Table.from_pylist([calling(a=1), calling(b="c")])
    table = table.append_column("when", pyarrow.array([1, 2], pyarrow.timestamp("ns")))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    template = (
        "{% for m in messages %}{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls "
        "else m.content }}</s>{% endfor %}"
    )
    found, _ = shown(tmp_path / "a.parquet", template)
    assert [row["learned"] for row in found] == ['{"a": 1}</s>', '{"b": "c"}</s>']


def test_plain_text_that_opens_like_json_stays_text(tmp_path):
    (tmp_path / "a.txt").write_text('{"level": 3} was the last line of the log.\n')
    assert shown(tmp_path / "a.txt")[0][0]["text"].endswith("of the log.\n")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (3, "must be a JSON object"),
        ({"body": "a"}, "needs the field 'messages'"),
        ({"messages": 3}, "'messages' of the record must be a list"),
        ({"messages": [{"role": "user"}]}, "'content' of message 1 in 'messages' is missing"),
        ({"messages": [said("narrator", "")]}, "'role' of message 1 .* is 'narrator'"),
        ({"messages": [said("user", [{"type": "image"}])]}, "Only text can be learned"),
        ({"messages": [said("assistant", "a") | {"weight": 0.5}]}, "Use 0 or 1"),
        (share_gpt(("human", "q"), ("function_call", "{")), "call in message 2 .* not JSON"),
        (share_gpt(("system", "a"), ("gpt", "b")) | {"system": "c"}, "first message differ"),
        (conversation("alone"), "nothing to learn"),
        ({"prompt": "a"}, "'completion' of the record is missing"),
        ({"instruction": "a"}, "'output' of the record is missing"),
        ({"text": 3}, "'text' of the record is 3"),
    ],
)
def test_a_bad_record_names_its_line_and_field(tmp_path, record, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        shown(write(tmp_path / "a.jsonl", {"text": "fine"}, record))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", ARRAY[:-9].encode(), "not one JSON array .*line 3"),
        ("a.json", json.dumps([{"text": "a" * 2**17}, math.nan]).encode(), "record 1,.* NaN"),
        ("a.jsonl", json.dumps({"text": "a" * 2**18}).encode(), "line 1 has over"),
        ("a.jsonl", gzip.compress(LINES.encode()), "gzip file must end in .gz"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Cannot read"),
        ("a.json", ARRAY.encode("cp1252"), "Save it as UTF-8"),
        ("a.json", (ARRAY * 2).encode(), "not one JSON array .Extra data"),
        ("a.txt", ("# my data\n" + LINES).encode(), "line 1 is not JSON"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.csv", b"text\nfilled up\0\0\n", "has a NUL character"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "LONGEST_RECORD", 2**16)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        shown(tmp_path / name)


def test_a_limit_saved_in_the_tokenizer_discards_nothing(tmp_path):
    backend = byte_tokenizer()
    backend.enable_truncation(8)
    (tmp_path / "a.txt").write_text("a" * 100 + "\n")
    rows = list(encoder(backend=backend).read(Source(tmp_path / "a.txt", 10)))
    assert sum((row.examples[0] >= 0).sum() for row in rows) == 101
    assert {~row.examples[0][0] for row in rows} == {256}  # Each opens with the start token.
