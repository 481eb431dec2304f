"""A record as the model reads it, decoded from the very tokens that it would train on."""

import itertools
import json

import numpy as np

from offload_opt.llm.data.encoding import Encoded, Encoder


def as_json(encoder: Encoder, record: Encoded) -> str:
    """One line, with `text` and `learned`. A record of several rows has them one after another."""
    examples = record.examples
    if record.is_preference and examples:
        text, chosen = _text(encoder, examples[0]), _learned(encoder, examples[0])
        rejected = _learned(encoder, examples[1])
        return json.dumps({"text": text, "learned": chosen, "rejected": rejected})
    if record.may_split:
        examples = [np.concatenate([examples[0], *(example[1:] for example in examples[1:])])]
    text = "".join(_text(encoder, tokens) for tokens in examples)
    learned = "".join(_learned(encoder, tokens) for tokens in examples)
    shown: dict[str, str | int] = {"text": text or record.text, "learned": learned}
    if len(record.examples) != 1:
        shown["rows"] = len(record.examples)
    return json.dumps(shown)


def _text(encoder: Encoder, tokens: np.ndarray) -> str:
    return encoder.decode(np.maximum(tokens, ~tokens).tolist())


def _learned(encoder: Encoder, tokens: np.ndarray) -> str:
    runs = itertools.groupby(tokens.tolist(), lambda token: token >= 0)
    return "".join(encoder.decode(list(run)) for is_learned, run in runs if is_learned)
