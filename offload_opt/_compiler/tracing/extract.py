"""Makes an update out of a part of a larger graph. What is known of each value goes with it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from offload_opt._compat import DEVICE, Array, Type
from offload_opt._compiler.ir import Facts, Graph, Node, Ports, Slab, Strategy, Update, Value
from offload_opt._compiler.ir.graph import free_values, made_by, renamed
from offload_opt._compiler.ir.update import Turn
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
    results: Sequence[Value],
    like: Mapping[Value, Value],
    strategy: Strategy,
    facts: Facts,
) -> tuple[Update, list[Value]]:
    """An update and its operands, from nodes whose types tell the memory.

    `like` has the array that some results replace. It becomes an operand, unless `nodes` make it.
    """
    made = set(made_by(nodes))
    like = {v: like[v] for v in results if v in like and like[v] not in made}
    operands = list(dict.fromkeys([*free_values(nodes), *like.values()]))
    inner = {value: without_memory(value) for value in (*operands, *made)}
    graph = Graph(
        renamed(operands, inner), [x.renamed(inner) for x in nodes], renamed(results, inner)
    )
    ports = Ports([value.host_typed for value in operands], [value.host_typed for value in results])
    update = of_graph(graph, operands, ports, strategy, facts)
    replaces = {inner[new]: inner[old] for new, old in like.items() if new.host_typed}
    sharded_like = {at: inner[like[new]] for at, new in enumerate(results) if new in like}
    return dataclasses.replace(update, replaces=replaces, sharded_like=sharded_like), operands


def without_memory(value: Value) -> Value:
    """A new value for an update's graph, which is typed as if nothing were offloaded."""
    return Value(value.aval.update(memory_space=DEVICE))


@dataclasses.dataclass(frozen=True, eq=False)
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
    writes: Sequence[Operand],
    strategy: Strategy,
    facts: Facts,
    has_room: bool = False,
) -> Update:
    """`fn(index, *operands)` as one turn of a loop.

    Its first results are written over the slabs of `writes`. Any others go to the device.
    """
    index_type = jax.ShapeDtypeStruct((), jnp.int32)
    graph = trace.trace(fn, [index_type, *(operand.type for operand in operands)])
    index, *inputs = graph.inputs
    inner = dict(zip(operands, inputs, strict=True))
    slabs = {value: operand.slab for operand, value in inner.items() if operand.slab}
    turn = Turn(index, slabs, [inner[operand] for operand in writes], has_room)
    to_host = [x.on_host for x in writes] + [False] * (len(graph.outputs) - len(writes))
    ports = Ports([False, *(operand.on_host for operand in operands)], to_host)
    outer = [index, *(operand.value for operand in operands)]
    update = of_graph(graph, outer, ports, strategy, Facts(weights=facts.weights))
    return dataclasses.replace(update, turn=turn, overlapped=True)
