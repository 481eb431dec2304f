"""Replays a compiled schedule under the rules of XLA's GPU runtime, to model how long it takes.

The device runs its kernels in order, and stops at the end of a transfer until that has finished.
A kernel takes a launch, and the longer of its arithmetic and its memory traffic.
The link in each direction, and the host's CPU, each do one thing at a time, as soon as it can.
All three share the bandwidth of RAM, and work that started earlier has it first.
A host call copies its operands out, computes, and copies its results back, one after another.
A kernel that reads or writes host memory holds the device and the link at once.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

from offload_opt._hardware.chips import Chip
from offload_opt._hardware.rates import Rates
from offload_opt._hlo import cost
from offload_opt._hlo.view import BOOKKEEPING, CONTROL_FLOW, Computation, Instruction, Module
from offload_opt._tools.bookings import Bookings

_LAUNCH_SECONDS = 3e-6
"""From the end of one kernel to the full speed of the next. An assumption."""
DEVICE, OUT, HOST, BACK = RESOURCES = ("device", "link to host", "host CPU", "link to device")
_MOST_EVENTS, _SHOWN_TURNS = 200_000, 4


@dataclasses.dataclass(frozen=True)
class Speeds:
    """Each is for one device, and a second."""

    flops: float
    device_bytes: float
    link_bytes: float
    """In each direction."""
    host_bytes: float
    ram_bytes: float = math.inf
    """For the link and the host's CPU together."""
    launches: float = math.inf
    has_fp8: bool = False

    @classmethod
    def of(cls, chip: Chip, rates: Rates) -> Speeds:
        return cls(
            flops=chip.teraflops * 1e12,
            device_bytes=chip.bandwidth * 1e9,
            link_bytes=1 / rates.link_seconds(1),
            host_bytes=1 / rates.host_seconds(1),
            ram_bytes=1 / rates.ram_seconds(1),
            launches=1 / _LAUNCH_SECONDS,
            has_fp8=chip.has_fp8,
        )

    def with_slower_device(self, times: float) -> Speeds:
        return dataclasses.replace(
            self,
            flops=self.flops / times,
            device_bytes=self.device_bytes / times,
            launches=self.launches / times,
        )


@dataclasses.dataclass(frozen=True)
class Event:
    resource: str
    name: str
    start: float
    seconds: float


@dataclasses.dataclass(frozen=True)
class Timeline:
    seconds: float
    busy: dict[str, float]
    events: list[Event] = dataclasses.field(repr=False)
    """The first 200,000."""
    crossing_seconds: float = 0.0
    """The part of the device's busy time in which its kernels only move data over the link."""

    @property
    def added_seconds(self) -> float:
        """How long the device waits for the link and the host."""
        return max(self.seconds - self.busy[DEVICE] + self.crossing_seconds, 0.0)

    @property
    def busiest(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    def __str__(self) -> str:
        return (
            f"Modelled: {self.seconds:.3g} s a step, of which offload adds "
            f"{self.added_seconds:.3g} s. Busiest: {self.busiest}, for "
            f"{self.busy[self.busiest]:.3g} s."
        )

    def trace(self) -> dict[str, Any]:
        """In Chrome's trace format, which Perfetto opens. Its times are in microseconds."""
        rows = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": row, "args": {"name": name}}
            for row, name in enumerate(RESOURCES, 1)
        ]
        spans = [
            {
                "ph": "X",
                "name": x.name,
                "pid": 0,
                "tid": 1 + RESOURCES.index(x.resource),
                "ts": 1e6 * x.start,
                "dur": 1e6 * x.seconds,
            }
            for x in self.events
        ]
        return {"traceEvents": rows + spans}


def replay(module: Module, speeds: Speeds) -> Timeline:
    clock = _Clock(speeds)
    clock.run(module.entry)
    return Timeline(max(clock.free.values()), clock.busy, clock.events, clock.crossing_seconds)


class _Stage(NamedTuple):
    resource: str
    seconds: float
    """If nothing else needs RAM."""
    ram_share: float = 0.0
    """Of RAM's bandwidth, at that speed."""


