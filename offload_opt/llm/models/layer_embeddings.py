"""An embedding of the tokens for each layer, as Gemma 4's small models have.

A checkpoint has one table for all the layers, and it is nearly half of such a model. Here each
layer has its own columns among its weights, so the device need not hold the whole table.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from offload_opt.llm.models import parts, sharding
from offload_opt.llm.models.aliases import PyTree, Shapes, Weights
from offload_opt.llm.models.config import Config
from offload_opt.llm.models.mixers import Places
from offload_opt.llm.models.tensors import Tensor, Within

TABLE = "layer_embed"
_PROJECTION, _NORM = "from_embedding", "from_embedding_"
_GAIN = f"{_NORM}gain"
_ALL_TABLES = "model.embed_tokens_per_layer.weight"
_ALL_PROJECTIONS = "model.per_layer_model_projection.weight"


def shapes(config: Config) -> Shapes:
    """Of the weights of one layer."""
    width = config.layer_embedding_width
    return {TABLE: (config.vocab, width), _PROJECTION: (config.width, width)} if width else {}


def outer_shapes(config: Config) -> Shapes:
    return {_GAIN: (config.layer_embedding_width,)} if config.layer_embedding_width else {}


def tensors(config: Config) -> Iterator[Tensor]:
    if not (width := config.layer_embedding_width):
        return
    yield Tensor("model.per_layer_projection_norm.weight", (_GAIN,), (width,))
    own, total = shapes(config), config.layers * width
    for number in range(config.layers):
        span = slice(number * width, (number + 1) * width)
        table = Within(_ALL_TABLES, (config.vocab, total), (slice(None), span))
        projection = Within(_ALL_PROJECTIONS, (total, config.width), (span,))
        for name, within in ((TABLE, table), (_PROJECTION, projection)):
            label, is_transposed = f"{within.name} for layer {number}", name != TABLE
            yield Tensor(label, ("layers", name), own[name], (number,), is_transposed, within)


def layers_of(config: Config, params: PyTree) -> Weights | list[Weights]:
    """The weights of the layers, each with the gain that they all share."""
    layers = params["layers"]
    if not config.layer_embedding_width:
        return layers
    if isinstance(layers, list):
        return [own | {_GAIN: params[_GAIN]} for own in layers]
    return layers | {_GAIN: jnp.tile(params[_GAIN], (config.layers, 1))}


def of_a_layer(config: Config, places: Places, weights: Weights) -> jax.Array:
    """From the layer's table, and from its projection of the model's own embedding."""
    assert places.embedded is not None
    tokens, embedding = places.embedded
    looked_up = sharding.by_row(weights[TABLE][tokens]) * math.sqrt(config.layer_embedding_width)
    projected = sharding.by_row(embedding @ weights[_PROJECTION]) / math.sqrt(config.width)
    return (looked_up + parts.norm(config, projected, weights, _NORM)) / math.sqrt(2)
