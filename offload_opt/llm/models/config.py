"""What a decoder is: its sizes, and the kinds of its parts."""

import dataclasses
from typing import Literal

from offload_opt.llm.models.rotation import Rotation

LIMITS = {
    "layers": 1024,
    "width": 2**16,
    "hidden": 2**18,
    "heads": 1024,
    "kv_heads": 1024,
    "vocab": 2**21,
    "positions": 2**21,
}
Norm = Literal["rms", "offset", "layer", "bare"]
"""An offset norm is an RMS norm that stores its gain less one. A layer norm has a gain and a shift,
and a bare one is a layer norm with neither."""


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """`value`, if it is a whole number in that range."""
    if type(value) is not int or value < least or (most is not None and value > most):
        allowed = f"from {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {allowed}, not {value!r:.40}.")
    return value


@dataclasses.dataclass(frozen=True)
class Clamped:
    """The activation of gpt-oss's experts."""

    limit: float
    steepness: float
    """Of the gate's sigmoid."""


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    active: int
    """For each token."""
    hidden: int
    normalizes: bool = True
    """Whether a token's shares in its experts add up to one."""
    has_shared: bool = False
    """Whether the layer keeps its MLP beside them."""
    usual_balancing: float = 0.001
    """The weight of the balancing loss that the model's config names."""
    biased: bool = False
    """Whether the router and each expert's matrices have biases."""
    clamped: Clamped | None = None
    """By default they have the MLP's activation."""
    modules: tuple[str, str] = ("mlp.gate", "mlp.experts")
    """The names in Transformers of the router and of the experts."""
    interleaved: bool = False
    """Whether a checkpoint alternates the gate's outputs with the others, along its last axis."""


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are Llama's."""

    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    head_width: int | None = None
    """By default the heads divide `width` between them."""
    tied: bool = False
    gated: bool = True
    """Whether the MLP has a gate, with `activation`. If not, it has one GELU."""
    activation: Literal["silu", "gelu"] = "silu"
    experts: Experts | None = None
    embedding_scale: float = 1.0
    layer_embedding_width: int = 0
    """Of each layer's own embedding of the tokens, if layers have one."""
    logit_cap: float = 0
    """Unless it is 0, a tanh keeps the logits within it."""
    biases: tuple[str, ...] = ()
    """The matrices that have one."""
    norm: Norm = "rms"
    epsilon: float = 1e-5
    head_norms: bool = False
    """Whether queries and keys are normalized."""
    output_norms: bool = False
    """Whether the results of attention and of the MLP are."""
    window: int | None = None
    """How many tokens each one attends to."""
    positions: int = 0
    """Rows of learned position embeddings. With none, `rotation` applies."""
    rotation: Rotation = dataclasses.field(default_factory=Rotation)
    stated_context: int = 2**21
    """The most tokens in a row, by its `config.json`."""

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            require_count(name, getattr(self, name), 0 if name == "positions" else 1, limit)
        if self.window is not None:
            require_count("window", self.window)
        if (self.head_width is None and self.width % self.heads) or self.heads % self.kv_heads:
            raise ValueError("heads must divide width, and kv_heads must divide heads.")
        rotated, listed = int(self.head * self.rotation.share), len(self.rotation.slowdowns)
        if listed and 2 * listed != rotated:
            raise ValueError(f"RoPE's lists of factors must have {rotated // 2}, not {listed}.")
        if not self.positions and (rotated % 2 or not 0 < rotated <= self.head):
            raise ValueError(f"Rotary positions need an even width within a head, not {rotated}.")

    @property
    def head(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def context(self) -> int:
        return self.rotation.context(self.stated_context)
