"""Stages a program into the caller's trace."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from offload_opt._compat import DEVICE, HOST
from offload_opt._compiler import control_flow, hints, host_call, piece_loop, replay
from offload_opt._compiler.graph import Node, Value
from offload_opt._compiler.program import Control, Group, Pieces, Program, Region, Step, Store


Sequels = Mapping[Value, Callable[[Any], Any]]


def emit(program: Program, args: Sequence[Any], sequels: Sequels | None = None) -> list[Any]:
    """The program's results, each in the memory that its ports name.

    `sequels` holds what the caller will do with some results. Later transfers wait for that too,
    and XLA merges the two computations, so each result is used and freed before the next comes.
    """
    emitter = _Emitter(sequels or {})
    graph, ports = program.graph, program.ports
    emitter.define(graph.inputs, args, ports.inputs)
    for group in program.groups:
        emitter.run_group(group)
    emitter.earlier = []
    return [
        emitter.read(value, on_host)
        for value, on_host in zip(graph.outputs, ports.outputs, strict=True)
    ]


class _Emitter:
    """The arrays staged so far, on each side of the link."""

    def __init__(self, sequels: Sequels) -> None:
        self.sequels = sequels
        self.host: dict[Value, Any] = {}
        self.device: dict[Value, Any] = {}
        self.finished: list[list[Any]] = []
        self.earlier: list[Any] = []
        """What the current group's transfers wait for."""

    def define(self, values: Sequence[Value], xs: Sequence[Any], on_host: Sequence[bool]) -> None:
        # State that is typed as device memory still counts as the host's: a region takes it
        # from wherever it really is.
        for value, x, flag in zip(values, xs, on_host, strict=True):
            if x is not None:  # An input that nothing reads may be left out.
                (self.host if flag or host_call.is_on_host(x) else self.device)[value] = x

    def read(self, value: Value, on_host: bool) -> Any:
        if value not in self.host and value not in self.device:
            self.device[value] = jnp.asarray(value.constant)
        if on_host:
            self.host[value] = host_call.move(self.nearest_host(value), HOST)
            return self.host[value]
        if value not in self.device:
            (x,) = hints.after([self.host[value]], self.earlier)
            self.device[value] = jax.device_put(x, DEVICE)
        return self.device[value]

    def nearest_host(self, value: Value) -> Any:
        return self.host[value] if value in self.host else self.read(value, False)

    def run_group(self, group: Group) -> None:
        self.earlier = self.finished[-group.window :][0] if len(self.finished) >= group.window else []
        for step in group.steps:
            self.run_step(step)
        if group.results:
            sides = (self.device, self.host)
            made = [side[v] for v in group.results for side in sides if v in side and v not in self.sequels]
            made += [self.sequels[v](self.read(v, False)) for v in group.results if v in self.sequels]
            self.finished.append(made)

    def run_step(self, step: Step) -> None:
        match step:
            case Node():
                operands = [v.constant if v.literal else self.read(v, False) for v in step.inputs]
                results = replay.run_node(step, operands, host=False)
                self.define(step.outputs, results, [False] * len(results))
            case Store():
                self.read(step.value, True)
            case Region():
                self.run_region(step)
            case Control():
                operands = list(map(self.read, step.node.inputs, step.ports.inputs))
                bodies = [functools.partial(emit, body) for body in step.bodies]
                results = control_flow.run(step.node, bodies, operands)
                self.define(step.node.outputs, results, step.ports.outputs)
            case Pieces():
                operands = list(map(self.read, step.inputs, step.ports.inputs))
                with jax.named_scope("offload_pieces"):
                    results = piece_loop.run(step, self.wait(operands))
                self.define(list(step.buffers), results, step.ports.outputs)

    def wait(self, operands: list[Any]) -> list[Any]:
        """Holds back whatever reads all `operands`, by the cheapest one to pass a barrier."""
        if not operands or not self.earlier:
            return operands
        at = min(range(len(operands)), key=lambda i: (host_call.is_on_host(operands[i]), not jnp.ndim(operands[i]), i))
        return [*operands[:at], *hints.after([operands[at]], self.earlier), *operands[at + 1 :]]

    def run_region(self, region: Region) -> None:
        stored = {value: self.host[value] for value in region.inputs if value in self.host}
        anchors = {value.shape: x for value, x in stored.items()}

        def operand(value: Value) -> Any:
            if value in stored:
                return stored[value]
            x = host_call.outbound(region, value, self.read(value, False))
            # Any resharding must happen out here: host code cannot run a collective.
            return hints.shard_like(x, anchors[value.shape]) if value.shape in anchors else x

        operands = self.wait([operand(value) for value in region.inputs])
        to_host, to_device = host_call.call(
            region, lambda *args: host_call.compute(region, args), operands
        )
        self.host.update(zip(region.to_host, to_host, strict=True))
        for value, x in zip(region.to_device, to_device, strict=True):
            self.device[value] = host_call.restore_type(x, value)
        pairs = {
            new: old
            for new, old in region.buffers.items()
            if old is not None and host_call.is_on_host(self.host[old])
        }
        news, olds = [self.host[v] for v in pairs], [self.host[v] for v in pairs.values()]
        self.host.update(zip(pairs, hints.overwrite(news, olds), strict=True))
