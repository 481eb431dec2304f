"""The compiler's face for functions of pytrees."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence

import jax
from jax.extend.core import Jaxpr

from offload_opt import _backends, _compat
from offload_opt._compat import Array
from offload_opt._compiler.analysis import weights
from offload_opt._compiler.ir.graph import Graph, Value
from offload_opt._compiler.ir.update import Ports, Strategy, Update
from offload_opt._compiler.step import marker
from offload_opt._compiler.tracing import replay, trace
from offload_opt._flat import Flat, PyTree
from offload_opt._optimizer import callbacks

_inside_update = jax.make_user_context(False)  # JAX keys its traces on it, so none goes stale.


def is_nested() -> bool:
    """Whether the caller is itself being traced as an update. The outer one then covers it."""
    return _inside_update.value


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced function. `inputs` and `outputs` are its pytrees, holding the graph's values.

    An input that the function does not read is not among the graph's.
    """

    jaxpr: Jaxpr
    constants: list[Array]
    """What the function closed over. They are the graph's first inputs."""
    graph: Graph
    inputs: list[Flat]
    outputs: list[Flat]

    @classmethod
    def of(
        cls, fn: Callable[..., Sequence[PyTree]], *args: Flat, keep: Container[int] = ()
    ) -> Traced:
        """Traces `fn`, which takes one pytree for each of `args` and returns a tuple of them.

        The arguments at the positions in `keep` count as read.
        """
        shapes: list[Flat] = []

        def flat_fn(*arrays: Array) -> list[Array]:
            results = [Flat.of(r) for r in fn(*(flat.tree() for flat in _deal(args, arrays)))]
            shapes.extend(flat.holding([None] * len(flat.arrays)) for flat in results)
            return [x for flat in results for x in flat.arrays]

        with _inside_update(True):
            closed = trace.device_jaxpr(flat_fn, [x for flat in args for x in flat.arrays])
        if callbacks.any_ordered(closed.effects):
            chained = callbacks.chain_ordered(trace.graph_of(closed))
            closed = trace.device_jaxpr(
                lambda *xs: replay.run_graph(chained, xs, host=False), closed.in_avals
            )
        owners = [at for at, flat in enumerate(args) for _ in flat.arrays]
        kept = {index for index, at in enumerate(owners) if at in keep}
        jaxpr, constants, used = _compat.without_constants(closed, kept)
        graph = trace.graph_of(jaxpr)
        read = iter(graph.inputs[len(constants) :])
        inputs = [
            next(read) if flag else Value(_compat.type_of(t))
            for flag, t in zip(used, closed.in_avals, strict=True)
        ]
        return cls(jaxpr, constants, graph, _deal(args, inputs), _deal(shapes, graph.outputs))

    @functools.cached_property
    def read(self) -> set[Value]:
        return set(self.graph.inputs)

    def types(self, output: int) -> Flat:
        """One of the results, holding types."""
        return self.outputs[output].holding(value.aval for value in self.outputs[output].arrays)

    def update(
        self,
        host_inputs: Mapping[int, Sequence[bool]],
        host_outputs: Mapping[int, Sequence[bool]],
        strategy: Strategy,
        sharded_like: Mapping[int, int],
    ) -> Update:
        """The mappings go by position of the pytree. The first two flag its host leaves.

        The last names the argument whose leaves each result replaces, by path.
        """
        state = set[Value]()
        for at, flags in host_inputs.items():
            state.update(itertools.compress(self.inputs[at].arrays, flags))
        ends_on_host, like, replaces = list[bool](), {}, {}
        for at, results in enumerate(self.outputs):
            old = dict(self.inputs[sharded_like[at]].items()) if at in sharded_like else {}
            for index, (path, value) in enumerate(results.items(), len(ends_on_host)):
                if old.get(path) in self.read:
                    like[index] = old[path]
                    if at in host_outputs:
                        replaces[value] = old[path]
            ends_on_host += host_outputs.get(at, [False] * len(results.arrays))
        ports = Ports([value in state for value in self.graph.inputs], ends_on_host)
        return Update(self.graph, ports, strategy, replaces=replaces, sharded_like=like)

    def run(self, update: Update, args: Sequence[Flat], more: Sequence[Array] = ()) -> list[Flat]:
        """Stages a marker for `update`. One with another graph may take `more` operands."""
        jaxpr = self.jaxpr if update.graph is self.graph else None
        return _deal(self.outputs, marker.bind(update, jaxpr, [*self.operands(args), *more]))

    def operands(self, args: Sequence[Flat]) -> list[Array]:
        """What the graph takes for these arguments: its constants, and the arrays that it reads."""
        operands = list(self.constants)
        for values, given in zip(self.inputs, args, strict=True):
            pairs = zip(values.arrays, given.arrays, strict=True)
            operands += [x for value, x in pairs if value in self.read]
        return operands


def weights_in(update: Traced, init: Traced | None) -> set[Value]:
    """The inputs of `update(grads, state, params)` that are parameters, or state made from them."""
    state, seeds = dict(update.inputs[1].items()), list(update.inputs[2].arrays)
    if init:
        copies = weights.reached(init.graph, init.inputs[0].arrays, {})
        seeds += (
            state[p] for p, value in init.outputs[0].items() if p in state and value in copies
        )
    position = {value: index for index, value in enumerate(update.graph.inputs)}
    new_state = enumerate(update.outputs[1].paths, len(update.outputs[0].paths))
    carried = {o: position[state[p]] for o, p in new_state if p in state}
    return update.read & weights.reached(update.graph, seeds, carried)


def _deal(shapes: Sequence[Flat], items: Sequence[object]) -> list[Flat]:
    rest = iter(items)
    return [flat.holding(itertools.islice(rest, len(flat.arrays))) for flat in shapes]


class Staged:
    """Calls a function of `Flat`s under the caller's `jit`, or else under one of its own."""

    def __init__(self, fn: Callable[..., list[Flat]]) -> None:
        self._fn, self._jitted = fn, None

    def __call__(self, *args: Flat, cache: bool = True) -> list[Flat]:
        if _compat.is_staging():
            return self._fn(*args)
        if cache and _is_hashable([flat.others for flat in args]):
            self._jitted = self._jitted or _backends.host_jit(self._fn)
            return self._jitted(*args)

        def once(arrays: list[list[Array]]) -> list[Flat]:
            return self._fn(*(flat.holding(xs) for flat, xs in zip(args, arrays, strict=True)))

        return _backends.host_jit(once)([flat.arrays for flat in args])


def _is_hashable(items: Sequence[object]) -> bool:
    try:
        hash(tuple(items))
    except TypeError:
        return False
    return True
