"""Orders the loops that update large leaves a piece at a time."""

import functools
import itertools

import jax.numpy as jnp

from offload_opt._compiler.ir import program as steps
from offload_opt._compiler.ir.program import Program, Slot
from offload_opt._compiler.ir.schedule import Loop, Pieces, Region
from offload_opt._compiler.passes import order_calls, piece_loop
from offload_opt._compiler.passes.ledger import Ledger


def add_loop(ledger: Ledger, loop: Loop, turn: Program) -> None:
    operands = list(map(ledger.read, loop.inputs, loop.ports.inputs))
    # Or XLA may shard a gradient in some other way, and reshard every piece of it.
    slots = dict(zip(loop.inputs, operands, strict=True))
    models = {value: slots[model] for value, model in loop.models.items()}
    operands = [ledger.shard_like(x, models.get(value)) for value, x in slots.items()]
    operands = ledger.wait(
        operands, ledger.precursors() or [ledger.read(v, False) for v in ledger.next_inputs]
    )
    given = {
        v: ledger.apply("view", functools.partial(jnp.reshape, shape=loop.views[v]), x)
        if v.shape
        else x
        for v, x in zip(loop.inputs, operands, strict=True)
    }
    for new in (new for new, old in loop.buffers.items() if old is None):
        model = next(
            given[value] for value in loop.inputs if loop.views.get(value) == loop.views[new]
        )
        given[new], blank = Slot(new), functools.partial(piece_loop.blank, result=new)
        ledger.steps.append(steps.Apply([model], [given[new]], "blank", blank))
    positions = [list(given).index(old or new) for new, old in loop.buffers.items()]
    results = list(map(Slot, loop.buffers, loop.ports.outputs))
    ledger.steps.append(steps.Repeat(list(given.values()), results, [turn], loop.count, positions))
    results = [
        ledger.apply("unview", functools.partial(jnp.reshape, shape=x.value.shape), x)
        for x in results
    ]
    ledger.define([ledger.shard_like(x, models.get(x.value)) for x in results])


def add_pieces(ledger: Ledger, pieces: Pieces) -> None:
    operands = list(map(ledger.read, pieces.inputs, pieces.ports.inputs))
    model = next(itertools.compress(operands, pieces.ports.inputs), operands[0])
    operands = [x if x is model else ledger.shard_like(x, model) for x in operands]
    operands = ledger.wait(
        operands, ledger.precursors() or [ledger.read(v, False) for v in ledger.next_inputs]
    )
    results = list(map(Slot, pieces.buffers, pieces.ports.outputs))
    state = list(itertools.compress(pieces.inputs, pieces.ports.inputs))
    tiled = (
        pieces.hosted is not None
        and pieces.axis < len(pieces.view) - 2
        and bool(
            order_calls.tiled_shapes(
                ledger, pieces.nodes, state, dict.fromkeys([*pieces.inputs, *pieces.buffers])
            )
        )
    )
    calls = [x for x in pieces.hosted or () if isinstance(x, Region)]
    laid_out = frozenset(
        v
        for call in calls
        for v in call.inputs
        if v.shape and order_calls.takes_layout_hint(ledger, call, v)
    )
    ledger.steps.append(steps.PieceLoop(operands, results, pieces, tiled, laid_out, ledger.marks))
    ledger.define(results)
