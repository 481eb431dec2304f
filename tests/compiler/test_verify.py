"""Each of the verifier's rules, on a real program with one fault planted in it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from offload_opt._backends import cuda
from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir import verify
from offload_opt._compiler.ir.graph import Graph
from offload_opt._compiler.ir.update import Facts, Ports, Strategy, Update
from offload_opt._compiler.passes import emit, pipeline
from offload_opt._compiler.passes.order import order
from offload_opt._compiler.tracing.trace import trace


def update(mode="host"):
    sharding = NamedSharding(AbstractMesh((2,), ("data",), (AxisType.Auto,)), jax.P("data"))
    x = jax.ShapeDtypeStruct((8, 128), jnp.float32, sharding=sharding)
    graph = trace(lambda x, state: [x * state, x + state], [x, x])
    ports, state = Ports([False, True], [False, True]), graph.inputs[1]
    replaces = {graph.outputs[1]: state}
    return Update(graph, ports, Strategy(mode), Facts(on_host={state}), replaces)


def without(program, doomed):
    """`program`, with the readers of one op's result reading its first operand."""
    old = dict(zip(doomed.outputs, doomed.inputs, strict=False))

    def renamed(slots):
        return [old.get(slot, slot) for slot in slots]

    rest = [
        dataclasses.replace(x, inputs=renamed(x.inputs)) for x in program.ops if x is not doomed
    ]
    return dataclasses.replace(program, ops=rest, outputs=renamed(program.outputs))


@pytest.mark.parametrize(("mode", "count"), [("host", 2), ("stream", 2)])
def test_every_pin_is_needed(mode, count):
    program = verify.verify(pipeline.compile_update(update(mode), cuda.BACKEND))
    pins = [op for op in program.ops if isinstance(op, ops.Pin)]
    assert len(pins) == count  # One array crosses each way.
    for pin in pins:
        assert pin.inputs[1] is program.inputs[1]
        with pytest.raises(verify.CompilerFault, match="with no pin"):
            verify.verify(without(program, pin))


def test_nothing_is_emitted_unpinned():
    unpinned = order(pipeline.schedule(update(), cuda.BACKEND), cuda.BACKEND)
    with pytest.raises(verify.CompilerFault, match="with no pin"):
        emit.emit(unpinned, [None, None])


def test_an_operand_that_nothing_defines():
    program = pipeline.compile_update(update(), cuda.BACKEND)
    with pytest.raises(verify.CompilerFault, match="nothing defines"):
        verify.verify(dataclasses.replace(program, ops=program.ops[1:]))


def test_a_graph_is_checked_after_each_pass(monkeypatch):
    def forgets_a_node(update, _):
        graph = update.graph
        return dataclasses.replace(
            update, graph=Graph(graph.inputs, graph.nodes[1:], graph.outputs)
        )

    monkeypatch.setattr(pipeline, "rewrite", forgets_a_node)
    with pytest.raises(verify.CompilerFault, match="nothing defines"):
        pipeline.schedule(update(), cuda.BACKEND)


def test_a_read_after_an_overwrite():
    program = pipeline.compile_update(update(), cuda.BACKEND)
    (overwrite,) = (op for op in program.ops if isinstance(op, ops.Overwrite))
    with pytest.raises(verify.CompilerFault, match="after its overwrite"):
        verify.verify(dataclasses.replace(program, outputs=[overwrite.inputs[-1]]))
