"""Grows each update over the elementwise work and the totals that finish its results.

`optax.apply_updates` then runs inside it, as does a caller's choice between old and new state.

    u m1* = update g m*
    p1 = add p u              ->    p1 m1* = update g m* p

So does a logged norm or an average of the new weights. Their copies across the link are left out,
since an update moves what it needs a piece at a time.

    p1* m1* = update g m* p*
    w = device_put p1*        ->    p1* m1* n = update g m* p*
    n = reduce_sum w
"""

import dataclasses
from collections.abc import Iterator, Mapping

from jax.extend.core import primitives

from offload_opt._backends import hints
from offload_opt._compat import HOST
from offload_opt._compiler.analysis import buffers, copies, rules, sharding
from offload_opt._compiler.ir import Graph, Node, Ports, Shard, Value
from offload_opt._compiler.ir.graph import (
    ancestors,
    followers,
    free_values,
    made_by,
    read_by,
    renamed,
)
from offload_opt._compiler.tracing import control_flow, extract

Pairs = dict[Value, Value]


def absorb(graph: Graph, shards: Mapping[Value, Shard]) -> Graph:
    graph = graph.with_nodes([part for node in graph.nodes for part in _one_array_each(node)])
    for marker in graph.markers:
        originals = copies.originals(graph)
        for operand in marker.inputs:  # The update has such a copy anyway.
            originals.pop(operand, None)
        as_written = {_without_transfers(node, originals): node for node in graph.nodes}
        grown_graph, grown = _grow(graph, marker, as_written)
        if _sharded_otherwise(grown, shards).difference(marker.inputs):
            grown_graph, _ = _grow(graph, marker, {node: node for node in graph.nodes})
        graph = grown_graph
    return graph


def _grow(graph: Graph, marker: Node, as_written: Mapping[Node, Node]) -> tuple[Graph, Node]:
    """The step and its new marker. The keys of `as_written` are nodes as it would hold them."""
    nodes = list(as_written)
    can_move = _finishing(graph.with_nodes(nodes).without_dead_code())
    before, moved, after = followers(nodes, marker, marker.outputs, (), can_move.__contains__)
    rest = ancestors([as_written[node] for node in after], graph.outputs, effects=True)
    needed = {*graph.outputs, *read_by(rest)}
    moves_an_array = any(value.shape for node in moved for value in node.values)
    if not moves_an_array and not _has_a_spare_copy(marker, needed):
        return graph, marker
    grown = _with_nodes(marker, _helpers(before, marker, moved), moved, needed)
    nodes = [*(as_written[node] for node in before), grown, *rest]
    return graph.with_nodes(nodes).without_dead_code(), grown


def _one_array_each(node: Node) -> Iterator[Node]:
    """`jax.device_put` moves a whole tree in one equation, which would tie its leaves together."""
    if node.name != "device_put":
        yield node
        return
    for at, (source, copy) in enumerate(zip(node.inputs, node.outputs, strict=True)):
        params = {name: values[at : at + 1] for name, values in node.eqn.params.items()}
        eqn = node.eqn.replace(params=params)
        yield dataclasses.replace(node, eqn=eqn, inputs=[source], outputs=[copy])


def _without_transfers(node: Node, originals: Mapping[Value, Value]) -> Node:
    """`node` as an update would hold it. There, only the operands and results have a memory."""
    if node.name == "device_put" and not node.inputs[0].host_typed:
        eqn = node.eqn.replace(primitive=primitives.copy_p, params={})
        copy = dataclasses.replace(node, eqn=eqn)
        only_stores = node.inputs[0].aval.update(memory_space=HOST) == node.outputs[0].aval
        return copy if only_stores and rules.is_array_elementwise(copy) else node
    return node.renamed(originals) if rules.is_elementwise(node) or rules.is_total(node) else node


def _finishing(graph: Graph) -> set[Node]:
    """The nodes that an update may take over: they make the step's results, and not its work."""
    found = set[Node]()
    returned = set(graph.outputs)  # And what elementwise work makes those from.
    worked_on = set[Value]()  # What any other node reads, and so must exist whole.
    largest: dict[Value, int] = {}  # The size of the largest array that is made from each value.
    for node in reversed(graph.nodes):
        reach = max((largest.get(value, value.size) for value in node.outputs), default=0)
        for value in node.inputs:
            largest[value] = max(reach, largest.get(value, value.size))
        is_elementwise = rules.is_elementwise(node)
        is_a_log = rules.is_total(node) and reach < node.inputs[0].size  # A clip makes arrays.
        # A result on the host is no reason to hold its sources whole on the device.
        is_store = node.name == "copy" and node.outputs[0].host_typed
        if is_elementwise and node.outputs[0] in returned and not is_store:
            returned.update(node.inputs)
            found.add(node)
        elif is_a_log or (is_elementwise and node.outputs[0] not in worked_on):
            found.add(node)
        else:
            worked_on.update(node.inputs)
    return found


