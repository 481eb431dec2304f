"""Replays a compiled schedule under the rules of XLA's GPU runtime, to model how long it takes.

The device runs its kernels in order, and stops at the end of a transfer until that has finished.
The link in each direction, and the host's CPU, each do one thing at a time, as soon as it can.
A host call copies its operands out, computes, and copies its results back, one after another.
A kernel that reads or writes host memory holds the device and the link at once.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from typing import Any

from offload_opt._hardware.chips import Chip
from offload_opt._hardware.rates import Rates
from offload_opt._tools.hlo import Computation, Instruction, Module

MATMUL_EFFICIENCY = 0.4
DEVICE, OUT, HOST, BACK = RESOURCES = ("device", "link to host", "host CPU", "link to device")
_MOST_EVENTS, _SHOWN_TURNS = 200_000, 16
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_WRITES_A_PART = {"dynamic-update-slice": (1,), "scatter": (-1, -1)}
"""With the operand that is as large as the part. A scatter reads the part before it writes it."""


@dataclasses.dataclass(frozen=True)
class Speeds:
    """Each is for one device, and a second."""

    flops: float
    device_bytes: float
    link_bytes: float
    """In each direction."""
    host_bytes: float

    @classmethod
    def of(cls, chip: Chip, rates: Rates) -> Speeds:
        flops = chip.teraflops * 1e12 * MATMUL_EFFICIENCY
        return cls(
            flops, chip.bandwidth * 1e9, 1 / rates.link_seconds(1), 1 / rates.host_seconds(1)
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


class _Clock:
    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self.free: dict[str, float] = dict.fromkeys(RESOURCES, 0.0)
        self.busy: dict[str, float] = dict.fromkeys(RESOURCES, 0.0)
        self.taken: dict[str, list[tuple[float, float]]] = {name: [] for name in RESOURCES}
        self.events: list[Event] = []
        self.crossing_seconds = 0.0
        self.crosses_in_kernel = functools.cache(lambda i: i.crosses_in_kernel)
        self.crosses_in_a_branch = functools.cache(lambda i: any(x.link_bytes for x in i.callees))
        self.is_for_device_alone = functools.cache(_is_for_device_alone)
        self.slowest = functools.cache(self._slowest_branch)
        self.stages: dict[Instruction, list[tuple[str, float]]] = {}

    def run(self, computation: Computation) -> None:
        ends: dict[Instruction | None, float] = {}
        for i in computation.instructions:
            if i.op in ("while", "call"):
                self._repeat(i.callees[0], i.turns if i.op == "while" else 1)
            elif i.op == "conditional":
                self.run(i.usual_branch() if self.crosses_in_a_branch(i) else self.slowest(i))
            elif i in ends:
                self.free[DEVICE] = max(self.free[DEVICE], ends[i])
            else:
                now = self.free[DEVICE]
                if i not in self.stages:
                    self.stages[i] = _stages(i, self.speeds)
                for resource, seconds in self.stages[i]:
                    now = self._use(resource, i.name, now, seconds)
                if self.crosses_in_kernel(i):
                    self._hold_device(i, until=now)
                if i.done:
                    ends[i.done] = now
                else:
                    self.free[DEVICE] = now

    def _slowest_branch(self, conditional: Instruction) -> Computation:
        def seconds(branch: Computation) -> float:
            clock = _Clock(self.speeds)
            clock.run(branch)
            return clock.free[DEVICE]

        return (min if conditional.is_rare else max)(conditional.callees, key=seconds)

    def _hold_device(self, kernel: Instruction, *, until: float) -> None:
        """A kernel takes the device's cores on any stream, so no other runs until it ends."""
        seconds = kernel.link_bytes / self.speeds.link_bytes
        self.crossing_seconds += seconds
        self._use(DEVICE, kernel.name, until - seconds, seconds)

    def _repeat(self, body: Computation, turns: int) -> None:
        """Nothing crosses from one turn to the next, so a long loop repeats its last turn."""
        if turns > _SHOWN_TURNS and self.is_for_device_alone(body):
            before = self.free[DEVICE]
            self.run(body)
            rest = (turns - 1) * (self.free[DEVICE] - before)
            self.free[DEVICE] = self._use(DEVICE, body.message.name, self.free[DEVICE], rest)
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

    def _use(self, resource: str, name: str, earliest: float, seconds: float) -> float:
        """Takes the first free time from `earliest`. A call's copy back leaves a gap before it."""
        taken = self.taken[resource]
        taken[:] = [span for span in taken if span[1] > self.free[DEVICE]]
        self.busy[resource] += seconds
        now, left = earliest, seconds
        for start, end in [*taken, (math.inf, math.inf)]:
            if (part := min(start - now, left)) > 0:
                bisect.insort(taken, (now, now + part))
                if len(self.events) < _MOST_EVENTS:
                    self.events.append(Event(resource, name, now, part))
                now, left = now + part, left - part
            if left <= 0:
                break
            now = max(now, end)
        self.free[resource] = max(self.free[resource], now)
        return now


