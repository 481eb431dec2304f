"""Times several contenders in one run, taking turns so that drift hits them all alike."""

import dataclasses
import os
import platform
import statistics
import timeit
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{1e3 * self.median:.1f} ({1e3 * self.low:.1f}-{1e3 * self.high:.1f})"


def looping(step: Callable[[Any], Any], carry: Any) -> Callable[[], None]:
    """A function that runs `carry = step(carry)` and waits for it."""

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(step(carry))

    return run


def interleaved(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Timing]:
    """One round to warm up, then `rounds` that count."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            samples[name].append(timeit.timeit(call, number=1))
    return {
        name: Timing(statistics.median(s[1:]), min(s[1:]), max(s[1:]))
        for name, s in samples.items()
    }


def machine() -> dict[str, Any]:
    versions = {}
    for package in ("offload-opt", "jax", "jaxlib", "optax", "torch", "deepspeed", "torchao"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "platform": device.platform,
        "cpu": platform.machine(),
        "cores": os.cpu_count(),
        "versions": versions,
    }
