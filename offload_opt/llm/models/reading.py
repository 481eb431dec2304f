"""Reads the settings of a Hugging Face `config.json`, without Transformers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from offload_opt.llm.models import layer
from offload_opt.llm.models.config import LIMITS, Experts, require_count
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.rotation import KINDS, Rotation

ATTENTION, MLP = ("q", "k", "v", "out"), ("gate", "up", "down")
"""The names of their matrices."""
SLIDING, FULL = "sliding_attention", "full_attention"
"""Two of the `layer_types`."""
_LARGEST, _MOST_EXPERTS = 2**31 - 1, 4096
_ONLY_IN_ROPE = {"partial_rotary_factor": 1}
_Kind = TypeVar("_Kind")


class Settings:
    """A bad value raises ValueError. One that is only not implemented goes into `missing`."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values, self.missing = values, list[str]()

    def get(self, key: str) -> object:
        return self.values.get(key)

    def forget(self, *keys: str) -> None:
        """For settings that a family has dealt with, and that `llama` would refuse."""
        self.values = {key: value for key, value in self.values.items() if key not in keys}

    def count(self, *keys: str, most: int = _LARGEST, default: int | None = None) -> int:
        """The first of `keys` that is set."""
        for key in keys:
            if self.get(key) is not None:
                return require_count(key, self.get(key), most=most)
        if default is None:
            raise ValueError(f"it has no {' or '.join(keys)}.")
        return require_count(keys[0], default, most=most)

    def count_or_zero(self, key: str, most: int = _LARGEST) -> int:
        return self.count(key, most=most) if self.get(key) else 0

    def positive_reals(self, key: str) -> tuple[float, ...]:
        values = self.get(key)
        if not (isinstance(values, list) and values and all(_real(key, x) for x in values)):
            raise ValueError(f"{key} must be a list of numbers above 0, not {values!r:.40}.")
        return tuple(values)

    def real(self, key: str, default: float | None = None) -> float:
        return _real(key, default if self.get(key) is None else self.get(key))

    def section(self, key: str) -> dict[str, object]:
        """A copy of the JSON object there, or an empty one."""
        if not isinstance(value := self.get(key) or {}, dict):
            raise ValueError(f"{key} must be a JSON object, not {value!r:.40}.")
        return dict(value)

    def require(self, **implemented: object) -> None:
        """As `only`, for settings that change the parameters, and so would spoil a plan too."""
        earlier = len(self.missing)
        self.only(**implemented)
        if self.missing[earlier:]:
            raise ValueError(f"it has {self.missing[earlier]}, which is not implemented.")

    def only(self, **implemented: object) -> None:
        """Each of these settings must have that value, or none."""
        for key, value in implemented.items():
            if self.get(key) not in (None, value):
                self.missing.append(f"{key}={self.get(key)!r:.80}")

    def biases(self, **switches: tuple[str, ...]) -> tuple[str, ...]:
        """The matrices whose setting is on."""
        return tuple(name for key, names in switches.items() if self.get(key) for name in names)

    def experts(self, **changes: Any) -> Experts:
        """As the usual settings describe them, with these fields changed."""
        count = self.count("num_experts", "num_local_experts", most=_MOST_EXPERTS)
        active = self.count("num_experts_per_tok", "top_k_experts", most=count)
        hidden = self.count("moe_intermediate_size", "intermediate_size", most=LIMITS["hidden"])
        balancing = self.real("router_aux_loss_coef", 0.001)
        return Experts(count, active, hidden, usual_balancing=balancing, **changes)

    def dense_or_experts(self) -> tuple[layer.FeedForward, ...]:
        """Each layer's, by Qwen's settings."""
        dense = self.get("mlp_only_layers") or []
        step = self.count("decoder_sparse_step", default=1)
        if not isinstance(dense, list) or any(type(number) is not int for number in dense):
            raise ValueError(f"mlp_only_layers must be a list of numbers, not {dense!r:.40}.")
        return tuple(
            layer.MLP(self.count("intermediate_size", most=LIMITS["hidden"]))
            if number in dense or (number + 1) % step
            else layer.Mixture()
            for number in range(self.count("num_hidden_layers", most=LIMITS["layers"]))
        )

    def mixers(self, kinds: Mapping[str, _Kind], *, last_of: str | int = 0) -> tuple[_Kind, ...]:
        """Each layer's, of two kinds, by `layer_types`.

        Without that they have the first kind, except the last in each run of `last_of` layers.
        That is a number, or the setting that has it.
        """
        (usual, rarer), listed = kinds, self.get("layer_types")
        if listed is None and not last_of:
            listed = [usual]
        elif listed is None:
            if isinstance(last_of, str):
                last_of = self.count(last_of, most=LIMITS["layers"])
            listed = [usual] * (last_of - 1) + [rarer]
        elif not isinstance(listed, list) or len(listed) != self.get("num_hidden_layers"):
            raise ValueError("layer_types must be a list with an entry for each layer.")
        for kind in listed:
            if not isinstance(kind, str) or kind not in kinds:
                raise ValueError(f"it has the layer type {kind!r:.40}, which is not implemented.")
        return tuple(kinds[kind] for kind in listed)

    def rope(self) -> dict[str, object]:
        """The model's RoPE settings, under their name in Transformers 4 or 5."""
        return self.section("rope_scaling") or self.section("rope_parameters")

    def rotation(
        self, given: dict[str, object] | None = None, theta: str = "rope_theta"
    ) -> Rotation:
        """From these RoPE settings, or else the model's. Transformers 4 had `theta` beside them."""
        given = self.rope() if given is None else given
        rope = {"rope_theta": self.get(theta), "rope_type": given.get("type")} | given
        if rope["rope_type"] in ("llama3", "yarn"):
            rope.setdefault("original_max_position_embeddings", self.get("max_position_embeddings"))
        rope = {key: value for key, value in rope.items() if value is not None and key != "type"}
        fields = {field.name for field in dataclasses.fields(Rotation)} - {"share", "slowdowns"}
        for key, value in rope.items():
            is_known = value in KINDS if key == "rope_type" else key in fields
            if not is_known and value != _ONLY_IN_ROPE.get(key):
                self.missing.append(f"RoPE with {key}={value!r:.80}")
                return Rotation()  # For a plan, since every kind costs the same.
        kind = str(rope.pop("rope_type", "default"))
        numbers = {key: _real(key, value) for key, value in rope.items() if key in fields}
        return dataclasses.replace(Rotation(rope_type=kind), **numbers)

    def llama(self, **changes: object) -> Decoder:
        """The decoder that the usual settings describe, with these fields changed."""
        self.only(attention_dropout=0, quantization_config=None, auto_map=None)
        self.only(quantization=None, compression_config=None)
        if "experts" not in changes:
            self.require(num_experts=0, num_local_experts=0, n_routed_experts=0)
        if "activation" not in changes:
            self.only(hidden_act="silu")
        if "rotation" not in changes:
            self.only(partial_rotary_factor=1, rope_interleaved=False)
            changes["rotation"] = self.rotation()
        width = self.count("hidden_size", most=LIMITS["width"])
        heads = self.count("num_attention_heads", most=LIMITS["heads"])
        has_head_width = self.get("head_dim") is not None
        fields = {
            "layers": self.count("num_hidden_layers", most=LIMITS["layers"]),
            "vocab": self.count("vocab_size", most=LIMITS["vocab"]),
            "hidden": self.count("intermediate_size", most=LIMITS["hidden"], default=4 * width),
            "kv_heads": self.count("num_key_value_heads", most=LIMITS["heads"], default=heads),
            "head_width": self.count("head_dim", most=LIMITS["width"]) if has_head_width else None,
            "tied": bool(self.get("tie_word_embeddings")),
            "epsilon": self.real("rms_norm_eps", 1e-6),
            "stated_context": int(self.real("max_position_embeddings", 2048)),
        }
        return Decoder(width=width, heads=heads, **fields | changes)  # pyright: ignore[reportArgumentType]


def _real(key: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise ValueError(f"{key} must be a number, 0 or more, not {value!r:.40}.")
    return value


@dataclasses.dataclass(frozen=True)
class Family:
    read: Callable[[Settings], Decoder]
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """What Transformers assumes where a config is silent."""
    is_exact: bool = True
    """If not, the decoder has only the model's parameters and matmuls, which serves a plan."""
