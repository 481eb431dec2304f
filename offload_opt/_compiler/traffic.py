"""Counts what a program moves over the link and what it computes on each side."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

from offload_opt._compiler import control_flow
from offload_opt._compiler.graph import Node, Value
from offload_opt._compiler.program import Control, Pieces, Program, Region, Step, Store


@dataclasses.dataclass
class Traffic:
    """Bytes for one call, over all shards, without scalars.

    A `cond` counts as its dearest branch, and a `while` as one turn.
    """

    to_host: int = 0
    to_device: int = 0
    host_memory: int = 0
    """Read and written by host code."""
    streamed: int = 0
    """The part of `to_device` that is state."""
    host_calls: int = 0
    streamed_pieces: int = 0
    """Leaves that go through the device because they are too large for one host call."""
    host_work: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    device_work: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def link(self) -> int:
        return self.to_host + self.to_device

    def add(self, other: Traffic, times: int = 1) -> None:
        for field in dataclasses.fields(self):
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            setattr(self, field.name, mine + (theirs * times if isinstance(mine, int) else theirs))


def count(program: Program, platform: str) -> Traffic:
    """The traffic of `program` when it is compiled for `platform`."""
    tally = _Tally(platform)
    tally.define(program.graph.inputs, program.ports.inputs)
    for step in program.steps():
        tally.step(step)
    tally.need(program.graph.outputs, program.ports.outputs)
    return tally.traffic


def total(programs: Iterable[Program], platform: str) -> Traffic:
    traffic = Traffic()
    for program in programs:
        traffic.add(count(program, platform))
    return traffic


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values if value.shape)


class _Tally:
    def __init__(self, platform: str) -> None:
        self.platform, self.traffic = platform, Traffic()
        self.host: set[Value] = set()
        self.fetched: set[Value] = set()

    def define(self, values: Iterable[Value], on_host: Iterable[bool]) -> None:
        self.host.update(value for value, flag in zip(values, on_host, strict=True) if flag)

    def need(self, values: Iterable[Value], on_host: Iterable[bool]) -> None:
        for value, flag in zip(values, on_host, strict=True):
            if flag and value not in self.host:
                self.traffic.to_host += _bytes([value])
                self.host.add(value)
                self.fetched.add(value)
            elif not flag and value in self.host and value not in self.fetched:
                self.traffic.to_device += _bytes([value])
                self.traffic.streamed += _bytes([value])
                self.fetched.add(value)

    def step(self, step: Step) -> None:
        match step:
            case Node():
                self.need(step.inputs, [False] * len(step.inputs))
                self.traffic.device_work[step.name] += 1
            case Store():
                self.need([step.value], [True])
            case Region():
                self.region(step)
            case Control():
                self.need(step.node.inputs, step.ports.inputs)
                bodies = [count(body, self.platform) for body in step.bodies]
                if step.node.name == "cond":
                    pick = min if control_flow.is_rare(step.node) else max
                    bodies = [pick(bodies, key=lambda body: (body.link, body.host_memory))]
                for body in bodies:
                    self.traffic.add(body, step.node.eqn.params.get("length", 1))
                self.traffic.device_work[step.node.name] += 1
                self.define(step.node.outputs, step.ports.outputs)
            case Pieces():
                self.need(step.inputs, step.ports.inputs)
                hosted = step.steps if self.platform == "tpu" else None
                self.traffic.streamed_pieces += step.steps is not None and hosted is None
                for part in hosted or step.nodes:
                    self.step(part)
                self.need(step.buffers, step.ports.outputs)

    def region(self, region: Region) -> None:
        sent = [value for value in region.inputs if value.shape and value not in self.host]
        out = sum(map(region.link_bytes, sent))
        back = sum(region.link_bytes(value) for value in region.to_device if value.shape)
        state = _bytes(v for v in region.inputs if v in self.host) + _bytes(region.to_host)
        work = collections.Counter(node.name for node in region.nodes)
        self.traffic.add(Traffic(out, back, out + back + state, host_calls=1, host_work=work))
        self.host.update(region.to_host)
        self.fetched.update(region.to_device)
