"""What a run is asked to do. Each field is the flag of that name."""

import argparse
import dataclasses
import pathlib
from typing import Literal, Self

OptimizerName = Literal["adamw", "lion", "adafactor", "muon"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Common:
    """What the recipes have too."""

    text: pathlib.Path | None
    field: str | None
    out: pathlib.Path
    steps: int
    batch: int
    seq_len: int
    learning_rate: float | None
    optimizer: OptimizerName
    mode: Literal["host", "stream", "auto"]
    no_offload: bool
    state_bits: int | None
    skip_nonfinite: bool
    seed: int
    checkpoint_every: int
    profile: bool

    @classmethod
    def of(cls, flags: argparse.Namespace, **changes: object) -> Self:
        given = {field.name: getattr(flags, field.name, None) for field in dataclasses.fields(cls)}
        return cls(**(given | changes))  # pyright: ignore[reportArgumentType]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Common):
    model: str
    export: pathlib.Path | None
    dtype: Literal["float32", "bfloat16"]
    accumulate: int
    strategy: str | None
    """As `--strategy` or `--offload` names it. None is the first that fits."""
    lora: int | None
    balancing_loss: float | Literal["config"]
    chat_template: pathlib.Path | None
    pack: bool
    epochs: float | None
    eval_text: pathlib.Path | None
    eval_every: int
    sample: list[str]
    show_data: int | None
    plan: str | None
    devices: int
    host_memory: str | None
    device_memory: str | None
    has_own_out: bool
    """Whether `--out` was given."""

    @property
    def rows_a_step(self) -> int:
        return self.batch * self.accumulate
