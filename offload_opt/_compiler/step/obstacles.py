"""Says where a step loses the savings that it asked for, and what to change."""

import collections
import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn

from offload_opt import _lines
from offload_opt._compiler.analysis import copies, rules
from offload_opt._compiler.ir import Graph, Node, Update, Value
from offload_opt._compiler.ir.graph import derived, read_by
from offload_opt._compiler.ir.program import Obstacle
from offload_opt._compiler.ir.update import Limits
from offload_opt._compiler.step import leaf_fetch
from offload_opt._compiler.tracing import control_flow, link, trace
from offload_opt._units import format_bytes, printable

STACKED_IN_THE_STEP = (
    "the layers are stacked inside the step",
    "Stack the layers once, before training, and keep them so.",
)
_MICRO_BATCHES = (
    "If it runs micro-batches, move them inside the layer with offload_opt.chunked, or make each a "
    'step of its own, with optax.MultiSteps and gradients="host".'
)
SCAN_THE_STACK = (
    "If this loop indexes a stack, as in w[i], pass the stack to lax.scan as its xs. "
    + _MICRO_BATCHES
)
_TAKEN_APART = "the stack is taken apart by hand", "Pass the whole stack to one lax.scan as its xs."
_CHECKPOINT_A_LAYER = "Put jax.checkpoint around the layer, inside the scan."
_INSIDE_THE_UPDATE = (
    "Elementwise work on the new weights, and its sum or maximum, need no copy if every array in "
    "it is sharded like them. Do other work inside the optimizer, or with offload_opt.on_host."
)
_ONE_OPTIMIZER = (
    "Give the optimizer the weights as they are stored, and make an average of them its last link."
)
_WORTH_SAYING = 1 / 4
"""Of all host weights. A layer's own weights may well be read whole by a loop inside it."""
_SLICES = ("dynamic_slice", "slice", "split", "unstack")
_LOOPS = ("scan", "while")

_warned: dict = {}
"""The `warnings` module notes here which lines have had their warning."""


def whole_weights(before: Graph, after: Graph, stored: Collection[Value]) -> list[Obstacle]:
    """The stacks of host weights of which the device still gets a whole copy, `after` rewrites."""
    reads = list(_reads_of_copies(before, stored))
    weights = {origin for _, _, origin in reads}
    loops = {origin: node for node, _, origin in reversed(reads) if node.name in _LOOPS}
    least = _WORTH_SAYING * sum(value.nbytes for value in weights)
    stacks, found = _stacks(before, stored, least), dict[Value, Obstacle]()
    for node, copy, origin in _reads_of_copies(after, stored):
        if origin in stacks and origin not in found and not node.update:
            obstacle = _why_whole(origin, copy, node)
            if node.name in _LOOPS and node not in before.nodes:  # Our copy has no user's line.
                obstacle = dataclasses.replace(obstacle, node=loops.get(origin, node))
            found[origin] = obstacle
    for obstacle in _saved_casts(before, stored):
        found[obstacle.array] = obstacle
    return list(found.values()) if sum(value.nbytes for value in found) >= least else []


def whole_copies(before: Graph, after: Graph, named: Sequence[Obstacle]) -> Iterator[Obstacle]:
    """Any other stack that comes from the host whole: new weights, their average, or state."""
    scans = filter(control_flow.is_long_scan, before.nodes)
    scanned = [x.inputs[at] for x in scans for at in control_flow.sliced_positions(x)]
    updated = read_by(node for node in before.nodes if node.update)
    # The layers may be stored along another axis than the one that a scan reads them by.
    shapes = {_unordered(v) for v in scanned if len(v.shape) > 2} & set(map(_unordered, updated))
    seen = {obstacle.array for obstacle in named}
    for copy, original in copies.originals(after).items():
        if _unordered(original) not in shapes or original in seen:
            continue
        seen.add(original)
        maker = after.makers[copy]
        reader = next(iter(after.readers[copy]), maker)
        if reader.name in _LOOPS:
            continue  # `whole_weights` judges what the model reads.
        reason, remedy = "the step works on a copy of the stack", _INSIDE_THE_UPDATE
        if reader.update:
            reason, remedy = "an optimizer is given a copy of the stack", _ONE_OPTIMIZER
        elif copy in after.outputs:
            reason, remedy = "the step returns a copy of the stack", "Return it in host memory."
        is_large = original.nbytes > Limits().smallest_piece
        yield Obstacle(original, maker, reason, remedy, kind="host arrays", is_unwanted=is_large)


