"""Orders one host call: its operands, the call, and the writes of its results."""

from collections.abc import Callable, Mapping, Sequence

from offload_opt._backends import hints, tiles
from offload_opt._compat import Array, Shape
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir import program as steps
from offload_opt._compiler.ir.graph import Node, Value
from offload_opt._compiler.ir.program import Slot
from offload_opt._compiler.ir.schedule import Region
from offload_opt._compiler.passes.ledger import Ledger
from offload_opt._hlo import hook, proto


def add_region(ledger: Ledger, region: Region) -> None:
    state = {value: ledger.host[value] for value in region.inputs if value in ledger.host}
    # Any resharding must happen out here: host code cannot run a collective.
    anchors = {value: state[anchor] for value, anchor in region.anchors.items()}
    operands = ledger.wait(
        [
            state.get(v) or ledger.shard_like(_outbound(ledger, region, v), anchors.get(v))
            for v in region.inputs
        ]
    )
    if ledger.follows:
        at = next((at for at, x in enumerate(operands) if x.value.shape and not x.on_host), 0)
        operands[at : at + 1], ledger.follows = (
            ledger.hold("merging", operands[at : at + 1], ledger.follows),
            [],
        )
    if not any(value.shape for value in region.inputs):
        # The partitioner clones a constant call for each result, with the others unsharded.
        operands = [ledger.apply("computed", hints.computed, x) for x in operands]
    if ledger.backend.calls_write_temporaries and ledger.backend.uses_pass:
        operands = [
            ledger.apply("expendable", hints.expendable, x)
            if x.value.shape and x.value not in state and not x.on_host
            else x
            for x in operands
        ]
    to_host, to_device = _call(ledger, region, operands)
    to_device = [ledger.shard_like(x, anchors.get(x.value)) for x in to_device]
    for x in ledger.hold("readers", to_device, ledger.precursors()):
        is_narrow = x.value in region.narrowed
        ledger.define([ledger.cast(x, x.value.aval.dtype) if is_narrow else x])
    for value, x in zip(region.to_host, to_host, strict=True):
        whole = ledger.targets.get(value)
        ledger.host[value] = ledger.written(ledger.shard_like(x, whole), whole)
    # The XLA pass shares a buffer only with the call's own operand, which may have had to wait.
    given = dict(zip(region.inputs, operands, strict=True))
    old = {
        new: given[v]
        for new, v in region.buffers.items()
        if v and state[v].on_host and state[v] not in ledger.axes
    }
    if old and ledger.backend.calls_write_temporaries:
        settled = [Slot(value, True) for value in old]
        both = [*(ledger.host[value] for value in old), *old.values()]
        ledger.steps.append(steps.Overwrite(both, settled, ledger.backend.uses_pass))
        ledger.define(settled)


def _outbound(ledger: Ledger, region: Region, value: Value) -> Slot:
    """A device operand as it should cross the link."""
    x = ledger.read(value, False)
    if ledger.backend.computes_ahead and value.shape and ledger.next_inputs and not ledger.beside:
        (x,) = ledger.hold("maker", [x], ledger.earlier)
    if value in region.narrowed:
        x = ledger.cast(x, region.narrowed[value])
    if len(value.shape) > 1 and takes_layout_hint(ledger, region, value):
        x = ledger.apply("row_major", hints.row_major, x)
    return x


def _call(ledger: Ledger, region: Region, operands: list[Slot]) -> tuple[list[Slot], list[Slot]]:
    state = [x.value for x in operands if x.on_host]
    ports = (*region.inputs, *region.to_host, *region.to_device)
    known = {v: ledger.update.shards.get(region.anchors.get(v, v)) for v in ports}
    shards = {value: shard.shape if shard else None for value, shard in known.items()}
    tiled = tiled_shapes(ledger, region.nodes, state + region.to_host if state else [], shards)

    def each(name: str, fn: Callable[[Array], Array], slots: list[Slot]) -> list[Slot]:
        return [ledger.apply(name, fn, x) if x.value.shape in tiled else x for x in slots]

    to_host, to_device = (
        [Slot(v, True) for v in region.to_host],
        list(map(Slot, region.to_device)),
    )
    operands = each("tiles", tiles.view, operands)
    sliced = {
        v: ledger.axes[x] for v, x in zip(region.inputs, operands, strict=True) if x in ledger.axes
    }
    marks = dict(ledger.marks)
    if ledger.update.slices:
        operands += [ledger.given[ledger.update.slices.index]] * bool(sliced)
        marks |= hook.marks(proto.SLICES_MARK)
    if ledger.overlapping:
        marks[proto.OVERLAP_MARK] = str(next(ledger.rank))
    ledger.steps.append(steps.HostCall(operands, to_host + to_device, region, tiled, marks, sliced))
    return each("untile", tiles.unview, to_host), each("untile", tiles.unview, to_device)


def takes_layout_hint(ledger: Ledger, region: Region, value: Value) -> bool:
    return region.link_bytes(value) <= ledger.backend.widest_layout_hint * value.size


def tiled_shapes(
    ledger: Ledger,
    nodes: Sequence[Node],
    state: Sequence[Value],
    shards: Mapping[Value, Shape | None],
) -> frozenset[Shape]:
    """The shapes of host arrays among `state` that `nodes` can work on in tiles.

    `shards` holds all their operands and results, each with a shard's shape if that is known.
    """
    if not (ledger.backend.tiled and all(map(rules.is_elementwise, nodes))):
        return frozenset()
    # Narrower types have other tiles, which differ between chips.
    shapes = {v.shape for v in state if len(v.shape) > 1} - {
        v.shape for v in state if v.itemsize != 4
    }
    candidates = ((value, shard) for value, shard in shards.items() if value.shape in shapes)
    return frozenset(
        shapes - {v.shape for v, x in candidates if not tiles.has_whole_tiles(v.aval, x)}
    )
