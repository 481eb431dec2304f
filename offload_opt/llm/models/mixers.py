"""The part of a layer in which tokens see each other. A model may have several kinds of it."""

import abc
import dataclasses
import math
from collections import OrderedDict
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from offload_opt.llm.models import attention, parts
from offload_opt.llm.models.aliases import Shapes, Weights
from offload_opt.llm.models.config import Config
from offload_opt.llm.models.execution import Execution
from offload_opt.llm.models.rotation import Rotation

Projected = tuple[jax.Array, ...]
Shared = dict[str, jax.Array]
"""What mixers hand to those of later layers. Each is shaped (rows, tokens, ...)."""
SINKS = "sinks"
"""Attention may have this weight: for each head, the score of attending to nothing."""


class Places(NamedTuple):
    """Where each token stands. Each array is (rows, tokens, ...), and is cut as activations are."""

    positions: jax.Array
    """Counted from the start of the token's record."""
    reach: jax.Array | None = None
    """How many tokens back each may look, if a row holds several records."""
    seeds: jax.Array | None = None
    """For the adapters' dropout."""
    embedded: tuple[jax.Array, jax.Array] | None = None
    """The tokens and the model's embedding of them, if layers have embeddings of their own."""

    @classmethod
    def of(cls, tokens: jax.Array, segments: jax.Array | None) -> "Places":
        """A record is a run of equal `segments`."""
        places = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        if segments is None:
            return cls(places)
        is_first = segments != jnp.roll(segments, 1, axis=1)
        positions = places - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)
        return cls(positions, positions)


class Memory(NamedTuple):
    """What the layers with one kind of mixer keep of the tokens so far, while a model samples."""

    stacks: tuple[jax.Array, ...]
    """Each has those layers along its first axis, and the rows along its second."""
    layer: jax.Array
    """The one among them whose turn it is."""
    length: jax.Array
    """The tokens so far, with any padding. It is the same for every row."""

    def read(self) -> tuple[jax.Array, ...]:
        return tuple(stack[self.layer] for stack in self.stacks)

    def written(self, arrays: tuple[jax.Array, ...], corner: tuple[ArrayLike, ...] = ()) -> Self:
        """With `arrays` in this layer. `corner` is where they start along their first axes."""
        stacks = []
        for stack, x in zip(self.stacks, arrays, strict=True):
            start = [jnp.int32(at) for at in (self.layer, *corner, *[0] * (x.ndim - len(corner)))]
            stacks.append(jax.lax.dynamic_update_slice(stack, x[None], start))
        return self._replace(stacks=tuple(stacks))

    def for_the_next_layer(self) -> Self:
        return self._replace(layer=self.layer + 1)


Memories = OrderedDict["Mixer", Memory]
"""The KV cache. JAX would have to sort the keys of a plain dictionary."""


class Mixer(abc.ABC):
    """A frozen dataclass of its own settings. Its matrix "out" is applied by the layer."""

    @abc.abstractmethod
    def shapes(self, config: Config) -> Shapes:
        """Of its weights. Those of two axes must go through `parts.dense`."""

    @abc.abstractmethod
    def names(self) -> dict[str, str]:
        """For each weight, its tensor in a layer of Transformers, whose axes are reversed."""

    @abc.abstractmethod
    def project(self, config: Config, x: jax.Array, places: Places, weights: Weights) -> Projected:
        """The work on each token alone. It may be given any run of a row's tokens."""

    @abc.abstractmethod
    def mix(
        self,
        config: Config,
        execution: Execution,
        projected: Projected,
        places: Places,
        weights: Weights,
    ) -> jax.Array:
        """On whole rows. After `gate`, the result is shaped (rows, tokens, the rows of "out")."""

    @abc.abstractmethod
    def remember(
        self, config: Config, projected: Projected, places: Places, weights: Weights, room: int
    ) -> tuple[jax.Array, ...]:
        """What `step` needs of these prompts, to go on until a row has `room` tokens."""

    @abc.abstractmethod
    def step(
        self, config: Config, projected: Projected, places: Places, weights: Weights, memory: Memory
    ) -> tuple[jax.Array, Memory]:
        """`mix` for one more token in each row, and the memory with that token in it."""

    def gate(
        self, config: Config, mixed: jax.Array, projected: Projected, weights: Weights
    ) -> jax.Array:
        """Any last work on the result of `mix` or of `step`."""
        return mixed

    def for_rows_of(self, length: int) -> Self:
        """As it acts in rows of that many tokens."""
        return self

    def shared_shapes(self) -> Shapes:
        """For one token, of what it hands to later layers or takes from earlier ones."""
        return {}

    def exchange(self, projected: Projected, shared: Shared) -> tuple[Projected, Shared]:
        """After `project`: with what it takes, and with what it hands on."""
        return projected, shared

    def unused_tensors(self) -> list[str]:
        """Those that a checkpoint's layer may have, and that Transformers ignores too."""
        return []


