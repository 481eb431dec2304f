"""The options of `offload`, checked."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from offload_opt._compiler.ir.update import Strategy
from offload_opt._flat import Path, PyTree

MODES = ("host", "stream", "auto")


@dataclasses.dataclass(frozen=True)
class Options:
    mode: str
    min_size: int
    select: PyTree
    state_sharding: Callable[[Path, jax.ShapeDtypeStruct], NamedSharding | None] | None
    device_budget: int | float | None
    wire_dtype: Any
    master_dtype: Any
    gradients: str = "device"
    state_bits: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f'Unknown mode={self.mode!r}. Use "host", "stream" or "auto".')
        if self.gradients not in ("device", "host"):
            raise ValueError(f'Unknown gradients={self.gradients!r}. Use "device" or "host".')
        _require_count("min_size", self.min_size, numbers.Integral, "a whole number of elements")
        if self.device_budget is not None:
            _require_count("device_budget", self.device_budget, numbers.Real, "a number of bytes")
        if self.state_sharding is not None and not callable(self.state_sharding):
            raise TypeError(
                "state_sharding must be a function of (path, leaf) that returns a NamedSharding "
                f"or None, not {type(self.state_sharding).__name__}."
            )
        if isinstance(self.select, str):
            raise TypeError("select must be a mask of booleans or a function of (path, leaf).")
        for name in ("wire_dtype", "master_dtype"):
            object.__setattr__(self, name, _float_type(name, getattr(self, name)))
        if self.state_bits not in (None, 8):
            raise ValueError(f"state_bits must be 8 or None, not {self.state_bits!r}.")
        if self.state_bits and self.master_dtype not in (None, np.float32):
            raise ValueError("With state_bits=8, master_dtype must be float32 or None.")
        for name in ("wire_dtype", "state_sharding"):
            if self.state_bits and getattr(self, name) is not None:
                raise ValueError(f"state_bits=8 does not work together with {name}. Drop one.")
        if self.wire_dtype is not None and self.mode != "host":
            raise ValueError(
                f'wire_dtype needs mode="host". With mode={self.mode!r}, streamed leaves move '
                "their state instead of gradients and updates, and state is never narrowed."
            )

    def strategy(self) -> Strategy:
        mode = "stream" if self.state_bits else self.mode  # Compact state is decoded on the device.
        parks_from = max(self.min_size, 1) if self.gradients == "host" else None
        return Strategy(mode=mode, wire_dtype=self.wire_dtype, parks_from=parks_from)


def _require_count(name: str, value: object, kind: type, meaning: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {meaning}, not {value!r}.")
    if not value >= 0:  # pyright: ignore[reportOperatorIssue]
        raise ValueError(f"{name} must be {meaning}, 0 or more, not {value!r}.")


def _float_type(name: str, value: Any) -> np.dtype | None:
    if value is None:
        return None
    message = f"{name} must be a floating-point type such as jnp.bfloat16, not {value!r}."
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        raise TypeError(message) from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(message)
    return dtype
