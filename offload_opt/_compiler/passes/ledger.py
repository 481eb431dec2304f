"""What the order pass has written so far, and the moves and waits that it builds from."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp

from offload_opt._backends import hints
from offload_opt._backends.record import Backend
from offload_opt._compat import Array
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.ir import program as steps
from offload_opt._compiler.ir.graph import Value
from offload_opt._compiler.ir.program import Slot
from offload_opt._compiler.ir.schedule import Schedule
from offload_opt._compiler.passes import parking, regions
from offload_opt._hlo import hook


class Ledger:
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
        self.specs = {x.whole: x.shard.spec for x in windows.values() if x.shard}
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
        self.needs_signing = (
            backend.uses_pass
            and backend.pass_stages is hook.WHOLE_PROGRAM
            and self.update.in_step
            and not any(group.hosted for group in schedule.groups)
        )
        """Whether nothing yet shows the step to the pass that mends a GPU's schedule."""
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

    @functools.cached_property
    def anchors(self) -> dict[Value, Slot]:
        """For each gradient that waits on the host, the state that it must be sharded like."""
        graph = self.update.graph
        parked = [node.outputs[0] for node in graph.nodes if parking.is_parking(node)]
        state = list(itertools.compress(graph.inputs, self.update.ports.inputs))
        found = regions.anchors_of(graph.nodes, state, parked)
        return {value: self.given[anchor] for value, anchor in found.items()}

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
        if (spec := self.specs.get(model.value)) is not None and not x.on_host:
            x = self.apply("shard_exactly", functools.partial(hints.shard_exactly, spec=spec), x)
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
        return self.apply("write_slice", write, whole, x, self.given[self.update.slices.index])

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
        needs_signing, self.needs_signing = self.needs_signing, False
        if not self.overlapping:
            return self.apply("sign", hints.signed, x) if needs_signing else x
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

    def cast(self, x: Slot, dtype: jnp.dtype) -> Slot:
        return self.apply(f"cast[{dtype}]", lambda array: array.astype(dtype), x)
