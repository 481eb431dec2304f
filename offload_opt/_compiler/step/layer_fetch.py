"""Has each remaining scan move its own layers across the link, and do its own casts and views.

w = device_put w*                 y h* = for each layer i:
y h = scan(layer) x w       ->        fetch w*[i + 1]
h* = park h                           h*[i] = park x
                                      x = layer x w[i]

A scan inside a decoding loop does the same, once the `device_put` has moved into that loop.
"""

import functools
from collections.abc import Container, Sequence

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, Array
from offload_opt._compiler.analysis import copies, rules
from offload_opt._compiler.ir import Facts, Graph, Node, Value
from offload_opt._compiler.step.layer_loop import LayerLoop, parks_of
from offload_opt._compiler.step.layer_work import LayerWork
from offload_opt._compiler.step.reader import Reader
from offload_opt._compiler.tracing import control_flow, replay, trace


def into_scans(graph: Graph, facts: Facts) -> Graph:
    step = trace.Rewriter(graph)
    for node in graph.nodes:
        reader = Reader(graph, node, facts) if control_flow.is_long_scan(node) else None
        if reader and (reader.saves_a_copy or parks_of(graph, node)):
            loop = LayerLoop(LayerWork.nothing(graph, reader))
            step.replace(loop.outputs, loop, loop.inputs)
        elif step.names.keys().isdisjoint(node.outputs):  # Or a loop has done this parking.
            step.keep(node)
    return step.graph().without_dead_code()


def into_loops(graph: Graph, facts: Facts) -> Graph:
    """Gives a loop the host's own stack, if each of its turns runs forwards through the layers."""
    step, originals = trace.Rewriter(graph), copies.originals(graph)
    for node in graph.nodes:
        operands, fetched = list(node.inputs), set[int]()
        for at, value in enumerate(node.inputs):
            if originals.get(value) in facts.on_host and _scans_each_turn(node, at):
                operands[at] = originals[value]
                fetched.add(at)
        if fetched:
            step.replace(node.outputs, functools.partial(_fetching_inside, node, fetched), operands)
        else:
            step.keep(node)
    return step.graph().without_dead_code()


def _scans_each_turn(loop: Node, at: int) -> bool:
    """Whether that operand is the same in every turn, and is read only a layer at a time."""
    if not loop.bodies or at >= control_flow.carry_positions(loop).start:
        return False
    bodies = zip(loop.bodies, control_flow.operand_positions(loop), strict=True)
    return all(_is_scanned(body, body.inputs[own.index(at)]) for body, own in bodies if at in own)


def _is_scanned(graph: Graph, stack: Value) -> bool:
    def reads_layers(node: Node, at: int) -> bool:
        if rules.is_view(node):
            return _is_scanned(graph, node.outputs[0])
        if control_flow.is_long_scan(node) and at in control_flow.sliced_positions(node):
            # With a backward pass it is a loop of micro-batches, which has a cheaper remedy.
            return not node.eqn.params["reverse"]
        return _scans_each_turn(node, at)

    nodes = graph.readers[stack]
    reads = [(node, at) for node in nodes for at, x in enumerate(node.inputs) if x is stack]
    return bool(reads) and stack not in graph.outputs and all(reads_layers(*x) for x in reads)


def _fetching_inside(loop: Node, fetched: Container[int], *operands: Array) -> list[Array]:
    def turn(body: Graph, positions: Sequence[int], given: Sequence[Array]) -> list[Array]:
        pairs = zip(positions, given, strict=True)
        on_device = [hints.move(x, DEVICE) if at in fetched else x for at, x in pairs]
        return replay.run_graph(body, on_device)

    pairs = zip(loop.bodies, control_flow.operand_positions(loop), strict=True)
    with replay.context(loop):
        return control_flow.run(loop, [functools.partial(turn, *x) for x in pairs], operands)
