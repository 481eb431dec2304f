"""One layer of a decoder: a mixer, and then an MLP, experts or both."""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax

from offload_opt.llm.models import experts, layer_embeddings, parts, sharding, stack
from offload_opt.llm.models.aliases import PyTree, Shapes, Weights
from offload_opt.llm.models.config import Config
from offload_opt.llm.models.execution import Execution
from offload_opt.llm.models.experts import Routed, Tally
from offload_opt.llm.models.mixers import Memories, Mixer, Places, Projected, Shared
from offload_opt.llm.models.tensors import Tensor

_NORMS = {"attention_": "input_layernorm", "mlp_": "post_attention_layernorm"}
_WITH_OUTPUT_NORMS = {
    "attention_": "input_layernorm",
    "mlp_": "pre_feedforward_layernorm",
    "attention_output_": "post_attention_layernorm",
    "mlp_output_": "post_feedforward_layernorm",
}


class Stream(NamedTuple):
    """What goes from each layer to the next."""

    x: jax.Array
    shared: Shared
    memories: Memories | None = None
    """The KV cache, if `x` is one more token in each row."""


@dataclasses.dataclass(frozen=True)
class Layer:
    config: Config
    execution: Execution
    mixer: stack.Choice[Mixer]
    feed_forward: stack.Choice["FeedForward"]
    """At most one of its kinds has experts."""

    def apply(
        self, stream: Stream, places: Places, weights: Weights, counted: jax.Array | None = None
    ) -> tuple[Stream, Tally | None]:
        """The tally has the experts that the `counted` tokens went to."""

        def in_pieces(stream: Stream, weights: Weights) -> PyTree:
            return self.execution.by_rows(self._on_rows, stream.x)((stream, places), weights)

        run = self.execution.rounding(in_pieces, self.dense_names())
        *results, memories = run(stream, weights)
        x, routed, shared = jax.tree.map(sharding.by_row, results)
        if self._mixture is None:
            return Stream(x, shared, memories), None

        # Experts take the whole step at once: a piece would give each of them too few tokens.
        run = self.execution.rematerialized(functools.partial(self._experts, counted))
        added, tally = run(routed, weights)
        return Stream(self._mixture.finish(self.config, x, added, weights), shared, memories), tally

    def _on_rows(self, inputs: tuple[Stream, Places], weights: Weights) -> PyTree:
        """All that comes before any experts."""
        stream, places = inputs
        mixed, shared, memories = self.mixer.switch(
            lambda mixer: self._mix(mixer, stream, places, weights)
        )
        # Cutting this stage adds no arithmetic, since nothing reads what it would recompute.
        after_mixing = self.execution.along_rows(self._after_mixing, stream.x)
        x, routed = after_mixing((stream.x, mixed, places), weights)
        return x, routed, shared, memories

    def project(
        self, mixer: Mixer, stream: Stream, places: Places, weights: Weights
    ) -> tuple[Projected, Shared]:
        """The mixer's inputs, such as queries, keys and values, and what later layers share."""

        def of_tokens(inputs: tuple[jax.Array, Places], weights: Weights) -> Projected:
            x, places = inputs
            normed = parts.norm(self.config, x, weights, "attention_")
            return mixer.project(self.config, normed, places, _with_seeds(weights, places))

        projected = self.execution.along_rows(of_tokens, stream.x)((stream.x, places), weights)
        return mixer.exchange(projected, stream.shared)

    def _mix(self, mixer: Mixer, stream: Stream, places: Places, weights: Weights) -> Stream:
        config, memories = self.config, stream.memories
        own = stack.corners(mixer.shapes(config), weights)
        projected, shared = self.project(mixer, stream, places, own)
        if memories is None:
            mixed = mixer.mix(config, self.execution, projected, places, own)
        else:
            mixed, memory = mixer.step(config, projected, places, own, memories[mixer])
            memories = memories | {mixer: memory.for_the_next_layer()}
        mixed = mixer.gate(config, mixed, projected, own)
        return Stream(stack.widened(mixed, weights["out"]), shared, memories)

    def _after_mixing(
        self, inputs: tuple[jax.Array, jax.Array, Places], weights: Weights
    ) -> tuple[PyTree, Routed | None]:
        (x, mixed, places), config = inputs, self.config
        weights = _with_seeds(weights, places)
        added = parts.dense(mixed, weights, "out")
        x += parts.output_norm(config, added, weights, "attention_output_")

        def fed_by(part: FeedForward) -> tuple[PyTree, Routed | None]:
            own = stack.corners(part.shapes(config), weights)
            result, routed = part.apply(config, x, places, own)
            if self._mixture and routed is None:
                routed = stack.zeros_from(experts.route, x, weights)
            return result, routed

        return self.feed_forward.switch(fed_by)

    def _experts(
        self, counted: jax.Array | None, routed: Routed, weights: Weights
    ) -> tuple[jax.Array, Tally | None]:
        """A dense layer among those with experts skips them."""

        def apply() -> tuple[jax.Array, Tally | None]:
            return experts.apply(self.config, routed, counted, weights, fp8=self.execution.fp8)

        return self.feed_forward.switch(
            lambda part: apply() if isinstance(part, Mixture) else stack.zeros_from(apply)
        )

    def shapes(self) -> Shapes:
        """Of its weights, with room for any of its kinds."""
        of_experts = experts.shapes(self.config) if self._mixture else {}
        return self._own_shapes() | of_experts | layer_embeddings.shapes(self.config)

    def dense_names(self) -> list[str]:
        """The matrices that go through `parts.dense`."""
        return [name for name, shape in self._own_shapes().items() if len(shape) == 2]

    def tensors(self) -> Iterator[Tensor]:
        """Of a layer of one kind, without its embedding."""
        names = {f"{prefix}gain": f"{module}.weight" for prefix, module in self._norms.items()}
        names |= self.mixer.only.names() | self.feed_forward.only.names()
        for name, shape in self._own_shapes().items():
            yield Tensor(names[name], (name,), shape)
        if self._mixture:
            yield from experts.tensors(self.config)

    def _own_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for part in (*self.mixer.kinds, *self.feed_forward.kinds):
            for name, shape in part.shapes(self.config).items():
                shapes[name] = tuple(map(max, shape, shapes.get(name, shape)))
        for prefix in self._norms:
            shapes |= parts.norm_shapes(self.config, prefix, self.config.width)
        return shapes

    @property
    def _norms(self) -> dict[str, str]:
        return _WITH_OUTPUT_NORMS if self.config.output_norms else _NORMS

    @property
    def _mixture(self) -> "Mixture | None":
        return next((x for x in self.feed_forward.kinds if isinstance(x, Mixture)), None)


