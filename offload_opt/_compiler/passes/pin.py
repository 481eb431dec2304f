"""Pins each array that crosses the link to the sharding of its own leaf's state.

On Auto axes the partitioner is otherwise free to reshard on the host's side of a crossing, which
puts a collective in host code. Programs for one device, or for Explicit axes, need no pins.

    v0.1 = outbound v0                 v0.1 = outbound v0
    v2* v3 = host(add) v0.1 v1*   ->   v0.2 = pin v0.1 v1*
                                       v2* v3 = host(add) v0.2 v1*
                                       v3.1 = pin v3 v1*
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from offload_opt._backends import hints
from offload_opt._backends.record import Backend
from offload_opt._compiler.analysis import sharding
from offload_opt._compiler.ir import Slab, Value
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.program import Op, Program, Slot
from offload_opt._compiler.ir.verify import needs_a_pin
from offload_opt._compiler.tracing import control_flow, link


@dataclasses.dataclass(frozen=True)
class _Like:
    """What to pin an array to: some state, or the slab of it at an index."""

    state: Slot
    slab: Slab | None = None
    index: Slot | None = None


def pin(program: Program, backend: Backend, outer: Mapping[Value, Slot] | None = None) -> Program:
    """`outer` has, for some results of a body, the state outside it that they replace."""
    finder = _Finder(program, backend, outer or {})
    visited = [finder.visit(op) for op in program.ops]
    written: list[Op] = []
    pinned: dict[Slot, Slot] = {}

    def add(op: Op) -> None:
        if not pinned.keys().isdisjoint(op.inputs):
            op = dataclasses.replace(op, inputs=[pinned.get(slot, slot) for slot in op.inputs])
        written.append(op)

    def add_pin(slot: Slot, like: _Like | None) -> Slot:
        others = filter(None, (like.state, like.index)) if like else ()
        add(ops.Pin([slot, *others], [result := slot.twin()], like and like.slab))
        return result

    def add_pins(slots: Sequence[Slot]) -> None:
        for slot in filter(finder.likes.__contains__, slots):
            pinned[slot] = add_pin(slot, finder.likes[slot])

    add_pins(program.inputs)  # State that a trainer has moved to the device crosses as it is.
    for op in visited:
        add(op)
        add_pins(op.outputs)
    results = [pinned.get(slot, slot) for slot in program.outputs]
    for position, state in program.update.sharded_like.items() if program.update else ():
        if hints.has_hidden_sharding(state.aval):
            results[position] = add_pin(results[position], _Like(finder.given[state]))
    return dataclasses.replace(program, ops=written, outputs=results).without_dead_ops()


class _Finder:
    """Finds the slots to pin. Each is pinned where it is made, ahead of any wait."""

    def __init__(self, program: Program, backend: Backend, outer: Mapping[Value, Slot]) -> None:
        self.backend, self.is_update = backend, program.update is not None
        self.likes: dict[Slot, _Like | None] = {}
        self.before_waits: dict[Slot, Slot] = {}
        self.before_outbound: dict[Slot, Slot] = {}
        self.given: dict[Value, Slot] = {}
        self.parked: dict[Value, Slot] = {}
        """For each gradient that waits on the host, the state of its leaf."""
        self.replaced: dict[Value, Slot] = {}
        """For values that end up on the host, the state that each takes the place of."""
        if update := program.update:
            self.given = dict(zip(update.graph.inputs, program.inputs, strict=False))
            self.replaced = {new: self.given[old] for new, old in update.replaces.items()}
            if waiting := [x.inputs[0] for x in update.graph.nodes if link.is_parking(x)]:
                states = sharding.state_of_same_leaf(update.graph.nodes, update.state, waiting)
                self.parked = {value: self.given[state] for value, state in states.items()}
        self.replaced |= outer

    def visit(self, op: Op) -> Op:
        """Notes what `op` needs pinned, and returns it with its bodies pinned."""
        if isinstance(op, ops.Wait):
            pairs = zip(op.outputs, op.inputs, strict=False)
            self.before_waits.update((new, self._origin(old)) for new, old in pairs)
        elif isinstance(op, ops.Outbound):
            self.before_outbound[op.outputs[0]] = op.inputs[0]
        elif isinstance(op, ops.Nested) and self.is_update:
            return self._visit_control_flow(op)
        elif isinstance(op, ops.Crossing | ops.Write):
            for slot, like in self._likes(op):
                self._note(slot, like)
            for slot in filter(needs_a_pin, (*op.inputs, *op.outputs)):
                if isinstance(op, ops.Crossing):
                    self.likes.setdefault(self._origin(slot), None)
        if isinstance(op, ops.Repeat):
            return dataclasses.replace(op, bodies=[pin(op.bodies[0], self.backend)])
        return op

    def _origin(self, slot: Slot) -> Slot:
        return self.before_waits.get(slot, slot)

    def _note(self, slot: Slot, like: _Like) -> None:
        if hints.has_hidden_sharding(like.state.value.aval):
            state = self._origin(like.state)
            state = self.before_outbound.get(state, state)  # That exists before any operand's pin.
            self.likes[self._origin(slot)] = dataclasses.replace(like, state=state)

    def _likes(self, op: Op) -> Iterator[tuple[Slot, _Like]]:
        """Each array that `op` moves, with the state of its leaf, if it has any."""
        first, index = op.inputs[0], op.inputs[-1]
        match op:
            case ops.Fetch(slab=slab):
                yield op.outputs[0], _Like(first, slab, slab and index)
            case ops.Store(slab=Slab() as slab) | ops.Write(slab=slab):
                yield first, _Like(op.inputs[1], slab, index)
            case ops.Store() if first.value in self.parked:
                yield from ((x, _Like(self.parked[first.value])) for x in (first, *op.outputs))
            case ops.Store() if first.value in self.replaced:
                yield first, _Like(self.replaced[first.value])
            case ops.HostCall(region=region):
                operands = dict(zip(region.inputs, op.inputs, strict=False))
                for slot in (*op.inputs, *op.outputs):
                    state = region.state_of.get(slot.value)
                    if state and not slot.on_host and slot.value not in region.state:
                        slab = op.slabs.get(state)
                        yield slot, _Like(operands[state], slab, slab and index)
            case ops.Repeat(loop=loop):
                operands = dict(zip(loop.inputs, op.inputs, strict=True))
                for slot in (*op.inputs, *op.outputs):
                    if slot.value in loop.state_of:
                        yield slot, _Like(operands[loop.state_of[slot.value]])
            case ops.PieceLoop(pieces=pieces):
                state = next(itertools.compress(op.inputs, pieces.ports.inputs), first)
                yield from ((x, _Like(state)) for x in op.inputs if x is not state)

    def _visit_control_flow(self, op: ops.Nested) -> ops.Nested:
        """New state is pinned inside each body and after it, so the bodies get the old state."""
        replaced = dict(self.replaced)
        if self.backend.rewrites_steps:
            # What a branch passes on is sharded as before, even if later work replaces it again.
            operands = dict(zip(op.node.inputs, op.inputs, strict=True))
            for new, old in control_flow.passed_on(op.node).items():
                if operands[old].on_host:
                    replaced.setdefault(new, self._origin(operands[old]))
        shared: dict[Value, Slot] = {}
        for result in (x for x in op.outputs if x.value in replaced):
            self._note(result, _Like(replaced[result.value]))
            if result.on_host and hints.has_hidden_sharding(result.value.aval):
                shared[result.value] = replaced[result.value]
        bodies = [self._pinned_body(body, op.node.outputs, shared) for body in op.bodies]
        inputs = [*op.inputs, *shared.values()]
        return dataclasses.replace(op, inputs=inputs, bodies=bodies, shared=len(shared))

    def _pinned_body(
        self, body: Program, results: list[Value], shared: Mapping[Value, Slot]
    ) -> Program:
        assert body.update is not None
        inside = {result: Slot(state.value, True) for result, state in shared.items()}
        ends = zip(body.update.graph.outputs, body.update.ports.outputs, results, strict=False)
        outer = {mine: inside[x] for mine, on_host, x in ends if on_host and x in inside}
        body = dataclasses.replace(body, inputs=[*body.inputs, *inside.values()])
        return pin(body, self.backend, outer)
