"""Reads a scan's layers from the arrays as they are stored, and not from a whole copy.

w = device_put w*                 for each layer i:
t = transpose w             ->        x = layer x (transpose (fetch w*[i]))
y = scan(layer) x t
"""

import dataclasses
from collections.abc import Container, Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from offload_opt._compat import Array
from offload_opt._compiler.analysis import copies, slicing
from offload_opt._compiler.analysis.slicing import Cut
from offload_opt._compiler.ir import Facts, Graph, Node, Slab, Value
from offload_opt._compiler.ir.graph import made_by
from offload_opt._compiler.step import inner_loops
from offload_opt._compiler.tracing import control_flow, link, replay

Arrays = Mapping[Value, Array]


@dataclasses.dataclass(frozen=True)
class _Source:
    """Where a scan's stacked operand comes from."""

    slab: Slab
    """One layer of the stored array."""
    views: Sequence[tuple[Node, Cut]]
    """What turns that into a layer of the operand."""
    comes_ahead: bool


class Reader:
    """Reads one layer of a scan's operands, and runs its body on that."""

    def __init__(
        self, graph: Graph, scan: Node, facts: Facts, renewed: Container[Value] = ()
    ) -> None:
        """`renewed` are stacks that the loop itself makes, each layer just before it is read."""
        self._graph, self._facts, self._renewed = graph, facts, renewed
        self.scan, self.count = scan, scan.turns
        self._constants, self._carry, self._stacks = control_flow.split(scan, scan.inputs)
        self._sources = {stack: self._source(stack) for stack in self._stacks}
        self.ahead = {stack: x.slab for stack, x in self._sources.items() if x.comes_ahead}
        """The operands whose layers arrive a turn early, and what each is a view of."""
        self._fetched = {stack: x for stack, x in self.ahead.items() if x.whole not in renewed}
        self.device_stacks = [x.slab.whole for x in self._sources.values() if not x.comes_ahead]
        self.inputs = [*self._constants, *self._carry, *self.device_stacks]
        self.inputs += [slab.whole for slab in self._fetched.values()]

    @property
    def inner_loops(self) -> list[Node]:
        return list(filter(control_flow.is_long_scan, self.scan.bodies[0].nodes))

    def filled_by_loops(self, stacks: Sequence[Value]) -> list[Value]:
        """Those whose layer an inner loop fills, so that it needs their buffers from its start."""
        (body,) = self.scan.bodies
        inner = dict(zip(self.scan.outputs, body.outputs, strict=True))
        may_loop = (node for node in body.nodes if "jaxpr" in node.eqn.params)  # Or a remat of one.
        made = set(made_by(may_loop))
        return [stack for stack in stacks if self.inner_loops and inner[stack] in made]

    @property
    def saves_a_copy(self) -> bool:
        return any(source.slab.whole is not stack for stack, source in self._sources.items())

    def _source(self, stack: Value) -> _Source:
        """Follows a stack back to a stored one, of which each device has a part of every layer."""
        as_it_is = _Source(Slab(stack, 0, self.count), (), False)
        value, axis, views, is_fetched = stack, 0, list[tuple[Node, Cut]](), False
        while (node := self._graph.makers.get(value)) and not (
            is_fetched or value in self._renewed
        ):
            if on_host := copies.fetched_by(node, self._facts.on_host).get(value):
                value, is_fetched = on_host, True
                continue
            cut = slicing.from_result(node, axis) if len(node.inputs) == 1 else None
            if cut is None or cut.inputs[0] is None or not cut.divides(node, self.count):
                return as_it_is
            views.append((node, cut))
            value, axis = node.inputs[0], cut.inputs[0]
        slab = self._facts.slab(value, axis, self.count)
        comes_ahead = is_fetched or value in self._renewed
        is_stored = comes_ahead or value in self._graph.inputs
        if slab is None or not is_stored or value.host_typed != is_fetched:
            return as_it_is
        return _Source(slab, views[::-1], comes_ahead)

    def axes_of(self, value: Value) -> set[int | None]:
        """The axes along which the scan reads `value`. None stands for all of it at once."""
        slabs = (source.slab for source in self._sources.values())
        axes: set[int | None] = {slab.axis for slab in slabs if slab.whole is value}
        return axes | {None} if value in self._constants + self._carry else axes

    def start(self, given: Arrays) -> list[Array]:
        return list(map(jnp.asarray, replay.read_all(given, self._carry)))

    def fetch(self, given: Arrays, index: Array) -> dict[Value, Array]:
        """One layer for each of the operands that come from host memory."""
        return {v: link.fetch_slab(given[x.whole], index, x) for v, x in self._fetched.items()}

    def run(
        self,
        given: Arrays,
        carry: Sequence[Array],
        fetched: Sequence[Array],
        index: Array,
        parts: int,
    ) -> tuple[list[Array], Arrays]:
        """The new carry, and a slab of each stacked result. Inner loops are cut into `parts`."""
        scan, ahead = self.scan, dict(zip(self.ahead, fetched, strict=True))

        def layer_of(stack: Value) -> Array:
            source, x = self._sources[stack], ahead.get(stack)
            if x is None:
                whole = replay.read(given, source.slab.whole)
                x = slicing.read(whole, index, source.slab.axis, self.count)
            for node, cut in source.views:
                x = slicing.run(node, cut, [x], index, self.count)
            return x

        constants = replay.read_all(given, self._constants)
        layers = [lax.squeeze(layer_of(stack), [0]) for stack in self._stacks]
        with replay.context(scan):
            results = inner_loops.run(scan.bodies[0], [*constants, *carry, *layers], parts)
        results = list(map(jnp.asarray, results))
        stacked = zip(control_flow.stacked_results(scan), results[len(carry) :], strict=True)
        return results[: len(carry)], {stack: x[None] for stack, x in stacked}
