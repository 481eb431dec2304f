"""Stages one region as a call to the host."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from offload_opt import _compat
from offload_opt._backends import hints, tiles
from offload_opt._compat import DEVICE, HOST, Array, Type
from offload_opt._compiler.analysis import slicing
from offload_opt._compiler.ir import Value
from offload_opt._compiler.ir.program import HostCall, Marks
from offload_opt._compiler.ir.schedule import Region
from offload_opt._compiler.tracing import replay
from offload_opt._hlo import proto

Results = tuple[list[Array], list[Array]]
"""For the host, and for the device."""

# Far longer than any matmul, so the scheduler puts all the device work it can beside the call.
_LATENCY_NS = 10**7


def run(op: HostCall, arrays: Sequence[Array]) -> list[Array]:
    region, sizes = op.region, sorted({slab.size for slab in op.slabs.values()})

    def view(aval: Type) -> Type:
        return tiles.view_type(aval) if aval.shape in op.tiled else aval

    def body(*xs: Array) -> Results:
        parts = dict(zip(region.inputs, xs, strict=False))
        starts = dict(zip(sizes, xs[len(parts) :], strict=True))
        for value, slab in op.slabs.items():
            parts[value] = slicing.read_from(parts[value], starts[slab.size], slab.size, slab.axis)
        return compute(region, list(parts.values()), view if op.tiled else None)

    # The device works out where a slab starts, as it does for the write. Our XLA pass updates a
    # slab in place only if it is read and written at one and the same operand.
    operands = [*arrays[: len(region.inputs)], *(slicing.start_of(arrays[-1], n) for n in sizes)]
    for at, value in enumerate(region.inputs):
        if value in op.expendable:
            operands[at] = hints.marked(operands[at], {proto.MARK: op.marks[proto.MARK]})
        if value.shape in op.tiled:
            operands[at] = tiles.view(operands[at])
    to_host, to_device = call(region, body, operands, op.marks)
    pairs = zip(to_host + to_device, op.outputs, strict=True)
    return [tiles.unview(x) if slot.value.shape in op.tiled else x for x, slot in pairs]


def outbound(x: Array, dtype: np.dtype | None, row_major: bool) -> Array:
    """A device array in the form in which it should cross the link."""
    x = x if dtype is None else x.astype(dtype)
    return hints.row_major(x) if row_major else x


def restore_type(x: Array, value: Value) -> Array:
    """Undoes the narrowing of a value that has crossed the link."""
    return x if jax.typeof(x).dtype == value.aval.dtype else x.astype(value.aval.dtype)


def compute(region: Region, operands: Sequence[Array], view: replay.View = None) -> Results:
    """The region's own work, as host code."""
    known = {v: restore_type(x, v) for v, x in zip(region.inputs, operands, strict=True)}
    for node in region.nodes:
        replay.run([node], known, host=True, view=view)
        known.update((v, hints.distinct(known[v])) for v in node.outputs if v in region.guarded)
    narrowed = region.narrowed
    to_device = [
        known[v].astype(narrowed[v]) if v in narrowed else known[v] for v in region.to_device
    ]
    return [known[v] for v in region.to_host], to_device


def call(
    region: Region, body: Callable[..., Results], operands: Sequence[Array], marks: Marks
) -> Results:
    """Calls `body` on the host, where it sees device types."""

    def enter(*args: Array) -> Results:
        to_host, to_device = body(*(hints.retag(x, DEVICE) for x in args))
        return [hints.retag(x, HOST) for x in to_host], to_device

    spaces = ([HOST] * len(region.to_host), [DEVICE] * len(region.to_device))
    with jax.named_scope("offload_host"), set_xla_metadata(latency_metadata=_LATENCY_NS, **marks):  # pyright: ignore
        return _compat.host_region(enter, spaces)(*operands)
