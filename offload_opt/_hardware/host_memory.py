"""How much RAM this process may still take, by the kernel's count and by its cgroups' limits."""

import math
import pathlib
from collections.abc import Iterator

_ROOT = pathlib.Path("/")


def available_ram() -> float:
    """Bytes that this process could still allocate. Infinite where the system does not say."""
    available = _field(_ROOT / "proc/meminfo", "MemAvailable:")
    return min([math.inf if available is None else available * 1024, *_cgroup_room()])


def _cgroup_room() -> Iterator[int]:
    """A limit may be on any group above ours. Cached files do not count: the kernel drops them."""
    for line in _lines(_ROOT / "proc/self/cgroup") or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        names = (
            ("memory.limit_in_bytes", "total_rss ", "total_shmem ")
            if controllers
            else ("memory.max", "anon ", "shmem ")
        )
        group = pathlib.PurePosixPath(path.lstrip("/"))
        for folder in (_ROOT / "sys/fs/cgroup" / controllers / x for x in (group, *group.parents)):
            if (limit := _field(folder / names[0], "")) is not None:
                yield limit - sum(_field(folder / "memory.stat", name) or 0 for name in names[1:])


def _lines(path: pathlib.Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _field(path: pathlib.Path, prefix: str) -> int | None:
    words = (x.removeprefix(prefix).split() for x in _lines(path) if x.startswith(prefix))
    return next((int(found[0]) for found in words if found and found[0].isdigit()), None)
