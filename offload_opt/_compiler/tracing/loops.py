"""The one loop over layers or pieces, in which transfers overlap the work on a neighbour.

Given all three stages, and three layers, it stages:

    fetch 0
    fetch 1    compute 0
    fetch 2    compute 1    send 0      # a loop, of one turn fewer than there are layers
    fetch 2    compute 2    send 1      # XLA clamps the index of a fetch past the end
                            send 2

If a fetch also updates, it must run once for each layer. The last turn then leaves the loop.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from offload_opt import _compat
from offload_opt._backends import hints
from offload_opt._compat import Array
from offload_opt._compiler.tracing import control_flow

Carry = TypeVar("Carry")


def pipelined(
    count: int,
    carry: Carry,
    compute: Callable[[Carry, Any, Array], tuple[Carry, Any]],
    *,
    fetch: Callable[[Carry, Array], tuple[Carry, Any]] | None = None,
    send: Callable[[Carry, Any, Array], Carry] | None = None,
    reverse: bool = False,
    fetches_once: bool = False,
) -> Carry:
    """Each stage takes the carry first and an index last, and passes the carry on.

    `compute` also takes what `fetch` brought for that index, and `send` what `compute` made.
    """
    last, disguised = count - 1, _disguise()

    def position(turn: Any, later: int = 0) -> Any:
        # It must stay linear in the counter, or a slice is no longer copied by DMA. XLA would take
        # `turn + 1` for the next counter, which it makes only when the turn has no more use for it.
        if reverse:
            return (last - later) - turn
        return turn + later if later else turn

    def index(turn: Array, later: int = 0) -> Array:
        return disguised(position(turn, later))

    def fixed_index(turn: int) -> Array:
        # XLA would move a slice at a visible constant out of its host call.
        return hints.opaque(jnp.int32(position(turn)))[0]

    def fetched(carry: Carry, at: Array) -> tuple[Carry, Any]:
        return fetch(carry, at) if fetch else (carry, ())

    def advance(carry: Carry, ahead: Any, at: Array, following: Array) -> tuple[Carry, Any, Any]:
        carry, next_ahead = fetched(carry, following)
        carry, made = compute(carry, ahead, at)
        return carry, next_ahead, made

    def only_compute(turn: Array, carry: Carry) -> Carry:
        return compute(carry, (), index(turn))[0]

    def fetch_and_compute(turn: Array, state: tuple) -> tuple:
        return advance(state[0], state[1], index(turn), index(turn, 1))[:2]

    def all_three(turn: Array, state: tuple) -> tuple:
        assert send is not None
        carry, ahead, made = advance(state[0], state[1], index(turn, 1), index(turn, 2))
        return send(carry, state[2], index(turn)), ahead, made

    if not (fetch or send):
        return repeat(count, only_compute, carry)
    first = fixed_index(0)
    carry, ahead = fetched(carry, first)
    if not send:
        carry, ahead = repeat(last, fetch_and_compute, (carry, ahead))
        return compute(carry, ahead, fixed_index(last))[0]
    state = advance(carry, ahead, first, fixed_index(1))
    if fetches_once:
        carry, ahead, before = repeat(last - 1, all_three, state) if last > 1 else state
        carry, made = compute(carry, ahead, fixed_index(last))
        carry = send(carry, before, fixed_index(last - 1))
    else:
        carry, _, made = repeat(last, all_three, state)
    return send(carry, made, fixed_index(last))


def _disguise() -> Callable[[Array], Array]:
    """Hides an index from an XLA that would copy the wrong slice. Call it outside the loop.

    With a zero added that XLA cannot know, a kernel reads the index at run time, and moves the
    slice in place of the copy engine. Unlike a compiler option, this holds under any `jit`.
    See `tests/emulated/test_releases.py`.
    """
    if not _compat.MISREADS_SLICE_OFFSETS:
        return lambda index: index
    (zero,) = hints.opaque(jnp.int32(0))
    return lambda index: index + zero


def repeat(turns: int, take_turn: Callable[[Array, Carry], Carry], start: Carry) -> Carry:
    """A `while` of known length. A `scan` would have a counter of its own, and XLA copies a slice
    by DMA only if it can compute the index from the one counter that it knows."""

    def body(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return state[0] + 1, take_turn(*state)

    (zero,) = control_flow.counter_p.bind(jnp.int32(0), count=1, turns=turns)
    return lax.while_loop(lambda state: state[0] < turns, body, (zero, start))[1]
