"""How fast a machine's link and host are, and the split between them that follows."""

import dataclasses
import math
import os
from collections.abc import Sequence

from offload_opt._hardware import chips

VARIABLE = "OFFLOAD_OPT_RATES"


@dataclasses.dataclass(frozen=True)
class Rates:
    link: float
    """GB/s between one device and its host, in each direction."""
    host: float
    """GB/s that host code reaches, counting what it reads and writes: 28 bytes a parameter for
    Adam, whose result has a buffer of its own that the CPU reads before it writes there."""
    devices: int
    """How many devices share that host."""

    def link_seconds(self, nbytes: float) -> float:
        return nbytes / (self.link * 1e9)

    def host_seconds(self, nbytes: float) -> float:
        """For one device's bytes, while every other device on the host asks for as many."""
        return nbytes * self.devices / (self.host * 1e9)

    def __str__(self) -> str:
        return f"link={self.link:.3g},host={self.host:.3g},devices={self.devices}"


UNKNOWN = Rates(25, 60, 1)


def parse(text: str) -> Rates:
    """Reads what `str(Rates)` writes."""
    try:
        fields = dict(part.split("=") for part in "".join(text.split()).strip(",").split(","))
        rates = Rates(
            float(fields.pop("link")), float(fields.pop("host")), int(fields.pop("devices"))
        )
        if not fields and all(0 < x < math.inf for x in dataclasses.astuple(rates)):
            return rates
    except (KeyError, ValueError):
        pass
    raise ValueError(
        f"Cannot read {VARIABLE}={text!r}. Write positive numbers, as in "
        "link=25,host=100,devices=8 (GB/s, GB/s, devices a host). `offload-opt doctor` prints it."
    )


def of_chip(chip: chips.Chip | None) -> Rates:
    """The measurement in the environment if there is one, and otherwise the built-in figures."""
    if os.environ.get(VARIABLE):
        return parse(os.environ[VARIABLE])
    return Rates(chip.link, chip.host, 1) if chip else UNKNOWN


@dataclasses.dataclass(frozen=True)
class Workload:
    """The bytes that one task moves, for choosing between host compute and streaming."""

    link_if_host: int
    link_if_streamed: int
    """Both count one direction where the two are used at once, and otherwise their sum."""
    host_memory: int
    """Read and written by the CPU if the task runs there."""


def balance(work: Sequence[Workload], rates: Rates) -> list[bool]:
    """Which tasks to stream so that the link and the CPU finish together.

    The largest tasks choose first, and the small ones then even out what is left.
    """
    link = host = 0.0
    streamed = [False] * len(work)
    for at, task in sorted(enumerate(work), key=lambda pair: -pair[1].host_memory):
        if_host = (
            link + rates.link_seconds(task.link_if_host),
            host + rates.host_seconds(task.host_memory),
        )
        if_streamed = (link + rates.link_seconds(task.link_if_streamed), host)
        streamed[at] = max(if_streamed) < max(if_host)
        link, host = if_streamed if streamed[at] else if_host
    return streamed
