"""`chunked_sum`: a loss whose pieces make their gradients as they go."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.xla_metadata import set_xla_metadata

from offload_opt._chunked import wide_sums
from offload_opt._chunked.pieces import Pieces, checked_size, regrouped
from offload_opt._chunked.traced import Traced, require_separate_rows
from offload_opt._chunked.wide_sums import ByNumber
from offload_opt._compat import Array
from offload_opt._flat import Flat, PyTree


def chunked_sum(fn: Callable[..., Array], size: int) -> Callable[..., Array]:
    """`(weights * fn(x, *shared)).sum()` in float32, as a function of `(x, weights, *shared)`.

    Like `chunked`, it takes `size` rows of `x` at a time. But each piece makes its gradients at
    once, so nothing is computed twice, and rows of weight 0 are left out. Use it for a language
    model's head, with a token as a row and a weight of 0 for the prompt and the padding.

    Args:
      fn: gives one number for each row, from that row alone.
      size: the rows in a piece, over all devices.

    Raises:
      TypeError: if `weights` are differentiated.

    Example:
      >>> def token_losses(rows, head):
      ...     features, labels = rows
      ...     logits = (features @ head).astype(jnp.float32)
      ...     return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
      >>> rows, mask = (jnp.ones((5, 8)), jnp.arange(5)), jnp.array([0, 0, 1, 1, 1])
      >>> loss = offload_opt.chunked_sum(token_losses, size=2)
      >>> print(f"{loss(rows, mask / mask.sum(), jnp.zeros((8, 100))):.3f}")
      4.605
    """
    return functools.partial(_run, fn, checked_size("chunked_sum", fn, size))


def _run(fn: Callable[..., Array], size: int, x: PyTree, weights: Array, *shared: PyTree) -> Array:
    rows, weights = Flat.of(x, ()), jnp.asarray(weights, jnp.float32)
    pieces = Pieces.of(rows, size, 0)

    def on_rows(arrays: list[Array]) -> Array:
        return fn(rows.holding(arrays).tree(), *shared)

    piece = Traced.of(on_rows, [pieces.whole_ones(array)[0] for array in rows.arrays])
    shapes = [result.shape for result in piece.results.arrays]
    if shapes != [(pieces.size,)] or weights.shape != (pieces.length,):
        raise ValueError(
            f"chunked_sum needs one result and one weight for each row. x has {pieces.length} "
            f"rows, weights has the shape {weights.shape}, and {pieces.size} rows give {shapes}."
        )
    if pieces.size < pieces.length:
        require_separate_rows(on_rows, rows.arrays, piece, pieces)
    loop = _Loop(dataclasses.replace(piece, shared=()), pieces)
    return _total(loop, list(map(jnp.asarray, rows.arrays)), weights, list(piece.shared))


class _Sums(NamedTuple):
    """The total, and its gradients with respect to the arrays that are differentiated."""

    total: Array
    of_rows: ByNumber
    of_shared: ByNumber


@dataclasses.dataclass(frozen=True, eq=False)
class _Loop:
    """It sees each array of rows as `pieces.ways` shares, so that no row changes its device."""

    piece: Traced
    pieces: Pieces

    def run(self, rows: list[Array], weights: Array, shared: list[Array], zeros: _Sums) -> _Sums:
        if self.pieces.size == self.pieces.length:
            return self._of_a_piece(rows, weights, shared, zeros)
        each, share = (x // self.pieces.ways for x in (self.pieces.size, self.pieces.length))
        most_turns = math.ceil(share / each)
        rows, weights = jax.tree.map(self._in_shares, (rows, weights))
        # The rows that count come first. A number past the end fills the gaps.
        counted = functools.partial(jnp.flatnonzero, size=most_turns * each, fill_value=share)
        order = jax.vmap(counted)(weights)

        def turn(number: Array, sums: _Sums) -> _Sums:
            places = lax.dynamic_slice_in_dim(order, number * each, each, axis=1)
            is_gap = places == share
            # A gap repeats a row that counts, since one that does not may give a NaN.
            take = functools.partial(self._taken, jnp.where(is_gap, order[:, :1] % share, places))
            own_weights = jnp.where(regrouped(is_gap, 0, 2, (is_gap.size,)), 0, take(weights))
            found = self._of_a_piece(list(map(take, rows)), own_weights, shared, zeros)
            return _Sums(
                sums.total + found.total,
                jax.tree.map(functools.partial(self._put, places), sums.of_rows, found.of_rows),
                jax.tree.map(jnp.add, sums.of_shared, found.of_shared),
            )

        turns = -(-(weights != 0).sum(1).max() // each)
        start = zeros._replace(of_rows=jax.tree.map(self._in_shares, zeros.of_rows))
        # A plan cannot know the weights, so it is told the length of the longest loop.
        sums: Any = set_xla_metadata(lax.fori_loop(0, turns, turn, start), turns=most_turns)
        return sums._replace(of_rows=jax.tree.map(self._joined, sums.of_rows))

    def _of_a_piece(
        self, rows: list[Array], weights: Array, shared: list[Array], zeros: _Sums
    ) -> _Sums:
        narrow = {at: x for at, x in zeros.of_shared.items() if wide_sums.is_narrow(shared[at])}

        def total(own_rows: ByNumber, own_shared: ByNumber) -> Array:
            arrays = [own_rows.get(at, x) for at, x in enumerate(rows)]
            given = [x if at in narrow else own_shared.get(at, x) for at, x in enumerate(shared)]
            values = wide_sums.run(self.piece, given, {at: own_shared[at] for at in narrow}, arrays)
            return (weights * jnp.where(weights != 0, jax.tree.leaves(values)[0], 0)).sum()

        own_shared = {at: shared[at] for at in zeros.of_shared} | narrow
        own_rows = {at: rows[at] for at in zeros.of_rows}
        value, gradients = jax.value_and_grad(total, (0, 1))(own_rows, own_shared)
        return _Sums(value.astype(jnp.float32), *gradients)

    def _in_shares(self, x: Array) -> Array:
        return regrouped(x, 0, 1, (self.pieces.ways, len(x) // self.pieces.ways))

    @staticmethod
    def _joined(x: Array) -> Array:
        return regrouped(x, 0, 2, (x.shape[0] * x.shape[1],))

    def _taken(self, places: Array, shares: Array) -> Array:
        return self._joined(jax.vmap(lambda x, at: x[at])(shares, places))

    def _put(self, places: Array, shares: Array, piece: Array) -> Array:
        put = jax.vmap(lambda x, at, part: x.at[at].set(part, mode="drop"))
        return put(shares, places, self._in_shares(piece))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(loop: _Loop, rows: list[Array], weights: Array, shared: list[Array]) -> Array:
    return loop.run(rows, weights, shared, _Sums(jnp.zeros_like(weights.sum()), {}, {})).total


def _with_tangent(loop: _Loop, given: tuple, tangents: tuple) -> tuple[Array, Array]:
    (rows, weights, shared), (of_rows, of_weights, of_shared) = given, tangents
    if not isinstance(of_weights, SymbolicZero):
        raise TypeError(
            "chunked_sum has no gradient for its weights. Pass them through jax.lax.stop_gradient, "
            "or multiply by them inside fn."
        )
    of_rows, of_shared = _without_zeros(of_rows), _without_zeros(of_shared)
    zeros = _Sums(
        jnp.zeros_like(weights.sum()),
        {at: jnp.zeros_like(rows[at]) for at in of_rows},
        {at: jnp.zeros_like(shared[at], _sum_type(shared[at])) for at in of_shared},
    )
    # Under this name it counts as backward work, so `activations="host"` leaves its results here.
    with jax.named_scope("transpose(chunked_sum)"):
        sums = loop.run(rows, weights, shared, zeros)
    terms = jax.tree.map(
        lambda gradient, tangent: (gradient * tangent.astype(jnp.float32)).sum(dtype=jnp.float32),
        (sums.of_rows, sums.of_shared),
        (of_rows, of_shared),
    )
    return sums.total, sum(jax.tree.leaves(terms), jnp.zeros_like(sums.total))


def _without_zeros(tangents: list[Array]) -> ByNumber:
    numbered = enumerate(tangents)
    return {
        at: x for at, x in numbered if not (isinstance(x, SymbolicZero) or x.dtype == jax.float0)
    }


def _sum_type(x: Array) -> jnp.dtype:
    return jnp.dtype("float32") if wide_sums.is_narrow(x) else x.dtype


_total.defjvp(_with_tangent, symbolic_zeros=True)
