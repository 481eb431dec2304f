"""The KV cache: a decoder, run so that each layer keeps what later tokens need of earlier ones.

Prompts are padded in front, so every row writes its next token to the same slot. The cache rides in
the carry of the layers' scan, where XLA updates it in place.
"""

import collections
import functools

import jax
import jax.numpy as jnp

from offload_opt.llm.models import stack
from offload_opt.llm.models.aliases import PyTree, Weights
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.layer import Layer, Stream
from offload_opt.llm.models.mixers import Memories, Memory, Mixer, Places


def prefill(
    model: Decoder, params: PyTree, tokens: jax.Array, places: Places, room: int
) -> tuple[jax.Array, Memories]:
    """The logits after each row's last token, and a cache for rows of up to `room` tokens."""
    model = model.run_with(fp8=False)  # `decode` has none either.
    length = room - 1  # No layer reads a row's last token.
    start, places = model.embed(params, tokens, places)
    uncut = model.run_with(piece_tokens=None).stacked(length)  # `remember` needs whole rows.

    def remembered(mixer: Mixer, inputs: tuple[Stream, Places], weights: Weights) -> PyTree:
        stream, places = inputs
        own = stack.corners(mixer.shapes(model), weights)
        projected, _ = uncut.project(mixer, stream, places, own)
        return mixer.remember(model, projected, places, own, room)

    def body(layer: Layer, stream: Stream, weights: Weights) -> tuple[Stream, None]:
        memories, inputs = stream.memories, stream._replace(memories=None)
        assert memories is not None

        def written(mixer: Mixer) -> Memories:
            remember = model.execution.by_rows(functools.partial(remembered, mixer), stream.x)
            memory = memories[mixer].written(remember((inputs, places), weights))
            return memories | {mixer: memory.for_the_next_layer()}

        # Keys and values are projected twice, so that prompts can take training's own path.
        filled = layer.mixer.switch(written)
        return layer.apply(inputs, places, weights)[0]._replace(memories=filled), None

    empty, shapes = Memories(), uncut.shapes()
    like = {name: jax.ShapeDtypeStruct(shape, start.x.dtype) for name, shape in shapes.items()}
    counts = collections.Counter(layer.mixer.only for layer in model.each_layer(length))
    for mixer, count in counts.items():
        arrays = jax.eval_shape(functools.partial(remembered, mixer), (start, places), like)
        stacks = tuple(jnp.zeros((count, *x.shape), x.dtype) for x in arrays)
        empty[mixer] = Memory(stacks, layer=jnp.int32(0), length=jnp.int32(0))
    end, _ = model.over_layers(body, start._replace(memories=empty), params, length)
    return _results(model, params, end)


def decode(
    model: Decoder, params: PyTree, tokens: jax.Array, places: Places, room: int, cache: Memories
) -> tuple[jax.Array, Memories]:
    """`prefill` for one more token in each row, after those that are in the cache."""
    model = model.run_with(fp8=False, remat=False)
    start, places = model.embed(params, tokens, places)

    def body(layer: Layer, stream: Stream, weights: Weights) -> tuple[Stream, PyTree]:
        return layer.apply(stream, places, weights)

    end, _ = model.over_layers(body, start._replace(memories=cache), params, room - 1)
    return _results(model, params, end)


def _results(model: Decoder, params: PyTree, end: Stream) -> tuple[jax.Array, Memories]:
    """The last logits, and the cache with the turn back at the first layer of each kind."""
    assert end.memories is not None
    cache = Memories()
    for mixer, memory in end.memories.items():
        cache[mixer] = Memory(memory.stacks, jnp.int32(0), memory.length + end.x.shape[1])
    return model.logits_from(params, end.x[:, -1]), cache
