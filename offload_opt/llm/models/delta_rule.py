"""Linear attention by the gated delta rule. For each head and token:

    state = decay * state
    state += outer(key, strength * (value - key @ state))
    result = query @ state

Within a chunk of tokens, the corrections in brackets solve a triangular system, so the work is
matmuls and only the state passes from chunk to chunk. Each record starts from a state of zeros.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

CHUNK = 64
SPAN = 16
"""The chunks that are prepared at once, and rematerialized together."""


class Inputs(NamedTuple):
    """Each is shaped (rows, tokens, heads), and the first three have a width after that."""

    queries: jax.Array
    keys: jax.Array
    """These two may have fewer heads, each of which serves several in a row."""
    values: jax.Array
    log_decays: jax.Array
    strengths: jax.Array


class _Chunk(NamedTuple):
    """All of a chunk's work that does not need the state that reaches it."""

    corrections: jax.Array
    recalls: jax.Array
    """Times the state, these come off the corrections."""
    queries: jax.Array
    scores: jax.Array
    keys: jax.Array
    decay: jax.Array


def step(inputs: Inputs, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The result for one more token in each row, and the state after it."""
    by_head = Inputs(*(x.reshape(len(x), x.shape[2], 1, -1) for x in inputs))
    query, key, value, log_decay, strength = _normalized(by_head)
    state *= jnp.exp(log_decay)
    state += key.mT * (strength * (value - key @ state))
    return (query @ state).swapaxes(1, 2).astype(inputs.values.dtype), state


def attend(inputs: Inputs, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The results, shaped like the values, and the state after each row's last token.

    The state is float32, shaped (rows, heads, key width, value width). `positions` counts each
    token from the start of its record.
    """
    rows, length, heads, width = inputs.values.shape
    size = min(CHUNK, 2 ** (length - 1).bit_length())
    spans = math.ceil(length / (SPAN * size))
    chunks = math.ceil(length / (spans * size))

    def in_chunks(x: jax.Array) -> jax.Array:
        """Shaped (spans, chunks, rows, heads, tokens, width). The padding comes before all else."""
        x = jnp.expand_dims(x, range(x.ndim, 4))
        x = jnp.pad(x, ((0, 0), (spans * chunks * size - length, 0), (0, 0), (0, 0)))
        return x.reshape(rows, spans, chunks, size, *x.shape[2:]).transpose(1, 2, 0, 4, 3, 5)

    empty = jnp.zeros((rows, heads, inputs.keys.shape[-1], width), jnp.float32)
    span = jax.checkpoint(_span) if spans > 1 else _span  # pyright: ignore[reportPrivateImportUsage]
    state, results = lax.scan(span, empty, jax.tree.map(in_chunks, (inputs, positions)))
    return results.transpose(2, 0, 1, 4, 3, 5).reshape(rows, -1, heads, width)[:, -length:], state


def _span(state: jax.Array, given: tuple[Inputs, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def advance(state: jax.Array, chunk: _Chunk) -> tuple[jax.Array, jax.Array]:
        corrections = chunk.corrections - chunk.recalls @ state
        results = chunk.queries @ state + chunk.scores @ corrections
        return chunk.decay * state + chunk.keys.mT @ corrections, results

    state, results = lax.scan(advance, state, _prepared(*given))
    return state, results.astype(given[0].values.dtype)


def _normalized(inputs: Inputs) -> Inputs:
    """In float32, with a query and a key for every head. The heads are the third last axis."""
    queries, keys, values, log_decays, strengths = (x.astype(jnp.float32) for x in inputs)
    group = values.shape[-3] // keys.shape[-3]
    queries, keys = (jnp.repeat(_unit(x), group, axis=-3) for x in (queries, keys))
    return Inputs(queries / math.sqrt(queries.shape[-1]), keys, values, log_decays, strengths)


def _prepared(inputs: Inputs, positions: jax.Array) -> _Chunk:
    queries, keys, values, log_decays, strengths = _normalized(inputs)
    offsets = jnp.arange(values.shape[-2])[:, None]
    distances, logs = offsets - offsets.T, log_decays.cumsum(-2)
    # What is left at each token of an earlier one's write, and of the state before the chunk.
    is_seen = (distances >= 0) & (distances <= positions)
    left = jnp.exp(jnp.where(is_seen, logs - logs.mT, -jnp.inf))
    carried = jnp.where(positions > offsets, jnp.exp(logs), 0)

    overlaps = jnp.where(distances > 0, strengths * (keys @ keys.mT) * left, 0)
    solver = _inverse_of_one_plus(overlaps)
    return _Chunk(
        corrections=solver @ (strengths * values),
        recalls=solver @ (strengths * carried * keys),
        queries=carried * queries,
        scores=(queries @ keys.mT) * left,
        keys=left[..., -1:, :].mT * keys,
        decay=carried[..., -1:, :],
    )


def _unit(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


_exactly = functools.partial(jnp.matmul, precision="highest")


@jax.custom_jvp
def _inverse_of_one_plus(lower: jax.Array) -> jax.Array:
    """For a strictly lower triangle. Each round joins pairs of inverted blocks on the diagonal."""
    size = lower.shape[-1]
    places = jnp.arange(size)

    def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
        is_between = (places[:, None] ^ places) >> level == 1
        return inverse - _exactly(_exactly(inverse, jnp.where(is_between, lower, 0)), inverse)

    start = jnp.broadcast_to(jnp.eye(size, dtype=lower.dtype), lower.shape)
    return lax.fori_loop(0, (size - 1).bit_length(), join, start)


@_inverse_of_one_plus.defjvp
def _tangent_of_the_inverse(
    given: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse_of_one_plus(*given)
    return inverse, -_exactly(_exactly(inverse, tangents[0]), inverse)
