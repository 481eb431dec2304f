"""The loop that replaces a scan, with transfers and other work beside the scan's own body.

A turn has the stages of `tracing.loops`:

                    ahead, for the next layer     now           behind, for the last one
    backward        fetch it                      the scan's    update it
    forward         fetch it, or update it        own body      send off what it saved
"""

from typing import NamedTuple

from offload_opt._backends import hints
from offload_opt._compat import Array
from offload_opt._compiler.analysis import rules, slicing
from offload_opt._compiler.ir import Graph, Node, Slab, Value
from offload_opt._compiler.ir.graph import derived, made_by
from offload_opt._compiler.step.layer_work import LayerWork, Progress
from offload_opt._compiler.tracing import control_flow, link, loops

_PARTS = 4
"""How many stretches of slow work a turn needs if an update must first fetch what it sends.

No transfer can begin during an inner loop, so each needs a loop of its own to overlap.
"""

_Behind = tuple[list[Array], list[Array]]
"""What a turn leaves to the next: gradients to update with, and layers of stacks to send off."""


def parks_of(graph: Graph, scan: Node) -> dict[Value, Node]:
    """The scan's stacked results that only go to host memory, and the node that sends each."""
    found = {}
    for stack in control_flow.stacked_results(scan):
        nodes = graph.readers[stack]
        if len(nodes) == 1 and link.is_parking(nodes[0]) and stack not in graph.outputs:
            found[stack] = nodes[0]
    return found


class _Carry(NamedTuple):
    users: list[Array]
    """The scan's own carry."""
    stacks: list[Array]
    done: Progress


class LayerLoop:
    """A function from the arrays of `inputs` to those of `outputs`."""

    def __init__(self, work: LayerWork) -> None:
        self.work, self.reader, scan = work, work.reader, work.reader.scan
        self.parts = _PARTS if work.has_a_round_trip else 1
        self.parks = parks_of(work.flat.graph, scan)
        self.stacks = [v for v in control_flow.stacked_results(scan) if v not in work.gradients]
        """The results that stay as they are, on the device or in host memory."""
        self.ends = [self.parks[v].outputs[0] if v in self.parks else v for v in self.stacks]
        """Each of those, in the memory where it ends up."""
        self.late = [v for v in _made_by_work(scan) if v in self.stacks and v in self.parks]
        """The stacks whose layers leave a turn later, so that work is left to hide the copies."""
        if work.is_ahead and not self.reader.inner_loops:
            self.late = []  # The layer's own later matmuls hide most of them.
        operands = dict.fromkeys([*self.reader.inputs, *work.inputs])
        self.inputs = [value for value in operands if not value.literal]
        self.outputs = [*control_flow.final_carry(scan), *self.ends, *work.outputs]

    def __call__(self, *arrays: Array) -> list[Array]:
        given = dict(zip(self.inputs, arrays, strict=True))
        blanks = [slicing.blank(value.aval) for value in self.ends]
        done = self.work.start(given)
        end = loops.pipelined(
            self.reader.count,
            _Carry(self.reader.start(given), blanks, done),
            self._compute,
            fetch=self._bring if self.reader.ahead else None,
            send=self._send if self.work.gradients or self.late else None,
            reverse=self.reader.scan.eqn.params["reverse"],
            fetches_once=self.work.is_ahead,
        )
        return [*end.users, *end.stacks, *self.work.results(end.done)]

    def _bring(self, carry: _Carry, index: Array) -> tuple[_Carry, list[Array]]:
        (done, layers), ahead = self.work.fetch(carry.done, index), self.reader.ahead
        if self.work.is_ahead:
            renewed = {stack: x.whole for stack, x in ahead.items() if stack not in layers}
            done, slabs = self.work.run(done, [], index, list(renewed.values()))
            if self.reader.inner_loops:
                # In buffers of their own, or the update would wait for this turn to read the carry.
                slabs = {value: hints.distinct(*hints.opaque(x)) for value, x in slabs.items()}
            layers |= {stack: slabs[whole] for stack, whole in renewed.items()}
        return carry._replace(done=done), [layers[stack] for stack in ahead]

    def _compute(self, carry: _Carry, ahead: list[Array], index: Array) -> tuple[_Carry, _Behind]:
        given = self.work.for_the_scan(carry.done)
        users, slabs = self.reader.run(given, carry.users, ahead, index, self.parts)
        done = self.work.with_whole_gradients(carry.done, slabs, index)
        now = {value: slabs[value] for value in self.stacks if value not in self.late}
        behind = [slabs[value] for value in self.work.pending], [slabs[v] for v in self.late]
        return self._written(_Carry(users, carry.stacks, done), now, index), behind

    def _send(self, carry: _Carry, behind: _Behind, index: Array) -> _Carry:
        gradients, late = behind
        if self.work.gradients:
            return carry._replace(done=self.work.run(carry.done, gradients, index)[0])
        return self._written(carry, dict(zip(self.late, late, strict=True)), index)

    def _written(self, carry: _Carry, slabs: dict[Value, Array], index: Array) -> _Carry:
        stacks = dict(zip(self.stacks, carry.stacks, strict=True))
        for value, x in slabs.items():
            if value in self.parks:
                slab = Slab(value.twin(), 0, self.reader.count)
                stack = hints.on_mesh_of(value.aval, stacks[value])
                stacks[value] = link.park_slab(x, stack, index, slab)
            else:
                stacks[value] = slicing.write(stacks[value], x, index, 0)
        return carry._replace(stacks=list(stacks.values()))


def _made_by_work(scan: Node) -> list[Value]:
    """Its results, without those that exist when a turn begins, as a layer's input does."""
    (body,) = scan.bodies
    work = (x for x in body.nodes if not (rules.is_view(x) or rules.is_elementwise(x)))
    made = derived(body.nodes, made_by(work))
    return [result for result, x in zip(scan.outputs, body.outputs, strict=True) if x in made]
