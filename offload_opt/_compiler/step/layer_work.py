"""The work that a loop does on each layer beside the scan's own: updates, parking and norms.

`layer_loop` runs it on the gradients of the turn before or, if there are none, a turn ahead.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, HOST, Array
from offload_opt._compiler.analysis import buffers, sharding, slicing
from offload_opt._compiler.analysis.slicing import Read
from offload_opt._compiler.ir import Facts, Graph, Node, Slab, Value
from offload_opt._compiler.ir.graph import made_by, read_by
from offload_opt._compiler.step import flat_step
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.step.layers import Layers
from offload_opt._compiler.step.reader import Reader
from offload_opt._compiler.tracing import extract, link, replay

Arrays = dict[Value, Array]


class Progress(NamedTuple):
    stacks: list[Array]
    """What is written a layer at a time."""
    totals: list[Array]
    """Reductions over the layers so far."""


@dataclasses.dataclass
class _Layer:
    """What the update of one layer works on."""

    index: Array
    slabs: Arrays
    """This layer's part of each value that the loop has made."""
    wholes: Arrays
    """The loop's operands, with the layers that are yet to come as they were."""
    stacks: Arrays


class LayerWork:
    """Goes from the arrays of `inputs` to those of `outputs`, a layer at a time."""

    def __init__(
        self, flat: FlatStep, layers: Layers, wanted: Collection[Value], reader: Reader
    ) -> None:
        """`wanted` is what is read after the loop."""
        self.flat, self.reader, self.count = flat, reader, reader.count
        self.cuts, self.parked, self.gradients = layers.cuts, layers.parked, layers.gradients

        self.axes: dict[Value, int | None] = dict.fromkeys(self.gradients, 0)
        """The layer axis of all that the loop makes. None for a reduction over the layers."""
        self.axes.update((node.outputs[0], cut.output) for node, cut in self.cuts.items())
        self.reads = self._reads(self.cuts)
        self.pending = [v for v in self.gradients if (v, 0) in self.reads or v in self.parked]
        """The gradients that wait one turn for their update."""
        self.is_ahead = bool(self.cuts) and not self.gradients
        """Whether it makes the layers that the scan is about to read."""
        self.modes = {node.owner.as_update().strategy.mode for node in self.cuts if node.owner}

        # Work that does not need the scan also stays outside, for any reader after the loop.
        only_here = [*self.gradients, *(x.outputs[0] for x in self.cuts if x in layers.sunk)]
        self.stacks = {v: at for v in only_here if v in wanted and (at := self.axes[v]) is not None}
        """The results that are written a layer at a time, each with its layer axis."""
        totals = (node for node, cut in self.cuts.items() if cut.output is None)
        self.totals = [node for node in totals if node.outputs[0] in wanted]
        self.buffers = self._choose_buffers(wanted)
        """For each stack, the array that it replaces layer by layer."""
        self.state_of = self._state_of_parked_gradients()

        self.operands = [value for value, axis in self.reads if not self._is_made(value, axis)]
        self.inputs = [*self.operands, *self.state_of.values()]
        self.outputs = [*self.stacks, *made_by(self.totals)]
        self.given: Arrays = {}

    @classmethod
    def nothing(cls, graph: Graph, reader: Reader) -> "LayerWork":
        """For a loop that only fetches its layers and sends off its results."""
        return cls(FlatStep(graph, Facts(), {}, ()), Layers(), (), reader)

    @property
    def has_a_round_trip(self) -> bool:
        """Whether some transfer of a turn must wait for another, which a host call's do not."""
        if self.modes - {"host"} and any(value.host_typed for value in self.operands):
            return True
        read = (slab.whole for slab in self.reader.ahead.values())
        return any(value.host_typed and value in self.stacks for value in read)

    def _reads(self, nodes: Iterable[Node]) -> list[Read]:
        return list(dict.fromkeys(read for node in nodes for read in self.cuts[node].reads(node)))

    def _is_made(self, value: Value, axis: int | None) -> bool:
        return axis is not None and self.axes.get(value) == axis

    def _choose_buffers(self, wanted: Collection[Value]) -> dict[Value, Value | None]:
        def suits(stack: Value, old: Value) -> bool:
            # A reader of any other part of `old` would see layers that are replaced already.
            ways = {axis for value, axis in self.reads if value is old} | self.reader.axes_of(old)
            is_spent = old not in wanted and old not in self.axes and old.constant is None
            # A gradient that waited on the host is no state, and its buffer is for the next one.
            is_spent &= not (old.host_typed and old in self.flat.facts.gradients)
            return is_spent and ways == {self.stacks[stack]} and stack not in self.parked

        return buffers.to_overwrite(list(self.cuts), list(self.stacks), suits)

    def _state_of_parked_gradients(self) -> dict[Value, Value]:
        parked = [value for value in self.stacks if value in self.parked]
        stored = [value for value in self.flat.graph.inputs if value.host_typed]
        hidden = [value for value in stored if hints.has_hidden_sharding(value.aval)]
        if not (hidden and parked):
            return {}
        return sharding.state_of_same_leaf(self.flat.graph.nodes, hidden, parked)

    def start(self, given: Arrays) -> Progress:
        self.given = given
        stacks = [given[old] if old else self._blank(new) for new, old in self.buffers.items()]
        return Progress(stacks, list(map(slicing.no_parts, self.totals)))

    def results(self, done: Progress) -> list[Array]:
        pairs = zip(done.totals, self.totals, strict=True)
        totals = [total.astype(node.outputs[0].aval.dtype) for total, node in pairs]
        return [*map(self._with_its_sharding, self.stacks, done.stacks), *totals]

    def _blank(self, value: Value) -> Array:
        space = HOST if value.host_typed or value in self.parked else DEVICE
        return self._with_its_sharding(value, slicing.blank(value.aval.update(memory_space=space)))

    def _slab(self, value: Value, axis: int) -> Slab:
        """It has the sharding of `value`, or of the array that `value` must be sharded like."""
        like = self.state_of.get(value) or self.flat.like.get(value, value)
        shard = self.flat.facts.shards.get(like) if like.shape == value.shape else None
        return Slab(Value(value.aval), axis, self.count, shard.spec if shard else None)

    def _with_its_sharding(self, value: Value, x: Array) -> Array:
        """`x` is all or a layer of a stack. A loop's carry would otherwise be divided anew."""
        if value in self.state_of:
            return hints.shard_like(x, self.given[self.state_of[value]])
        spec = self._slab(value, self.stacks[value]).spec
        return x if hints.is_on_host(x) else hints.shard_exactly(x, spec)

    def wholes(self, done: Progress) -> Arrays:
        """An array that is being replaced still has its old values in the layers yet to come."""
        pairs = zip(self.buffers.values(), done.stacks, strict=True)
        return self.given | {old: stack for old, stack in pairs if old}

    def fetch(self, done: Progress, index: Array) -> tuple[Progress, Arrays]:
        """One layer of the scan's operands in host memory."""
        fetched, stacks = self.reader.fetch(self.wholes(done), index), []
        for old, stack in zip(self.buffers.values(), done.stacks, strict=True):
            # Unless a write to host weights waits for each read of them, XLA copies them all.
            reads = [x for value, x in fetched.items() if self.reader.ahead[value].whole is old]
            stacks.append(hints.after([stack], reads)[0] if reads else stack)
        return Progress(stacks, done.totals), fetched

    def for_the_scan(self, done: Progress) -> Arrays:
        """What the user's own body reads."""
        wholes = self.wholes(done)
        for old in filter(None, self.buffers.values()):
            # Without a barrier XLA fuses this read with the update's, and so waits for the host.
            if old in self.reader.device_stacks:
                (wholes[old],) = hints.opaque(wholes[old])
        return wholes

    def with_whole_gradients(
        self, done: Progress, slabs: Mapping[Value, Array], index: Array
    ) -> Progress:
        """Stacks one layer of the gradients that are wanted whole on the device."""
        stacks = dict(zip(self.stacks, done.stacks, strict=True))
        for value in self.gradients:
            if value in stacks and value not in self.parked:
                stacks[value] = slicing.write(stacks[value], slabs[value], index, 0)
        return Progress(list(stacks.values()), done.totals)

    def run(
        self, done: Progress, gradients: Sequence[Array], index: Array, read: Collection[Value] = ()
    ) -> tuple[Progress, Arrays]:
        """Stages all of it for one layer. Also returns, on the device, that layer of `read`."""
        calls_the_host = bool(self.modes - {"stream"})
        slabs = dict(zip(self.pending, gradients, strict=True))
        for value in self.pending if calls_the_host else self.reader.filled_by_loops(self.pending):
            # In a buffer of its own, or the next gradient would wait for the host to read this.
            (slabs[value],) = hints.opaque(hints.distinct(slabs[value]))
        stacks = dict(zip(self.stacks, done.stacks, strict=True))
        layer = _Layer(index, slabs, self.wholes(done), stacks)

        # An update writes its own state. The loop writes the other stacks, once all has run.
        unwritten = [v for v in self.stacks if v not in self.gradients or v in self.parked]
        needed_last = {*read, *made_by(self.totals)}
        needed_last.update(value for value in unwritten if not value.host_typed)
        runs = flat_step.runs(self.cuts)
        for at, (marker, nodes) in enumerate(runs):
            if marker is None:
                self._run(nodes, layer)
                continue
            read_later = {value for _, rest in runs[at + 1 :] for value in read_by(rest)}
            written = self._call(marker, nodes, read_later | needed_last, layer)
            unwritten = [value for value in unwritten if value not in written]
        for value in unwritten:
            stacks[value] = self._written(value, layer)
        parts = [slabs[value] for value in made_by(self.totals)]
        totals = list(map(slicing.combine, self.totals, done.totals, parts))
        return Progress(list(stacks.values()), totals), {value: slabs[value] for value in read}

    def _written(self, value: Value, layer: _Layer) -> Array:
        x, stack, axis = layer.slabs[value], layer.stacks[value], self.stacks[value]
        if value not in self.parked:
            return slicing.write(stack, self._with_its_sharding(value, x), layer.index, axis)
        stack = self._with_its_sharding(value, stack)
        like = self.state_of.get(value, value).aval
        x, stack = hints.on_mesh_of(like, x), hints.on_mesh_of(like, stack)
        return link.park_slab(x, stack, layer.index, self._slab(value, axis))

    def _operand(self, value: Value, axis: int | None, layer: _Layer) -> Array:
        if axis is None:
            return replay.read(layer.wholes, value)
        if self._is_made(value, axis):
            return layer.slabs[value]
        return slicing.read(layer.wholes[value], layer.index, axis, self.count)

    def _run(self, nodes: Sequence[Node], layer: _Layer) -> None:
        """Stages the step's own work, such as a logged norm, for one layer."""
        for node in nodes:
            cut = self.cuts[node]
            operands = [self._operand(*read, layer) for read in cut.reads(node)]
            layer.slabs[node.outputs[0]] = slicing.run(node, cut, operands, layer.index, self.count)

    def _call(
        self, marker: Node, nodes: Sequence[Node], wanted: set[Value], layer: _Layer
    ) -> list[Value]:
        """Stages a marker for one layer of `nodes`. Returns the stacks that it has written."""
        made = made_by(nodes)
        written = [value for value in made if value.host_typed and value in self.stacks]
        returned = [value for value in made if value in wanted]
        targets = [(self.buffers[value] or value, self.stacks[value]) for value in written]

        operands, arrays = dict[Read, extract.Operand](), list[Array]()
        for read in dict.fromkeys([*self._reads(nodes), *targets]):
            value, axis = read
            if read not in targets and (value.literal or (value in made and self._is_made(*read))):
                continue
            part = slicing.sliced(value, axis, self.count)
            if axis is not None and value.host_typed and value not in layer.slabs:
                # State arrives whole, and the update cuts it on whichever side it runs.
                operands[read] = extract.Operand(value, part, self._slab(value, axis), True)
                arrays.append(layer.stacks[value] if value in written else layer.wholes[value])
            else:
                operands[read] = extract.Operand(value, part)
                arrays.append(self._operand(value, axis, layer))

        def update_a_layer(index: Array, *parts: Array) -> list[Array]:
            known = dict(zip(operands, parts, strict=True))
            for node in nodes:
                cut = self.cuts[node]
                xs: list[Any] = [known.get(read, read[0].constant) for read in cut.reads(node)]
                known[node.outputs[0], cut.output] = slicing.run(node, cut, xs, index, self.count)
            return [known[value, self.axes[value]] for value in written + returned]

        writes = [operands[read] for read in targets]
        strategy, has_room = marker.as_update().strategy, not self.gradients
        update = extract.of_turn(
            update_a_layer, list(operands.values()), writes, strategy, self.flat.facts, has_room
        )
        results = replay.bind(dataclasses.replace(marker, update=update), [layer.index, *arrays])
        layer.stacks.update(zip(written, results, strict=False))
        layer.slabs.update(zip(returned, results[len(written) :], strict=True))
        return written
