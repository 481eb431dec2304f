"""`offload-opt doctor`: checks this machine, and says what to set."""

import bisect
import importlib.metadata
import math
import os
import pathlib
from collections.abc import Iterator

import jax

from offload_opt import _backends, _compat
from offload_opt._backends import gate
from offload_opt._backends.record import Backend
from offload_opt._hardware import chips, rates
from offload_opt._hardware.need import Need, Pool
from offload_opt._hlo import hook
from offload_opt._state import capacity
from offload_opt._tools import measure, parity
from offload_opt._units import format_bytes

_ELEMENTS = 2**25
_PLUGINS = ("libtpu", "jax-cuda13-plugin", "jax-cuda12-plugin")
_PACKAGES = ("offload-opt", "jax", "jaxlib", "optax", *_PLUGINS)


class Unfit(RuntimeError):
    """Offloading cannot work, or gives wrong numbers, on this machine."""


def examine() -> Iterator[str]:
    """Lines of the report, as they become known."""
    yield "versions: " + ", ".join(filter(None, map(_version, _PACKAGES)))
    device, settings, backend = jax.local_devices()[0], [], _backends.likely()
    yield f"devices: {jax.local_device_count()} x {device.device_kind} ({device.platform})"
    capacity.require_host_memory(device)
    yield "pinned_host: supported"

    if chips.identify(device.device_kind) is None and backend.has_link:
        yield f"chip: unknown. Until you set {rates.VARIABLE} as below, rates are a guess"

    ram, pool = capacity.ram_for_pools(jax.local_device_count()), backend.pool()
    yield (
        f"host memory: {_size(ram, 'unknown')} of RAM available; pinned pool limit: "
        f"{_size(pool.limit if pool else math.inf, 'none')}"
    )
    if ram < math.inf:
        count, need = _most_parameters(ram, pool, jax.local_device_count())
        yield (
            f"room: AdamW with masters for {count * need.devices / 1e9:.1f}B parameters in 32 "
            f"scanned layers, which is {need}"
        )
        if pool and (need.pool_size(pool) > pool.limit or need.ram(pool) > ram):
            words = pool.exactly(need.arrays).assignments
            settings.append(f"export {words}  # for that model; plan prints them for yours")

    cores = _compat.usable_cores()
    nodes = _numa_nodes(cores)
    yield f"cores: {len(cores)} usable of {os.cpu_count()}, on NUMA nodes {nodes or 'unknown'}"
    if len(nodes) > 1:
        settings.append(
            "numactl --cpunodebind=N --membind=N python ...  # one process for each NUMA node N, "
            "with its own devices"
        )

    yield f"XLA pass: {_state_of_the_pass(backend)}"
    if _compat.MISREADS_SLICE_OFFSETS and backend.pool():
        yield "layers on the host: moved by kernels, which is slower. JAX 0.11.1 moves them by DMA"

    _check_parity()
    yield (
        "parity: matches plain optax in every mode, with masters, with gradients and weights on "
        "the host, and with NaN and infinite gradients"
    )

    link = measure.link_rate(_ELEMENTS)
    remark = "" if backend.has_link else " (a copy within RAM: the CPU has no link)"
    yield f"link bandwidth: {link:.1f} GB/s{remark}"
    host = measure.host_rate(_ELEMENTS, link)
    yield (
        f"host bandwidth: {measure.memory_rate(_ELEMENTS):.1f} GB/s scaling an array, {host:.1f} "
        "GB/s in Adam"
    )
    measured = rates.Rates(link, host, jax.local_device_count())
    settings.append(f'export {rates.VARIABLE}={measured}  # for mode="auto" and plan')
    yield "\nSet, before JAX starts:\n" + "\n".join(f"  {line}" for line in settings)


def _state_of_the_pass(backend: Backend) -> str:
    try:
        is_on = gate.with_pass(backend, shared=False).uses_pass
    except gate.WrongNumbersError as error:
        raise Unfit(f"parity: {error}") from None
    if is_on:
        return "on"
    if not _compat.SUPPORTS_XLA_PASS:
        return "off, since it needs JAX 0.11.2 to 0.12. Host code is slower without it"
    if hook.is_turned_off():
        return f"off, because of {hook.VARIABLE}"
    if not hook.register(backend.platform, backend.pass_stages):
        return "off, because this backend takes no passes"
    return "off, because it failed its check"


def _most_parameters(ram: float, pool: Pool | None, devices: int) -> tuple[int, Need]:
    """For each device, in whole millions, with a pool of just the size."""

    def need(millions: int) -> Need:
        count = millions * 10**6
        return Need(12 * count, 2 * count, 4 * count // 32 if pool else 0, devices=devices)

    def takes(millions: int) -> int:
        return need(millions).ram(pool and pool.exactly(need(millions).arrays))

    most = max(bisect.bisect_right(range(10**7), 0.95 * ram, key=takes) - 1, 0)
    return most * 10**6, need(most)


def _size(count: float, otherwise: str) -> str:
    return format_bytes(count) if count < math.inf else otherwise


def _version(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _numa_nodes(cores: set[int]) -> list[int]:
    folders = [pathlib.Path(f"/sys/devices/system/cpu/cpu{core}") for core in cores]
    links = [link for folder in folders for link in folder.glob("node[0-9]*")]
    return sorted({int(link.name.removeprefix("node")) for link in links})


def _check_parity() -> None:
    if failure := next(parity.failures(), None):
        raise Unfit(
            f"parity: a step with {failure} differs from plain optax here. Do not train with it."
            + f" Try again with {hook.VARIABLE}=off." * hook.is_wanted()
        )
