"""Refuses state that the host cannot hold, before any of it is allocated."""

import collections
import concurrent.futures
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from offload_opt import _backends
from offload_opt._compat import HOST_KIND
from offload_opt._hardware.host_memory import available_ram
from offload_opt._hardware.need import PREALLOCATE, Need, Pool, power_of_two
from offload_opt._units import format_bytes

_MIB = 2**20
_most_arrays = [0]
"""The sizes of the most arrays a device that were let through. A pool keeps their room."""


def require_host_memory(device: Any) -> None:
    """Checks that there is some, and readies its pool. Comes before the first host array."""
    kinds = [memory.kind for memory in device.addressable_memories()]
    if HOST_KIND not in kinds:
        raise RuntimeError(
            f"The {device.platform} backend has no {HOST_KIND} memory (it has {', '.join(kinds)}), "
            "so state cannot be offloaded. Run on a TPU, a CUDA GPU or the CPU, or use the plain "
            "optimizer."
        )
    _preallocate()


@functools.cache
def _preallocate() -> None:
    """Once in a process, if the settings ask for it."""
    devices = jax.local_devices()
    pool = _backends.named(devices[0].platform).pool()
    if not (pool and pool.preallocated):
        return
    if (size := len(devices) * pool.limit) > (ram := available_ram()):
        also = f" Also, {_pinned_again(pool)}." if pool.preallocates_transfers else ""
        raise MemoryError(
            f"{pool.limit_variable} asks for {format_bytes(size)} of pinned memory in all, and "
            f"{format_bytes(ram)} of RAM is available. Lower it.{also}"
        )
    # A new thread has none of the caller's meshes or traces.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(_take_whole, pool, devices).result()


def _take_whole(pool: Pool, devices: Sequence[Any]) -> None:
    """Makes and drops one array for each device, of a size that the pool rounds up to its limit.

    The runtime rounds a new region up to a power of two, cuts it at the limit, and keeps it. One
    region has no wasted ends, so a limit of just the arrays' size is enough. The array is never
    written, and takes no device memory.
    """
    # Less than the limit, which leaves room for any small regions that the pool has already.
    rows = power_of_two(pool.limit) // 2 // _MIB + 1
    empty = functools.partial(jax.lax.empty, (rows, _MIB), "int8")
    for device in devices:
        sharding = jax.sharding.make_single_device_sharding(device, memory_kind=HOST_KIND)
        try:
            jax.jit(empty, out_shardings=sharding)().block_until_ready().delete()
        except jax.errors.JaxRuntimeError as error:
            warnings.warn(
                f"{PREALLOCATE} is set, but the pinned pool could not be taken in one block, so "
                "it may run out early. Call init or to_host before you put arrays of your own "
                f"in {HOST_KIND} memory. The runtime said: {error!s:.200}",
                stacklevel=1,
            )


def ram_for_pools(devices: int) -> float:
    """The RAM that is available, with what the pools have taken already, which is there for us."""
    if not (pool := _backends.likely().pool()):
        return available_ram()
    _preallocate()
    sizes = max(_most_arrays, _held_sizes(), key=sum)
    return available_ram() + Need(sum(sizes), devices=devices, state_sizes=tuple(sizes)).ram(pool)


def shard_bytes(leaf: jax.ShapeDtypeStruct) -> int:
    """The bytes of an abstract array on one device."""
    shape = leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)
    return math.prod(shape) * leaf.dtype.itemsize


def require_room(
    leaves: Iterable[jax.ShapeDtypeStruct], *, gradients: int = 0, staging: int = 0
) -> None:
    """Raises MemoryError unless this process's shards of the host `leaves` fit beside its others.

    `gradients` and `staging` are bytes a device. They are estimates, so for them it only warns.
    """
    new, pool = _sizes_by_device(leaves), _backends.likely().pool()
    if not (total := sum(map(sum, new.values()))):
        return
    if pool:
        held = _sizes_by_device(jax.live_arrays())
        sizes = max((held[device] + new[device] for device in new), key=sum)
    else:
        sizes = [total // len(new)]
    need = Need(sum(sizes), devices=len(new))
    if shortage := shortage_of(need):
        amount = f"{format_bytes(total)} ({total:,} bytes)"
        raise MemoryError(f"The offloaded state needs {amount} on this host, and {shortage}")
    # The gaps between arrays are an estimate too, since they depend on the pool's history.
    in_step = dataclasses.replace(
        need, gradients=gradients, staging=staging if pool else 0, state_sizes=tuple(sizes)
    )
    if shortage := shortage_of(in_step):
        message = f"The state fits, but a step may need {in_step}, and {shortage}"
        warnings.warn(message, stacklevel=2)
    _most_arrays[:] = max(_most_arrays, sizes, key=sum)


def shortage_for_a_copy(leaves: Iterable[jax.Array]) -> str | None:
    """Why the host `leaves` cannot be held twice, if they cannot."""
    copies = _sizes_by_device(leaves)
    copied = max(copies.values(), key=sum, default=[])
    if not sum(copied):
        return None
    held = _held_sizes() if _backends.likely().pool() else []
    sizes = (*held, *copied)
    return shortage_of(Need(sum(sizes), devices=len(copies), state_sizes=sizes))


def staging_for(params: Iterable[jax.ShapeDtypeStruct]) -> int:
    """A gradient and an update of each, or of one layer if it looks like a stack of matrices."""
    return sum(2 * shard_bytes(x) // (x.shape[0] if x.ndim > 2 else 1) for x in params if x.size)


def _sizes_by_device(leaves: Iterable[Any]) -> collections.defaultdict[object, list[int]]:
    """The bytes of each shard that is in host memory."""
    sizes = collections.defaultdict(list)
    for leaf in leaves:
        if leaf.sharding.memory_kind == HOST_KIND:
            for device in leaf.sharding.addressable_devices:
                sizes[device].append(shard_bytes(leaf))
    return sizes


def _held_sizes() -> list[int]:
    """Of the live host arrays, on the device that has the most."""
    return max(_sizes_by_device(jax.live_arrays()).values(), key=sum, default=[])


def shortage_of(need: Need) -> str | None:
    """Why `need` does not fit under the present settings, and what to do. None if it fits."""
    pool, ram = _backends.likely().pool(), ram_for_pools(need.devices)
    is_over_limit = pool is not None and need.pool_size(pool) > pool.limit
    if need.ram(pool) <= ram and not is_over_limit:
        return None
    exact = pool and pool.exactly(need.arrays)
    if not (pool and exact) or need.ram(exact) > ram:
        return (
            f"{format_bytes(ram)} of RAM is available. Shrink the state with state_bits=8, keep "
            "part of it on the device with device_budget=, shard replicated state with "
            "state_sharding=, or use more hosts."
        )
    share = f"{format_bytes(need.ram(pool))} of the {format_bytes(ram)} of RAM available"
    if is_over_limit:
        cause = f"the pinned pool stops at {format_bytes(pool.limit)} a device"
    elif pool.preallocates_transfers:
        cause = f"{_pinned_again(pool)}, which makes {share}"
    elif pool.preallocated:
        cause = f"the pinned pools take {share}"
    else:
        cause = f"pinned pools grow in powers of two, to {share}"
    return (
        f"{cause}. Set {exact.assignments} before JAX starts, with a higher limit if you pin "
        "other arrays."
    )


def _pinned_again(pool: Pool) -> str:
    return f"{pool.preallocate_variable}=true pins the limit once more, for transfers"
