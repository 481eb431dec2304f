"""A step with some of its updates opened, so that their nodes can be divided and closed again."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from offload_opt._compat import DEVICE, HOST
from offload_opt._compiler.analysis import control_ports, weights
from offload_opt._compiler.ir.graph import Graph, Node, Value, free_values
from offload_opt._compiler.ir.update import Ports, Shard, Update
from offload_opt._compiler.passes import branches, rewrite


@dataclasses.dataclass
class FlatStep:
    """Types tell the memory here: a value that must be on the host has a host's type."""

    graph: Graph
    owner: dict[Node, Node] = dataclasses.field(default_factory=dict)
    """For the nodes of an update, its marker."""
    kept: set[Value] = dataclasses.field(default_factory=set)
    weights: set[Value] = dataclasses.field(default_factory=set)
    gradients: set[Value] = dataclasses.field(default_factory=set)
    models: dict[Value, Value] = dataclasses.field(default_factory=dict)
    """For the results of updates, the input that each is sharded like."""
    results: set[Value] = dataclasses.field(default_factory=set)
    """What the updates returned."""
    shards: dict[Value, Shard] = dataclasses.field(default_factory=dict)


def open_markers(
    graph: Graph, markers: Collection[Node], shards: Mapping[Value, Shard]
) -> FlatStep:
    flat, nodes, renamed = FlatStep(graph, shards=dict(shards)), [], dict[Value, Value]()
    for node in graph.nodes:
        inputs = [renamed.get(value, value) for value in node.inputs]
        if node in markers:
            inner, results = _open(node, inputs, flat)
            nodes += inner
            renamed.update(zip(node.outputs, results, strict=True))
        else:
            nodes.append(node if inputs == node.inputs else node.rewired(inputs))
    flat.graph = Graph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])
    return flat


def can_open(marker: Node) -> bool:
    """Whether its state is on the host already, and each result is a new array or an operand."""
    update = marker.update
    assert update is not None
    typed = [value.host_typed for value in marker.inputs]
    if not all(itertools.compress(typed, update.ports.inputs)):
        return False
    sides = dict(zip(update.graph.inputs, typed, strict=True))
    results = zip(update.graph.outputs, update.ports.outputs, strict=True)
    return all(sides.setdefault(value, on_host) == on_host for value, on_host in results)


def _open(
    marker: Node, operands: Sequence[Value], flat: FlatStep
) -> tuple[list[Node], list[Value]]:
    update = marker.update
    assert update is not None
    graph = rewrite.copy_cheap_nodes(rewrite.merge_equal_nodes(branches.hoist_reductions(update)))
    on_host = set(itertools.compress(graph.outputs, update.ports.outputs))
    for node, ports in control_ports.find(graph, update.ports).items():
        on_host.update(itertools.compress(node.outputs, ports.outputs))
    outer = dict(zip(graph.inputs, operands, strict=True))
    nodes = []
    for node in graph.nodes:
        outer.update(
            (v, Value(v.aval.update(memory_space=HOST if v in on_host else DEVICE)))
            for v in node.outputs
        )
        nodes.append(
            node.rewired([outer.get(v, v) for v in node.inputs], [outer[v] for v in node.outputs])
        )
        flat.shards.update(control_ports.shards_passed_on(nodes[-1], flat.shards))
    results = [outer.get(value, value) for value in graph.outputs]
    flat.owner.update(dict.fromkeys(nodes, marker))
    flat.results.update(results)
    flat.kept.update(outer[value] for value in update.kept if value in outer)
    flat.gradients.update(outer[value] for value in update.gradients if value in outer)
    flat.weights.update(outer[v] for v in weights.reached(graph, update.weights, {}) if v in outer)
    for at, model in update.sharded_like.items():
        # After an earlier update, the step's own argument is the one whose sharding is fixed.
        flat.models[results[at]] = flat.models.get(outer[model], outer[model])
    return nodes, results


def keep_models_defined(
    flat: FlatStep, nodes: Sequence[Node], moved: Mapping[Value, Value]
) -> None:
    """Gives each result of `nodes` a model that still exists by then, or none.

    A model that is no argument of the step may have been `moved` into a loop, or dropped.
    """
    defined, models = set(flat.graph.inputs), {}
    for node in nodes:
        for result in node.outputs:
            model = flat.models.get(result)
            if model is not None and moved.get(model, model) in defined:
                models[result] = moved.get(model, model)
        defined.update(node.outputs)
    flat.models = models


def runs(flat: FlatStep, nodes: Sequence[Node]) -> Iterator[tuple[Node | None, list[Node]]]:
    """`nodes` in stretches that came from one marker, or from none."""
    return ((marker, list(run)) for marker, run in itertools.groupby(nodes, flat.owner.get))


def close_markers(
    flat: FlatStep, nodes: Sequence[Node], wanted: Collection[Value], *, overlapped: bool = False
) -> list[Node]:
    """`nodes`, with those of updates inside markers again. `wanted` is what is read later."""
    closed, wanted = [], set(wanted)
    for marker, run in reversed(list(runs(flat, nodes))):
        if marker is None:
            closed += reversed(run)
        elif any(node.eqn.effects or not wanted.isdisjoint(node.outputs) for node in run):
            closed.append(_close(flat, marker, run, wanted, overlapped))
            wanted.update(closed[-1].inputs)
        wanted.update(value for node in run for value in node.inputs)
    return closed[::-1]


def _close(
    flat: FlatStep, marker: Node, nodes: list[Node], wanted: set[Value], overlapped: bool
) -> Node:
    assert marker.update is not None
    results = [value for node in nodes for value in node.outputs if value in wanted]
    models = {value: flat.models[value] for value in results if value in flat.models}
    operands = list(dict.fromkeys([*free_values(nodes), *models.values()]))
    made = [value for node in nodes for value in node.outputs]
    inner = {value: Value(value.aval.update(memory_space=DEVICE)) for value in operands + made}

    def within(values: Collection[Value]) -> frozenset[Value]:
        return frozenset(inner[value] for value in operands if value in values)

    graph = Graph(
        [inner[value] for value in operands],
        [
            n.rewired([inner.get(v, v) for v in n.inputs], [inner[v] for v in n.outputs])
            for n in nodes
        ],
        [inner[value] for value in results],
    )
    update = Update(
        graph,
        Ports([v.host_typed for v in operands], [v.host_typed for v in results]),
        marker.update.strategy,
        kept=within(flat.kept),
        weights=within(flat.weights),
        gradients=within(flat.gradients),
        replaces={inner[new]: inner[old] for new, old in models.items() if new.host_typed},
        sharded_like={at: inner[models[v]] for at, v in enumerate(results) if v in models},
        shards={inner[value]: flat.shards[value] for value in operands if value in flat.shards},
        overlapped=overlapped,
    )
    return dataclasses.replace(marker, inputs=operands, outputs=results, update=update)