def _with_seeds(weights: Weights, places: Places) -> Weights:
    """The dropout's seeds are cut into pieces with the tokens, and `parts.dense` needs them."""
    return weights if places.seeds is None else {**weights, parts.SEEDS: places.seeds}


class FeedForward(abc.ABC):
    """What follows the mixer, and works on each token alone.

    It is a frozen dataclass of its own settings. The layer has the norms "mlp_" and "mlp_output_".
    """

    @abc.abstractmethod
    def shapes(self, config: Config) -> Shapes:
        """Of its weights. Those of two axes must go through `parts.dense`."""

    @abc.abstractmethod
    def names(self) -> dict[str, str]:
        """For each weight, its tensor in a layer of Transformers, whose axes are reversed."""

    @abc.abstractmethod
    def apply(
        self, config: Config, x: jax.Array, places: Places, weights: Weights
    ) -> tuple[PyTree, Routed | None]:
        """The layer's result. With experts, what `Mixture.finish` takes, and what they do."""


@dataclasses.dataclass(frozen=True)
class MLP(FeedForward):
    hidden: int | None = None
    """By default, the config's."""

    def shapes(self, config: Config) -> Shapes:
        widening = config.width, self.hidden or config.hidden
        gate = {"gate": widening} if config.gated else {}
        return parts.dense_shapes(config, **gate, up=widening, down=widening[::-1])

    def names(self) -> dict[str, str]:
        return _names_in("mlp")

    def apply(
        self, config: Config, x: jax.Array, places: Places, weights: Weights
    ) -> tuple[jax.Array, None]:
        added = parts.mlp(config, parts.norm(config, x, weights, "mlp_"), weights)
        return x + parts.output_norm(config, added, weights, "mlp_output_"), None


@dataclasses.dataclass(frozen=True)
class Mixture(FeedForward):
    """The config's experts. They take a whole step at once, between `apply` and `finish`."""

    def shapes(self, config: Config) -> Shapes:
        return MLP().shapes(config) if config.experts and config.experts.has_shared else {}

    def names(self) -> dict[str, str]:
        return _names_in("mlp.shared_expert")

    def apply(
        self, config: Config, x: jax.Array, places: Places, weights: Weights
    ) -> tuple[PyTree, Routed]:
        normed = parts.norm(config, x, weights, "mlp_")
        if config.experts and config.experts.has_shared:
            x += experts.shared(config, normed, weights)
        return x, experts.route(normed, weights)

    def finish(self, config: Config, held: PyTree, added: jax.Array, weights: Weights) -> jax.Array:
        """The layer's result, from the first result of `apply` and from the experts'."""
        return held + added


def _names_in(module: str) -> dict[str, str]:
    return parts.dense_tensors(**{x: f"{module}.{x}_proj" for x in ("gate", "up", "down")})
