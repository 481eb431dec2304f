"""Figures for the accelerators that can be planned for, from their makers' data sheets."""

import dataclasses

GIB = 2**30

HOST_EFFICIENCY = 0.8
"""The share of a host's memory bandwidth that XLA's host code reaches: docs/performance.md."""


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str
    platform: str
    kinds: tuple[str, ...]
    """Parts of the `device_kind` that JAX reports for it."""
    memory: int
    """Bytes that a program can use."""
    teraflops: float
    """Dense bfloat16 matmuls."""
    bandwidth: float
    """GB/s of device memory."""
    link: float
    """GB/s to the host."""
    host_bandwidth: float
    """GB/s of a typical host's memory."""
    devices_per_host: int
    cores: int = 0
    """A GPU's streaming multiprocessors."""
    capability: int = 0
    """A GPU's major compute capability."""


CHIPS = {
    chip.name.lower(): chip
    for chip in (
        Chip("v5e", "tpu", ("v5 lite", "v5e"), 16128 * 2**20, 197, 819, 16, 260, 4),
        Chip("v5p", "tpu", ("v5p", "TPU v5"), 95 * GIB, 459, 2765, 16, 260, 4),
        Chip("v6e", "tpu", ("v6 lite", "v6e"), 32000 * 2**20, 918, 1640, 32, 460, 4),
        Chip("A100", "cuda", ("A100",), 85_100_068_864, 312, 2039, 25, 400, 8, 108, 8),
        Chip("H100", "cuda", ("H100",), 84_942_979_072, 989, 3352, 55, 600, 8, 132, 9),
        Chip("H200", "cuda", ("H200",), 151_397_597_184, 989, 4800, 55, 600, 8, 132, 9),
        Chip("B200", "cuda", ("B200",), 191_502_876_672, 2250, 7672, 55, 700, 8, 148, 10),
    )
}


def find(name: str) -> Chip:
    """The chip with this name, in any case."""
    chip = CHIPS.get(str(name).strip().lower())
    if chip is None:
        known = ", ".join(chip.name for chip in CHIPS.values())
        raise ValueError(f"Unknown target {name!r}. The known targets are {known}.")
    return chip


def identify(device_kind: str) -> Chip:
    """The chip that JAX calls `device_kind`. An unknown one is taken for a PCIe 4 card."""
    matches = (chip for chip in CHIPS.values() if any(kind in device_kind for kind in chip.kinds))
    return next(matches, CHIPS["a100"])