def _unordered(value: Value) -> tuple[int, ...]:
    return tuple(sorted(value.shape))


def _reads_of_copies(
    graph: Graph, stored: Collection[Value]
) -> Iterator[tuple[Node, Value, Value]]:
    """Each node that does more than view a copy of a stored array, the copy, and that array."""
    origin = copies.with_views(graph, stored)
    for node in graph.nodes:
        if not rules.is_view(node):
            yield from ((node, value, origin[value]) for value in node.inputs if value in origin)


def _stacks(graph: Graph, stored: Collection[Value], least: float) -> set[Value]:
    """The weights that the model takes apart, or that make up what a loop takes apart."""
    behind: dict[Value, set[Value]] = collections.defaultdict(set)
    """For an array that is made from weights alone, those weights."""
    found, in_model = set[Value](), leaf_fetch.in_the_model(graph)
    for node in graph.nodes:
        read = [value for value in node.inputs if value in behind]
        layered = set().union(*(behind[value] for value in read if len(value.shape) > 2))
        if _is_or_holds_a_loop(node.eqn):
            found |= layered if sum(value.nbytes for value in layered) >= least else set()
        elif node.name in _SLICES and not in_model.isdisjoint(node.outputs):
            found |= layered
        elif read and node.outputs and all(v in behind or not v.shape for v in node.inputs):
            behind[node.outputs[0]] = set().union(*map(behind.__getitem__, read))
        behind.update((v, {source}) for v, source in copies.fetched_by(node, stored).items())
    return found


def _is_or_holds_a_loop(eqn: JaxprEqn) -> bool:
    nested = [eqn, *trace.equations_in(eqn.params)]
    return any(x.primitive.name in _LOOPS and x.params.get("length") != 1 for x in nested)


def _saved_casts(graph: Graph, stored: Collection[Value]) -> Iterator[Obstacle]:
    """A scan that is not rematerialized stacks what it makes of each layer, such as a cast."""
    for scan, copy, origin in _reads_of_copies(graph, stored):
        if scan.name != "scan" or not scan.bodies or len(copy.shape) < 3:
            continue
        (body,), at = scan.bodies, scan.inputs.index(copy)
        alike = derived(list(filter(rules.is_view, body.nodes)), [body.inputs[at]])
        for result, inner in zip(scan.outputs, body.outputs, strict=True):
            is_kept = not all(map(link.is_parking, graph.readers[result]))
            if at in control_flow.sliced_positions(scan) and inner in alike and is_kept:
                reason = "a copy of each layer is saved for the backward pass"
                yield _of_weights(origin, scan, reason, _CHECKPOINT_A_LAYER)


def _why_whole(stack: Value, copy: Value, node: Node) -> Obstacle:
    is_scanned = any(node.inputs[at] is copy for at in control_flow.sliced_positions(node))
    if node.name in ("concatenate", "stack"):
        reason, remedy = STACKED_IN_THE_STEP
    elif node.name in _SLICES:
        reason, remedy = _TAKEN_APART
    elif is_scanned and node.inputs.count(copy) == 1:
        reason, remedy = "their layer axis is sharded", "Shard another axis."
    elif node.name in _LOOPS:
        reason = "each turn of this loop can read all of them"
        remedy = "If it runs layers, pass the stack to lax.scan as its xs, and in no other way. "
        remedy += _MICRO_BATCHES
    elif _is_or_holds_a_loop(node.eqn):
        reason, remedy = _hidden_by(node)
    else:
        reason = f"{node.name} works on all the layers at once"
        remedy = "Do that inside the scan, on one layer, or inside the optimizer."
    return _of_weights(stack, node, reason, remedy)


