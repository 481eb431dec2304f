"""The one count of host RAM, which `init`, `restore`, `plan` and `doctor` share.

A GPU's runtime pins memory in three kinds of pool, and gives none of it back:

- for host arrays, one pool a device;
- for transfers between NumPy and the device, one pool a process;
- for the operands and results of host calls, one pool a process, which no setting sizes.

tests/emulated/test_counters.py compares this model with what the runtime takes.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

from offload_opt._hardware.chips import GIB
from offload_opt._units import format_bytes

PROCESS_BYTES = 4 * GIB
"""An allowance for Python, JAX, the driver and NumPy transfers, before the process starts."""

PREALLOCATE = "OFFLOAD_OPT_PREALLOCATE"
"""Asks us to take the pool for host arrays in one block. The runtime's own variable for that
also applies to the pool for transfers, which then pins the whole limit for a single scalar."""

_FIRST_REGION = 2 * 2**20


@dataclasses.dataclass(frozen=True)
class Pool:
    """The pinned memory from which a runtime takes one device's host arrays."""

    limit: int
    preallocated: bool
    """Whether it is one block of `limit` bytes. If not, it grows."""
    limit_variable: str
    preallocate_variable: str
    """The runtime's own."""
    preallocates_transfers: bool = False
    """Whether that variable is set, so that the pool for transfers takes `limit` too."""

    def size_for(self, arrays: Iterable[int]) -> int:
        """For arrays of these sizes, made in this order. Above `limit` if they do not fit."""
        return max(self.limit, sum(arrays)) if self.preallocated else _grown(arrays, self.limit)

    def exactly(self, arrays: int) -> Self:
        """One block for these bytes, with a fiftieth to spare for gaps."""
        limit = math.ceil(1.02 * arrays / GIB) * GIB
        return dataclasses.replace(
            self, limit=limit, preallocated=True, preallocates_transfers=False
        )

    @property
    def settings(self) -> dict[str, str]:
        return {
            self.limit_variable: str(self.limit // GIB),
            self.preallocate_variable: str(self.preallocates_transfers).lower(),
            PREALLOCATE: str(self.preallocated).lower(),
        }

    @property
    def assignments(self) -> str:
        """`settings`, as a shell takes them."""
        return " ".join(f"{name}={value}" for name, value in self.settings.items())


@dataclasses.dataclass(frozen=True)
class Need:
    """Bytes of pinned memory for each device."""

    state: int
    """With any weights that are on the host."""
    gradients: int = 0
    """Those that wait on the host, and any other array that a step keeps there for a while."""
    staging: int = 0
    """For the operands and results of host calls. A GPU takes it all when a step starts."""
    save_copy: int = 0
    devices: int = 1
    """How many of them share the host."""
    state_sizes: tuple[int, ...] = ()
    staging_sizes: tuple[int, ...] = ()
    """The arrays that make up `state` and `staging`, if known. They decide a pool's gaps."""
    activations: int = 0
    """Those that wait on the host for the backward pass."""
    other_staging: tuple[int, ...] = ()
    """The arrays staged by a run's most demanding other program, whose room the steps share."""

    @property
    def arrays(self) -> int:
        return self.state + self.gradients + self.activations + self.save_copy

    def pool_size(self, pool: Pool) -> int:
        """What one device's pool comes to. A step keeps all its own arrays in one block."""
        state = self.state_sizes or (self.state,)
        return pool.size_for([*state, self.gradients + self.activations, self.save_copy])

    def ram(self, pool: Pool | None) -> int:
        """For the whole host, with one process for all its devices."""
        if pool is None:
            return self.devices * self.arrays
        transfers = pool.limit if pool.preallocates_transfers else 0
        programs = self.staging_sizes or (self.staging,), self.other_staging
        # The order of a step's calls is the compiler's choice, so take the largest first.
        staging = max(_grown(sorted(self.devices * staged, reverse=True)) for staged in programs)
        return self.devices * self.pool_size(pool) + transfers + staging

    def __str__(self) -> str:
        parts = {
            "state": self.state,
            "waiting gradients": self.gradients,
            "activations": self.activations,
            "staging": max(self.staging, sum(self.other_staging)),
            "a copy for saving": self.save_copy,
        }
        listed = ", ".join(f"{format_bytes(n)} of {name}" for name, n in parts.items() if n)
        return (listed or "nothing") + f", for each of {self.devices} devices" * (self.devices > 1)


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return size and 1 << (size - 1).bit_length()


def _grown(arrays: Iterable[int], limit: int = 2**62) -> int:
    """What XLA's BFC allocator takes for these arrays, or more than `limit` if it would fail.

    It adds regions whose sizes are powers of two, and cuts the last one short at the limit. No
    array spans two regions, so the end of each is often wasted.
    """
    taken, next_region = 0, _FIRST_REGION
    gaps: list[int] = []
    for size in filter(None, arrays):
        if fitting := [gap for gap in gaps if gap >= size]:
            gaps[gaps.index(min(fitting))] -= size
            continue
        if size > next_region:
            wanted = next_region = power_of_two(size)
        else:
            wanted, next_region = next_region, 2 * next_region
        region = max(size, min(wanted, limit - taken))
        taken += region
        gaps.append(region - size)
    return taken
