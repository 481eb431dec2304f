"""A step with some of its updates opened, so that their nodes can be divided and closed again.

g = grad ...                      g = grad ...
p1 m1* = update g m* p    <->     m1* = add m* g       # each knows the marker that it came from
                                  p1 = sub p m1*
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from offload_opt._compat import DEVICE, HOST
from offload_opt._compiler.analysis import control_ports, rules, sharding, weights
from offload_opt._compiler.ir import Facts, Graph, Node, Shard, Value
from offload_opt._compiler.ir.graph import ancestors, free_values, made_by, read_by, renamed
from offload_opt._compiler.passes import branches, rewrite
from offload_opt._compiler.step import unroll
from offload_opt._compiler.tracing import extract, trace


@dataclasses.dataclass(frozen=True)
class FlatStep:
    """Types tell the memory here: a value that must be on the host has a host's type."""

    graph: Graph
    facts: Facts
    like: Mapping[Value, Value]
    """For the results of updates, the array that each replaces and is sharded like."""
    results: Collection[Value]
    """What the updates returned."""

    def facts_of_results(self) -> Facts:
        """They are stored and sharded like the arrays that they replace."""
        on_host = {value for value in self.results if value.host_typed}
        return Facts(self.facts.shards).carried_over(self.like.items()) | Facts(on_host=on_host)


def runs(nodes: Iterable[Node]) -> list[tuple[Node | None, list[Node]]]:
    """`nodes` in stretches that came from one marker, or from none."""
    return [(marker, list(run)) for marker, run in itertools.groupby(nodes, lambda x: x.owner)]


def can_open(marker: Node) -> bool:
    """Whether its state is on the host already, and each result is a new array or an operand."""
    update = marker.as_update()
    typed = [value.host_typed for value in marker.inputs]
    if not all(itertools.compress(typed, update.ports.inputs)):
        return False
    sides = dict(zip(update.graph.inputs, typed, strict=True))
    results = zip(update.graph.outputs, update.ports.outputs, strict=True)
    return all(sides.setdefault(value, on_host) == on_host for value, on_host in results)


def open_markers(
    graph: Graph, markers: Collection[Node], shards: Mapping[Value, Shard]
) -> FlatStep:
    step, facts = trace.Rewriter(graph), Facts()
    like, results = dict[Value, Value](), set[Value]()
    for node in graph.nodes:
        if node not in markers:
            step.keep(node)
            continue
        marker = node.renamed(step.names)
        inlined, found = _inlined(marker)
        step.nodes += [dataclasses.replace(x, owner=marker) for x in inlined.nodes]
        step.names.update(zip(node.outputs, inlined.outputs, strict=True))
        facts |= found
        results.update(inlined.outputs)
        operands = marker.operands()
        for position, inner in marker.as_update().sharded_like.items():
            # After an earlier update, the step's own argument is the one whose sharding is fixed.
            like[inlined.outputs[position]] = like.get(operands[inner], operands[inner])
    facts |= Facts(shards=sharding.known_shards((x for x in step.nodes if x.owner), shards))
    return FlatStep(step.graph(), facts, like, results)


def _inlined(marker: Node) -> tuple[Graph, Facts]:
    """The marker's graph on the step's own values, and what it knows of them."""
    update = marker.as_update()
    graph = unroll.unroll(branches.hoist_reductions(update))
    graph = rewrite.copy_cheap_nodes(rewrite.merge_equal_nodes(graph))
    on_host = set(itertools.compress(graph.outputs, update.ports.outputs))
    on_host |= control_ports.host_results(control_ports.find(graph, update.ports))
    outer = marker.operands()
    for value in made_by(graph.nodes):
        outer[value] = Value(value.aval.update(memory_space=HOST if value in on_host else DEVICE))
    nodes = [node.renamed(outer) for node in graph.nodes]
    inlined = Graph(marker.inputs, nodes, renamed(graph.outputs, outer))
    facts = update.facts | Facts(weights=weights.reached(graph, update.facts.weights, {}))
    return inlined, facts.carried_over((new, old) for old, new in outer.items())


def close_markers(flat: FlatStep, overlapped: Collection[Node]) -> Graph:
    """The step with the nodes of updates inside markers again.

    The last transfers of those that hold `overlapped` nodes run beside whatever comes next.
    """
    graph, like = flat.graph, _still_defined(flat)
    closed, wanted, ramps = list[Node](), set(graph.outputs), _ramps(flat)
    for marker, run in reversed(runs(graph.nodes)):
        results = [value for value in made_by(run) if value in wanted]
        if marker is None:
            closed += reversed(run)
            wanted.update(read_by(run))
        elif results or any(node.eqn.effects for node in run):
            nodes = _with_own_ramps(run, ramps)
            strategy = marker.as_update().strategy
            update, operands = extract.of_nodes(nodes, results, like, strategy, flat.facts)
            update = dataclasses.replace(update, overlapped=run[0] in overlapped)
            closed.append(dataclasses.replace(marker.rewired(operands, results), update=update))
            wanted.update(operands)
    return graph.with_nodes(closed[::-1])


def _ramps(flat: FlatStep) -> list[Node]:
    """The updates' arrays that are made from positions alone, such as a hash of each index."""
    nodes, made = list[Node](), set[Value]()
    for node in flat.graph.nodes:
        is_simple = node.name == "iota" or rules.is_array_elementwise(node)
        has_no_data = all(value.literal or value in made for value in node.inputs)
        if node.owner and is_simple and has_no_data and not node.outputs[0].host_typed:
            nodes.append(node)
            made.update(node.outputs)
    return nodes


def _with_own_ramps(run: list[Node], ramps: Sequence[Node]) -> list[Node]:
    """A ramp that one marker made for another would be stored whole."""
    copies: dict[Value, Value] = {}
    own = [node.copied(copies) for node in ancestors(ramps, free_values(run))]
    return own + [node.rewired(renamed(node.inputs, copies)) for node in run]


def _still_defined(flat: FlatStep) -> dict[Value, Value]:
    """`flat.like`, without the arrays that a rewrite has dropped or put later."""
    defined, like = set(flat.graph.inputs), {}
    for node in flat.graph.nodes:
        like.update((v, flat.like[v]) for v in node.outputs if flat.like.get(v) in defined)
        defined.update(node.outputs)
    return like
