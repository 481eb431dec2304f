"""Compiles for a TPU or GPU that this machine does not have.

Use it only in a process that has `ENVIRONMENT` set before JAX loads, and that may abort:
`child.run` starts one.
"""

import dataclasses
import importlib.util
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client

from offload_opt import _hardware
from offload_opt._compat import DEVICE_KIND

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu looks for a cloud metadata server.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def has_compiler(platform: str) -> bool:
    modules = {"tpu": ["libtpu"], "cuda": ["jax_cuda13_plugin", "jax_cuda12_plugin"]}[platform]
    return any(importlib.util.find_spec(name) for name in modules)


def require_compiler(chip: _hardware.Chip) -> None:
    if not has_compiler(chip.platform):
        raise ModuleNotFoundError(
            f"Compiling for {chip.name} needs the {chip.platform.upper()} compiler. Install "
            f"offload-opt with its '{chip.platform}' extra: pip install '.[{chip.platform}]'."
        )


@dataclasses.dataclass(frozen=True)
class Executable:
    """What a compiler planned for one device. Sizes are in bytes."""

    device_peak: int
    host_peak: int
    host_arguments: int
    host_aliased: int
    """Host arguments that are updated in place."""
    text: str

    @classmethod
    def of(cls, memory: Any, text: str) -> "Executable":
        def peak(prefix: str) -> int:
            parts = ("argument", "temp", "output", "alias")
            given, temp, made, reused = (
                getattr(memory, f"{prefix}{p}_size_in_bytes") for p in parts
            )
            return given + temp + made - reused

        host = memory.host_argument_size_in_bytes, memory.host_alias_size_in_bytes
        return cls(peak(""), peak("host_"), *host, text)

    def as_text(self) -> str:
        return self.text


class Target:
    """Compile-only devices of one kind, on a mesh of named Auto axes."""

    def __init__(
        self, name: str, axes: Mapping[str, int] | None = None, *, explicit: bool = False
    ) -> None:
        self.chip = _hardware.find(name)
        require_compiler(self.chip)
        axes = dict(axes or {"data": 1})
        sizes, count = tuple(axes.values()), math.prod(axes.values())
        types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(axes)
        if self.chip.platform == "tpu":
            self.devices = topologies.get_topology_desc(
                _slice_name(self.chip, count), "tpu"
            ).devices[:count]
            self.mesh = Mesh(np.reshape(self.devices, sizes), tuple(axes), axis_types=types)
        else:
            self.devices = topologies.get_topology_desc(
                platform="cuda", target_config=_gpu_description(self.chip), topology=f"1x1x{count}"
            ).devices
            # These devices list no memories, so a concrete mesh would drop every memory kind.
            self.mesh = AbstractMesh(sizes, tuple(axes), axis_types=types)

    def abstract(
        self, like: Any, spec: PartitionSpec | None = None, kind: str = DEVICE_KIND
    ) -> Any:
        """An abstract array on this target, replicated unless `spec` says otherwise."""
        sharding = NamedSharding(self.mesh, spec or PartitionSpec(), memory_kind=kind)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

    def compile(self, traced: Any, *, overlap: bool = True) -> Executable:
        """Compiles `jit(...).trace(...)`. `overlap` turns on the GPU's overlap scheduler."""
        if self.chip.platform == "tpu":
            compiled = traced.lower().compile()
            return Executable.of(compiled.memory_analysis(), compiled.as_text())
        options = get_compile_options(
            num_replicas=1,
            num_partitions=len(self.devices),
            device_assignment=np.array([[device.id for device in self.devices]]),
            env_options_overrides={"xla_gpu_enable_latency_hiding_scheduler": overlap},
        )
        options.executable_build_options.use_shardy_partitioner = True
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
        client = self.devices[0].client
        compiled = client.compile(module, xla_client.DeviceList(tuple(self.devices)), options)
        return Executable.of(
            compiled.get_compiled_memory_stats(), compiled.hlo_modules()[0].to_string()
        )


def is_refusal(error: Exception) -> bool:
    """Whether the TPU compiler found that the program does not fit."""
    return "RESOURCE_EXHAUSTED" in str(error)


def bytes_refused(error: Exception) -> int | None:
    """What a refusal says that the program needs."""
    needed = re.search(r"(?:Used |required for [^(]*\()([\d.]+)([KMGT])", str(error))
    return int(float(needed[1]) * 1024 ** (1 + "KMGT".index(needed[2]))) if needed else None


def _slice_name(chip: _hardware.Chip, count: int) -> str:
    """The smallest slice, doubling one side at a time, that has `count` chips."""
    sides = [2, 2, 1] if chip.name == "v5p" else [2, 2]
    while math.prod(sides) < count:
        sides[max(range(len(sides)), key=lambda i: (-sides[i], i))] *= 2
    return f"{chip.name}:{'x'.join(map(str, sides))}"


def _gpu_description(chip: _hardware.Chip) -> str:
    """The card as XLA's `GpuTargetConfigProto`. Only the newest CUDA plugin embeds its own."""
    ampere = chip.capability < 9
    shared = (164 if ampere else 228) * 1024
    fields = {
        "core_count": chip.cores,
        "fpus_per_core": 64 if ampere else 128,
        "clock_rate_ghz": 1.41 if ampere else 1.98,
        "device_memory_size": chip.memory,
        "memory_bandwidth": int(chip.bandwidth * 1e9),
        "l2_cache_size": (40 if ampere else 50) * 2**20,
        "shared_memory_per_core": shared,
        "shared_memory_per_block_optin": shared - 1024,
        "shared_memory_per_block": 48 * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_core_limit": 2048,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    features = "NONE" if ampere else "ACCELERATED_FEATURES"
    capability = (
        f"cuda_compute_capability {{ major: {chip.capability} feature_extension: {features} }}"
    )
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{ {info} {capability} }} platform_name: "CUDA" device_description_str: '
        f'"NVIDIA {chip.name}"'
    )
