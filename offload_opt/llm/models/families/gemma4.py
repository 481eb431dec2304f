"""Gemma 4's language models: dense, with experts, or small, with an embedding for each layer."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp

from offload_opt.llm.models import experts, layer_embeddings, parts
from offload_opt.llm.models.aliases import PyTree, Shapes, Weights
from offload_opt.llm.models.config import LIMITS, Config
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.layer import MLP, Mixture
from offload_opt.llm.models.mixers import Attention, Places, Projected, Shared
from offload_opt.llm.models.reading import FULL, SLIDING, Family, Settings
from offload_opt.llm.models.rotation import Rotation

Sharing = Literal["gives", "takes"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaAttention(Attention):
    """Its heads have their own width, its values are normalized, and its scores are not scaled."""

    head: int
    kv_heads: int
    has_values: bool
    """If not, they are made from the keys."""
    sharing: Sharing
    """One that takes has the keys and values of the last layer with its window that gave them."""

    def shapes(self, config: Config) -> Shapes:
        q, kv = config.heads * self.head, (config.width, self.kv_heads * self.head)
        shapes: Shapes = {"q": (config.width, q), "out": (q, config.width), "q_gain": (self.head,)}
        if self.sharing != "takes":
            shapes |= {"k": kv, "k_gain": (self.head,)} | ({"v": kv} if self.has_values else {})
        return shapes

    def unused_tensors(self) -> list[str]:
        return [self.names()[x] for x in ("k", "v", "k_gain") if self.sharing == "takes"]

    def project(self, config: Config, x: jax.Array, places: Places, weights: Weights) -> Projected:
        def heads(name: str) -> jax.Array:
            return parts.dense(x, weights, name).reshape(*x.shape[:2], -1, self.head)

        def placed(heads: jax.Array, prefix: str) -> jax.Array:
            return self.rotation.apply(parts.norm(config, heads, weights, prefix), places.positions)

        q = placed(heads("q"), "q_") * math.sqrt(self.head)
        if self.sharing == "takes":
            return (q,)
        k = heads("k")
        return q, placed(k, "k_"), _without_gain(config, heads("v") if self.has_values else k)

    def shared_shapes(self) -> Shapes:
        names = (f"{name} of window {self.window}" for name in "kv")
        return dict.fromkeys(names, (self.kv_heads, self.head)) if self.sharing else {}

    def exchange(self, projected: Projected, shared: Shared) -> tuple[Projected, Shared]:
        if self.sharing == "takes":
            return (*projected, *(shared[name] for name in self.shared_shapes())), shared
        return projected, shared | dict(zip(self.shared_shapes(), projected[1:], strict=False))


@dataclasses.dataclass(frozen=True)
class GemmaMLP(MLP):
    """It adds any embedding of the layer's own, and scales the layer's result."""

    def shapes(self, config: Config) -> Shapes:
        shapes = super().shapes(config) | {"scalar": (1,)}
        if own := config.layer_embedding_width:
            shapes |= {"own_gate": (config.width, own), "own_out": (own, config.width)}
            shapes["own_gain"] = (config.width,)
        return shapes

    def names(self) -> dict[str, str]:
        own = parts.dense_tensors(own_gate="per_layer_input_gate", own_out="per_layer_projection")
        own |= {"own_gain": "post_per_layer_input_norm.weight", "scalar": "layer_scalar"}
        return super().names() | own

    def apply(
        self, config: Config, x: jax.Array, places: Places, weights: Weights
    ) -> tuple[jax.Array, None]:
        x, _ = super().apply(config, x, places, weights)
        if config.layer_embedding_width:
            gate = parts.activate(config, parts.dense(x, weights, "own_gate"))
            gated = gate * layer_embeddings.of_a_layer(config, places, weights)
            x += parts.norm(config, parts.dense(gated, weights, "own_out"), weights, "own_")
        return _scaled(x, weights), None


@dataclasses.dataclass(frozen=True)
class GemmaMixture(Mixture):
    """An MLP beside the experts. Each of them, and the router, has norms of its own."""

    def shapes(self, config: Config) -> Shapes:
        assert config.experts is not None
        gains: Shapes = dict.fromkeys(_MIXTURE_GAINS, (config.width,))
        return GemmaMLP().shapes(config) | gains | {experts.SCALES: (config.experts.count,)}

    def names(self) -> dict[str, str]:
        return GemmaMLP().names() | _MIXTURE_GAINS | {experts.SCALES: "router.per_expert_scale"}

    def apply(
        self, config: Config, x: jax.Array, places: Places, weights: Weights
    ) -> tuple[PyTree, experts.Routed]:
        dense = parts.mlp(config, parts.norm(config, x, weights, "mlp_"), weights)
        scored = parts.norm(config, x, weights, "router_") / math.sqrt(config.width)
        inputs = parts.norm(config, x, weights, "experts_input_")
        routed = experts.route(scored, weights)._replace(inputs=inputs)
        return (x, parts.norm(config, dense, weights, "dense_output_")), routed

    def finish(self, config: Config, held: PyTree, added: jax.Array, weights: Weights) -> jax.Array:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def summed(x: jax.Array, dense: jax.Array, added: jax.Array, weights: Weights) -> jax.Array:
            both = dense + parts.norm(config, added, weights, "experts_output_")
            return _scaled(x + parts.norm(config, both, weights, "mlp_output_"), weights)

        return summed(*held, added, weights)


_MIXTURE_GAINS = {
    "router_gain": "router.scale",
    "experts_input_gain": "pre_feedforward_layernorm_2.weight",
    "dense_output_gain": "post_feedforward_layernorm_1.weight",
    "experts_output_gain": "post_feedforward_layernorm_2.weight",
}


def _without_gain(config: Config, x: jax.Array) -> jax.Array:
    return parts.norm(config, x, {"gain": jnp.ones((), x.dtype)}, "")


def _scaled(x: jax.Array, weights: Weights) -> jax.Array:
    return x * jax.lax.stop_gradient(weights["scalar"])  # Transformers does not train it.


def _rotation(settings: Settings, kind: str, head: int) -> Rotation:
    rope = Settings(settings.section("rope_parameters") or _ROPE).section(kind)
    if rope.get("rope_type") != "proportional":
        return settings.rotation(rope)
    # Only the fastest pairs of a head turn.
    turning = int(Settings(rope).real("partial_rotary_factor", 1) * head // 2)
    slowdowns = tuple(1.0 if pair < turning else math.inf for pair in range(head // 2))
    plain = settings.rotation(rope | {"rope_type": "linear", "partial_rotary_factor": None})
    return dataclasses.replace(plain, slowdowns=slowdowns)


def _attention(settings: Settings, number: int, kind: str, sharing: Sharing) -> GemmaAttention:
    has_values = kind == SLIDING or not settings.get("attention_k_eq_v")
    own: dict[str, object] = {}
    if "per_layer_config" in settings.values:
        by_layer = {key.lstrip("0"): x for key, x in settings.section("per_layer_config").items()}
        own = Settings(by_layer).section(str(number).lstrip("0"))
    elif kind == FULL:
        own["head_dim"] = settings.get("global_head_dim")
        if not has_values and (count := settings.get("num_global_key_value_heads")):
            own["num_key_value_heads"] = count
    for key in own.keys() - {"head_dim", "num_key_value_heads"}:
        settings.missing.append(f"{key!r:.40} in per_layer_config")
    sizes = Settings({**settings.values, **own})
    head = sizes.count("head_dim", most=LIMITS["width"])
    kv_heads = sizes.count("num_key_value_heads")
    if head % 2 or settings.count("num_attention_heads") % kv_heads:
        raise ValueError("Each head_dim must be even, and key heads must divide the heads.")
    return GemmaAttention(
        _rotation(settings, kind, head),
        settings.count("sliding_window") if kind == SLIDING else None,
        head=head,
        kv_heads=kv_heads,
        has_values=has_values,
        sharing=sharing,
    )


def _mixers(settings: Settings, layers: int, takers: int) -> tuple[GemmaAttention, ...]:
    pattern = settings.mixers({SLIDING: SLIDING, FULL: FULL}, last_of=6)
    kinds = [*(pattern * layers)[: layers - 1], FULL]  # Transformers insists on the last.
    givers: Sharing = "gives" if takers else None
    mixers = tuple(
        _attention(settings, number, kind, givers if number < layers - takers else "takes")
        for number, kind in enumerate(kinds)
    )
    forms = [(x.window, x.head, x.kv_heads) for x in mixers]
    if takers and len(set(forms)) != len(set(kinds[: layers - takers])):
        raise ValueError("num_kv_shared_layers leaves layers with no keys of their kind to share.")
    return mixers


def _read(settings: Settings) -> Decoder:
    settings.require(attention_bias=False)
    settings.only(hidden_activation="gelu_pytorch_tanh")
    if settings.get("use_bidirectional_attention") != "vision":  # That leaves text as it is.
        settings.only(use_bidirectional_attention=False)
    layers = settings.count("num_hidden_layers", most=LIMITS["layers"])
    takers = settings.count_or_zero("num_kv_shared_layers", most=layers)
    own_width = settings.count_or_zero("hidden_size_per_layer_input", most=LIMITS["width"])
    if own_width:
        settings.require(vocab_size_per_layer_input=settings.get("vocab_size"))
    hidden = settings.count("intermediate_size", most=LIMITS["hidden"])
    wider = GemmaMLP(2 * hidden) if settings.get("use_double_wide_mlp") else GemmaMLP()
    changes: dict[str, object] = {
        "feed_forwards": (GemmaMLP(),) * (layers - takers) + (wider,) * takers
    }
    if settings.get("enable_moe_block"):
        settings.require(hidden_size_per_layer_input=0, use_double_wide_mlp=False)
        changes["experts"] = settings.experts(modules=("router.proj", "experts"))
        changes["feed_forwards"] = (GemmaMixture(),)
    return settings.llama(
        rotation=Rotation(),
        mixers=_mixers(settings, layers, takers),
        activation="gelu",
        output_norms=True,
        embedding_scale=math.sqrt(settings.count("hidden_size")),
        logit_cap=settings.real("final_logit_softcapping", 0),
        layer_embedding_width=own_width,
        **changes,
    )


_ROPE: dict[str, object] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_DEFAULTS = {
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_UNIFIED = {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
}
FAMILIES = dict.fromkeys(("gemma4", "gemma4_text"), Family(_read, _DEFAULTS))
FAMILIES |= dict.fromkeys(
    ("gemma4_unified", "gemma4_unified_text"), Family(_read, _DEFAULTS | _UNIFIED)
)
