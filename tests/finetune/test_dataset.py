"""Rows, packing and their order."""

import collections
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("transformers")
from offload_opt._finetune.console import InputError
from offload_opt._finetune.data import dataset
from offload_opt._finetune.data.encoding import Source
from tests.support.pretrained import conversation, encoder, write

RECORDS = [conversation(str(n), "b" * (n % 23)) for n in range(200)]


def prepare(tmp_path, records, seq_len=127, **options):
    source = Source(write(tmp_path / "a.jsonl", *records), seq_len)
    return dataset.prepare(encoder(), source, tmp_path, **options)


def examples(batches):
    found = collections.Counter()
    for batch in batches:
        for tokens, segments in zip(*batch, strict=True):
            assert (tokens[segments == 0] < 0).all()
            found.update(tokens[segments == n].tobytes() for n in range(1, segments.max() + 1))
    return found


def test_long_records_are_reported_and_a_pass_takes_each_row_once(tmp_path):
    short = [conversation("a", str(n)) for n in range(9)]
    records = *short, conversation("a", "b" * 40), {"text": "c" * 40}
    made = prepare(tmp_path, records, seq_len=30)
    parts = "11 records", "too long for --seq-len 30 is left out, at", "line 10", "is split"
    assert all(part in made.report for part in parts)
    halves = [made.training.shuffled(0, range(start, start + 5), 5) for start in (0, 5)]
    assert list(examples([*halves, *made.held_out.in_batches(2)]).values()) == [1] * 11


def test_packing_keeps_every_example_as_it_is_and_fills_the_rows(tmp_path):
    apart, packed = (prepare(tmp_path, RECORDS, pack=pack) for pack in (False, True))
    found = examples(packed.training.in_batches(7))
    assert found == examples(apart.training.in_batches(7))
    assert all(np.frombuffer(example, np.int32)[0] < 0 for example in found)
    assert packed.training.padding < 0.12 < 0.6 < apart.training.padding


def test_the_report_gives_the_shares_of_the_rows(tmp_path):
    path = write(tmp_path / "held.jsonl", RECORDS[0])
    made = prepare(tmp_path, RECORDS, eval_path=path)
    (batch,) = made.training.in_batches(len(RECORDS))
    learned, padding = (batch.tokens >= 0).mean(), (batch.segments == 0).mean()
    assert f"{learned:.0%} are learned and {padding:.0%} are padding" in made.report
    assert "200 rows are for training, and 1 are held out" in made.report


@pytest.mark.parametrize(
    ("records", "message"),
    [([], "is empty"), (RECORDS[:1], "too short"), ([conversation("a" * 200, "b")], "too long")],
)
def test_a_file_with_too_little_says_why(tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, records)


def test_a_file_is_never_held_whole(tmp_path):
    path = write(tmp_path / "a.jsonl", *[{"text": "word " * 400}] * 1500)
    made = encoder()
    tracemalloc.start()
    dataset.prepare(made, Source(path, 2048), tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
