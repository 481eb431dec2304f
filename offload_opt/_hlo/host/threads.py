"""Spreads each of the host's loops over the cores.

The TPU compiler gives a loop one thread. Elsewhere XLA gives one to a loop that writes a slice in
place, and the square root of the cores to one that is bound by memory.
"""

import json
import math
from collections.abc import Sequence

from offload_opt._hlo.host import loops
from offload_opt._hlo.view import Computation, Module

_ELEMENTS_A_THREAD = 2**16


def partition(module: Module, threads: int) -> bool:
    """Edits `module`, and says whether it changed."""
    changed = False
    for loop in filter(loops.is_ours, module.instructions()):
        if shape := _written(loop.callees[0]):
            config = {"outer_dimension_partitions": _partitions(shape, threads)}
            loop.backend_config, changed = json.dumps(config).encode(), True
    return changed


def _written(body: Computation) -> Sequence[int]:
    """The shape that a loop runs over, or none if it is not one that we know."""
    is_merged = body.root.op == "tuple"
    written = body.root.operands[0] if is_merged else body.root
    if written.op == "dynamic-update-slice":
        written = written.operands[1]
    elif not is_merged and written.op not in loops.ELEMENTWISE:
        return ()
    return written.shape.dims if written.shape.is_row_major else ()


def _partitions(shape: Sequence[int], threads: int) -> list[str]:
    left = min(threads, math.prod(shape) // _ELEMENTS_A_THREAD)
    parts = []
    for length in shape:
        if left > 1:
            parts.append(str(min(length, left)))
            left //= length
    return parts
