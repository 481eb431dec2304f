"""Has what the forward pass saves for the backward pass wait in host memory.

                                   h = tanh x
    h = tanh x                     h* = park h
    y = dot h w              ->    y = dot h w
    ...                            ...
    dw = dot h dy                  h1 = fetch h*, once the backward pass is near
                                   dw = dot h1 dy

A scan's stacks are only marked here. The loops that replace it move them a layer at a time.
"""

import collections
from collections.abc import Sequence

import jax.numpy as jnp

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, HOST, Array
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._compiler.ir.graph import derived, made_by, read_by, renamed
from offload_opt._compiler.step import leaf_fetch
from offload_opt._compiler.tracing import control_flow, link, trace

_WORTH_SENDING = 1 / 64
"""Of the largest. A smaller array, such as a norm's statistics, is not worth a transfer."""
_MOVES = ("concatenate", "device_put", "iota", "slice", "split", "squeeze", "stack", "unstack")


def is_backward(node: Node) -> bool:
    """JAX names the scope of all that it has transposed."""
    return "transpose(" in str((node.source or node.eqn.source_info).name_stack)


def saves_inside(node: Node) -> bool:
    """Whether a body of it has both passes, as a loop of micro-batches does.

    A loop that counts as backward work, like that of `chunked_sum`, reads at once what it saves.
    """
    inside = (x for body in node.bodies for x in body.walk())
    return not is_backward(node) and any(map(is_backward, inside))


def to_host(graph: Graph) -> tuple[Graph, set[Value]]:
    """Also returns the stacks in host memory, of which a scan can now fetch each layer."""
    saved = _saved(graph)
    stacks = _passed_between_scans(graph, saved)
    turns = {v: v.shape[0] if v in stacks else 1 for v in saved}
    least = _WORTH_SENDING * max((v.nbytes / turns[v] for v in saved), default=0)
    saved = [value for value in saved if value.nbytes / turns[value] >= least]

    others = [value for value in saved if value not in stacks]
    room = leaf_fetch.room_for(others) if others else 0
    others = _without_the_first(others, room)
    graph, parked = _parked(graph, [v for v in saved if v in stacks], others, room)
    if others:
        waiting = {parked[value] for value in others}
        graph = leaf_fetch.near_readers(graph, waiting, begins=_last_forward_result(graph))
    return graph, {parked[value] for value in saved if value in stacks}


def _saved(graph: Graph) -> list[Value]:
    """The activations that the backward pass reads, in the order in which it first does."""
    forward = [node for node in graph.nodes if not is_backward(node)]
    # An argument that was only cast or fetched, or updated, is a weight.
    work = (x for x in forward if not (_only_restates(x) or x.update))
    made = derived(forward, made_by(work))
    read = read_by(filter(is_backward, graph.nodes))
    kept = set(graph.outputs)
    return [v for v in dict.fromkeys(read) if v in made and v not in kept and _can_be_sent(v)]


def _only_restates(node: Node) -> bool:
    return node.name in _MOVES or rules.is_view(node) or node.name in rules.ELEMENTWISE


def _can_be_sent(value: Value) -> bool:
    is_array = bool(value.shape) and value.size > 0 and not value.host_typed
    return is_array and (jnp.issubdtype(value.aval.dtype, jnp.number) or value.aval.dtype == bool)


def _passed_between_scans(graph: Graph, saved: Sequence[Value]) -> set[Value]:
    """Those that one scan stacks, and that the backward pass reads only a layer at a time."""

    def slices(node: Node, value: Value) -> bool:
        places = [at for at, operand in enumerate(node.inputs) if operand is value]
        sliced = control_flow.sliced_positions(node)
        return control_flow.is_long_scan(node) and all(at in sliced for at in places)

    found = set()
    for value in saved:
        is_stacked = graph.makers[value].name == "scan" and graph.makers[value].bodies
        if is_stacked and all(slices(x, value) for x in graph.readers[value] if is_backward(x)):
            found.add(value)
    return found


def _without_the_first(values: Sequence[Value], room: int) -> list[Value]:
    """What the backward pass reads first would have to come back at once, and so it stays."""
    rest, held = collections.deque(values), 0
    while rest and held + rest[0].nbytes <= room:
        held += rest.popleft().nbytes
    return list(rest)


def _parked(
    graph: Graph, stacks: Sequence[Value], others: Sequence[Value], room: int
) -> tuple[Graph, dict[Value, Value]]:
    """The graph whose backward pass reads copies from the host, and each value's place there."""
    nodes, parked, copies = list[Node](), dict[Value, Value](), dict[Value, Value]()
    leaving = collections.deque[Value]()
    """Those of `others` that the forward pass has not yet waited for."""
    paced: dict[Value, Value] = {}
    sent = {*stacks, *others}
    for node in graph.nodes:
        nodes.append(node.rewired(renamed(node.inputs, copies if is_backward(node) else paced)))
        for value in filter(sent.__contains__, node.outputs):
            parked[value], copies[value] = trace.splice(_there_and_back, [value], nodes)
            if value in stacks:
                continue
            # Left to itself, the device would run ahead of the link, and hold all that is to go.
            overdue = []
            while sum(x.nbytes for x in leaving) >= room:
                overdue.append(parked[leaving.popleft()])
            if overdue:
                (paced[value],) = trace.splice(_after, [value, *overdue], nodes)
            leaving.append(value)
    return graph.with_nodes(nodes), parked


def _there_and_back(x: Array) -> list[Array]:
    parked = link.park(x, HOST)
    return [parked, hints.move(parked, DEVICE)]


def _after(x: Array, *earlier: Array) -> list[Array]:
    return hints.after([x], earlier)


def _last_forward_result(graph: Graph) -> Value | None:
    """An array that exists at about the time when the backward pass begins."""
    found = None
    for node in graph.nodes:
        if is_backward(node) and node.name in ("dot_general", "scan", "remat2", "checkpoint"):
            return found
        is_work = node.name in ("dot_general", "conv_general_dilated", "scan")
        if is_work and not node.outputs[0].host_typed:
            found = node.outputs[0]
    return found
