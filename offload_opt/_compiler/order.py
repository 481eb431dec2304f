"""Turns a schedule into steps: every fetch, store, wait and overwrite, in the order they run."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from offload_opt._backends import hints, tiles
from offload_opt._backends.record import Backend
from offload_opt._backends.xla_pass import hook, proto
from offload_opt._compat import Array, Shape
from offload_opt._compiler import piece_loop, rules, slicing
from offload_opt._compiler import program as steps
from offload_opt._compiler.graph import Node, Value
from offload_opt._compiler.program import Program, Slot
from offload_opt._compiler.schedule import (
    Control,
    Group,
    Loop,
    Pieces,
    Region,
    Schedule,
    Send,
    Work,
)


def order(schedule: Schedule, backend: Backend) -> Program:
    return _Orderer(schedule, backend, {}).program()


class _Orderer:
    """The steps so far, and the latest slot of each value on each side of the link."""

    def __init__(self, schedule: Schedule, backend: Backend, outer: Mapping[Value, Slot]) -> None:
        """`outer` has, for some results of a body, the state outside it that they replace."""
        self.schedule, self.update, self.backend = schedule, schedule.update, backend
        self.marks = hook.marks() if backend.uses_pass else {}
        self.steps: list[steps.Step] = []
        slices, graph = self.update.slices, self.update.graph
        windows = slices.windows if slices else {}
        self.given = {
            v: Slot(windows[v].whole if v in windows else v, v in self.update.host_typed)
            for v in graph.inputs
        }
        self.axes = {self.given[value]: window.axis for value, window in windows.items()}
        """The slots that hold a whole array in place of one slice, and the axis to slice."""
        self.targets = (
            {
                graph.outputs[at]: self.given[v]
                for at, v in sorted(slices.writes.items(), key=lambda x: -x[0])
            }
            if slices
            else {}
        )
        self.follows = [self.given[value] for value in self.update.follows]
        self.overlapping, self.rank = False, itertools.count()
        self.replaced = {new: self.given[old] for new, old in self.update.replaces.items()} | dict(
            outer
        )
        self.host: dict[Value, Slot] = {}
        self.device: dict[Value, Slot] = {}
        self.finished: dict[bool, list[tuple[list[Slot], list[Slot]]]] = {True: [], False: []}
        """The results of each group, and of the one that it did not wait for."""
        self.earlier: list[Slot] = []
        """What the current group's transfers wait for."""
        self.beside: list[Slot] = []
        """The results of a group whose host calls may still be running."""
        self.next_inputs: Sequence[Value] = ()

    def program(self, shared: Sequence[Slot] = ()) -> Program:
        update = self.update
        # State that is typed as device memory still counts as the host's: a region takes it
        # from wherever it really is.
        for (value, slot), flag in zip(self.given.items(), update.ports.inputs, strict=True):
            (self.host if flag or slot.on_host else self.device)[value] = slot
        moving = [group for group in self.schedule.groups if group.results]
        for group in self.schedule.groups:
            is_last = update.overlapped and bool(moving) and group is moving[-1]
            self.overlapping = self.backend.uses_pass and (is_last or update.slices is not None)
            self.add_group(group)
        results = list(
            map(self.result, itertools.count(), update.graph.outputs, update.ports.outputs)
        )
        if sum(update.ports.outputs) == 1 and not update.slices:
            # XLA aborts if a move to the host is the only result of a branch, ours or the
            # caller's. See `test_streamed_state_is_resharded_on_the_device`.
            at = list(update.ports.outputs).index(True)
            results[at] = self.apply("opaque", lambda x: hints.opaque(x)[0], results[at])
        for at, model in update.sharded_like.items():
            results[at] = self.shard_like(results[at], self.given[model])
        inputs = [*self.given.values(), *shared]
        return steps.without_dead_steps(Program(inputs, self.steps, results))

    def apply(self, name: str, fn: Callable[..., Array], x: Slot, *others: Slot) -> Slot:
        result = self.twin(x)
        self.steps.append(steps.Apply([x, *others], [result], name, fn))
        return result

    def twin(self, x: Slot) -> Slot:
        """A slot for a later version of `x`."""
        later = Slot(x.value, x.on_host)
        if x in self.axes:
            self.axes[later] = self.axes[x]
        return later

    def shard_like(self, x: Slot, model: Slot | None) -> Slot:
        if model is None or not hints.has_hidden_sharding(model.value.aval):
            return x
        return self.apply("shard_like", hints.shard_like, x, self.slice_of(model, x.value))

    def slice_of(self, x: Slot, value: Value) -> Slot:
        """`x` itself, unless it holds a whole array in place of a slice."""
        if x not in self.axes or self.update.slices is None:
            return x
        one, read = Slot(value, x.on_host), functools.partial(slicing.read_one, axis=self.axes[x])
        self.steps.append(
            steps.Apply([x, self.given[self.update.slices.index]], [one], "slice", read)
        )
        return one

    def written(self, x: Slot, whole: Slot | None) -> Slot:
        """`whole` with the slice `x` in it, or `x` if there is no such array."""
        if whole is None or self.update.slices is None:
            return x
        write = functools.partial(slicing.write, axis=self.axes[whole])
        result = self.apply("write_slice", write, whole, x, self.given[self.update.slices.index])
        return result

    def result(self, position: int, value: Value, on_host: bool) -> Slot:
        slices = self.update.slices
        whole = (
            self.given[slices.writes[position]] if slices and position in slices.writes else None
        )
        if on_host and whole is self.targets.get(value):
            return self.read(value, True)
        x = self.read(value, False)
        return self.stored(x, whole) if on_host else self.written(self.shard_like(x, whole), whole)

    def stored(self, x: Slot, whole: Slot | None) -> Slot:
        source = self.overlapped(self.shard_like(x, self.replaced.get(x.value) or whole))
        self.steps.append(steps.Store([source], [stored := Slot(x.value, True)]))
        return self.written(stored, whole)

    def overlapped(self, x: Slot) -> Slot:
        """The source of a copy, marked if our XLA pass should start it early and end it late."""
        if not self.overlapping:
            return x
        return self.apply("overlap", functools.partial(hints.overlapped, rank=next(self.rank)), x)

    def hold(self, holds: str, slots: Sequence[Slot], earlier: Sequence[Slot]) -> list[Slot]:
        if not (slots and earlier):
            return list(slots)
        held = list(map(self.twin, slots))
        self.steps.append(steps.Wait([*slots, *earlier], held, holds))  # pyright: ignore
        return held

    def wait(self, operands: list[Slot], also: Sequence[Slot] = ()) -> list[Slot]:
        """Holds back whatever reads `operands`, through one of them: a device array if any."""
        if not operands:
            return operands
        ranks = [(not x.value.shape, x.on_host) for x in operands]
        at = ranks.index(min(ranks))
        held = self.hold("readers", [operands[at]], [*self.earlier, *also])
        return [*operands[:at], *self.hold("merging", held, self.beside), *operands[at + 1 :]]

    def read(self, value: Value, on_host: bool) -> Slot:
        if value not in self.host and value not in self.device:
            self.device[value] = self.apply("constant", jnp.asarray, Slot(value))
        # Each move is pinned to the state's sharding, or XLA may reshard on the host's side of it.
        if on_host:
            x = self.host.get(value) or self.device[value]
            if not x.on_host:
                x = self.stored(x, self.targets.get(value))
            self.host[value] = x
            return x
        if value not in self.device:
            (source,), fetched = self.wait([self.host[value]], self.precursors()), Slot(value)
            self.steps.append(
                steps.Fetch([self.slice_of(self.overlapped(source), value)], [fetched])
            )
            self.device[value] = self.shard_like(fetched, self.host[value])
        self.device[value] = self.slice_of(self.device[value], value)
        return self.device[value]

    def define(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            (self.host if slot.on_host else self.device)[slot.value] = slot

    def precursors(self) -> list[Slot]:
        known = self.update.precursors
        return [self.given[known[value]] for value in self.next_inputs if value in known]

    def add_group(self, group: Group) -> None:
        finished = self.finished[group.hosted]
        if group.results:
            self.earlier = [self.device[v] for v in group.small_inputs if v in self.device]
            if len(finished) >= group.window:
                outcomes, beside = finished[-group.window]
                self.earlier += outcomes + beside
            self.beside = finished[-1][0] if finished and group.hosted and group.window > 1 else []
            self.next_inputs = group.next_inputs
        for work in group.work:
            self.add(work)
        beside, self.earlier, self.beside, self.next_inputs = self.beside, [], [], ()
        # The caller's loop may overwrite what control flow returns. XLA would copy it for a wait.
        is_handed_on = self.update.overlapped and any(isinstance(x, Control) for x in group.work)
        if group.results and not is_handed_on:
            finished.append(([x for value in group.results for x in self.outcomes(value)], beside))

    def outcomes(self, value: Value) -> list[Slot]:
        if found := self.update.sums.get(value):
            return [
                self.apply("sum", found.add, self.given[found.parameter], self.read(value, False))
            ]
        return [side[value] for side in (self.device, self.host) if value in side]

    def add(self, work: Work) -> None:
        match work:
            case Node():
                operands = [Slot(v) if v.literal else self.read(v, False) for v in work.inputs]
                results = [Slot(value, value.host_typed) for value in work.outputs]
                self.steps.append(steps.Compute(operands, results, work))
                self.define(results)
            case Send():
                self.read(work.value, True)
            case Region():
                self.add_region(work)
            case Control() if not work.bodies:
                self.add_parking(work.node)
            case Loop():
                self.add_loop(work)
            case Control():
                self.add_control(work)
            case Pieces():
                self.add_pieces(work)

    def add_control(self, control: Control) -> None:
        node, ports = control.node, control.ports
        operands = self.wait(list(map(self.read, node.inputs, ports.inputs)))
        replacing = [
            v for v in itertools.compress(node.outputs, ports.outputs) if v in self.replaced
        ]
        pinned = [v for v in replacing if hints.has_hidden_sharding(v.aval)]
        bodies = []
        for body in control.bodies:
            models = {value: Slot(self.replaced[value].value, True) for value in pinned}
            results = zip(
                body.update.graph.outputs, body.update.ports.outputs, node.outputs, strict=False
            )
            outer = {mine: models[v] for mine, on_host, v in results if on_host and v in models}
            bodies.append(_Orderer(body, self.backend, outer).program(list(models.values())))
        results = list(map(Slot, node.outputs, ports.outputs))
        shared = [self.replaced[value] for value in pinned]
        self.steps.append(steps.Nested([*operands, *shared], results, node, bodies, len(shared)))
        self.define([self.shard_like(x, self.replaced.get(x.value)) for x in results])

    def add_parking(self, node: Node) -> None:
        (gradient,), (parked,) = node.inputs, node.outputs
        if gradient not in self.host and self.backend.computes_ahead and self.next_inputs:
            (self.device[gradient],) = self.hold(
                "maker", [self.read(gradient, False)], self.earlier
            )
        if gradient not in self.host and len(gradient.shape) > 1:
            # A transposed gradient would keep its layout on the host, which a call cannot take.
            x = self.read(gradient, False)
            self.device[gradient] = self.apply("row_major", hints.row_major, x)
        self.host[parked] = self.read(gradient, True)

    def add_loop(self, loop: Loop) -> None:
        operands = list(map(self.read, loop.inputs, loop.ports.inputs))
        operands = self.wait(
            operands, self.precursors() or [self.read(v, False) for v in self.next_inputs]
        )
        given = {
            v: self.apply("view", functools.partial(jnp.reshape, shape=loop.views[v]), x)
            if v.shape
            else x
            for v, x in zip(loop.inputs, operands, strict=True)
        }
        for new in (new for new, old in loop.buffers.items() if old is None):
            model = next(
                given[value] for value in loop.inputs if loop.views.get(value) == loop.views[new]
            )
            given[new], blank = Slot(new), functools.partial(piece_loop.blank, result=new)
            self.steps.append(steps.Apply([model], [given[new]], "blank", blank))
        positions = [list(given).index(old or new) for new, old in loop.buffers.items()]
        results = list(map(Slot, loop.buffers, loop.ports.outputs))
        turn = _Orderer(loop.turn, self.backend, {}).program()
        self.steps.append(
            steps.Repeat(list(given.values()), results, [turn], loop.count, positions)
        )
        self.define(
            [
                self.apply("unview", functools.partial(jnp.reshape, shape=x.value.shape), x)
                for x in results
            ]
        )

    def add_pieces(self, pieces: Pieces) -> None:
        operands = list(map(self.read, pieces.inputs, pieces.ports.inputs))
        model = next(itertools.compress(operands, pieces.ports.inputs), operands[0])
        operands = [x if x is model else self.shard_like(x, model) for x in operands]
        operands = self.wait(
            operands, self.precursors() or [self.read(v, False) for v in self.next_inputs]
        )
        results = list(map(Slot, pieces.buffers, pieces.ports.outputs))
        state = list(itertools.compress(pieces.inputs, pieces.ports.inputs))
        tiled = (
            pieces.hosted is not None
            and pieces.axis < len(pieces.view) - 2
            and bool(
                self.tiled_shapes(
                    pieces.nodes, state, dict.fromkeys([*pieces.inputs, *pieces.buffers])
                )
            )
        )
        calls = [x for x in pieces.hosted or () if isinstance(x, Region)]
        laid_out = frozenset(
            v for call in calls for v in call.inputs if v.shape and self.takes_layout_hint(call, v)
        )
        self.steps.append(steps.PieceLoop(operands, results, pieces, tiled, laid_out, self.marks))
        self.define(results)

    def takes_layout_hint(self, region: Region, value: Value) -> bool:
        return region.link_bytes(value) <= self.backend.widest_layout_hint * value.size

    def tiled_shapes(
        self, nodes: Sequence[Node], state: Sequence[Value], shards: Mapping[Value, Shape | None]
    ) -> frozenset[Shape]:
        """The shapes of host arrays among `state` that `nodes` can work on in tiles.

        `shards` holds all their operands and results, each with a shard's shape if that is known.
        """
        if not (self.backend.tiled and all(map(rules.is_elementwise, nodes))):
            return frozenset()
        # Narrower types have other tiles, which differ between chips.
        shapes = {v.shape for v in state if len(v.shape) > 1} - {
            v.shape for v in state if v.itemsize != 4
        }
        candidates = ((value, shard) for value, shard in shards.items() if value.shape in shapes)
        return frozenset(
            shapes - {v.shape for v, x in candidates if not tiles.has_whole_tiles(v.aval, x)}
        )

    def add_region(self, region: Region) -> None:
        state = {value: self.host[value] for value in region.inputs if value in self.host}
        # Any resharding must happen out here: host code cannot run a collective.
        anchors = {value: state[anchor] for value, anchor in region.anchors.items()}
        operands = self.wait(
            [
                state.get(v) or self.shard_like(self.outbound(region, v), anchors.get(v))
                for v in region.inputs
            ]
        )
        if self.follows:
            at = next((at for at, x in enumerate(operands) if x.value.shape and not x.on_host), 0)
            operands[at : at + 1], self.follows = (
                self.hold("merging", operands[at : at + 1], self.follows),
                [],
            )
        if not any(value.shape for value in region.inputs):
            # The partitioner clones a constant call for each result, with the others unsharded.
            operands = [self.apply("computed", hints.computed, x) for x in operands]
        if self.backend.calls_write_temporaries and self.backend.uses_pass:
            operands = [
                self.apply("expendable", hints.expendable, x)
                if x.value.shape and x.value not in state and not x.on_host
                else x
                for x in operands
            ]
        to_host, to_device = self.call(region, operands)
        to_device = [self.shard_like(x, anchors.get(x.value)) for x in to_device]
        for x in self.hold("readers", to_device, self.precursors()):
            is_narrow = x.value in region.narrowed
            self.define([self.cast(x, x.value.aval.dtype) if is_narrow else x])
        for value, x in zip(region.to_host, to_host, strict=True):
            whole = self.targets.get(value)
            self.host[value] = self.written(self.shard_like(x, whole), whole)
        old = {
            new: state[v]
            for new, v in region.buffers.items()
            if v and state[v].on_host and state[v] not in self.axes
        }
        if old and self.backend.calls_write_temporaries:
            settled = [Slot(value, True) for value in old]
            both = [*(self.host[value] for value in old), *old.values()]
            self.steps.append(steps.Overwrite(both, settled, self.backend.uses_pass))
            self.define(settled)

    def cast(self, x: Slot, dtype: jnp.dtype) -> Slot:
        return self.apply(f"cast[{dtype}]", lambda array: array.astype(dtype), x)

    def outbound(self, region: Region, value: Value) -> Slot:
        """A device operand as it should cross the link."""
        x = self.read(value, False)
        if self.backend.computes_ahead and value.shape and self.next_inputs and not self.beside:
            (x,) = self.hold("maker", [x], self.earlier)
        if value in region.narrowed:
            x = self.cast(x, region.narrowed[value])
        if len(value.shape) > 1 and self.takes_layout_hint(region, value):
            x = self.apply("row_major", hints.row_major, x)
        return x

    def call(self, region: Region, operands: list[Slot]) -> tuple[list[Slot], list[Slot]]:
        state = [x.value for x in operands if x.on_host]
        ports = (*region.inputs, *region.to_host, *region.to_device)
        shards = {v: self.update.shards.get(region.anchors.get(v, v)) for v in ports}
        tiled = self.tiled_shapes(region.nodes, state + region.to_host if state else [], shards)

        def each(name: str, fn: Callable[[Array], Array], slots: list[Slot]) -> list[Slot]:
            return [self.apply(name, fn, x) if x.value.shape in tiled else x for x in slots]

        to_host, to_device = (
            [Slot(v, True) for v in region.to_host],
            list(map(Slot, region.to_device)),
        )
        operands = each("tiles", tiles.view, operands)
        sliced = {
            v: self.axes[x] for v, x in zip(region.inputs, operands, strict=True) if x in self.axes
        }
        marks = dict(self.marks)
        if self.update.slices:
            operands += [self.given[self.update.slices.index]] * bool(sliced)
            marks |= hook.marks(proto.SLICES_MARK)
        if self.overlapping:
            marks[proto.OVERLAP_MARK] = str(next(self.rank))
        self.steps.append(
            steps.HostCall(operands, to_host + to_device, region, tiled, marks, sliced)
        )
        return each("untile", tiles.unview, to_host), each("untile", tiles.unview, to_device)
