"""The state of an optimizer with master weights. Users' pickles name this module: it stays here."""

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
