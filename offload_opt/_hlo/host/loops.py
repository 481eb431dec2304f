"""Merges the host's loops over one leaf into a single loop.

XLA's CPU backend makes a loop for each result, so Adam goes through memory three times.
"""

import collections
from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._hlo import editing, proto
from offload_opt._hlo.shapes import Shape
from offload_opt._hlo.view import Computation, Instruction, Module

_ELEMENTWISE_NAMES = """
    abs add and atan2 bitcast-convert cbrt ceil clamp compare convert cosine divide erf exponential
    exponential-minus-one floor is-finite log log-plus-one logistic maximum minimum multiply negate
    not or power reduce-precision remainder round-nearest-afz round-nearest-even rsqrt select
    shift-left shift-right-arithmetic shift-right-logical sign sine sqrt subtract tan tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())


def merge(module: Module) -> set[Instruction]:
    """Edits `module`, and returns its plain loops, merged or not."""
    found = set()
    for computation in module.computations:
        if loops := list(filter(_is_plain_loop, computation.listed)):
            groups = _groups(computation, loops)
            needed = _needed(computation, groups)
            found.update(_join(group, needed) if len(group) > 1 else group[0] for group in groups)
            editing.sort(computation, dropped=set(loops) - needed)
    editing.drop_unused_computations(module)
    return found


def is_ours(i: Instruction) -> bool:
    """Whether this is a loop with some of our host work in it."""
    steps = i.callees[0].listed if i.is_loop_fusion else ()
    return any(step.op in ELEMENTWISE and step.mark(proto.MARK) is not None for step in steps)


def _is_plain_loop(i: Instruction) -> bool:
    """Whether this is our work, and each element depends only on those at its own index.

    Nothing else is safe to merge, because a result may be given the buffer of an operand.
    """
    if not is_ours(i) or i.shape.size < 2:
        return False
    arrays = set()
    for step in i.callees[0].listed:
        reads_arrays = not arrays.isdisjoint(step.operands)
        if step.shape.dims == i.shape.dims and step.shape.is_row_major:
            is_source = step.op in ("parameter", "broadcast") and not reads_arrays
            if not (is_source or step.op in ELEMENTWISE):
                return False
            arrays.add(step)
        elif reads_arrays or step.shape.parts or step.shape.size >= i.shape.size:
            return False
    return True


def _groups(computation: Computation, loops: Sequence[Instruction]) -> list[list[Instruction]]:
    """Loops that share an array and have no other work between them, each group in order.

    A control edge between two loops keeps one from overwriting what the other still reads. It
    links them too, since a merged loop reads each element before it writes any at that index.
    """
    # A path's stage rises whenever it leaves a loop for other work. So no path leaves a stage
    # and comes back to it, and merging within one makes no cycle.
    stages: dict[Instruction, int] = {}
    linked = DisjointSet(loops)
    first_user: dict[tuple[Instruction, int], Instruction] = {}
    for i in computation.listed:
        arrays = [x for x in i.sources if i in linked and x.shape.dims == i.shape.dims]
        after = (stages[x] + (x in linked and x not in arrays) for x in i.sources)
        stages[i] = max(after, default=0)
        for array in (*arrays, i) if i in linked else ():
            linked.merge(i, first_user.setdefault((array, stages[i]), i))
    groups = collections.defaultdict(list)
    for loop in loops:
        groups[linked[loop]].append(loop)
    return list(groups.values())


def _needed(computation: Computation, groups: Sequence[Sequence[Instruction]]) -> set[Instruction]:
    """The loops whose results must reach memory: all but those that only their group reads."""
    group_of = {loop: number for number, group in enumerate(groups) for loop in group}
    needed = {computation.root, *(group[-1] for group in groups)}
    for i in computation.listed:
        needed.update(x for x in i.sources if group_of.get(x) != group_of.get(i))
    return needed


def _join(group: Sequence[Instruction], needed: set[Instruction]) -> Instruction:
    """Adds one loop for `group`. Those of it that are `needed` become elements of its result."""
    body, operands = editing.successor(group[0].callees[0]), []
    inside = {}  # The step that stands for each instruction around the loop.
    for loop in group:
        copies = {}
        for step in loop.callees[0].listed:
            source = loop.operands[step.index] if step.op == "parameter" else None
            if source in inside:
                copies[step] = inside[source]
                continue
            copy = copies[step] = editing.add_copy(body, step, [copies[x] for x in step.operands])
            copy.name = step.name
            if source:
                copy.index, inside[source] = len(operands), copy
                operands.append(source)
        inside[loop] = copies[loop.callees[0].root]

    kept, name = [loop for loop in group if loop in needed], f"{group[-1].name}.merged"
    shape = Shape.tuple_of(loop.shape for loop in kept)
    body.root = editing.add(body, f"{name}.results", "tuple", shape, [inside[x] for x in kept])
    merged = editing.add_loop(group[0].parent, name, body, operands, named_after=group[-1])
    awaited = {x for loop in group for x in loop.waits_for}.difference(group)
    merged.waits_for = sorted(awaited, key=lambda i: i.id)
    for index, loop in enumerate(kept):
        editing.replace(loop, "get-tuple-element", merged, index)
    return merged