@dataclasses.dataclass(frozen=True)
class Attention(Mixer):
    rotation: Rotation
    window: int | None = None
    scale: float | None = None
    """Of the scores. By default, one over the root of a head's width."""

    def shapes(self, config: Config) -> Shapes:
        width, q, kv = config.width, config.head * config.heads, config.head * config.kv_heads
        shapes = parts.dense_shapes(
            config, q=(width, q), k=(width, kv), v=(width, kv), out=(q, width)
        )
        for prefix in ("q_", "k_") if config.head_norms else ():
            shapes |= parts.norm_shapes(config, prefix, config.head)
        return shapes

    def names(self) -> dict[str, str]:
        matrices = {name: f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
        gains = {f"{name}_gain": f"self_attn.{name}_norm.weight" for name in "qk"}
        return parts.dense_tensors(**matrices) | gains

    def project(self, config: Config, x: jax.Array, places: Places, weights: Weights) -> Projected:
        by_head = *x.shape[:2], -1, config.head
        q, k, v = (parts.dense(x, weights, name).reshape(by_head) for name in "qkv")
        return *self.placed(config, q, k, places, weights), v

    def placed(
        self, config: Config, q: jax.Array, k: jax.Array, places: Places, weights: Weights
    ) -> Projected:
        """The queries and the keys, normalized and rotated."""
        if config.head_norms:
            q, k = parts.norm(config, q, weights, "q_"), parts.norm(config, k, weights, "k_")
        if not config.positions:
            q, k = (self.rotation.apply(heads, places.positions) for heads in (q, k))
        return q if self.scale is None else q * (self.scale * math.sqrt(q.shape[-1])), k

    def mix(
        self,
        config: Config,
        execution: Execution,
        projected: Projected,
        places: Places,
        weights: Weights,
    ) -> jax.Array:
        q, k, v = projected[:3]
        mixed = attention.attend(
            execution, q, k, v, window=self.window, reach=places.reach, sinks=weights.get(SINKS)
        )
        return mixed.reshape(*mixed.shape[:2], -1)

    def remember(
        self, config: Config, projected: Projected, places: Places, weights: Weights, room: int
    ) -> tuple[jax.Array, ...]:
        """Keys and values, shaped (rows, heads, slots, width). A window reuses its slots."""
        slots, length = min(self.window or room, room), places.positions.shape[1]

        def in_slots(x: jax.Array) -> jax.Array:
            latest = jnp.pad(x, ((0, 0), (max(slots - length, 0), 0), (0, 0), (0, 0)))[:, -slots:]
            return jnp.roll(latest, length, axis=1).swapaxes(1, 2)

        return tuple(map(in_slots, projected[1:3]))

    def step(
        self, config: Config, projected: Projected, places: Places, weights: Weights, memory: Memory
    ) -> tuple[jax.Array, Memory]:
        q, k, v = projected[:3]
        slots = memory.stacks[0].shape[3]
        memory = memory.written((k.swapaxes(1, 2), v.swapaxes(1, 2)), (0, 0, memory.length % slots))
        keys, values = memory.read()
        queries = q.reshape(*keys.shape[:2], -1, q.shape[-1])
        scores = jnp.matmul(queries, keys.mT, preferred_element_type=jnp.float32)
        # The slots are a ring. Those that are unfilled, or hold padding, lie before the record.
        distances = (memory.length - jnp.arange(slots)) % slots
        is_seen = (distances <= places.positions)[:, None, None]
        scores = jnp.where(is_seen, scores / math.sqrt(q.shape[-1]), -jnp.inf)
        shares = jax.nn.softmax(scores)
        if SINKS in weights:
            sinks = weights[SINKS].reshape(keys.shape[1], -1, 1)
            shares *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks)
        return (shares.astype(values.dtype) @ values).reshape(len(q), 1, -1), memory
