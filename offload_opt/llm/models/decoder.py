"""A decoder in plain JAX: its parameters, and the probability that it gives each token."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from offload_opt.llm.models import experts, layer_embeddings, parts, sharding
from offload_opt.llm.models.aliases import PyTree, Shape, Shapes, Weights
from offload_opt.llm.models.config import Config
from offload_opt.llm.models.execution import Execution, Scored
from offload_opt.llm.models.experts import Tally
from offload_opt.llm.models.layer import MLP, FeedForward, Layer, Mixture, Stream
from offload_opt.llm.models.mixers import Attention, Mixer, Places
from offload_opt.llm.models.stack import Choice
from offload_opt.llm.models.tensors import EMBEDDING, FINAL_NORM, HEAD, Tensor

_LONGEST_WHOLE_ROW = 4096
_MOST_PARAMETERS = 2 * 10**12


@dataclasses.dataclass(frozen=True)
class Decoder(Config):
    """Its parameters are a dictionary, in which "layers" holds each layer's, stacked for `scan`."""

    mixers: tuple[Mixer, ...] = ()
    """Of the layers in turn, and repeated. By default, each has the config's attention."""
    feed_forwards: tuple[FeedForward, ...] = ()
    """Likewise. By default, each has the config's experts, or else its MLP."""
    execution: Execution = dataclasses.field(default_factory=Execution)
    """How it is run. Every other field says what it is."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size > _MOST_PARAMETERS:
            raise ValueError(f"That is {self.size:.1e} parameters, and the most is 2e12.")

    def run_with(self, **settings: Any) -> Self:
        """The same model, with these fields of its `Execution` changed."""
        return dataclasses.replace(self, execution=dataclasses.replace(self.execution, **settings))

    def with_micro_batch(self, rows: int, length: int) -> Self:
        """With pieces of this many rows on each device, or of part of a row if rows are long."""
        piece = rows * length if length <= _LONGEST_WHOLE_ROW else _LONGEST_WHOLE_ROW
        return self.run_with(piece_tokens=piece)

    # The forward pass: the embedding, the layers, and the head.

    def embed(self, params: PyTree, tokens: jax.Array, places: Places) -> tuple[Stream, Places]:
        """What the first layer takes, and `places` with all that each layer knows of a token."""
        x = self.execution.look_up(params["embed"], tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if self.positions:
            x += self.execution.look_up(params["positions"], places.positions % self.positions)
        x = sharding.by_row(x)
        if self.layer_embedding_width:
            places = places._replace(embedded=(tokens, x))
        if parts.SEEDS in params:
            places = places._replace(seeds=parts.token_seeds(params[parts.SEEDS], tokens.shape[1]))
        shared = {}
        for mixer in self.stacked().mixer.kinds:
            for name, shape in mixer.shared_shapes().items():
                shared[name] = jnp.zeros((*tokens.shape, *shape), x.dtype)
        return Stream(x, shared), places

    def over_layers(
        self,
        body: Callable[[Layer, PyTree, Weights], tuple[PyTree, Tally | None]],
        carry: PyTree,
        params: PyTree,
        length: int,
    ) -> tuple[PyTree, Tally | None]:
        """Takes `carry` through each layer, as it acts in rows of `length`. Tallies are summed."""
        weights = layer_embeddings.layers_of(self, params)
        if isinstance(weights, list):
            tallies = []
            for layer, own in zip(self.each_layer(length), weights, strict=True):
                carry, tally = body(layer, carry, own)
                tallies += [tally] if tally else []
            return carry, jax.tree.map(lambda *each: sum(each), *tallies or [None])

        def turn(carry: PyTree, sliced: PyTree) -> tuple[PyTree, Tally | None]:
            mixer, feed_forward, own = sliced
            return body(Layer(self, self.execution, mixer, feed_forward), carry, own)

        stacked = self.stacked(length)
        # JAX would copy NumPy's numbers out of the loop again, to save them for the backward pass.
        choices = jax.tree.map(jnp.asarray, (stacked.mixer, stacked.feed_forward))
        carry, tallies = jax.lax.scan(turn, carry, (*choices, weights))
        return carry, jax.tree.map(lambda each: each.sum(0), tallies)

    def _features(
        self, params: PyTree, tokens: jax.Array, places: Places, counted: jax.Array | None = None
    ) -> tuple[jax.Array, Tally | None]:
        stream, places = self.embed(params, tokens, places)

        def body(layer: Layer, stream: Stream, weights: Weights) -> tuple[Stream, Tally | None]:
            return layer.apply(stream, places, weights, counted)

        stream, tally = self.over_layers(body, stream, params, tokens.shape[1])
        return stream.x, tally

    def features(self, params: PyTree, tokens: jax.Array) -> jax.Array:
        """The last layer's result for each token, shaped (rows, length, width)."""
        return self._features(params, tokens, Places.of(tokens, None))[0]

    def logits_from(self, params: PyTree, features: jax.Array) -> jax.Array:
        """In float32, from any part of the `features`. So a loss can take them in pieces."""
        head = params["embed"].T if self.tied else params["head"]
        logits = sharding.by_row(parts.norm(self, features, params, "") @ head).astype(jnp.float32)
        return self.logit_cap * jnp.tanh(logits / self.logit_cap) if self.logit_cap else logits

    def logits(self, params: PyTree, tokens: jax.Array) -> jax.Array:
        """For the token after each one."""
        return self.logits_from(params, self.features(params, tokens))

    def log_probs(
        self, params: PyTree, tokens: jax.Array, segments: jax.Array | None = None
    ) -> jax.Array:
        """The log-probability of each token, given those before it. Whole logits are never held.

        Args:
          params: as `parameters` lays them out.
          tokens: shaped (rows, length).
          segments: for packed rows, shaped like `tokens`. Each run of equal numbers is a record
            that sees no other. Nothing predicts a record's first token, so its result is 0.

        Returns:
          Float32, shaped (rows, length - 1): the values for `tokens[:, 1:]`.
        """
        scored, _ = self._predicting(params, tokens, segments, None)
        scores = self.execution.scores(self._score, self.vocab, scored, self._head_weights(params))
        return _within_records(scores, segments)

    def summed_log_probs(
        self,
        params: PyTree,
        tokens: jax.Array,
        weights: jax.Array,
        segments: jax.Array | None = None,
        counted: jax.Array | None = None,
    ) -> tuple[jax.Array, Tally | None]:
        """`(weights * log_probs).sum()`, with a faster gradient. `weights` have none of their own.

        The second result has the experts that the `counted` tokens went to. That is a mask shaped
        like `tokens`. Without it, or without experts, there is no tally.
        """
        scored, tally = self._predicting(params, tokens, segments, counted)
        head, weights = self._head_weights(params), _within_records(weights, segments)
        return self.execution.summed_scores(self._score, self.vocab, scored, head, weights), tally

    def _predicting(
        self,
        params: PyTree,
        tokens: jax.Array,
        segments: jax.Array | None,
        counted: jax.Array | None,
    ) -> tuple[Scored, Tally | None]:
        """Every token but the first is a target, which the features before it predict."""
        places = Places.of(tokens[:, :-1], None if segments is None else segments[:, :-1])
        counted = None if counted is None else counted[:, :-1]
        features, tally = self._features(params, tokens[:, :-1], places, counted)
        return (features, tokens[:, 1:]), tally

    def _score(self, scored: Scored, head: Weights) -> jax.Array:
        features, targets = scored
        logits = self.logits_from(head, features)
        return -optax.softmax_cross_entropy_with_integer_labels(logits, targets)

    def _head_weights(self, params: PyTree) -> Weights:
        names = *parts.norm_shapes(self, "", self.width), "embed" if self.tied else "head"
        return {name: params[name] for name in names}

    # Its layers and its parameters.

    def each_layer(self, length: int = 1) -> list[Layer]:
        """As they act in rows of that many tokens. Their weights do not depend on it."""
        mixers = itertools.cycle(self.mixers or [Attention(self.rotation, self.window)])
        usual = Mixture() if self.experts else MLP()
        feed_forwards = itertools.cycle(self.feed_forwards or [usual])
        layers = []
        for _ in range(self.layers):
            mixer, feed_forward = next(mixers).for_rows_of(length), next(feed_forwards)
            layers.append(Layer(self, self.execution, Choice((mixer,)), Choice((feed_forward,))))
        return layers

    def stacked(self, length: int = 1) -> Layer:
        """The layer that can be any of its layers."""
        layers = self.each_layer(length)
        mixer = Choice.among([layer.mixer.only for layer in layers])
        feed_forward = Choice.among([layer.feed_forward.only for layer in layers])
        return Layer(self, self.execution, mixer, feed_forward)

    @property
    def layers_with_experts(self) -> int:
        return sum(isinstance(layer.feed_forward.only, Mixture) for layer in self.each_layer())

    @property
    def size(self) -> int:
        """Its parameters, without the zeros that fill up a stack of several kinds."""
        each = self._outer_shapes(), *(layer.shapes() for layer in self.each_layer())
        return sum(math.prod(shape) for shapes in each for shape in shapes.values())

    def flops_a_token(self, length: int, *, frozen: bool = False) -> float:
        """The arithmetic that training needs, in rows of one record. Nothing is counted twice.

        A weight that the token meets takes 2 forward, and 2 for each of two gradients. A `frozen`
        one has no gradient of its own. Attention takes two such products for each key in sight.
        """
        weights, pairs = self.width * self.vocab, 0.0
        for layer in self.each_layer():
            shapes, mixer = layer.shapes(), layer.mixer.only
            for name, shape in shapes.items():
                if self.experts and name in experts.MATRICES:
                    weights += self.experts.active * math.prod(shape[1:])
                elif len(shape) == 2 and name != layer_embeddings.TABLE:
                    weights += math.prod(shape)
            if isinstance(mixer, Attention):
                window = min(mixer.window or length, length)
                mean_keys = window - window**2 / (2 * length)
                pairs += mean_keys * shapes["out"][0]
        return (4 if frozen else 6) * weights + 12 * pairs

    def parameters(
        self,
        dtype: DTypeLike = jnp.float32,
        stacked: bool = True,
        mesh: Mesh | AbstractMesh | None = None,
    ) -> PyTree:
        """Abstract arrays, sharded over `mesh`. Unless `stacked`, the layers are a list."""

        def abstract(shapes: Shapes, *leading: int) -> dict[str, jax.ShapeDtypeStruct]:
            arrays = {}
            for name, shape in shapes.items():
                whole = (*leading, *shape)
                axis = len(leading) if name in experts.MATRICES else -1  # Each device's own.
                placed = None if mesh is None else sharding.of_weight(mesh, whole, axis)
                arrays[name] = jax.ShapeDtypeStruct(whole, dtype, sharding=placed)
            return arrays

        if stacked:
            layers = abstract(self.stacked().shapes(), self.layers)
        else:
            layers = [abstract(layer.shapes()) for layer in self.each_layer()]
        return {**abstract(self._outer_shapes()), "layers": layers}

    def init(self, key: jax.Array) -> PyTree:
        """Fresh float32 parameters, for the presets."""
        in_a_layer, outer = self.stacked().shapes(), self._outer_shapes()
        keys = iter(jax.random.split(key, len(in_a_layer) + len(outer)))

        def fresh(name: str, shape: Shape) -> jax.Array:
            if name.endswith(("gain", "bias", "shift")):
                return jnp.full(shape, name.endswith("gain"), jnp.float32)
            return 0.02 * jax.random.normal(next(keys), shape)

        layers = {name: fresh(name, (self.layers, *shape)) for name, shape in in_a_layer.items()}
        return {name: fresh(name, shape) for name, shape in outer.items()} | {"layers": layers}

    def tensors(self) -> list[Tensor]:
        """Those of its checkpoint, which between them make up every parameter."""
        shapes = self._outer_shapes()
        found = [Tensor(EMBEDDING, ("embed",), shapes["embed"], transposed=False)]
        for number, layer in enumerate(self.each_layer()):
            found += (tensor.in_layer(number) for tensor in layer.tensors())
        found += layer_embeddings.tensors(self)
        found.append(Tensor(FINAL_NORM, ("gain",), shapes["gain"]))
        return found if self.tied else [*found, Tensor(HEAD, ("head",), shapes["head"])]

    def unused_tensors(self) -> list[str]:
        """The names of those that a checkpoint may have besides, and that Transformers ignores."""
        return [
            f"model.layers.{number}.{name}"
            for number, layer in enumerate(self.each_layer())
            for name in layer.mixer.only.unused_tensors()
        ]

    def dense_names(self) -> list[str]:
        """The stacks of matrices that can take an adapter."""
        return self.stacked().dense_names()

    def _outer_shapes(self) -> Shapes:
        shapes: Shapes = {"embed": (self.vocab, self.width)}
        shapes |= parts.norm_shapes(self, "", self.width)
        shapes |= layer_embeddings.outer_shapes(self)
        if not self.tied:
            shapes["head"] = self.width, self.vocab
        if self.positions:
            shapes["positions"] = self.positions, self.width
        return shapes


def _within_records(x: jax.Array, segments: jax.Array | None) -> jax.Array:
    """With 0 for each record's first token, which nothing predicts."""
    return x if segments is None else jnp.where(segments[:, 1:] == segments[:, :-1], x, 0)
