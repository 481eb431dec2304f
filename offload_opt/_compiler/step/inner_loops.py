"""Runs a layer's loop over pieces as a few shorter loops, between which transfers can start.

start fetching                start fetching
for 16 pieces: work     ->    for 8 pieces: work
update                        update, and start sending
send, and wait                for 8 pieces: work
"""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from offload_opt._compat import Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.ir import Graph, Node
from offload_opt._compiler.tracing import control_flow, loops, replay


def run(body: Graph, args: Sequence[Array], parts: int) -> list[Array]:
    """As `replay.run_graph`, with its scans cut so that there are about `parts` of them."""
    scans = list(filter(_can_be_cut, body.nodes))
    known = dict(zip(body.inputs, args, strict=True))
    for node in body.nodes:
        if node in scans and len(scans) < parts:
            operands = replay.read_all(known, node.inputs)
            with replay.context(node):
                results = _in_parts(node, operands, math.ceil(parts / len(scans)))
            known.update(zip(node.outputs, results, strict=True))
        else:
            replay.run([node], known)
    return replay.read_all(known, body.outputs)


def _can_be_cut(node: Node) -> bool:
    if not control_flow.is_long_scan(node) or node.eqn.params["unroll"] != 1:
        return False
    return not any(value.host_typed for value in node.values)


def _in_parts(scan: Node, operands: list[Array], parts: int) -> list[Array]:
    (constants, carry, sliced), length = control_flow.split(scan, operands), scan.turns

    def take_turn(turn: Array, state: tuple[list[Array], list[Array]]) -> tuple:
        index = length - 1 - turn if scan.eqn.params["reverse"] else turn
        slices = [lax.squeeze(slicing.read(x, index, 0, length), [0]) for x in sliced]
        carry, results = replay.run_turn(scan, [*constants, *state[0], *slices])
        carry, pairs = list(map(jnp.asarray, carry)), zip(state[1], results, strict=True)
        return carry, [slicing.write(x, jnp.asarray(new)[None], index, 0) for x, new in pairs]

    state = carry, [slicing.blank(x.aval, lax.empty) for x in control_flow.stacked_results(scan)]
    ends = sorted({length * part // parts for part in range(parts + 1)})
    for start, stop in itertools.pairwise(ends):
        state = loops.repeat(stop - start, lambda n, x, at=start: take_turn(n + at, x), state)
    return [*state[0], *state[1]]
