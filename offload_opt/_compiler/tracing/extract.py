"""Makes an update out of a part of a larger graph. What is known of each value goes with it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from offload_opt._compat import DEVICE, Array, Type
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.update import Facts, Ports, Slab, Strategy, Turn, Update
from offload_opt._compiler.tracing import trace


def of_graph(
    graph: Graph, operands: Sequence[Value], ports: Ports, strategy: Strategy, facts: Facts
) -> Update:
    """`graph` as an update. Its inputs stand for `operands`, of which `facts` are known."""
    update = Update(graph, ports, strategy)
    inherited = facts.carried_over(zip(graph.inputs, operands, strict=True))
    return dataclasses.replace(update, facts=inherited | Facts(on_host=set(update.state)))


def of_nodes(
    nodes: Sequence[Node],
    operands: Sequence[Value],
    results: Sequence[Value],
    like: Mapping[Value, Value],
    strategy: Strategy,
    facts: Facts,
) -> Update:
    """For nodes whose types tell the memory. `like` has the operand that some results replace."""
    inner = {value: without_memory(value) for value in operands}
    copies = []
    for node in nodes:
        inner.update((value, without_memory(value)) for value in node.outputs)
        copies.append(node.renamed(inner))
    graph = Graph([inner[value] for value in operands], copies, [inner[value] for value in results])
    ports = Ports([value.host_typed for value in operands], [value.host_typed for value in results])
    replaces, sharded_like = {}, {}
    for position, result in enumerate(results):
        if result in like:
            sharded_like[position] = inner[like[result]]
            if result.host_typed:
                replaces[inner[result]] = inner[like[result]]
    update = of_graph(graph, operands, ports, strategy, facts)
    return dataclasses.replace(update, replaces=replaces, sharded_like=sharded_like)


def without_memory(value: Value) -> Value:
    """A new value for an update's graph, which is typed as if nothing were offloaded."""
    return Value(value.aval.update(memory_space=DEVICE))


@dataclasses.dataclass(frozen=True)
class Operand:
    """What one turn of a loop reads of `value`."""

    value: Value
    type: Type
    slab: Slab | None = None
    """Set if the update takes the whole array, and cuts it by itself."""
    on_host: bool = False


def of_turn(
    fn: Callable[..., Sequence[Array]],
    operands: Sequence[Operand],
    results_on_host: Sequence[bool],
    writes: Mapping[int, int],
    strategy: Strategy,
    facts: Facts,
    *,
    has_room: bool = False,
) -> Update:
    """`fn(index, *operands)` as one turn. `writes` maps results to the operands they replace."""
    index_type = jax.ShapeDtypeStruct((), jnp.int32)
    graph = trace.trace(fn, [index_type, *(operand.type for operand in operands)])
    index, *inputs = graph.inputs
    slabs = {value: x.slab for value, x in zip(inputs, operands, strict=True) if x.slab}
    replaced = {result: inputs[operand] for result, operand in writes.items()}
    turn = Turn(index, slabs, replaced, has_room)
    ports = Ports([False, *(operand.on_host for operand in operands)], results_on_host)
    outer = [index, *(operand.value for operand in operands)]
    update = of_graph(graph, outer, ports, strategy, Facts(weights=facts.weights))
    return dataclasses.replace(update, turn=turn, overlapped=True)
