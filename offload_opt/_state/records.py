"""The state of an optimizer with `master_dtype` or `state_bits`. Checkpoints hold these fields."""

from typing import NamedTuple

import jax
import optax


class Masters(NamedTuple):
    weights: optax.Params
    """Shaped like the parameters, with None where a parameter is wide enough already."""
    fingerprint: jax.Array
    """Of the parameters as the last step left them."""


class MasterState(NamedTuple):
    """The state of an optimizer with `master_dtype`."""

    inner: optax.OptState
    master: Masters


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
