"""Moves the per-layer part of an update into a later scan that reads its new weights.

An update that needs every gradient, as clipping does, has no backward pass left to hide behind. In
a step that applies the last gradients before it makes new ones, the forward pass can hide it.

    n = norm g                          n = norm g
    w1 m1* = update g n m* w      ->    y w1 m1* = for each layer i:
    y = scan(forward) x w1                  w[i + 1], m*[i + 1] = update g n m* w
                                            x = forward x w[i]
"""

import itertools
from collections.abc import Iterable, Mapping

from offload_opt._backends import hints
from offload_opt._compiler.analysis import rules, sharding, slicing
from offload_opt._compiler.analysis.slicing import Cut, Read
from offload_opt._compiler.ir import Facts, Graph, Node, Slab, Value
from offload_opt._compiler.ir.graph import ancestors, derived, made_by, makers, read_by
from offload_opt._compiler.step import flat_step, sink
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.step.layer_loop import parks_of
from offload_opt._compiler.step.layers import Layers
from offload_opt._compiler.step.reader import Reader


def update_ahead(graph: Graph, facts: Facts) -> tuple[Graph, Facts]:
    """Also adds to `facts` those of the new weights, which the rest of the step reads."""
    for body in sink.scanned_bodies(graph):
        scan = sink.scan_with(body, graph)
        earlier = set(ancestors(graph.nodes, scan.inputs if scan else ()))
        markers = [x for x in _first_updates(graph) if x in earlier and sink.can_divide(x)]
        if not markers:
            continue
        flat = flat_step.open_markers(graph, markers, facts.shards)
        scan, known = sink.scan_with(body, flat.graph), facts | flat.facts_of_results()
        assert scan is not None
        cuts = _cuts(flat, scan, known)
        if any(value.host_typed for node in cuts for value in node.values):
            reader = Reader(flat.graph, scan, known, set(made_by(cuts)).intersection(flat.results))
            sunk = {*_only_in_the_loop(cuts), *parks_of(flat.graph, scan).values()}
            graph, facts = sink.with_loop(flat, Layers(cuts, sunk), reader, facts)

    # Weights that a first update leaves on the host are read like those that arrive there.
    markers = _first_updates(graph)
    on_host = {value for value in made_by(markers) if value.host_typed}
    return graph, facts | Facts(sharding.known_shards(markers, facts.shards), on_host)


def _first_updates(graph: Graph) -> list[Node]:
    """The markers that wait for no matmul or loop of this step. The others have a backward pass."""
    work = (node for node in graph.nodes if node.name in ("dot_general", "scan", "while"))
    late = derived(graph.nodes, made_by(work))
    return [marker for marker in graph.markers if late.isdisjoint(marker.inputs)]


def _slabs_to_make(flat: FlatStep, scan: Node, facts: Facts) -> list[Slab]:
    """The parts of new weights that each turn could update: first of all, the scan's own layers."""
    wanted = Reader(flat.graph, scan, facts, flat.results).ahead.values()
    slabs = [slab for slab in wanted if slab.whole in flat.results]
    if not slabs:
        return []
    # A turn can also hide some rows of a matrix that is first read after the scan, such as a head.
    read_later = set(read_by(node for node in flat.graph.nodes if not node.owner))
    read_later.difference_update(made_by(ancestors(flat.graph.nodes, scan.inputs)))
    for value in read_later.intersection(flat.results):
        rows = value.shape[0] if len(value.shape) == 2 else 0
        if (
            rows > scan.turns
            and rows % scan.turns == 0
            and (slab := facts.slab(value, 0, scan.turns))
        ):
            slabs.append(slab)
    return [
        x for x in slabs if x.whole in facts.shards or not hints.has_hidden_sharding(x.whole.aval)
    ]


def _cuts(flat: FlatStep, scan: Node, facts: Facts) -> dict[Node, Cut]:
    """The nodes that make layers of new weights, and the state that goes with them."""
    wanted = [(slab.whole, slab.axis) for slab in _slabs_to_make(flat, scan, facts)]
    movable = [node for node in flat.graph.nodes if node.owner]
    while True:
        cuts = _cut_around(wanted, movable, scan.turns)
        axes = {node.outputs[0]: cut.output for node, cut in cuts.items()}
        # What the loop takes whole must be finished before it, such as a norm of the updates.
        needed = Reader(flat.graph, scan, facts, axes.keys() & flat.results).inputs
        for value, axis in itertools.chain(wanted, *(cut.reads(x) for x, cut in cuts.items())):
            if axis is None or axes.get(value) != axis:
                needed.append(value)
        early = _only_in_the_loop(cuts).intersection(ancestors(flat.graph.nodes, needed))
        if not early:
            return cuts
        movable = [node for node in movable if node not in early]


def _only_in_the_loop(cuts: Mapping[Node, Cut]) -> set[Node]:
    """A fill or a cast of an operand can also stay outside, for any other reader."""
    made, found = set[Value](), set[Node]()
    for node in cuts:
        is_cheap = rules.is_cheap(node) or rules.is_view(node) or node.name == "iota"
        if not (is_cheap and made.isdisjoint(node.inputs) and not node.outputs[0].host_typed):
            made.update(node.outputs)
            found.add(node)
    return found


def _cut_around(wanted: Iterable[Read], nodes: list[Node], count: int) -> dict[Node, Cut]:
    """In order, those of `nodes` that make the `wanted` layers, or that follow from those."""
    maker, cuts = makers(nodes), dict[Node, Cut]()

    def add_makers(reads: Iterable[Read]) -> None:
        pending = list(reads)
        while pending:
            value, axis = pending.pop()
            node = maker.get(value)
            if axis is None or node is None or node in cuts or node.eqn.effects:
                continue
            cut = slicing.from_result(node, axis)
            if cut and cut.divides(node, count):
                cuts[node] = cut
                pending += cut.reads(node)

    def in_order() -> dict[Node, Cut]:
        return {node: cuts[node] for node in nodes if node in cuts}

    add_makers(wanted)
    axes = {node.outputs[0]: cuts[node].output for node in _only_in_the_loop(in_order())}
    for node in nodes:
        if node not in cuts and (cut := _following(node, axes)) and cut.divides(node, count):
            cuts[node], axes[node.outputs[0]] = cut, cut.output
            add_makers(cut.reads(node))
    return in_order()


def _following(node: Node, axes: Mapping[Value, int | None]) -> Cut | None:
    """How `node` is cut, if it reads a layer of what the loop makes and no total of it."""
    made = [(at, axes[value]) for at, value in enumerate(node.inputs) if value in axes]
    if not made or any(axis is None for _, axis in made):
        return None
    cut = slicing.from_operand(node, *made[0])  # pyright: ignore[reportArgumentType]
    return cut if cut and all(cut.inputs[at] == axis for at, axis in made) else None
