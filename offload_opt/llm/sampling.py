"""Draws a model's answers to a batch of prompts, a token at a time, with a KV cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt import jit, plan, to_device
from offload_opt.llm.models import cache, sharding
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.config import require_count
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.mixers import Memories, Places

_PADDING = ~0
"""The token 0, not scored."""
_SHORTEST_PROMPTS = 16


class Samples(NamedTuple):
    """A row for each prompt."""

    tokens: jax.Array
    """The prompt, its answer with any stop token, and padding, as `next_token_loss` takes them:
    all but the answer are stored as `~token`."""
    log_probs: jax.Array
    """Of the answer's tokens, laid out as by `Decoder.log_probs`, and 0 elsewhere. They are the
    model's own, before the temperature and top-p."""
    ended: jax.Array
    """Whether the answer came to a stop token."""

    def answers(self) -> list[list[int]]:
        """Without their stop tokens."""
        rows = zip(np.asarray(self.tokens), np.asarray(self.ended), strict=True)
        return [row[row >= 0][: -1 if ended else None].tolist() for row, ended in rows]


class _Progress(NamedTuple):
    last: jax.Array
    """The place of the latest token in the answers."""
    answers: Samples
    """With the new tokens alone."""
    cache: Memories


@dataclasses.dataclass(frozen=True)
class Sampler:
    """`sampler(params, prompts, key)` answers lists of tokens, wherever the weights live.

    The cache exists only during the call, so it takes memory that a training step has freed.
    """

    model: Decoder
    _: dataclasses.KW_ONLY
    new_tokens: int = 64
    """The most in an answer, with its stop token."""
    temperature: float = 1.0
    """At 0, it takes the likeliest token."""
    top_p: float = 1.0
    """It draws from the fewest tokens that together have this much of the probability."""
    stop_tokens: Collection[int] = ()
    prompt_tokens: int | None = None
    """Prompts are padded to this length, so that it compiles once. By default, a power of two."""
    rows: int | None = None
    """The most prompts that it answers together, which bounds the cache. By default, all."""
    stream_weights: bool = True
    """Whether each token fetches host weights a layer at a time. If not, they are copied to the
    device for the length of a call, which is far faster, and needs room for them all."""

    def __post_init__(self) -> None:
        require_count("new_tokens", self.new_tokens)
        for name in ("prompt_tokens", "rows"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        self._require_tokens(list(self.stop_tokens), "stop_tokens")

    def __call__(self, params: PyTree, prompts: Sequence[Sequence[int]], key: jax.Array) -> Samples:
        padded, count = self.padded(prompts), len(prompts)
        if not self.stream_weights:
            params = jax.tree.map(_on_the_device, params)
        if self.rows is None or count <= self.rows:
            return jax.block_until_ready(self._compiled(params, padded, key))
        # The first prompts fill up the last batch, so that all have one shape.
        batches = np.resize(padded, (math.ceil(count / self.rows), self.rows, padded.shape[1]))
        parts = [
            jax.block_until_ready(self._compiled(params, batch, own_key))
            for batch, own_key in zip(batches, jax.random.split(key, len(batches)), strict=True)
        ]
        return jax.tree.map(lambda *each: jnp.concatenate(each)[:count], *parts)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Samples]:
        return jit(lambda params, prompts, key: self.draw(to_device(params), prompts, key))

    def plan(self, params: PyTree, rows: int, **options: Any) -> Any:
        """`offload_opt.plan` for answering `rows` prompts together, each at its full length.

        `params` may be abstract. Those on the host are fetched for each token.
        """
        if self.prompt_tokens is None:
            raise ValueError("A plan needs the length of the prompts. Set prompt_tokens.")
        sampler = dataclasses.replace(self)  # Without what it has compiled, which cannot be sent.

        def step(_: object, params: PyTree, state: PyTree, prompts: jax.Array) -> PyTree:
            return params, state, sampler.draw(to_device(params), prompts, jax.random.key(0))

        prompts = jax.ShapeDtypeStruct((rows, self.prompt_tokens), jnp.int32)
        ours = {"is_step": True, "strategy": "resident", "tokens": rows * self.new_tokens}
        return plan(step, params, optax.identity(), prompts, **ours | options)

    def padded(self, prompts: Sequence[Sequence[int]]) -> np.ndarray:
        """The prompts as `draw` takes them: an array in which -1 fills the front of each row."""
        if len(prompts) == 0:
            raise ValueError("There are no prompts.")
        most = self.prompt_tokens or self.model.context
        for number, prompt in enumerate(prompts):
            self._require_tokens(prompt, f"prompts[{number}]")
            if not 0 < len(prompt) <= most:
                raise ValueError(
                    f"prompts[{number}] has {len(prompt):,} tokens. It may have 1 to {most:,}."
                )
        longest = max(_SHORTEST_PROMPTS, *map(len, prompts))
        length = self.prompt_tokens or 2 ** (longest - 1).bit_length()
        rows = np.full((len(prompts), length), _PADDING, np.int32)
        for row, prompt in zip(rows, prompts, strict=True):
            row[-len(prompt) :] = prompt
        return rows

    def _require_tokens(self, tokens: Sequence[int], name: str) -> None:
        found, vocab = np.asarray(tokens), self.model.vocab
        are_numbers = found.dtype.kind in "iu" and ((found >= 0) & (found < vocab)).all()
        if found.ndim != 1 or (found.size and not are_numbers):
            raise ValueError(
                f"{name} must be a list of token ids from 0 to {vocab - 1:,}, not {tokens!r:.40}."
            )

    def draw(self, params: PyTree, prompts: jax.Array, key: jax.Array) -> Samples:
        """A call on `padded` prompts, as a function to compile or to plan."""
        (rows, length), is_real = prompts.shape, prompts >= 0
        lengths, room = is_real.sum(1, keepdims=True), length + self.new_tokens

        def goes_on(done: _Progress) -> jax.Array:
            return (done.last < self.new_tokens - 1) & ~done.answers.ended.all()

        def advance(done: _Progress) -> _Progress:
            tokens = done.answers.tokens[:, done.last, None].clip(0)
            places = Places(lengths + done.last)
            logits, kept = cache.decode(self.model, params, tokens, places, room, done.cache)
            answers = self._with_a_token(done.answers, done.last + 1, logits, key)
            return _Progress(done.last + 1, answers, kept)

        # The padding is a record of its own, which the prompt does not see.
        places = Places.of(prompts, is_real)
        logits, kept = cache.prefill(self.model, params, prompts.clip(0), places, room)
        blank = Samples(
            jnp.full((rows, self.new_tokens), _PADDING, jnp.int32),
            jnp.zeros((rows, self.new_tokens), jnp.float32),
            jnp.zeros(rows, bool),
        )
        first = _Progress(jnp.int32(0), self._with_a_token(blank, 0, logits, key), kept)
        answers = jax.lax.while_loop(goes_on, advance, first).answers
        # A plan cannot know when the answers end, so it is told the length of the longest loop.
        answers = cast(Samples, set_xla_metadata(answers, turns=self.new_tokens - 1))
        return jax.tree.map(_on_every_device, _after_their_prompts(prompts, answers))

    def _with_a_token(
        self, answers: Samples, at: jax.Array | int, logits: jax.Array, key: jax.Array
    ) -> Samples:
        token = self._chosen(logits, jax.random.fold_in(key, at)).astype(jnp.int32)
        log_prob = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], 1)[:, 0]
        stops = jnp.isin(token, jnp.array(sorted(self.stop_tokens), jnp.int32))
        return Samples(
            answers.tokens.at[:, at].set(jnp.where(answers.ended, _PADDING, token)),
            answers.log_probs.at[:, at].set(jnp.where(answers.ended, 0, log_prob)),
            answers.ended | stops,
        )

    def _chosen(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_p < 1:
            falling = jnp.sort(logits, descending=True)
            shares = jax.nn.softmax(falling)
            is_needed = shares.cumsum(-1) - shares < self.top_p
            least = falling.min(-1, keepdims=True, initial=0, where=is_needed)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)


def _on_the_device(x: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """`to_device` alone would copy a weight that is there already."""
    is_on_host = isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host"
    return to_device(x) if is_on_host else x


def _after_their_prompts(prompts: jax.Array, answers: Samples) -> Samples:
    """Joins each answer to its prompt, and moves the prompt's padding to the end of the row."""
    padding = (prompts < 0).sum(1)
    tokens = jnp.concatenate([~prompts.clip(0), answers.tokens], axis=1)
    log_probs = jnp.pad(answers.log_probs, ((0, 0), (prompts.shape[1], 0)))
    tokens, log_probs = (jax.vmap(jnp.roll)(x, -padding) for x in (tokens, log_probs))
    return Samples(tokens, log_probs[:, 1:], answers.ended)


def _on_every_device(x: jax.Array) -> jax.Array:
    """So that each process can read all the answers."""
    if sharding.devices(x) == 1:
        return x
    whole = NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec())
    return jax.lax.with_sharding_constraint(x, whole)
