"""Divides `init` into programs that each send only a few weights to the host.

A GPU pins room for the operands of all a program's host calls when the program starts, and never
gives it back. One program that made every master weight would pin a second copy of the model.
"""

import collections
from collections.abc import Sequence

import jax

from offload_opt._compiler.ir.graph import Graph, Value, ancestors
from offload_opt._compiler.tracing import replay
from offload_opt._flat import Flat, PyTree
from offload_opt._optimizer.staging import Traced
from offload_opt._state import capacity, known

SMALLEST_PART = 2**26
"""Bytes of weights. Smaller parts would cost more compiles and save little."""


def divide(init: Traced, params: Flat, on_host: Sequence[bool]) -> list[list[int]]:
    """The positions of the state's arrays, by program.

    Each gets the state of weights that add up to the largest one, or to `SMALLEST_PART`. State
    that is made from several weights goes with the largest of them, and may send the others too.
    """
    made_from = _made_from(init, params, on_host)
    if not made_from or init.jaxpr.effects:
        return [list(range(len(on_host)))]
    # The largest comes first, so that the others can reuse its room.
    weights = sorted(made_from, key=lambda weight: weight.nbytes, reverse=True)
    limit = max(weights[0].nbytes, SMALLEST_PART)
    parts: list[list[int]] = [[]]
    sent = 0
    for weight in weights:
        if sent + weight.nbytes > limit:
            parts.append([])
            sent = 0
        parts[-1] += made_from[weight]
        sent += weight.nbytes
    parts[-1] += set(range(len(on_host))).difference(*parts)
    return list(map(sorted, parts))


def staged_bytes(init: Traced, params: Flat, on_host: Sequence[bool]) -> int:
    """What one device sends of the largest weight that host state is made from."""
    made_from = _made_from(init, params, on_host)
    pairs = zip(init.inputs[0].arrays, params.arrays, strict=True)
    sent = (
        jax.ShapeDtypeStruct(value.shape, value.aval.dtype, sharding=known.sharding_of(x))
        for value, x in pairs
        if value in made_from
    )
    return max(map(capacity.shard_bytes, sent), default=0)


def only(init: Traced, params: Flat, positions: Sequence[int]) -> Traced:
    """The part of `init` that makes these arrays of the state, as a list."""
    outputs = [init.graph.outputs[at] for at in positions]
    graph = Graph(init.graph.inputs, ancestors(init.graph.nodes, outputs), outputs)

    def part(tree: PyTree) -> tuple[PyTree]:
        pairs = zip(init.inputs[0].arrays, Flat.of(tree, ()).arrays, strict=True)
        operands = [*init.constants, *(x for value, x in pairs if value in init.read)]
        return (list(replay.run_graph(graph, operands, host=False)),)

    return Traced.of(part, params)


def _made_from(init: Traced, params: Flat, on_host: Sequence[bool]) -> dict[Value, list[int]]:
    """The positions of host state, by the largest weight on the device that each is made from."""
    pairs = zip(init.inputs[0].arrays, params.arrays, strict=True)
    source = {value: value for value, x in pairs if not known.is_on_host(x)}
    for node in init.graph.nodes:
        if found := [source[value] for value in node.inputs if value in source]:
            source |= dict.fromkeys(node.outputs, max(found, key=lambda weight: weight.nbytes))
    positions = collections.defaultdict(list)
    for at, value in enumerate(init.graph.outputs):
        if on_host[at] and value in source:
            positions[source[value]].append(at)
    return positions
