"""The scanned Llama that the benchmarks train."""

from collections.abc import Callable
from typing import Any

import jax
import optax

import offload_opt
from benchmarks.contenders import Contender
from offload_opt._models.models import Transformer


def _llama(layers: int, width: int, hidden: int, heads: int, vocab: int = 32768) -> Transformer:
    return Transformer(
        layers, width, hidden, heads, max(heads // 4, 1), vocab, 0, gated=True, tied=False
    )


SIZES = {
    "tiny": _llama(2, 256, 512, 4, 256),
    "small": _llama(4, 512, 1536, 8, 2048),
    "1b": _llama(16, 2048, 8192, 32),
    "3b": _llama(28, 3072, 8192, 24),
    "7b": _llama(32, 4096, 14336, 32),
    "70b": _llama(80, 8192, 28672, 64),
}


def step(model: Transformer, contender: Contender) -> Callable[..., Any]:
    def train(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(model.loss)(offload_opt.to_device(params), tokens)
        return *contender.apply(grads, state, params), (loss, optax.tree.norm(grads))

    return train
