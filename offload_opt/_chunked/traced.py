"""The user's function as traced on one piece, and the checks that it treats each row alone."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr

from offload_opt import _compat
from offload_opt._chunked.pieces import REDUCE_OUTSIDE, Pieces
from offload_opt._compat import Array
from offload_opt._compiler.analysis.draws import shared_draws
from offload_opt._flat import Flat, PyTree, label


@dataclasses.dataclass(frozen=True)
class Traced:
    """`fn` on rows of one shape. Its trace shows the arrays that it closes over."""

    jaxpr: Jaxpr
    shared: Sequence[Array]
    """All that it reads beside the rows."""
    results: Flat
    """Their shapes."""

    @classmethod
    def of(cls, fn: Callable[[list[Array]], PyTree], arrays: list[Array]) -> "Traced":
        closed, results = jax.make_jaxpr(fn, return_shape=True)(arrays)
        return cls(*_compat.open_jaxpr(closed), Flat.of(results))


def require_separate_rows(
    fn: Callable[[list[Array]], PyTree], arrays: list[Array], piece: Traced, pieces: Pieces
) -> None:
    """Raises if `fn`, as traced on one `piece`, does not do what it would on all of `arrays`."""
    try:
        whole = Traced.of(fn, arrays)
    except (AssertionError, TypeError, ValueError):  # It is written for one length of piece.
        whole = None
    _require_rows(piece, whole, pieces)
    _require_own_draws(piece, whole)


def _require_rows(piece: Traced, whole: Traced | None, pieces: Pieces) -> None:
    """Raises unless the pieces' results, joined, have the shapes that all the rows at once give.

    One piece cannot tell: a mean over 8 rows of 8 columns looks like a value for each row.
    """
    for number, (path, result) in enumerate(piece.results.items()):
        joined = list(result.shape)
        joined[pieces.axis] = joined[pieces.axis] * pieces.length / pieces.size
        if whole is None:
            has_rows = result.shape[pieces.axis] % pieces.size == 0
        else:
            has_rows = tuple(joined) == whole.results.arrays[number].shape
        if not has_rows or result.shape[pieces.axis] % pieces.ways:
            raise ValueError(
                f"chunked joins results along axis {pieces.axis}, and {label('result', path)} does "
                f"not have just the rows there: {pieces.size} rows give it the shape "
                f"{result.shape}. {REDUCE_OUTSIDE}"
            )


def _require_own_draws(piece: Traced, whole: Traced | None) -> None:
    """Raises if a key that all pieces share gives numbers to the rows, which would then repeat.

    A draw that does not grow with the rows, such as noise on a weight, is meant to be shared.
    """
    draws = shared_draws(piece.jaxpr)
    if draws and (whole is None or draws != shared_draws(whole.jaxpr)):
        raise ValueError(
            "chunked would give every piece the same random numbers, because fn draws them from a "
            "key that is not in x. Put a key for each row there, with jax.random.split(key, rows), "
            "and draw under jax.vmap."
        )
