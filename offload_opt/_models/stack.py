"""Takes all of a step's tokens through one layer before the next, a piece at a time.

A layer's weights then arrive once and its gradient leaves once, however big the step. The backward
pass needs only each layer's input, which `activations="host"` keeps off the device.
"""

import functools

import jax

from offload_opt._chunked import chunked
from offload_opt._models import sharding
from offload_opt._models.layer import Layer, Places
from offload_opt._models.parts import Weights


def run(layer: Layer, x: jax.Array, places: Places, weights: Weights | list[Weights]) -> jax.Array:
    """`weights` has the layers along each leaf's first axis, or is a list of them."""
    if isinstance(weights, list):
        for one in weights:
            x = in_pieces(layer, x, places, one)
        return x
    return jax.lax.scan(lambda x, one: (in_pieces(layer, x, places, one), None), x, weights)[0]


def in_pieces(layer: Layer, x: jax.Array, places: Places, weights: Weights) -> jax.Array:
    """One layer. A model that mixes kinds of layers scans a body with several of these."""
    config, (rows, length, _) = layer.config, x.shape
    on_rows = functools.partial(_on_whole_rows, layer)
    if not config.remat:
        return on_rows((x, places), weights)
    if config.piece_tokens is not None:
        rows = sharding.devices(x) * max(config.piece_tokens // length, 1)
    return sharding.by_row(chunked(on_rows, rows)((x, places), weights))


def _on_whole_rows(layer: Layer, inputs: tuple[jax.Array, Places], weights: Weights) -> jax.Array:
    def before(inputs: tuple[jax.Array, Places], weights: Weights) -> tuple[jax.Array, ...]:
        return layer.before(*inputs, weights)

    def after(inputs: tuple[jax.Array, jax.Array], weights: Weights) -> jax.Array:
        return layer.after(*inputs, weights)

    x, places = inputs
    stages, piece = (before, after), layer.config.piece_tokens
    if piece and layer.config.needs_pieces(x.shape[1]):
        # Only `before` runs once more for this. Nothing reads what `after` would recompute.
        stages = chunked(before, piece, axis=1), chunked(after, piece, axis=1)
    mixed = layer.mix(stages[0]((x, places), weights), places, weights)
    return stages[1]((x, mixed), weights)
