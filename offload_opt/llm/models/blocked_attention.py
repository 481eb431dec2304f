"""Causal attention over a long row, as a kernel's work on pairs of blocks.

Each block of queries first meets its own keys. A loop then visits the earlier blocks that any of
them can see, and merges what it finds. So memory follows the length, and a packed row pays only for
the blocks that its records touch. The forward pass saves its result and one number a query.

         keys
       d . . . . . . .      d: the causal pairs
       s d . . . . . .      s: single pairs
       W W d . . . . .      W: a wide pair, which takes several blocks each way in one call.
       W W s d . . . .         A fused kernel gains by it, where one record covers nearly all of it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

from offload_opt.llm.models.attention_kernels import Kernel, Pair, Softmax, mean_gradients

_Carry = TypeVar("_Carry")
_NEARLY_ALL = 3 / 4


class _Row(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    reach: jax.Array | None
    sinks: jax.Array | None


def attend(
    kernel: Kernel,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    window: int | None = None,
    reach: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """The arguments are those of `attention.attend`."""
    length = q.shape[1]
    count = math.ceil(length / kernel.block)
    size = kernel.multiple * math.ceil(length / count / kernel.multiple)
    # The padding comes after every real token, so none of them sees it.
    padding = ((0, 0), (0, count * size - length), (0, 0), (0, 0))
    q, k, v = (jnp.pad(x, padding) for x in (q, k, v))
    reach = None if reach is None else jnp.pad(reach, padding[:2])
    return _attend(_Grid(kernel, count, size, window), _Row(q, k, v, reach, sinks))[:, :length]


class _Span(NamedTuple):
    """Some tokens in a run."""

    start: jax.Array
    size: int

    def read(self, x: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def write(self, x: jax.Array, part: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), self.start, axis)

    def of(self, whole: Softmax) -> Softmax:
        return Softmax(self.read(whole.result), self.read(whole.log_totals, axis=2))


@dataclasses.dataclass(frozen=True)
class _Grid:
    """`count` blocks of `size` tokens."""

    kernel: Kernel
    count: int
    size: int
    window: int | None

    def pair(self, row: _Row, queries: _Span, keys: _Span) -> Pair:
        mask = None
        if row.reach is not None or self.window is not None:
            reach = jnp.full(row.q.shape[:2], (self.window or 1) - 1)
            if row.reach is not None:
                reach = row.reach if self.window is None else jnp.minimum(row.reach, reach)
            offsets = jnp.arange(queries.size)
            distances = (queries.start + offsets)[:, None] - (keys.start + offsets)
            mask = distances <= queries.read(reach)[:, :, None]
        return Pair(queries.read(row.q), keys.read(row.k), keys.read(row.v), mask, queries is keys)

    def on_the_diagonal(
        self, turn: Callable[[_Carry, _Span], _Carry], start: _Carry, row: _Row
    ) -> _Carry:
        zero = _zero_after(row.q)
        if self.count == 1:
            return turn(start, _Span(zero, self.size))

        def numbered(number: jax.Array, carry: _Carry) -> _Carry:
            return turn(carry, _Span(zero + number * self.size, self.size))

        return lax.fori_loop(0, self.count, numbered, start)

    def below_the_diagonal(
        self, turn: Callable[[_Carry, _Span, _Span], _Carry], carry: _Carry, row: _Row
    ) -> _Carry:
        """Runs `turn(carry, queries, keys)` wherever some query sees some key."""
        numbers = np.arange(self.count)
        # From the last key of one block to the first query of another.
        gaps = (numbers[:, None] - numbers - 1) * self.size + 1
        # The pairs of a row that is one record.
        usual = (gaps > 0) & (gaps < (self.window or self.count * self.size))
        needed = usual
        if row.reach is not None:  # No query looks further back than the first of its block.
            needed = usual & (gaps <= row.reach[:, :: self.size].max(0)[:, None])
        zero = _zero_after(row.q)
        for side in (*self.kernel.wide, 1):
            usual_pairs, usual = _squares(usual, side)
            pairs, needed = _squares(needed, side)
            carry = _visit(turn, zero, carry, pairs, usual_pairs.sum(), side * self.size)
        return carry


def _squares(needed: np.ndarray | jax.Array, side: int) -> tuple[Any, Any]:
    """The squares of `side` blocks that are needed nearly whole, and the blocks that they leave."""
    xp, count = needed.__array_namespace__(), len(needed) // side
    covered = needed[: count * side, : count * side]
    is_taken = covered.reshape(count, side, count, side).mean((1, 3)) > _NEARLY_ALL
    in_one = xp.pad(is_taken.repeat(side, 0).repeat(side, 1), (0, len(needed) - count * side))
    return is_taken, needed & ~in_one


def _zero_after(x: jax.Array) -> jax.Array:
    """The masks are the same in every layer, so the gradient of a scan over layers would make them
    all ahead of it. Tied to the data, they stay where they are (test_memory_follows_the_length)."""
    return lax.optimization_barrier((x, jnp.int32(0)))[1]


def _visit(
    turn: Callable[[_Carry, _Span, _Span], _Carry],
    zero: jax.Array,
    carry: _Carry,
    needed: np.ndarray | jax.Array,
    usual_turns: int,
    size: int,
) -> _Carry:
    """`needed` has a row for each block of queries, and a column for each block of keys."""
    if not usual_turns:
        return carry
    is_known = isinstance(needed, np.ndarray)
    places = np.nonzero(needed) if is_known else jnp.nonzero(needed, size=needed.size)
    queries, keys = (zero + size * jnp.asarray(numbers) for numbers in places)

    def numbered(at: jax.Array, carry: _Carry) -> _Carry:
        return turn(carry, _Span(queries[at], size), _Span(keys[at], size))

    if is_known:
        return lax.fori_loop(0, int(needed.sum()), numbered, carry)
    # A plan cannot know how long the records are, so it is told the length of the longest loop.
    carry = lax.fori_loop(0, needed.sum(), numbered, carry)
    return cast(_Carry, set_xla_metadata(carry, turns=int(usual_turns)))


def _merged(a: Softmax, b: Softmax) -> Softmax:
    """Over the keys of both."""
    log_totals = jnp.logaddexp(a.log_totals, b.log_totals)

    def weighted(part: Softmax) -> jax.Array:
        return jnp.exp(part.log_totals - log_totals).swapaxes(1, 2)[..., None] * part.result

    return Softmax(weighted(a) + weighted(b), log_totals)


def _forward(grid: _Grid, row: _Row) -> tuple[jax.Array, tuple[_Row, Softmax]]:
    def written(whole: Softmax, queries: _Span, part: Softmax) -> Softmax:
        result = queries.write(whole.result, part.result)
        return Softmax(result, queries.write(whole.log_totals, part.log_totals, axis=2))

    def with_own_keys(whole: Softmax, block: _Span) -> Softmax:
        return written(whole, block, grid.kernel.forward(grid.pair(row, block, block)))

    def with_earlier_keys(whole: Softmax, queries: _Span, keys: _Span) -> Softmax:
        part = grid.kernel.forward(grid.pair(row, queries, keys))
        return written(whole, queries, _merged(queries.of(whole), part))

    result = _sum_for(grid, row.q)
    whole = Softmax(result, jnp.zeros_like(result[..., 0], jnp.float32).swapaxes(1, 2))
    whole = grid.on_the_diagonal(with_own_keys, whole, row)
    whole = grid.below_the_diagonal(with_earlier_keys, whole, row)
    if row.sinks is not None:  # A sink is one more key, whose value is zero.
        whole = _merged(whole, Softmax(jnp.zeros(()), row.sinks[:, None].astype(jnp.float32)[None]))
    whole = checkpoint_name(whole._replace(result=whole.result.astype(row.q.dtype)), "attention")
    return whole.result, (row, whole)


def _backward(grid: _Grid, saved: tuple[_Row, Softmax], gradient: jax.Array) -> tuple[_Row]:
    row, whole = saved

    def parts(queries: _Span, keys: _Span) -> zip:
        pair = grid.pair(row, queries, keys)
        found = grid.kernel.backward(pair, queries.of(whole), queries.read(gradient))
        return zip((queries, keys, keys), found, strict=True)

    def with_own_keys(sums: list[jax.Array], block: _Span) -> list[jax.Array]:
        pairs = zip(sums, parts(block, block), strict=True)
        return [span.write(total, part) for total, (span, part) in pairs]

    def with_earlier_keys(sums: list[jax.Array], queries: _Span, keys: _Span) -> list[jax.Array]:
        pairs = zip(sums, parts(queries, keys), strict=True)
        return [span.write(total, span.read(total) + part) for total, (span, part) in pairs]

    sums = [_sum_for(grid, x) for x in (row.q, row.k, row.v)]
    sums = grid.on_the_diagonal(with_own_keys, sums, row)
    sums = grid.below_the_diagonal(with_earlier_keys, sums, row)
    of_sinks = None
    if row.sinks is not None:
        shares = jnp.exp(row.sinks[:, None].astype(jnp.float32) - whole.log_totals)
        of_sinks = -(shares * mean_gradients(whole, gradient)).sum((0, 2)).astype(row.sinks.dtype)
    dq, dk, dv = (total.astype(row.q.dtype) for total in sums)
    return (_Row(dq, dk, dv, None, of_sinks),)


def _sum_for(grid: _Grid, x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, x.dtype if grid.count == 1 else jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(grid: _Grid, row: _Row) -> jax.Array:
    return _forward(grid, row)[0]


_attend.defvjp(_forward, _backward)
