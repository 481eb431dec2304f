"""Finds the device copies that a step makes of arrays in host memory."""

from collections.abc import Container

from offload_opt._compat import DEVICE
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._compiler.ir.graph import read_by


def fetched_by(node: Node, stored: Container[Value]) -> dict[Value, Value]:
    """For each result of `node` that is a device copy of a `stored` array, that array."""
    if node.name != "device_put":
        return {}
    found = {}
    for source, copy in zip(node.inputs, node.outputs, strict=True):
        if source not in stored or copy.host_typed:
            continue
        fetched = source.aval.update(memory_space=DEVICE)
        if max(x.sharding.mesh.size for x in (fetched, copy.aval)) <= 1:
            # A stack that a loop has filled need not name the mesh of a single device.
            fetched = fetched.update(sharding=copy.aval.sharding)
        if fetched == copy.aval:
            found[copy] = source
    return found


def originals(graph: Graph) -> dict[Value, Value]:
    """The same for all of `graph`, and any array in host memory."""
    stored = {value for value in read_by(graph.nodes) if value.shape and value.host_typed}
    found = {}
    for node in graph.nodes:
        found |= fetched_by(node, stored)
    return found


def with_views(graph: Graph, stored: Container[Value]) -> dict[Value, Value]:
    """For each device copy of a `stored` array, and each cast or view of one, that array."""
    found = {}
    for node in graph.nodes:
        found |= fetched_by(node, stored)
        if rules.is_view(node) and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    return found
