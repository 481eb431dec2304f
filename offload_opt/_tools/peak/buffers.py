"""The buffers of a compiled step: what writes each, from what, and which are alive together."""

import collections
import dataclasses
from collections.abc import Iterator

from offload_opt._hlo import view
from offload_opt._hlo.device.storage import Buffer, Storage, Usage
from offload_opt._hlo.shapes import Shape


@dataclasses.dataclass(frozen=True)
class Work:
    """One kernel, transfer or host call. Scalars are left out: they count turns and order work."""

    instruction: view.Instruction
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    scope: str
    """JAX's names for it and for the loops around it."""


class Buffers:
    def __init__(self, module: view.Module) -> None:
        self._storage = Storage(module)
        self._entry = module.entry
        self.shapes: dict[Buffer, Shape] = {}
        """As the first instruction that makes each has it. Fused code omits the memory space."""
        self.arguments: dict[Buffer, view.Instruction] = {}
        """With the parameter that each is."""
        for parameter in module.entry.parameters:
            self._note_shapes(parameter)
            self.arguments |= dict.fromkeys(self._storage.buffers([parameter]), parameter)
        self.work = list(self._work_in(module.entry, ""))
        self.writers: dict[Buffer, list[Work]] = collections.defaultdict(list)
        for work in self.work:
            for buffer in work.writes:
                self.writers[buffer].append(work)

    def device_bytes(self, buffer: Buffer) -> int:
        array = self.shapes.get(buffer)
        return array.nbytes if array and array.dims and not array.memory_space else 0

    def fullest(self, limit: int) -> frozenset[Buffer]:
        """Those on the device at the moment when they take the most, up to `limit` bytes.

        `limit` is the compiler's own peak. A moment that seems to need more has a result that XLA
        writes over a dying operand, so the moment after it shows what is really there.
        """
        fullest, most = frozenset[Buffer](), 0
        live = set(self.arguments)
        for size in self._moments(self._entry, live, sum(map(self.device_bytes, live))):
            if most < size <= limit:
                fullest, most = frozenset(live), size
        return frozenset(filter(self.device_bytes, fullest))

    def _moments(
        self, computation: view.Computation, live: set[Buffer], size: int
    ) -> Iterator[int]:
        """The bytes in use during and after each instruction. At each, `live` holds the buffers."""
        usage, accesses = Usage(self._storage, computation), self._storage.accesses(computation)
        callers = frozenset(live)
        yield size
        for i, freed in usage.frees(computation.instructions):
            # `Usage` has only temporaries. A result lives from its first write to the end.
            made = accesses[i].writes - live if i in accesses else frozenset()
            live |= made
            size += sum(map(self.device_bytes, made))
            yield size
            if i.op in view.CONTROL_FLOW:
                for callee in i.callees:
                    yield from self._moments(callee, live, size)
            live -= freed - callers
            size -= sum(map(self.device_bytes, freed - callers))
            yield size
        live &= callers

    def _note_shapes(self, i: view.Instruction) -> None:
        for array in self._storage.arrays[i].values():
            self.shapes.setdefault(self._storage.buffer(array), array.shape)

    def _work_in(self, computation: view.Computation, around: str) -> Iterator[Work]:
        accesses = self._storage.accesses(computation)
        for i in filter(accesses.__contains__, computation.instructions):
            access, scope = accesses[i], f"{around}/{i.scope}"
            if i.op in view.CONTROL_FLOW:
                for callee in i.callees:
                    yield from self._work_in(callee, scope)
            else:
                self._note_shapes(access.end)
                yield Work(i, self._arrays(access.reads), self._arrays(access.writes), scope)

    def _arrays(self, buffers: frozenset[Buffer]) -> frozenset[Buffer]:
        return frozenset(x for x in buffers if x in self.shapes and self.shapes[x].dims)