class _Clock:
    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self.free: dict[str, float] = dict.fromkeys(RESOURCES, 0.0)
        self.busy: dict[str, float] = dict.fromkeys(RESOURCES, 0.0)
        self.on_the_device, self.around_ram = Bookings(), Bookings()
        self.events: list[Event] = []
        self.crossing_seconds = 0.0
        # A loop's instructions come up again in each of its turns.
        self.crosses_in_kernel = functools.cache(_crosses_in_kernel)
        self.is_for_device_alone = functools.cache(_is_for_device_alone)
        self.callee = functools.cache(self._callee)
        self.stages = functools.cache(lambda i: _stages(i, speeds))

    def run(self, computation: Computation) -> None:
        ends: dict[Instruction | None, float] = {}
        for i in computation.instructions:
            if i.op in CONTROL_FLOW:
                self._repeat(self.callee(i), i.turns)
            elif i in ends:
                self.free[DEVICE] = max(self.free[DEVICE], ends[i])
            else:
                now = self.free[DEVICE]
                for stage in self.stages(i):
                    now = self._use(stage, i.name, now)
                if self.crosses_in_kernel(i):
                    self._hold_device(i, until=now)
                if i.done:
                    ends[i.done] = now
                else:
                    self.free[DEVICE] = now

    def _callee(self, caller: Instruction) -> Computation:
        """Among branches that move nothing, the slowest counts, unless that is rare."""
        if caller.op != "conditional" or any(x.link_bytes for x in caller.callees):
            return caller.usual_callee

        def seconds(branch: Computation) -> float:
            clock = _Clock(self.speeds)
            clock.run(branch)
            return clock.free[DEVICE]

        return (min if caller.is_rare else max)(caller.callees, key=seconds)

    def _hold_device(self, kernel: Instruction, *, until: float) -> None:
        """A kernel takes the device's cores on any stream, so no other runs until it ends."""
        seconds = kernel.link_bytes / self.speeds.link_bytes
        self.crossing_seconds += seconds
        self._use(_Stage(DEVICE, seconds), kernel.name, until - seconds)

    def _repeat(self, body: Computation, turns: int) -> None:
        """Nothing crosses from one turn to the next, so a long loop repeats its last turn."""
        if turns > _SHOWN_TURNS and self.is_for_device_alone(body):
            before = self.free[DEVICE]
            self.run(body)
            rest = (turns - 1) * (self.free[DEVICE] - before)
            self.free[DEVICE] = self._use(_Stage(DEVICE, rest), body.name, self.free[DEVICE])
            return
        for turn in range(turns):
            before, busy, crossing = self.free[DEVICE], dict(self.busy), self.crossing_seconds
            self.run(body)
            if turn and (len(self.events) >= _MOST_EVENTS or turn > 1000):
                left = turns - turn - 1
                self.free[DEVICE] += left * (self.free[DEVICE] - before)
                self.crossing_seconds += left * (self.crossing_seconds - crossing)
                self.busy = {
                    name: now + left * (now - busy[name]) for name, now in self.busy.items()
                }
                return

    def _use(self, stage: _Stage, name: str, earliest: float) -> float:
        """Takes the first free time from `earliest`. A call's copy back leaves a gap before it."""
        bookings = self.on_the_device if stage.resource == DEVICE else self.around_ram
        bookings.forget(before=self.free[DEVICE])
        end = earliest
        for start, end in bookings.book(stage.resource, earliest, stage.seconds, stage.ram_share):
            self.busy[stage.resource] += end - start
            if len(self.events) < _MOST_EVENTS:
                self.events.append(Event(stage.resource, name, start, end - start))
        self.free[stage.resource] = max(self.free[stage.resource], end)
        return end


def _is_for_device_alone(body: Computation) -> bool:
    work = (inner for i in body.instructions for inner in (i, *i.inside()))
    return not any(i.is_host_call or i.link_bytes for i in work)


def _crosses_in_kernel(i: Instruction) -> bool:
    """Whether its `link_bytes` are moved by the device's cores, and not by DMA.

    DMA copies a whole array, or a slice whose offset XLA has noted for each turn of a loop.
    """
    if not i.link_bytes or i.is_host_call:
        return False
    work = [x for x in (i, *i.inside()) if not x.callees and x.op not in BOOKKEEPING]
    return not all(
        x.op in ("copy", "copy-start") or "dynamic_slice_config" in x.config for x in work
    )


def _stages(i: Instruction, speeds: Speeds) -> list[_Stage]:
    """The resources that an instruction needs, in turn, and for how long."""

    def through_ram(resource: str, nbytes: int) -> _Stage:
        rate = speeds.host_bytes if resource == HOST else speeds.link_bytes
        return _Stage(resource, nbytes / rate, rate / speeds.ram_bytes)

    link = i.link_bytes
    if i.is_host_call:
        out = sum(x.device_bytes for operand in i.operands for x in operand.results if x.dims)
        back = link - out
        # A result has a buffer of its own, which the CPU reads before it writes there.
        computed = cost.host_bytes(i) + back
        found = [through_ram(OUT, out), through_ram(HOST, computed), through_ram(BACK, back)]
    elif link:
        leaves = any(x.on_host for x in (i.done or i).results)
        found = [through_ram(OUT if leaves else BACK, link)]
    elif not cost.is_kernel(i):
        found = []
    elif any(x.on_host for x in i.ports):
        found = [through_ram(HOST, cost.moved_bytes(i))]
    else:
        arithmetic = cost.bfloat16_flops(i, has_fp8=speeds.has_fp8) / speeds.flops
        traffic = cost.moved_bytes(i) / speeds.device_bytes
        found = [_Stage(DEVICE, 1 / speeds.launches + max(arithmetic, traffic))]
    return [stage for stage in found if stage.seconds]
