"""Matches donated arguments with the results that should take over their memory."""

import collections
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import NamedSharding, PartitionSpec

from offload_opt._compat import HOST, HOST_KIND, Type, is_host_sharding
from offload_opt._flat import Path


class Buffer(NamedTuple):
    """An argument or a result of a step."""

    path: Path
    type: Type
    sharding: Any
    """An argument's own, or what `out_shardings` has for a result. It may be a `Format` or None."""
    name: str = ""

    @property
    def kind(self) -> Hashable:
        """What must be equal for two arrays to share a buffer."""
        memory = getattr(getattr(self.sharding, "sharding", self.sharding), "memory_kind", None)
        on_host = self.type.memory_space == HOST if memory is None else memory == HOST_KIND
        return self.type.shape, self.type.dtype, on_host


def pair(donated: Mapping[int, Buffer], results: Sequence[Buffer]) -> dict[int, int]:
    """The position of each argument's partner in `results`, by longest shared path ending."""
    pairs: dict[int, int] = {}
    free = dict(enumerate(results))
    for length in range(max((len(x.path) for x in donated.values()), default=0), -1, -1):
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for index, x in free.items():
            if len(x.path) >= length:
                waiting[x.kind, x.path[len(x.path) - length :]].append(index)
        for index, x in donated.items():
            partners = waiting.get((x.kind, x.path[len(x.path) - length :]))
            if partners and index not in pairs and len(x.path) >= length:
                pairs[index] = partners.popleft()
                del free[pairs[index]]
    return dict(sorted(pairs.items()))


def warn_of_leaving(
    pairs: Mapping[int, int], donated: Mapping[int, Buffer], results: Sequence[Buffer]
) -> None:
    """Warns if a donated host array has no partner, because its like is returned on the device."""
    on_device, taken = set(), set(pairs.values())
    for index, x in enumerate(results):
        if index not in taken and x.type.memory_space != HOST:
            endings = (x.path[start:] for start in range(len(x.path) + 1))
            on_device.update((ending, x.type.shape, x.type.dtype) for ending in endings)
    for index, x in donated.items():
        is_left_on_host = index not in pairs and x.type.memory_space == HOST
        if is_left_on_host and (x.path, x.type.shape, x.type.dtype) in on_device:
            warnings.warn(
                f"{x.name} is donated in host memory, and comes back in device memory. To keep "
                "weights on the host, give apply the parameters, and not their to_device copy.",
                stacklevel=1,
            )
            return


def pin_shardings(
    pairs: dict[int, int], donated: Mapping[int, Buffer], results: list[Buffer]
) -> dict[int, int]:
    """Gives each partner in `results` its argument's sharding. Drops pairs that cannot share one.

    Over several devices JAX pairs by the shape of a shard, and leaves a result of unknown
    sharding to XLA, which may hand it another leaf's buffer and then has to copy it.
    """
    donates_host_arrays = any(is_host_sharding(donated[index].sharding) for index in pairs)
    if not donates_host_arrays and all(x.type.memory_space != HOST for x in results):
        return pairs
    pinned = {}
    for index, partner in pairs.items():
        old, new = donated[index], results[partner]
        if old.sharding is None or old.type.sharding.spec != new.type.sharding.spec:
            continue
        if new.sharding is None:
            new = results[partner] = new._replace(sharding=old.sharding)
        asked = getattr(new.sharding, "sharding", new.sharding)
        if isinstance(asked, PartitionSpec):
            asked = NamedSharding(old.sharding.mesh, asked)
        if asked.shard_shape(old.type.shape) == old.sharding.shard_shape(old.type.shape):
            pinned[index] = partner
    return pinned