def _of_weights(stack: Value, node: Node, reason: str, remedy: str) -> Obstacle:
    return Obstacle(stack, node, reason, remedy, kind="host weights", is_unwanted=True)


def _hidden_by(call: Node) -> tuple[str, str]:
    if call.name in ("remat2", "checkpoint"):
        return "jax.checkpoint is around the whole scan", _CHECKPOINT_A_LAYER
    return f"the scan is inside a {call.name}", "Move the scan out of it."


def whole_gradients(graph: Graph) -> Iterator[Obstacle]:
    """Stacked gradients that do not go straight from a scan to an update. `sink` has the rest."""
    for node in graph.nodes:
        for gradient, update in _gradients_read(node):
            source = _source(gradient, graph.makers) if len(gradient.shape) > 2 else None
            if source is None:
                continue
            if source.name == "scan" and not node.update:
                culprit, reason = node, f"the update is inside a {node.name}"
                remedy = "To skip a step, use optax.apply_if_finite inside the optimizer."
            elif source.name in ("pad", "concatenate", "stack", "dynamic_update_slice"):
                culprit, (reason, remedy) = source, _TAKEN_APART
            elif not source.bodies and _is_or_holds_a_loop(source.eqn):
                culprit, (reason, remedy) = source, _hidden_by(source)
            else:
                continue
            is_unwanted = update.strategy.parks(gradient)
            yield Obstacle(gradient, culprit, reason, remedy, is_unwanted=is_unwanted)


def _gradients_read(node: Node) -> Iterator[tuple[Value, Update]]:
    """Its operands that an update takes as gradients: its own, or one in a branch of it."""
    if node.update:
        yield from ((value, node.update) for value in node.gradients())
    elif node.name == "cond":
        for body, operands in control_flow.bodies_with_operands(node):
            outer = dict(zip(body.inputs, operands, strict=True))
            inner = (pair for x in body.nodes for pair in _gradients_read(x))
            yield from ((outer[value], update) for value, update in inner if value in outer)


def _source(value: Value, maker: Mapping[Value, Node]) -> Node | None:
    """What makes it, behind views and sums."""
    while (node := maker.get(value)) and (rules.is_view(node) or rules.is_elementwise(node)):
        value = max(node.inputs, key=lambda operand: operand.size)
    return node


def describe(obstacles: Sequence[Obstacle]) -> dict[str, _lines.Line | None]:
    """A sentence or two for each cause, and its line."""
    sizes: collections.Counter[tuple] = collections.Counter()
    for x in obstacles:
        nodes = filter(None, (x.node, x.node.owner))  # A traceback may end inside the update.
        line = _lines.users_line(node.source or node.eqn.source_info for node in nodes)
        sizes[x.kind, x.parked, line, x.reason, x.remedy] += x.array.nbytes
    found = {}
    for (kind, parked, line, reason, remedy), size in sizes.items():
        where = "in host memory" if parked else "on the device"
        cause = f"because of {line or 'an unknown line'}, where {reason}"
        text = f"{format_bytes(size)} of {kind} exist whole {where}, {cause}."
        found[printable(text if parked else f"{text} {remedy}".strip())] = line
    return found


def warn(obstacles: Sequence[Obstacle]) -> None:
    """Of what is on the device although the user asked for the host."""
    for text, line in describe([x for x in obstacles if x.is_unwanted and not x.parked]).items():
        file, number = (line.file, line.number) if line else ("<step>", 0)
        warnings.warn_explicit(text, UserWarning, file, number, registry=_warned)
