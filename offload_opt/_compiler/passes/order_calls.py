"""Orders one host call: its operands, the call, and the writes of its results."""

from collections.abc import Mapping, Sequence

from offload_opt._backends import hints, tiles
from offload_opt._backends.record import Backend
from offload_opt._compat import Shape
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir.graph import Node, Value
from offload_opt._compiler.ir.program import Slot
from offload_opt._compiler.ir.schedule import Region
from offload_opt._compiler.passes.ledger import Ledger
from offload_opt._hlo import proto


def add_region(ledger: Ledger, region: Region) -> None:
    sent = [value for value in region.inputs if value not in ledger.host]
    operands = dict(zip(region.inputs, _operands(ledger, region), strict=True))
    to_host = [Slot(value, True) for value in region.to_host]
    to_device = list(map(Slot, region.to_device))
    ledger.ops.append(_call(ledger, region, operands, sent, to_host + to_device))

    for slot in ledger.hold("readers", to_device, ledger.precursors()):
        if slot.value in region.narrowed:
            dtype = slot.value.aval.dtype
            slot = ledger.apply(f"cast[{dtype}]", lambda x, dtype=dtype: x.astype(dtype), slot)
        ledger.define([slot])
    for slot in to_host:
        ledger.host[slot.value] = ledger.written(slot, ledger.targets.get(slot.value))
    if ledger.backend.calls_write_temporaries:
        _overwrite_state(ledger, region, operands)


def _operands(ledger: Ledger, region: Region) -> list[Slot]:
    """In the form that they cross the link in, and held back until the call may start."""
    operands = []
    for value in region.inputs:
        if value in ledger.host:
            operands.append(ledger.host[value])
            continue
        slot = ledger.read(value, False) if ledger.beside else ledger.made_late(value)
        row_major = len(value.shape) > 1 and takes_layout_hint(ledger.backend, region, value)
        operands.append(
            ledger.outbound(slot, dtype=region.narrowed.get(value), row_major=row_major)
        )
    operands = ledger.wait(operands)
    if ledger.follows:
        at = next((at for at, x in enumerate(operands) if x.value.shape and not x.on_host), 0)
        operands[at : at + 1] = ledger.hold("merging", operands[at : at + 1], ledger.follows)
        ledger.follows = []
    if not any(value.shape for value in region.inputs):
        # The partitioner clones a constant call for each result, with the others unsharded.
        operands = [ledger.apply("computed", hints.computed, slot) for slot in operands]
    return operands


def _call(
    ledger: Ledger,
    region: Region,
    operands: Mapping[Value, Slot],
    sent: Sequence[Value],
    results: list[Slot],
) -> ops.HostCall:
    backend, inputs = ledger.backend, list(operands.values())
    slabs = {value: ledger.slabs[x] for value, x in operands.items() if x in ledger.slabs}
    marks = backend.marks(proto.MARK, *[proto.SLICES_MARK] * bool(ledger.update.turn))
    shares_buffers = backend.calls_write_temporaries and backend.uses_pass
    return ops.HostCall(
        [*inputs, ledger.index] if slabs else inputs,
        results,
        region,
        slabs,
        _tiled(ledger, region, [slot.value for slot in inputs if slot.on_host]),
        {**marks, **ledger.overlap_marks()},
        frozenset(value for value in sent if value.shape and shares_buffers),
    )


def _overwrite_state(ledger: Ledger, region: Region, operands: Mapping[Value, Slot]) -> None:
    # The XLA pass shares a buffer only with the call's own operand, which may have had to wait.
    replaced = {}
    for new, old in region.buffers.items():
        if old and operands[old].on_host and operands[old] not in ledger.slabs:
            replaced[new] = operands[old]
    if replaced:
        settled = [Slot(value, True) for value in replaced]
        both = [*(ledger.host[value] for value in replaced), *replaced.values()]
        ledger.ops.append(ops.Overwrite(both, settled, ledger.backend.marks(proto.OVERWRITE_MARK)))
        ledger.define(settled)


def takes_layout_hint(backend: Backend, region: Region, value: Value) -> bool:
    return region.link_bytes(value) <= backend.widest_layout_hint * value.size


def _tiled(ledger: Ledger, region: Region, state: list[Value]) -> frozenset[Shape]:
    if not (ledger.backend.tiled and state):
        return frozenset()
    shards: dict[Value, Shape | None] = {}
    for value in (*region.inputs, *region.to_host, *region.to_device):
        shard = ledger.update.facts.shards.get(region.state_of.get(value, value))
        shards[value] = shard.shape if shard else None
    return tiled_shapes(region.nodes, state + region.to_host, shards)


def tiled_shapes(
    nodes: Sequence[Node], state: Sequence[Value], shards: Mapping[Value, Shape | None]
) -> frozenset[Shape]:
    """The shapes of host arrays among `state` that `nodes` can work on in tiles.

    `shards` holds all their operands and results, each with a shard's shape if that is known.
    """
    if not all(map(rules.is_elementwise, nodes)):
        return frozenset()
    shapes: set[Shape] = {value.shape for value in state if len(value.shape) > 1}
    # Narrower types have other tiles, which differ between chips.
    shapes -= {value.shape for value in state if value.itemsize != 4}
    for value, shard in shards.items():
        if value.shape in shapes and not tiles.has_whole_tiles(value.aval, shard):
            shapes.remove(value.shape)
    return frozenset(shapes)
