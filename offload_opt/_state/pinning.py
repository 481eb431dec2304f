"""Takes a device's pool of pinned memory in one block, where the environment asks for that."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from offload_opt._compat import HOST_KIND
from offload_opt._hardware.need import PREALLOCATE, Pool, power_of_two

_MIB = 2**20


def take_whole(pool: Pool, devices: Sequence[Any]) -> None:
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
