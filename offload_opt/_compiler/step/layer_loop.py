"""Stages a backward scan together with the updates of its layers.

The loop is rotated: each turn updates the layer whose gradients the last turn made, while the
device computes the next layer's. So the first layer's backward pass comes before the loop, and
the last layer's update after it.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import jax
from jax import lax

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, HOST, Array
from offload_opt._compiler.analysis import pieces, slicing
from offload_opt._compiler.ir.graph import Node, Value
from offload_opt._compiler.ir.update import Ports, Shard, Slices, Update, Window
from offload_opt._compiler.passes import regions
from offload_opt._compiler.step import flat_step
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.step.layer_fetch import Reader
from offload_opt._compiler.step.layers import Layered, Layers, stacked_results
from offload_opt._compiler.tracing import control_flow, replay, trace

Arrays = dict[Value, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Carry:
    users: list[Array]
    """The scan's own carry."""
    pending: list[Array]
    """The last layer's gradients."""
    stacks: list[Array]
    """What is written a layer at a time."""
    totals: list[Array]
    ahead: list[Array]
    """The next layer's weights, if they are fetched from the host."""


class LayerLoop:
    def __init__(
        self, flat: FlatStep, layers: Layers, wanted: Collection[Value], reader: Reader
    ) -> None:
        """`wanted` is what is read after the loop."""
        self.flat, self.layers, self.scan, self.cuts = flat, layers, layers.scan, layers.cuts
        self.reader = reader
        self.count: int = self.scan.eqn.params["length"]
        self.seeds = stacked_results(self.scan)
        axes = dict.fromkeys(self.seeds, 0) | {x.outputs[0]: self.cuts[x].output for x in self.cuts}
        made = [*self.seeds, *(x.outputs[0] for x in self.cuts if x in layers.sunk)]
        self.stacks = {v: axis for v in made if v in wanted and (axis := axes[v]) is not None}
        self.totals = [
            x for x in self.cuts if self.cuts[x].output is None and x.outputs[0] in wanted
        ]
        self.made: set[Layered] = {(v, axis) for v, axis in axes.items() if axis is not None}
        reads = {
            pair for x, cut in self.cuts.items() for pair in zip(x.inputs, cut.inputs, strict=True)
        }
        self.pending = [v for v in self.seeds if (v, 0) in reads or v in layers.parked]

        def suits(result: Value, old: Value) -> bool:
            ways = {axis for value, axis in reads if value is old} | reader.axes_of(old)
            is_free = old not in wanted and old not in axes and old.constant is None
            return is_free and ways == {self.stacks[result]} and result not in layers.parked

        self.buffers = pieces.ancestors_to_overwrite(list(self.cuts), list(self.stacks), suits)
        """For each stack, the array that it replaces layer by layer."""
        stored = [value for value in flat.graph.inputs if value.host_typed]
        hidden = [
            v for v in self.stacks if v in layers.parked and hints.has_hidden_sharding(v.aval)
        ]
        self.models = regions.anchors_of(flat.graph.nodes, stored, hidden) if hidden else {}
        """For a parked gradient, the state that it must be sharded like."""
        read = (
            v
            for x, cut in self.cuts.items()
            for v, axis in zip(x.inputs, cut.inputs, strict=True)
            if (v, axis) not in self.made
        )
        self.inputs = [
            v
            for v in dict.fromkeys([*reader.inputs, *read, *self.models.values()])
            if not v.literal
        ]
        self.outputs = [
            *self.scan.outputs[: -len(self.seeds)],
            *self.stacks,
            *(x.outputs[0] for x in self.totals),
        ]

    def __call__(self, *arrays: Array) -> list[Array]:
        given = dict(zip(self.inputs, arrays, strict=True))
        reader, last = self.reader, self.count - 1

        def take_turn(state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
            turn, old = state
            following = reader.layer(turn + 2)  # XLA clamps the last; `min` would rule out DMA.
            new = self._backward(given, old, reader.layer(turn + 1), following)
            return turn + 1, self._update(given, new, old.pending, reader.layer(turn))

        first, second, final = map(reader.fixed_layer, (0, 1, last))
        carry = _Carry(
            reader.start(given),
            [],
            [given[old] if old else self._blank(new, given) for new, old in self.buffers.items()],
            list(map(slicing.no_parts, self.totals)),
            reader.fetch(given, first),
        )
        carry = self._backward(given, carry, first, second)
        _, carry = lax.while_loop(
            lambda state: state[0] < last, take_turn, (control_flow.counter(last), carry)
        )
        carry.stacks = [
            self._like_state(value, x, given)
            for value, x in zip(self.stacks, carry.stacks, strict=True)
        ]
        carry = self._update(given, carry, carry.pending, final)
        totals = (
            x.astype(node.outputs[0].aval.dtype)
            for x, node in zip(carry.totals, self.totals, strict=True)
        )
        stacks = (
            x if self._is_on_host(value) else self._sharded(value, x)
            for value, x in zip(self.stacks, carry.stacks, strict=True)
        )
        return [*carry.users, *stacks, *totals]

    def _blank(self, value: Value, given: Arrays) -> Array:
        x = slicing.blank(
            value.aval.update(memory_space=HOST if self._is_on_host(value) else DEVICE)
        )
        return self._like_state(value, x, given)

    def _like_state(self, value: Value, x: Array, given: Arrays) -> Array:
        """`x`, which is all of `value`, sharded like its state if it is a parked gradient."""
        return hints.shard_like(x, given[self.models[value]]) if value in self.models else x

    def _shard(self, value: Value) -> Shard | None:
        """Its own, or else that of the array that it must be sharded like."""
        model = self.models.get(value) or self.flat.models.get(value, value)
        return self.flat.shards.get(model) if model.shape == value.shape else None

    def _sharded(self, value: Value, x: Array) -> Array:
        """`x`, which is all or a layer of `value`, sharded as `value` must be."""
        shard = self._shard(value)
        return hints.shard_exactly(x, shard.spec) if shard else x

    def _is_on_host(self, value: Value) -> bool:
        return value.host_typed or value in self.layers.parked

    def _current(self, given: Arrays, carry: _Carry) -> Arrays:
        """An array that is being replaced still has its old values in the layers yet to come."""
        pairs = zip(self.buffers.values(), carry.stacks, strict=True)
        return given | {old: x for old, x in pairs if old}

    def _backward(self, given: Arrays, carry: _Carry, index: Array, following: Array) -> _Carry:
        """The user's own body, for one layer. Meanwhile it fetches the `following` one."""
        current, sources = self._current(given, carry), self.reader.sources.values()
        ahead = self.reader.fetch(current, following)
        in_step = {old for new, old in self.buffers.items() if self.stacks[new] == 0}
        # Behind a barrier, or XLA would fuse this read with the update's, and so wait for the host.
        operands = given | {
            v: hints.opaque(current[v])[0]
            for v in self.scan.inputs[self.reader.carried.stop :]
            if v in in_step
        }
        users, results = self.reader.run(operands, carry.users, carry.ahead, index)
        slices = dict(zip(self.seeds, results, strict=True))
        reads = [(source.stored, x) for source, x in zip(sources, ahead, strict=True)]

        def next_version(value: Value, x: Array) -> Array:
            if value in slices and value not in self.layers.parked:
                return slicing.write(x, slices[value], index, 0)
            # Unless a write to host weights waits for each read of them, XLA copies them all.
            earlier = [read for stored, read in reads if stored is self.buffers[value]]
            return hints.after([x], earlier)[0] if earlier else x

        stacks = list(map(next_version, self.stacks, carry.stacks))
        return _Carry(users, [slices[v] for v in self.pending], stacks, carry.totals, ahead)

    def _update(
        self, given: Arrays, carry: _Carry, gradients: Sequence[Array], index: Array
    ) -> _Carry:
        """The updates, and any other work on the gradients, for one layer."""
        wholes = self._current(given, carry)
        stacks = dict(zip(self.stacks, carry.stacks, strict=True))
        # In a buffer of its own, or the next layer's gradient would wait for the host to read this.
        markers = {self.flat.owner[x].update for x in self.cuts if x in self.flat.owner}
        if not all(update and update.strategy.choose_streamed is True for update in markers):
            gradients = [hints.opaque(hints.distinct(x))[0] for x in gradients]
        known = dict(zip(self.pending, gradients, strict=True))
        runs = list(flat_step.runs(self.flat, list(self.cuts)))
        unwritten = {v for v in self.stacks if v not in self.seeds or v in self.layers.parked}
        for at, (marker, nodes) in enumerate(runs):
            later = {value for _, rest in runs[at + 1 :] for node in rest for value in node.inputs}
            later |= {x.outputs[0] for x in self.totals} | {
                v for v in unwritten if not v.host_typed
            }
            if marker is None:
                self._run(nodes, known, wholes, index)
            else:
                unwritten -= self._call(marker, nodes, later, known, wholes, stacks, index)
        for value in filter(unwritten.__contains__, self.stacks):
            x = self._sharded(value, known[value])
            if model := self.models.get(value):
                x = hints.shard_like(
                    x, slicing.read(given[model], index, self.stacks[value], self.count)
                )
            if value in self.layers.parked:
                x = jax.device_put(hints.overlapped(x, 0), HOST)
            stacks[value] = slicing.write(stacks[value], x, index, self.stacks[value])
        totals = [
            slicing.combine(x, total, known[x.outputs[0]])
            for x, total in zip(self.totals, carry.totals, strict=True)
        ]
        return dataclasses.replace(carry, stacks=list(stacks.values()), totals=totals)

    def _run(
        self, nodes: Sequence[Node], known: Arrays, wholes: Mapping[Value, Array], index: Array
    ) -> None:
        def operand(value: Value, axis: int | None) -> Array:
            if axis is None:
                return replay.read(wholes, value)
            return (
                known[value]
                if (value, axis) in self.made
                else slicing.read(wholes[value], index, axis, self.count)
            )

        for node in nodes:
            operands = list(map(operand, node.inputs, self.cuts[node].inputs))
            known[node.outputs[0]] = slicing.run(node, self.cuts[node], operands, index, self.count)

    def _call(
        self,
        marker: Node,
        nodes: Sequence[Node],
        later: set[Value],
        known: Arrays,
        wholes: Arrays,
        stacks: Arrays,
        index: Array,
    ) -> set[Value]:
        """Stages a marker for one layer of `nodes`. Returns the stacks that it has written."""
        made = [node.outputs[0] for node in nodes]
        pairs = (
            pair for node in nodes for pair in zip(node.inputs, self.cuts[node].inputs, strict=True)
        )
        reads = [
            (v, axis)
            for v, axis in dict.fromkeys(pairs)
            if not v.literal and (v not in made or (v, axis) not in self.made)
        ]
        written = [value for value in made if value.host_typed and value in self.stacks]
        results = [value for value in made if value in later]
        targets = {value: (self.buffers[value] or value, self.stacks[value]) for value in written}
        reads += [pair for pair in targets.values() if pair not in reads]
        arrays = wholes | {value: stacks[value] for value in written if not self.buffers[value]}

        def is_window(value: Value, axis: int | None) -> bool:
            return (
                axis is not None and value.host_typed and (value not in known or value in written)
            )

        def operand(value: Value, axis: int | None) -> Array:
            if axis is None or is_window(value, axis):
                return replay.read(arrays, value)
            return (
                known[value]
                if (value, axis) in self.made
                else slicing.read(arrays[value], index, axis, self.count)
            )

        def body(index: Array, *xs: Array) -> list[Array]:
            inner = dict(zip(reads, xs, strict=True))
            for node in nodes:
                cut, result = self.cuts[node], node.outputs[0]
                operands = [
                    inner[pair] if pair in inner else pair[0].constant
                    for pair in zip(node.inputs, cut.inputs, strict=True)
                ]
                inner[result, cut.output] = slicing.run(node, cut, operands, index, self.count)
            last = {value: x for (value, _), x in inner.items()}
            return [
                last[value]
                if value in results and value not in written
                else inner[value, self.stacks[value]]
                for value in written + results
            ]

        graph = trace.trace(
            body, [index, *(slicing.sliced(v, axis, self.count) for v, axis in reads)]
        )
        inner = dict(zip(reads, graph.inputs[1:], strict=True))
        windows = {
            inner[v, axis]: Window(Value(v.aval), axis or 0, self._shard(v))
            for v, axis in reads
            if is_window(v, axis)
        }
        assert marker.update is not None
        update = Update(
            graph,
            Ports(
                [False, *(value in windows for value in inner.values())],
                [True] * len(written) + [False] * len(results),
            ),
            marker.update.strategy,
            weights=frozenset(x for (value, _), x in inner.items() if value in self.flat.weights),
            slices=Slices(
                graph.inputs[0], windows, {at: inner[targets[v]] for at, v in enumerate(written)}
            ),
            overlapped=True,
        )
        operands = [index, *(operand(*pair) for pair in reads)]
        outputs = replay.bind(dataclasses.replace(marker, update=update), operands)
        stacks.update(zip(written, outputs, strict=False))
        known.update(zip(results, outputs[len(written) :], strict=True))
        return set(written)
