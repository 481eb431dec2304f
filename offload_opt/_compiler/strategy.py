"""The choices that the compiler leaves to its caller."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Limits:
    """Sizes in bytes of one array a leaf, such as its gradient, summed over all shards."""

    groups: int = 64
    """A group holds about this fraction of the leaves, within the next two bounds."""
    smallest_group: int = 2**21
    largest_group: int = 2**28
    largest_whole_leaf: int = 2**30 - 1
    """Host work on a larger leaf is cut into pieces, if it is over an eighth of all leaves."""
    smallest_piece: int = 2**24
    pair_share: float = 1 / 32
    """Two host calls run at once if together they hold no more than this of all leaves."""
    idle_pair_share: float = 1 / 8
    """The same once all inputs exist. Each call then frees an input, so only the host grows."""


@dataclasses.dataclass(frozen=True)
class Strategy:
    choose_streamed: Callable[[Sequence["Workload"]], Sequence[bool]] | bool = False
    """Which of the tasks that could run on the host to stream instead; or all, or none."""
    control_flow: str = "auto"
    """"auto", "inside" host regions, "around" them, or "device", which streams the state."""
    wire_dtype: Any = None
    limits: Limits = Limits()


@dataclasses.dataclass(frozen=True)
class Workload:
    """The bytes that one task moves, for choosing between host compute and streaming."""

    link_if_host: int
    link_if_streamed: int
    host_memory: int
    """Read and written by the CPU if the task runs there."""
