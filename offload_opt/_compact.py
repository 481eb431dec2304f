"""The state of an optimizer with `state_bits`. Users' pickles name this module: it stays here."""

from typing import NamedTuple

import jax
import optax


class Coded(NamedTuple):
    """Stands in the place of one moment."""

    codes: jax.Array
    scales: jax.Array


def is_coded(node: object) -> bool:
    return isinstance(node, Coded)


class CompactState(NamedTuple):
    """The state of an optimizer with `state_bits=8`."""

    inner: optax.OptState
    corrections: optax.Params
    """Shaped like the parameters, with None for each that has no master weight."""
    clock: jax.Array
    """Counts steps, to seed the rounding."""