def _is_for_device_alone(body: Computation) -> bool:
    work = (inner for i in body.instructions for inner in (i, *i.inside()))
    return not any(i.is_host_call or i.link_bytes for i in work)


def _stages(i: Instruction, speeds: Speeds) -> list[tuple[str, float]]:
    """The resources that an instruction needs, in turn, and for how long."""
    link = i.link_bytes
    if i.is_host_call:
        out = sum(
            x.nbytes for operand in i.operands for x in operand.results if x.dims and not x.on_host
        )
        # A result has a buffer of its own, which the CPU reads before it writes there.
        code = _host_code(i)
        computed = (_moved_bytes(code) + _reread_bytes(code) + link - out) / speeds.host_bytes
        found = [
            (OUT, out / speeds.link_bytes),
            (HOST, computed),
            (BACK, (link - out) / speeds.link_bytes),
        ]
    elif link:
        leaves = any(x.on_host for x in (i.done or i).results)
        found = [(OUT if leaves else BACK, link / speeds.link_bytes)]
    elif i.op in ("copy", "custom-call", "convolution", "dot", "fusion"):
        moved = _moved_bytes(i.callees[0]) if i.op == "fusion" else sum(x.nbytes for x in i.ports)
        if any(x.on_host for x in i.ports):
            return [(HOST, moved / speeds.host_bytes)]
        found = [(DEVICE, _flops(i) / speeds.flops if i.is_matmul else moved / speeds.device_bytes)]
    else:
        found = []
    return [(resource, seconds) for resource, seconds in found if seconds]


def _host_code(call: Instruction) -> Computation:
    code = call.callees[0]
    while code.root.op in ("call", "custom-call") and code.root.callees:
        code = code.root.callees[0]
    return code


def _moved_bytes(code: Computation) -> int:
    """What it reads and writes in one pass. Of an array that it only slices, the slices."""
    cuts = [i for i in code.instructions if i.op in (*_READS_A_PART, *_WRITES_A_PART)]
    skipped = {_unshaped(i.operands[0]) for i in cuts}
    skipped |= {i for i in cuts if i.op in _WRITES_A_PART}
    pieces = []
    for i in cuts:
        if _unshaped(i.operands[0]).op == "parameter":
            written = _WRITES_A_PART.get(i.op)
            pieces += [i.operands[at] for at in written] if written else [i]
    results = code.root.operands if code.root.op == "tuple" else [code.root]
    ports = [
        i
        for i in (*(i for i in code.instructions if i.op == "parameter"), *results)
        if _unshaped(i) not in skipped
    ]
    return sum(x.nbytes for i in (*pieces, *ports) for x in i.results if x.dims)


def _reread_bytes(code: Computation) -> int:
    """A second loop makes the device's results from the new slices, which it reads again."""
    results = code.root.operands if code.root.op == "tuple" else []
    written = {_unshaped(i.operands[1]) for i in results if i.op == "dynamic-update-slice"}
    seen, pending = set(), [i for i in results if i.op != "dynamic-update-slice"]
    while pending:
        if (i := pending.pop()) not in seen:
            seen.add(i)
            pending += [] if i in written else i.operands
    return sum(i.results[0].nbytes for i in seen & written)


def _unshaped(i: Instruction) -> Instruction:
    return _unshaped(i.operands[0]) if i.op in ("reshape", "bitcast") else i


def _attention_flops(call: Instruction) -> int:
    """Each of its matmuls pairs queries with keys, over the width of a key or of a value."""
    config = call.config["cudnn_fmha_backend_config"]
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    seen = min(int(config.get("sliding_window_length", 0)) or keys, keys)
    pairs = queries * seen
    if "CAUSAL" in config.get("mask_type", ""):  # The kernel skips what the mask hides.
        pairs -= min(queries, seen) ** 2 // 2
    key_width, value_width = (x.results[0].dims[-1] for x in call.operands[1:3])
    # The backward call computes the scores again, and two gradients for each forward matmul.
    over_keys, over_values = (3, 2) if "Backward" in call.target else (1, 1)
    return 2 * batch * heads * pairs * (over_keys * key_width + over_values * value_width)


def _flops(i: Instruction) -> int:
    if i.is_attention:
        return _attention_flops(i)
    if i.op == "fusion":
        return sum(_flops(x) for x in i.callees[0].instructions if x.is_matmul)
    if i.op == "dot":
        axes = i.message.dot_dimension_numbers.lhs_contracting_dimensions
    elif i.op == "convolution":
        axes = [i.message.convolution_dimension_numbers.input_feature_dimension]
    else:
        numbers = i.config.get("gemm_backend_config", {}).get("dot_dimension_numbers", {})
        axes = map(int, numbers.get("lhs_contracting_dimensions", ()))
    left = i.operands[0].results[0].dims
    return 2 * math.prod(i.results[0].dims) * math.prod(left[axis] for axis in axes)
