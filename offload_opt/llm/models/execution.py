"""How a decoder is run. Apart from `fp8`, these settings change the numbers only by rounding.

All of a step's tokens go through one layer before the next, a piece at a time. A layer's weights
then arrive once and its gradient leaves once, however big the step. The backward pass needs only
the input of each layer and of its experts. `activations="host"` keeps those off the device.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from offload_opt import chunked, chunked_sum
from offload_opt.llm.models import sharding
from offload_opt.llm.models.aliases import PyTree, Weights
from offload_opt.llm.models.config import require_count
from offload_opt.llm.models.products import Matrix

_checkpoint = jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
Stage = Callable[[PyTree, Weights], PyTree]
"""Some of a model's work, as a function of arrays that have the rows in front, and of weights."""
Scored = tuple[jax.Array, jax.Array]
"""The last layer's features, and the tokens that the head should predict from them."""
AttentionKernel = Literal["plain", "cudnn", "stand-in"]


@dataclasses.dataclass(frozen=True)
class Execution:
    piece_tokens: int | None = None
    """The tokens of each device that go through a layer together. None is all of them.

    A piece holds as many whole rows as fit. A longer row is cut, except in its attention.
    """
    piece_logits: int = 2**26
    """The most logits that a device holds at once."""
    attention: AttentionKernel = "plain"
    """The stand-in is for a plan. It has the memory and the arithmetic of cuDNN's kernel."""
    attention_block: int | None = None
    """A longer row's attention is taken in blocks. None is 1,024 tokens, or 2,048 with cuDNN."""
    remat: bool = True
    """Without it, each layer keeps all its activations, and takes its tokens in one piece."""
    saved: tuple[str, ...] = ()
    """The results that a layer keeps for the backward pass in spite of `remat`: "attention", or a
    matrix's name for its product."""
    fp8: bool = False
    """Whether the layers' matmuls round their operands to 8 bits. That does change the numbers."""

    def __post_init__(self) -> None:
        require_count("piece_logits", self.piece_logits)
        for name in ("piece_tokens", "attention_block"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.attention not in get_args(AttentionKernel):
            raise ValueError(f'attention must be "plain" or "cudnn", not {self.attention!r:.40}.')

    @property
    def _policy(self) -> Callable[..., bool] | None:
        """`saved`, for `jax.checkpoint`."""
        return jax.checkpoint_policies.save_only_these_names(*self.saved) if self.saved else None

    def needs_pieces(self, tokens: int) -> bool:
        """Whether this many tokens on one device are more than a piece."""
        return self.remat and self.piece_tokens is not None and tokens > self.piece_tokens

    def look_up(self, table: jax.Array, tokens: jax.Array) -> jax.Array:
        """The rows of an embedding."""
        if not self.needs_pieces(tokens.size // sharding.devices(table)):
            return table[tokens]
        # A big step sums thousands of gradients for a common token, and 16 bits would stop growing.
        return table.astype(jnp.float32)[tokens].astype(table.dtype)

    def rematerialized(self, stage: Stage) -> Stage:
        return _checkpoint(stage) if self.remat else stage

    def by_rows(self, stage: Stage, x: jax.Array) -> Stage:
        """`stage`, rematerialized on as many of the rows of `x` at a time as a piece holds."""
        rows, length, _ = x.shape
        if self.piece_tokens is not None:
            rows = sharding.devices(x) * max(self.piece_tokens // length, 1)
        return chunked(stage, rows, policy=self._policy) if self.remat else stage

    def along_rows(self, stage: Stage, x: jax.Array) -> Stage:
        """`stage`, which works on each token alone, on a part at a time of rows that are long."""
        if self.piece_tokens is None or not self.needs_pieces(x.shape[1]):
            return stage
        return chunked(stage, self.piece_tokens, axis=1, policy=self._policy)

    def rounding(self, stage: Stage, matrices: list[str]) -> Stage:
        """`stage`, which in FP8 has these of its weights rounded once for all its pieces."""
        if not self.fp8:
            return stage

        def in_fp8(inputs: PyTree, weights: Weights) -> PyTree:
            rounded: PyTree = {name: Matrix.of(weights[name], fp8=True) for name in matrices}
            return stage(inputs, {**weights, **rounded})

        # The backward pass then rounds the weights again, and no second copy of them is kept.
        return _checkpoint(in_fp8, policy=self._policy) if self.remat else in_fp8

    def scores(self, score: Stage, vocab: int, scored: Scored, head: Weights) -> jax.Array:
        """The `score` of each target. Only a piece of them has its logits at any time."""
        features, targets = scored
        devices = sharding.devices(features)
        piece = devices * self._head_tokens(vocab)
        # A big step rematerializes even a single piece, or its logits would be sent to the host.
        if targets.size > piece or self.needs_pieces(targets.size // devices):
            score = chunked(score, piece)
            # Reversed, this has the head's float32 sum narrowed before the layers need its room.
            features, head = jax.lax.optimization_barrier((features, head))
        flat = features.reshape(targets.size, -1), targets.reshape(-1)
        return score(flat, head).reshape(targets.shape)

    def summed_scores(
        self, score: Stage, vocab: int, scored: Scored, head: Weights, weights: jax.Array
    ) -> jax.Array:
        """`(weights * scores).sum()`. It makes logits once and not twice, and none for weight 0."""
        features, targets = scored
        piece = sharding.devices(features) * self._head_tokens(vocab)
        features, head = jax.lax.optimization_barrier((features, head))  # As in `scores`.
        flat = features.reshape(targets.size, -1), targets.reshape(-1)
        return chunked_sum(score, piece)(flat, weights.reshape(-1), head)

    def _head_tokens(self, vocab: int) -> int:
        """A power of two divides the usual steps, which spares them a shorter last piece."""
        fitting = max(self.piece_logits // vocab, 1)
        return 2 ** (fitting.bit_length() - 1)
