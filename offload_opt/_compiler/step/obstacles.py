"""Says where a step loses the savings that it asked for, and what to change."""

import collections
import warnings
from collections.abc import Collection, Iterator, Sequence

from offload_opt import _lines
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.program import Obstacle
from offload_opt._compiler.step.reader import fetched_from
from offload_opt._compiler.tracing import control_flow
from offload_opt._units import format_bytes, printable

STORE_STACKED = "Stack the layers once, before training, and keep them so."
SCAN_THE_STACK = (
    "If this loop indexes a stack, as in w[i], pass the stack to lax.scan as its xs. If it runs "
    'micro-batches, make each a step of its own, with optax.MultiSteps and gradients="host".'
)
_WORTH_SAYING = 1 / 4
"""Of all host weights. A layer's own weights may well be read whole by a loop inside it."""

_warned: dict = {}
"""The `warnings` module notes here which lines have had their warning."""


def whole_weights(graph: Graph, stored: Collection[Value]) -> Iterator[Obstacle]:
    """The stacks of host weights that a loop still takes whole, from a copy on the device."""
    made_by: dict[Value, Node] = {}
    """For copies of host weights, the first node that did more than to view them."""
    found, weights = dict[Value, Obstacle](), set[Value]()
    for node in graph.nodes:
        copies = [value for value in node.inputs if value in made_by]
        for value in node.outputs:
            if source := fetched_from(node, value, stored):
                made_by[value] = node
                weights.add(source)
        if node.name in ("scan", "while"):
            stacks = (value for value in copies if len(value.shape) > 2)
            found.update((value, _why_whole(value, made_by[value], node)) for value in stacks)
        elif copies and all(value in made_by or not value.shape for value in node.inputs):
            is_first_work = made_by[copies[0]].name == "device_put" and not rules.is_view(node)
            made_by.update(
                dict.fromkeys(node.outputs, node if is_first_work else made_by[copies[0]])
            )
    total = sum(value.nbytes for value in weights)
    if sum(value.nbytes for value in found) >= _WORTH_SAYING * total:
        yield from found.values()


def _why_whole(stack: Value, maker: Node, loop: Node) -> Obstacle:
    if maker.name in ("concatenate", "stack"):
        node, reason, remedy = maker, "the layers are stacked inside the step", STORE_STACKED
    elif maker.name != "device_put":
        node, reason = maker, f"{maker.name} works on all the layers at once"
        remedy = "Do that inside the scan, on one layer."
    elif any(loop.inputs[at] is stack for at in control_flow.sliced_positions(loop)):
        node, reason, remedy = loop, "their layer axis is sharded", "Shard another axis."
    else:
        node, reason = loop, "each turn of this loop can read all of them"
        remedy = "Pass the stack to lax.scan as its xs, or call to_device inside this loop's body."
    return Obstacle(stack, node, reason, remedy, kind="host weights", is_unwanted=True)


def describe(obstacles: Sequence[Obstacle]) -> dict[str, _lines.Line | None]:
    """A sentence or two for each cause, and its line."""
    sizes: collections.Counter[tuple] = collections.Counter()
    for x in obstacles:
        nodes = filter(None, (x.node, x.marker))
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
