"""`chunked`: micro-batches inside a layer."""

import functools
import operator
from collections.abc import Callable

import jax
from jax import lax

from offload_opt._chunked import wide_sums
from offload_opt._chunked.pieces import Pieces, checked_size, lengths_of
from offload_opt._chunked.traced import Traced, require_separate_rows
from offload_opt._compat import Array
from offload_opt._flat import Flat, PyTree

Policy = Callable[..., bool] | None
_checkpoint = jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]


def chunked(
    fn: Callable[..., PyTree], size: int, axis: int = 0, *, policy: Policy = None
) -> Callable[..., PyTree]:
    """`fn(x, *shared)`, run on one piece of `x` at a time, so that it needs a piece's memory.

    Every array in `x` is cut along `axis`, and the results are joined along it. Each piece is
    rematerialized, and the gradients of the arrays that pieces share are summed in float32, whether
    `fn` takes them as `shared` or closes over them.

    `fn` must treat each row alone. On a mesh, a piece takes the same number of rows from each
    device, so `size` should be a multiple of the number of devices that share the axis.

    Args:
      fn: its results must have the rows along `axis`. For a loss, return one for each row or token.
        For random numbers that differ by row, as in dropout, put a key for each row into `x`.
      size: the length of a piece along `axis`, over all devices. The last may be shorter.
      axis: of every array in `x`, and of every result.
      policy: as in `jax.checkpoint`: the results to keep for the backward pass after all.

    Raises:
      ValueError: when called on several pieces, if a result has no rows, or if every piece would
        draw the same random numbers for its rows.

    Example:
      >>> layer = offload_opt.chunked(lambda x, w: jnp.tanh(x @ w), size=2)
      >>> layer(jnp.ones((5, 8)), jnp.ones((8, 3))).shape
      (5, 3)
    """
    size = checked_size("chunked", fn, size)
    return functools.partial(_run, fn, size, operator.index(axis), policy)


def _run(
    fn: Callable[..., PyTree], size: int, axis: int, policy: Policy, x: PyTree, *shared: PyTree
) -> PyTree:
    rows = Flat.of(x, ())
    pieces = Pieces.of(rows, size, axis)

    def on_rows(arrays: list[Array]) -> PyTree:
        result = fn(rows.holding(arrays).tree(), *shared)
        lengths_of(Flat.of(result), axis, "result")
        return result

    if pieces.size == pieces.length:
        return _checkpoint(on_rows, policy=policy)(rows.arrays)
    stacked = list(map(pieces.whole_ones, rows.arrays))
    piece = Traced.of(on_rows, [stack[0] for stack in stacked])
    require_separate_rows(on_rows, rows.arrays, piece, pieces)

    sums: dict[int, Array] = {}
    results = [lax.map(_rematerialized(piece, sums, policy), stacked)]
    if pieces.rest:
        last = list(map(pieces.last, rows.arrays))
        results.append(_rematerialized(Traced.of(on_rows, last), sums, policy)(last))
    return jax.tree.map(pieces.join, *results)


def for_each(fn: Callable[[list[Array]], PyTree], stacked: list[Array]) -> PyTree:
    """`lax.map`, with each turn run as a piece is: rematerialized, and with float32 sums."""
    return lax.map(_rematerialized(Traced.of(fn, [x[0] for x in stacked]), {}, None), stacked)


def _rematerialized(
    piece: Traced, sums: dict[int, Array], policy: Policy
) -> Callable[[list[Array]], PyTree]:
    """`sums` has each narrow weight's stand-in, by its id, so that all pieces add to one."""
    totals = {}
    for at, weight in enumerate(piece.shared):
        if wide_sums.is_narrow(weight):
            if id(weight) not in sums:
                sums[id(weight)] = wide_sums.stand_in(weight)
            totals[at] = sums[id(weight)]
    return _checkpoint(functools.partial(wide_sums.run, piece, piece.shared, totals), policy=policy)
