"""Makes a schedule safe to reorder, and checks a reordered one.

In XLA's order a buffer is overwritten only after its last reader, but often no edge says so.
`pin` adds those edges. Any order that follows the edges then computes the same:

    y = dot(x, old)                    y = dot(x, old)
    new = copy(fetched)        ->      new = copy(fetched), control-predecessors={y}
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

from offload_opt._hlo import editing
from offload_opt._hlo.device.storage import Access, Array, Buffer, Storage
from offload_opt._hlo.view import Computation, Instruction, Module

Waits = Mapping[Instruction, set[Instruction]]


def waits(storage: Storage, computation: Computation) -> Waits:
    """For each instruction that overwrites a buffer, those that must have finished with it."""
    accesses = storage.accesses(computation)
    place = {i: at for at, i in enumerate(computation.schedule)}
    since_last_write: dict[Buffer, list[Instruction]] = collections.defaultdict(list)
    found = collections.defaultdict(set)
    for i in filter(accesses.__contains__, computation.schedule):
        access = accesses[i]
        for buffer in access.writes:
            for earlier in since_last_write.pop(buffer, ()):
                end = accesses[earlier].end
                if place[end] < place[i]:
                    found[i].add(end)
                else:
                    # XLA lets the two overlap, so they only seem to share. The next writer may
                    # really do so, and must still wait for the end.
                    found[i].add(earlier)
                    since_last_write[buffer].append(earlier)
        for buffer in access.reads | access.writes:
            since_last_write[buffer].append(i)
    return found


def pin(module: Module) -> Waits:
    """Turns what XLA's order alone guarantees into control dependencies, and returns those."""
    storage, added = Storage(module), {}
    for computation in module.device_computations():
        for i, earlier in waits(storage, computation).items():
            added[i] = earlier.difference(i.sources)
            i.waits_for += sorted(added[i], key=lambda x: x.id)
        editing.sort(computation)
    return added


def unpin(added: Waits) -> None:
    """Once the order is final. An instruction with such an edge could not be rematerialized."""
    for i, ours in added.items():
        i.waits_for = [x for x in i.waits_for if x not in ours]


def faults(module: Module) -> set[str]:
    """Walks each schedule, and describes every step that would not find its operands intact.

    It does not use the edges that `pin` adds, so it also finds one that is missing.
    """
    storage, found = Storage(module), set[str]()
    for computation in module.device_computations():
        # The walk takes for granted that operands come first.
        found.update(set(_misplaced(computation)) or _overwritten(storage, computation))
    return found


def _misplaced(computation: Computation) -> Iterator[str]:
    if collections.Counter(computation.schedule) != collections.Counter(computation.listed):
        yield f"{computation.name} does not run each instruction once"
        return
    place = {i: at for at, i in enumerate(computation.schedule)}
    for i in computation.schedule:
        if any(place[source] > place[i] for source in i.sources):
            yield f"{i.name} runs before something that it needs"


def _overwritten(storage: Storage, computation: Computation) -> Iterator[str]:
    """Follows what each buffer holds as one computation runs."""
    last_writer: dict[Buffer, Instruction] = {}
    writer_of: dict[Array, Instruction | None] = {}  # Whose write an array stands for.
    in_flight: dict[Instruction, Access] = {}  # Asynchronous work, by the instruction that ends it.

    def are_intact(operands: Sequence[Instruction]) -> bool:
        arrays = (array for x in operands for array in storage.arrays[x].values())
        return all(writer_of.get(x) is last_writer.get(storage.buffer(x)) for x in arrays)

    accesses = storage.accesses(computation)
    for i in computation.schedule:
        in_flight.pop(i, None)
        if (access := accesses.get(i)) is None:
            continue
        if not are_intact(i.operands):
            yield f"{i.name} reads a buffer that has been overwritten"
        if any(_collide(access, other) for other in in_flight.values()):
            yield f"{i.name} uses a buffer while a transfer does"
        last_writer.update(dict.fromkeys(access.writes, i))
        for array in storage.arrays[access.end].values():
            writer_of[array] = last_writer.get(storage.buffer(array))
        if access.end is not i:
            in_flight[access.end] = access
    if not are_intact([computation.root]):
        yield f"{computation.root.name} returns a buffer that has been overwritten"


def _collide(one: Access, other: Access) -> bool:
    return bool(one.writes & (other.reads | other.writes) or other.writes & one.reads)
