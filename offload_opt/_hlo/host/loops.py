"""Merges the host's loops over one leaf into a single loop.

XLA's CPU backend makes a loop for each result, so Adam goes through memory three times.
"""

import collections
import math
from collections.abc import Mapping, Sequence

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._hlo import editing, proto
from offload_opt._hlo.proto import Message

_ELEMENTWISE_NAMES = """
    abs add and atan2 bitcast-convert cbrt ceil clamp compare convert cosine divide erf exponential
    exponential-minus-one floor is-finite log log-plus-one logistic maximum minimum multiply negate
    not or power reduce-precision remainder round-nearest-afz round-nearest-even rsqrt select
    shift-left shift-right-arithmetic shift-right-logical sign sine sqrt subtract tan tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())


def merge(module: Message) -> set[int]:
    """Edits `module`, and returns the ids of its plain loops, merged or not."""
    bodies = {computation.id: computation for computation in module.computations}
    emptied: set[int] = set()
    found: set[int] = set()
    for computation in module.computations:
        loops = {i.id: i for i in computation.instructions if _is_plain_loop(i, bodies)}
        if not loops:
            continue
        groups = _groups(computation.instructions, loops)
        needed = _needed(computation, groups)
        ids = proto.unused_ids(computation)
        for group in groups:
            if len(group) == 1:
                found.add(group[0].id)
                continue
            emptied.update(loop.called_computation_ids[0] for loop in group[1:])
            merged = computation.instructions.add(id=next(ids))
            found.add(merged.id)
            _join(group, [loop for loop in group if loop.id in needed], bodies, merged)
        editing.sort(computation, {loop.id for loop in loops.values()} - needed)
    module.computations.sort(key=lambda computation: computation.id in emptied)
    del module.computations[len(module.computations) - len(emptied) :]
    return found


def is_ours(instruction: Message, bodies: Mapping[int, Message]) -> bool:
    """Whether this is a loop with some of our host work in it."""
    return instruction.fusion_kind == "kLoop" and any(
        step.opcode in ELEMENTWISE and proto.is_marked(step)
        for step in bodies[instruction.called_computation_ids[0]].instructions
    )


def is_row_major(shape: Message) -> bool:
    return shape.layout.minor_to_major == list(reversed(range(len(shape.dimensions))))


def _is_plain_loop(instruction: Message, bodies: Mapping[int, Message]) -> bool:
    """Whether this is our work, and each element depends only on those at its own index.

    Nothing else is safe to merge, because a result may be given the buffer of an operand.
    """
    shape = list(instruction.shape.dimensions)
    if math.prod(shape) < 2 or not is_ours(instruction, bodies):
        return False
    body = bodies[instruction.called_computation_ids[0]].instructions
    arrays: set[int] = set()
    for step in body:
        reads_arrays = not arrays.isdisjoint(step.operand_ids)
        if step.shape.dimensions == shape and is_row_major(step.shape):
            is_source = step.opcode in ("parameter", "broadcast") and not reads_arrays
            if not (is_source or step.opcode in ELEMENTWISE):
                return False
            arrays.add(step.id)
        elif reads_arrays or math.prod(step.shape.dimensions) >= math.prod(shape):
            return False
    return not any(step.shape.tuple_shapes for step in body)


def _groups(instructions: Sequence[Message], loops: Mapping[int, Message]) -> list[list[Message]]:
    """Loops that share an array and have no other work between them, each group in order.

    A control edge between two loops keeps one from overwriting what the other still reads. It
    links them too, since a merged loop reads each element before it writes any at that index.
    """
    shapes = {i.id: tuple(i.shape.dimensions) for i in instructions}
    # A path's stage rises whenever it leaves a loop for other work. So no path leaves a stage
    # and comes back to it, and merging within one makes no cycle.
    stages: dict[int, int] = {}
    linked = DisjointSet(loops)
    first_user: dict[tuple[int, int], int] = {}
    for instruction in instructions:
        this = instruction.id
        sources = (*instruction.operand_ids, *instruction.control_predecessor_ids)
        arrays = [x for x in sources if this in loops and shapes[x] == shapes[this]]
        stages[this] = max(
            (stages[x] + (x in loops and x not in arrays) for x in sources), default=0
        )
        for array in (*arrays, this) if this in loops else ():
            linked.merge(this, first_user.setdefault((array, stages[this]), this))
    groups = collections.defaultdict(list)
    for number, loop in loops.items():
        groups[linked[number]].append(loop)
    return list(groups.values())


def _needed(computation: Message, groups: Sequence[Sequence[Message]]) -> set[int]:
    """The loops whose results must reach memory: all but those that only their group reads."""
    group_of = {loop.id: number for number, group in enumerate(groups) for loop in group}
    return {computation.root_id, *(group[-1].id for group in groups)} | {
        source
        for i in computation.instructions
        for source in (*i.operand_ids, *i.control_predecessor_ids)
        if group_of.get(source) != group_of.get(i.id)
    }


def _join(
    group: Sequence[Message],
    kept: Sequence[Message],
    bodies: Mapping[int, Message],
    merged: Message,
) -> None:
    """Fills in `merged` as one loop for `group`. Those `kept` become elements of its result."""
    body = bodies[group[0].called_computation_ids[0]]
    joined = type(body)()
    first_id = min(step.id for step in body.instructions)
    inside: dict[int, int] = {}  # The step that stands for each instruction around the loop.
    for loop in group:
        part, renamed = bodies[loop.called_computation_ids[0]], {}
        for step in part.instructions:
            source = loop.operand_ids[step.parameter_number] if step.opcode == "parameter" else None
            if source in inside:
                renamed[step.id] = inside[source]
                continue
            joined.instructions.append(step)
            copy = joined.instructions[-1]
            copy.id = renamed[step.id] = first_id + len(joined.instructions) - 1
            copy.operand_ids[:] = [renamed[x] for x in step.operand_ids]
            if source is not None:
                copy.parameter_number = len(merged.operand_ids)
                merged.operand_ids.append(source)
                inside[source] = copy.id
        inside[loop.id] = renamed[part.root_id]

    merged.name, merged.opcode, merged.fusion_kind = f"{group[-1].name}.merged", "fusion", "kLoop"
    merged.metadata.CopyFrom(group[-1].metadata)
    merged.called_computation_ids.append(body.id)
    awaited = {x for loop in group for x in loop.control_predecessor_ids}
    merged.control_predecessor_ids.extend(sorted(awaited - {loop.id for loop in group}))
    merged.shape.element_type = proto.TUPLE
    merged.shape.tuple_shapes.extend(loop.shape for loop in kept)
    root = joined.instructions.add(
        name=f"{merged.name}.results",
        opcode="tuple",
        id=first_id + len(joined.instructions),
        shape=merged.shape,
        operand_ids=[inside[loop.id] for loop in kept],
    )
    del body.instructions[:]
    body.instructions.extend(joined.instructions)
    body.root_id = root.id
    body.ClearField("program_shape")
    for index, loop in enumerate(kept):
        element = type(loop)(name=loop.name, id=loop.id, shape=loop.shape, tuple_index=index)
        element.opcode, element.operand_ids[:] = "get-tuple-element", [merged.id]
        loop.CopyFrom(element)
