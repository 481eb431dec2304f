"""Whether a model with a frozen head can learn to end its answers.

A base model has often never seen its chat template's end of turn. Its head then has nearly the same
row for that token as for all the others that it has never seen, and whatever adapters do to raise
one of their logits raises them all. The tuned model says a random one of them, and goes on.
"""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from offload_opt.llm.console import InputError
from offload_opt.llm.hub.stored import Stored
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.tensors import EMBEDDING, FINAL_NORM, HEAD

_LEAST_LEAD = 8.0
"""In logits. A model that does stop leads hundreds of unused tokens by more than this."""
_ALIKE = 0.2
"""Rows are alike if they are closer than this share of the usual distance between rows."""
_ROWS_AT_ONCE = 4096


def require_learnable_ends(
    stored: Stored,
    model: Decoder,
    learned: Collection[int],
    ends: Collection[int],
    decode: Callable[[Sequence[int]], str],
) -> None:
    """Refuses LoRA if the data ends its answers with a token that the head cannot single out.

    `learned` are the tokens that the data ends with. It does no harm to confuse one with another of
    `ends`, at which generation stops too.
    """
    for token in sorted(learned):
        if _is_untrained(stored, model, token, {*learned, *ends}):
            raise InputError(
                f"The data ends its answers with {decode([token])}, and {stored.source.name} was "
                "never trained to say that token. --lora freezes the head, so the tuned model "
                "would not stop. Add --lora-modules-to-save embed_tokens lm_head, tune the model's "
                "Instruct version, leave out --lora, or give a --chat-template whose turns end "
                "with the token that ended its pretraining texts."
            )


def _is_untrained(stored: Stored, model: Decoder, token: int, ends: set[int]) -> bool:
    """Whether its row is another token's, or what new rows begin as: zero, or the others' mean."""
    head = stored.located[EMBEDDING if model.tied else HEAD]
    gain = stored.located[FINAL_NORM].read().astype(np.float32) + (model.norm == "offset")

    def rows(start: int, count: int) -> np.ndarray:
        part = slice(start, min(start + count, model.vocab))
        return head.read_part((part,)).astype(np.float32) * gain

    own, total, pieces = rows(token, 1)[0], np.zeros(model.width), []
    for start in range(0, model.vocab, _ROWS_AT_ONCE):
        others = rows(start, _ROWS_AT_ONCE)
        total += others.sum(0)
        pieces.append(np.linalg.norm(others - own, axis=1))
    distances = np.concatenate(pieces)
    to_tokens = np.delete(distances, [end for end in ends if end < model.vocab])
    nearest = min(to_tokens.min(), np.linalg.norm(own), np.linalg.norm(own - total / model.vocab))
    # The last norm gives the features a length of the root of the width, whatever is trained.
    greatest_lead = nearest * math.sqrt(model.width)
    return bool(greatest_lead < _LEAST_LEAD and nearest < _ALIKE * np.median(distances))
