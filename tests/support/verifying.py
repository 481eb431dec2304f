"""Checks what each pass of the compiler is given. Users pay only for a check of the last result."""

import functools

from offload_opt._compiler.ir import program as ops
from offload_opt._compiler.ir import verify
from offload_opt._compiler.passes import pipeline
from offload_opt._compiler.step import (
    activations,
    adopt,
    ahead,
    layer_fetch,
    leaf_fetch,
    merge_scans,
    sink,
    whole_step,
)

PASSES = {
    pipeline: ["place", "group", "order", "pin"],
    adopt: ["adopt"],
    merge_scans: ["merge"],
    layer_fetch: ["into_loops", "into_scans"],
    activations: ["to_host"],
    ahead: ["update_ahead"],
    sink: ["sink"],
    leaf_fetch: ["near_readers"],
    whole_step: ["_in_sequence"],
}


def between_passes():
    for module, names in PASSES.items():
        for name in names:
            setattr(module, name, functools.partial(_checked, getattr(module, name)))


def _checked(run, record, *args, **options):
    if isinstance(record, ops.Program):
        _check_unpinned(record)
    else:
        holder = getattr(record, "update", record)
        _check_graph(getattr(holder, "graph", holder))
    return run(record, *args, **options)


def _check_unpinned(program):
    verify.require_definitions(program)
    verify.require_no_stale_reads(program)
    for op in program.ops:
        for body in ops.bodies_of(op):
            _check_unpinned(body)


def _check_graph(graph):
    defined = set(graph.inputs)

    def require(values, reader):
        if any(value not in defined and value.constant is None for value in values):
            raise verify.CompilerFault(f"{reader} reads a value that nothing defines")

    for node in graph.nodes:
        require(node.inputs, node.name)
        defined.update(node.outputs)
        for inner in [node.update.graph] if node.update else node.bodies:
            _check_graph(inner)
    require(graph.outputs, "the result")
