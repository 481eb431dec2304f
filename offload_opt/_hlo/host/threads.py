"""Spreads each of the host's loops over the cores.

The TPU compiler gives a loop one thread. Elsewhere XLA gives one to a loop that writes a slice in
place, and the square root of the cores to one that is bound by memory.
"""

import json
import math
from collections.abc import Sequence

from offload_opt._hlo.host import loops
from offload_opt._hlo.proto import Message

_ELEMENTS_A_THREAD = 2**16


def partition(module: Message, threads: int) -> bool:
    """Edits `module`, and says whether it changed."""
    bodies = {computation.id: computation for computation in module.computations}
    changed = False
    for loop in (i for c in module.computations for i in c.instructions):
        if loops.is_ours(loop, bodies) and (
            shape := _written(bodies[loop.called_computation_ids[0]])
        ):
            config = {"outer_dimension_partitions": _partitions(shape, threads)}
            loop.backend_config = json.dumps(config).encode()
            changed = True
    return changed


def _written(body: Message) -> Sequence[int]:
    """The shape that a loop runs over, or none if it is not one that we know."""
    steps = {step.id: step for step in body.instructions}
    written = steps[body.root_id]
    if is_merged := written.opcode == "tuple":
        written = steps[written.operand_ids[0]]
    if written.opcode == "dynamic-update-slice":
        written = steps[written.operand_ids[1]]
    elif not is_merged and written.opcode not in loops.ELEMENTWISE:
        return ()
    return written.shape.dimensions if loops.is_row_major(written.shape) else ()


def _partitions(shape: Sequence[int], threads: int) -> list[str]:
    left = min(threads, math.prod(shape) // _ELEMENTS_A_THREAD)
    parts = []
    for length in shape:
        if left > 1:
            parts.append(str(min(length, left)))
            left //= length
    return parts
