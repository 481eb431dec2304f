"""How values are sharded, where their types hide it: on Auto axes.

Only the step's arguments are known at first. `known_shards` follows them through a graph, and
`state_of_same_leaf` finds the state that any other array has to be sharded like.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._compat import Type
from offload_opt._compiler.ir import Node, Shard, Value
from offload_opt._compiler.tracing import control_flow


def known_shards(nodes: Iterable[Node], given: Mapping[Value, Shard]) -> dict[Value, Shard]:
    """`given`, and the results of `nodes` that are sure to be sharded like one of those."""
    known = dict(given)
    for node in nodes:
        for result, operand in _sharded_alike(node).items():
            if operand in known and result.shape == operand.shape:
                known[result] = known[operand]
    return known


def _sharded_alike(node: Node) -> Mapping[Value, Value]:
    if node.update is None:
        return control_flow.passed_on(node)
    operands = node.operands()
    return {node.outputs[at]: operands[like] for at, like in node.update.sharded_like.items()}


def state_of_same_leaf(
    nodes: Sequence[Node], state: Sequence[Value], values: Sequence[Value]
) -> dict[Value, Value]:
    """For those of `values` that meet some `state` element by element, that state.

    Shapes alone would not do, since two leaves of one shape may be sharded differently.
    """
    leaves = DisjointSet([*values, *state])
    for one, other in _meeting(nodes):
        if one.shape and one.shape == other.shape:
            leaves.add(one)
            leaves.add(other)
            leaves.merge(one, other)
    state_of_leaf = {leaves[value]: value for value in state}
    return {v: state_of_leaf[leaves[v]] for v in values if leaves[v] in state_of_leaf}


def _meeting(nodes: Sequence[Node]) -> Iterator[tuple[Value, Value]]:
    """Pairs of values whose elements meet, if their shapes agree."""
    for node in nodes:
        if not node.bodies:
            yield from itertools.product(node.inputs, node.outputs)
        for body, operands in control_flow.bodies_with_operands(node):
            yield from zip(body.inputs, operands, strict=True)
            yield from _meeting(body.nodes)
            yield from zip(body.outputs, node.outputs, strict=False)


def visible_devices(aval: Type) -> int:
    """How many ways a type says that its array could be sharded."""
    mesh = aval.sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
