"""The compiler's face for functions of pytrees."""

from __future__ import annotations

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from offload_opt import _compat, _observer
from offload_opt._compiler import callbacks, emit, readiness, schedule, trace
from offload_opt._compiler.graph import Graph, Value
from offload_opt._compiler.place import Ports
from offload_opt._compiler.strategy import Strategy
from offload_opt._flat import Flat

_tracing = contextvars.ContextVar("tracing", default=False)


def is_nested() -> bool:
    """Whether the caller is itself being traced for splitting. The outer split then covers it."""
    return _tracing.get()


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function. `inputs` and `outputs` are its pytrees, holding the graph's values."""

    graph: Graph
    inputs: list[Flat]
    outputs: list[Flat]

    @classmethod
    def of(cls, fn: Callable[..., Sequence[Any]], *args: Flat) -> Traced:
        """Traces `fn`, which takes one pytree for each of `args` and returns a tuple of them."""
        shapes: list[Flat] = []

        def flat_fn(*arrays: Any) -> list[Any]:
            results = [Flat.of(r) for r in fn(*(flat.tree() for flat in _deal(args, arrays)))]
            shapes.extend(flat.holding([None] * len(flat.arrays)) for flat in results)
            return [x for flat in results for x in flat.arrays]

        token = _tracing.set(True)
        try:
            graph = trace.trace(flat_fn, [x for flat in args for x in flat.arrays])
        finally:
            _tracing.reset(token)
        graph = callbacks.chain_ordered(graph)
        return cls(graph, _deal(args, graph.inputs), _deal(shapes, graph.outputs))

    def types(self, output: int) -> Flat:
        """One of the results, holding types."""
        return self.outputs[output].holding(value.aval for value in self.outputs[output].arrays)

    def run(
        self,
        args: Sequence[Flat],
        host_inputs: Mapping[int, Sequence[bool]],
        host_outputs: Mapping[int, Sequence[bool]],
        strategy: Strategy,
        sequels: Mapping[Value, Callable[[Any], Any]] | None = None,
    ) -> list[Flat]:
        """Stages the split function. The mappings flag host leaves, by position of the pytree."""
        arrays = [x for flat in args for x in flat.arrays]
        ports = Ports(_flags(self.inputs, host_inputs), _flags(self.outputs, host_outputs))
        if _compat.is_batching():
            # A batched predicate turns control flow into a select, which host arrays cannot take.
            strategy = dataclasses.replace(strategy, control_flow="device")
        ready = readiness.of(arrays)
        program = schedule.schedule(self.graph, ports, strategy, [r.depth for r in ready])
        pairs = zip(self.graph.inputs, ready, strict=True)
        precursors = {value: r.precursor for value, r in pairs if r.precursor is not None}
        _observer.current().programs.append(program)
        replaced = {}
        for position in host_inputs.keys() & host_outputs.keys():
            old = dict(args[position].items())
            replaced |= {v: old[path] for path, v in self.outputs[position].items() if path in old}
        shard_shapes = {
            value: sharding.shard_shape(value.shape)
            for value, x in zip(self.graph.inputs, arrays, strict=True)
            if (sharding := _observer.sharding_of(x)) is not None
        }
        around = emit.Surroundings(precursors, sequels or {}, replaced, shard_shapes)
        return _deal(self.outputs, emit.emit(program, arrays, around))


def _deal(shapes: Sequence[Flat], items: Sequence[Any]) -> list[Flat]:
    rest = iter(items)
    return [flat.holding(itertools.islice(rest, len(flat.arrays))) for flat in shapes]


def _flags(flats: Sequence[Flat], chosen: Mapping[int, Sequence[bool]]) -> list[bool]:
    lists = (chosen.get(index, [False] * len(flat.arrays)) for index, flat in enumerate(flats))
    return [flag for flags in lists for flag in flags]


class Staged:
    """Calls a function of `Flat`s under the caller's `jit`, or else under one of its own."""

    def __init__(self, fn: Callable[..., list[Flat]]) -> None:
        self._fn, self._jitted = fn, None

    def __call__(self, *args: Flat, cache: bool = True) -> list[Flat]:
        if _compat.is_staging():
            return self._fn(*args)
        if cache and _is_hashable([flat.others for flat in args]):
            self._jitted = self._jitted or jax.jit(self._fn)
            return self._jitted(*args)

        def once(arrays: list[list[Any]]) -> list[Flat]:
            return self._fn(*(flat.holding(xs) for flat, xs in zip(args, arrays, strict=True)))

        return jax.jit(once)([flat.arrays for flat in args])


def _is_hashable(items: Sequence[Any]) -> bool:
    try:
        hash(tuple(items))
    except TypeError:
        return False
    return True