def _helpers(before: list[Node], marker: Node, moved: list[Node]) -> list[Node]:
    """The earlier nodes that `moved` need, and that the update should run again for them.

    A fill, or what is made from fills alone, would cross the link as an array. Work on a host
    array, such as the decay of an average, would hold all of it on the device, and so would a
    widening cast of the weights.
    """
    found, uniform, from_host = list[Node](), set[Value](), set[Value]()
    for node in filter(rules.is_array_elementwise, before):
        arrays = [value for value in node.inputs if value.shape]
        if node.outputs[0] in marker.inputs and not rules.is_fill(node):
            continue
        if uniform.issuperset(arrays):
            uniform.update(node.outputs)
            found.append(node)
        elif any(value.host_typed or value in from_host for value in arrays):
            from_host.update(node.outputs)
            found.append(node)
        elif rules.is_cheap(node):
            found.append(node)
    return ancestors(found, free_values(moved))


def _sharded_otherwise(marker: Node, shards: Mapping[Value, Shard]) -> set[Value]:
    """Host operands that may not be sharded like their leaf. Host code cannot reshard them."""
    update, outer = marker.as_update(), marker.operands()
    hidden = [value for value in update.state if hints.has_hidden_sharding(value.aval)]
    # The last of each leaf stands for it, so the optimizer's own state goes last.
    leaders = sharding.state_of_same_leaf(update.graph.nodes, hidden[::-1], hidden)
    found = set[Value]()
    for value, leader in leaders.items():
        shard, wanted = shards.get(outer[value]), shards.get(outer[leader])
        if value is not leader and not (shard and wanted and _axes(shard) == _axes(wanted)):
            found.add(outer[value])
    return found


def _axes(shard: Shard) -> dict[int, object]:
    return {axis: name for axis, name in enumerate(shard.spec or ()) if name}


def _has_a_spare_copy(marker: Node, needed: set[Value]) -> bool:
    """Whether it also returns some of its new state on the device, where nothing reads it."""
    update = marker.as_update()
    state, pairs = set(update.new_state), zip(marker.outputs, update.graph.outputs, strict=True)
    return any(inner in state and not v.host_typed and v not in needed for v, inner in pairs)


def _with_nodes(marker: Node, helpers: list[Node], moved: list[Node], needed: set[Value]) -> Node:
    """`marker`, with `helpers` and `moved` after its own nodes. `needed` is read after them."""
    update, added = marker.as_update(), [*helpers, *moved]
    inner = dict(zip(marker.values, update.graph.ends, strict=True))
    extra = [value for value in free_values(added) if value not in inner]
    inner.update((value, extract.without_memory(value)) for value in extra + made_by(added))
    refreshed = _refreshed(update.graph)
    nodes = [*update.graph.nodes, *(node.renamed(inner).renamed(refreshed) for node in added)]
    operands = marker.inputs + extra
    results = [value for value in made_by([marker, *moved]) if value in needed]
    new_inputs = renamed(extra, inner)
    graph = Graph(update.graph.inputs + new_inputs, nodes, renamed(results, inner))

    like, replaces = _inherited(marker, added, inner)
    spent = set(operands) - needed
    stored = [v for v in results if v.host_typed and v.shape and v not in marker.outputs]
    for new, old in buffers.to_overwrite(added, stored, lambda _, old: old in spent).items():
        if old:  # As a new average replaces the old one, and not the weights that it follows.
            like[new] = replaces[inner[new]] = inner[old]

    still_read = {inner[value] for value in operands if value in needed}
    summed_here = set(renamed(read_by(moved), inner))
    is_state = [*update.ports.inputs, *(value.host_typed for value in extra)]
    grown = update.with_graph(
        graph.without_dead_code(),
        ports=Ports(is_state, [value.host_typed for value in results]),
        facts=dataclasses.replace(
            update.facts, kept=still_read & {*update.facts.kept, *new_inputs}
        ),
        replaces=replaces,
        sharded_like={at: like[value] for at, value in enumerate(results) if value in like},
        sums={value: x for value, x in update.sums.items() if value not in summed_here},
    )
    return Node(marker.eqn, operands, results, update=grown)


def _inherited(marker: Node, added: list[Node], inner: Pairs) -> tuple[Pairs, Pairs]:
    """What each new result is sharded like, and the state that it replaces: as its operand."""
    update = marker.as_update()
    like = {marker.outputs[at]: value for at, value in update.sharded_like.items()}
    replaces = dict(update.replaces)
    for node in added:
        (result,) = node.outputs
        for source in (value for value in node.inputs if value.shape == result.shape):
            if source in like:
                like[result] = like[source]
            if result.host_typed and inner.get(source) in replaces:
                replaces[inner[result]] = replaces[inner[source]]
    return like, replaces


def _refreshed(graph: Graph) -> Pairs:
    """What a rare `cond` makes of a cache and its key. To keep the old would take a copy."""
    found = {}
    for cond in (node for node in graph.nodes if node.rare):
        checks = filter(None, map(control_flow.cache_keys, ancestors(graph.nodes, cond.inputs[:1])))
        for stored, current in checks:
            if stored in graph.inputs:
                found[stored] = current
                found.update((old, new) for new, old in control_flow.passed_on(cond).items())
    return found
