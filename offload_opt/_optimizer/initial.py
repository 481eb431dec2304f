"""Builds an optimizer's first state on the host, without the device ever holding it.

A GPU pins room for the operands of all a program's host calls when the program starts, and never
gives it back. One program that made every master weight would pin a second copy of the model. So
there `init` runs in parts, which each send only a few weights to the host.
"""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

from offload_opt import _backends, _compat
from offload_opt._backends import hints
from offload_opt._compat import Array, Tracer
from offload_opt._compiler.ir.graph import Graph, Value, ancestors
from offload_opt._compiler.ir.update import Strategy
from offload_opt._compiler.tracing import replay
from offload_opt._flat import Flat, PyTree, label
from offload_opt._optimizer.staging import Traced
from offload_opt._state import capacity, known, owners, selection, transfers
from offload_opt._state.options import Options
from offload_opt._state.overrides import Overrides, constrain, typed_like

SMALLEST_PART = 2**26
"""Bytes of weights. Smaller parts would cost more compiles and save little."""


def initial_state(optimizer: optax.GradientTransformation, options: Options, params: Flat) -> Flat:
    with _mesh_of(params):
        return _initial_state(optimizer, options, params)


def _mesh_of(params: Flat) -> contextlib.AbstractContextManager[object]:
    """On Explicit axes, a traced `zeros_like` keeps its sharding only if the mesh is current."""
    meshes = (_compat.type_of(x).sharding.mesh for x in params.arrays)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def _trace(
    optimizer: optax.GradientTransformation, params: Flat, prepare: Callable[[PyTree], PyTree]
) -> Traced:
    def init(tree: PyTree) -> tuple[PyTree]:
        tree = prepare(tree)
        state, like = Flat.of(optimizer.init(tree)), Flat.of(tree, ())
        pairs = zip(state.arrays, owners.find(state, like), strict=True)
        typed = (x if i is None else typed_like(x, like.arrays[i]) for x, i in pairs)
        return (state.holding(typed).tree(),)

    return Traced.of(init, params)


def _initial_state(optimizer: optax.GradientTransformation, options: Options, params: Flat) -> Flat:
    init = _trace(optimizer, params, lambda tree: tree)
    types = init.types(0)
    eager = not _compat.is_staging() and not any(isinstance(x, Tracer) for x in params.arrays)
    visible = eager or any(known.sharding_of(x) is not None for x in params.arrays)
    shardings = owners.shardings(types, params) if visible else []
    on_host = selection.choose(options, types, params, shardings)
    overrides = Overrides.find(options, types, on_host, params)
    if overrides.of_params:
        init = _trace(optimizer, params, overrides.constrained)
    for (path, x), value in zip(params.items(), init.inputs[0].arrays, strict=True):
        if value in init.read and isinstance(x, jax.ShapeDtypeStruct):
            raise TypeError(
                f"This optimizer's init reads the value of {label('params', path)}, which is "
                "abstract. Pass real arrays, or call offload_opt.abstract_state(tx, params)."
            )
    if not eager:
        return _follow_parameters(_build(init, params, on_host), params, overrides)

    state = transfers.structs(types, shardings, overrides.of_state, on_host)
    _require_room(options, state, params, staged_bytes(init, params, on_host))
    targets = [x.sharding for x in state.arrays]
    if not targets:
        return types
    has_pinned_pools = _backends.likely().pool() is not None
    if not has_pinned_pools or len(parts := _divide(init, params, on_host)) <= 1:
        return _build(init, params, on_host, out_shardings=types.holding(targets))
    arrays: dict[int, Array] = {}
    for positions in parts:
        part = _only(init, params, positions)
        wanted = part.outputs[0].holding(targets[at] for at in positions)
        built = _build(part, params, [on_host[at] for at in positions], out_shardings=wanted)
        # Only a program that has ended leaves its pinned room to the next.
        arrays.update(zip(positions, jax.block_until_ready(built.arrays), strict=True))
    return types.holding(arrays[at] for at in sorted(arrays))


def _build(init: Traced, params: Flat, on_host: Sequence[bool], **jit_options: Any) -> Flat:
    """Runs `init`. A parameter that only lends its shape is no operand, so it may be abstract."""
    host_params = list(map(known.is_on_host, params.arrays))
    update = init.update({0: host_params}, {0: on_host}, Strategy(), {})
    pairs = zip(init.inputs[0].arrays, params.arrays, strict=True)
    read = [x if value in init.read else None for value, x in pairs]

    def build(arrays: list[Array | None]) -> Flat:
        return init.run(update, [params.holding(arrays)])[0]

    return build(read) if _compat.is_staging() else _backends.host_jit(build, **jit_options)(read)


def _require_room(options: Options, state: Flat, params: Flat, init_staging: int) -> None:
    pairs = zip(state.arrays, owners.find(state, params), strict=True)
    # A parameter's gradient is sharded as its state is.
    trained = {
        at: x.update(dtype=params.arrays[at].dtype)
        for x, at in pairs
        if at is not None and _compat.is_host_sharding(x.sharding)
    }.values()
    step_staging = 0 if options.mode == "stream" else capacity.staging_for(trained)
    capacity.require_room(
        state.arrays,
        gradients=sum(map(capacity.shard_bytes, trained)) if options.gradients == "host" else 0,
        staging=max(step_staging, init_staging),
    )


def _follow_parameters(state: Flat, params: Flat, overrides: Overrides) -> Flat:
    """Under `jit` on Auto axes, new arrays would otherwise be replicated."""
    arrays = []
    positions = owners.find(state, params, guess=True)
    for x, owner, override in zip(state.arrays, positions, overrides.of_state, strict=True):
        if override is not None:
            x = known.sharded_as(constrain(x, override), override)
        elif owner is not None and isinstance(params.arrays[owner], Tracer):
            x = hints.shard_like(x, params.arrays[owner])
        arrays.append(x)
    return state.holding(arrays)


def _divide(init: Traced, params: Flat, on_host: Sequence[bool]) -> list[list[int]]:
    """The positions of the state's arrays, by program.

    Each gets the state of weights that add up to the largest one, or to `SMALLEST_PART`. State
    that is made from several weights goes with the largest of them, and may send the others too.
    """
    made_from = _made_from(init, params, on_host)
    if not made_from or init.jaxpr.effects:
        return [list(range(len(on_host)))]
    # The largest comes first, so that the others can reuse its room.
    weights = sorted(made_from, key=lambda weight: weight.nbytes, reverse=True)
    limit = max(weights[0].nbytes, SMALLEST_PART)
    parts: list[list[int]] = [[]]
    sent = 0
    for weight in weights:
        if sent + weight.nbytes > limit:
            parts.append([])
            sent = 0
        parts[-1] += made_from[weight]
        sent += weight.nbytes
    parts[-1] += set(range(len(on_host))).difference(*parts)
    return list(map(sorted, parts))


def staged_bytes(init: Traced, params: Flat, on_host: Sequence[bool]) -> int:
    """What one device sends of the largest weight that host state is made from."""
    made_from = _made_from(init, params, on_host)
    pairs = zip(init.inputs[0].arrays, params.arrays, strict=True)
    sent = (
        jax.ShapeDtypeStruct(value.shape, value.aval.dtype, sharding=known.sharding_of(x))
        for value, x in pairs
        if value in made_from
    )
    return max(map(capacity.shard_bytes, sent), default=0)


def _only(init: Traced, params: Flat, positions: Sequence[int]) -> Traced:
    """The part of `init` that makes these arrays of the state, as a list."""
    outputs = [init.graph.outputs[at] for at in positions]
    graph = Graph(init.graph.inputs, ancestors(init.graph.nodes, outputs), outputs)

    def part(tree: PyTree) -> tuple[PyTree]:
        operands = init.operands([Flat.of(tree, ())])
        return (list(replay.run_graph(graph, operands, host=False)),)

    return Traced.of(part, params)


def _made_from(init: Traced, params: Flat, on_host: Sequence[bool]) -> dict[Value, list[int]]:
    """The positions of host state, by the largest weight on the device that each is made from."""
    pairs = zip(init.inputs[0].arrays, params.arrays, strict=True)
    source = {value: value for value, x in pairs if not known.is_on_host(x)}
    for node in init.graph.nodes:
        if found := [source[value] for value in node.inputs if value in source]:
            source |= dict.fromkeys(node.outputs, max(found, key=lambda weight: weight.nbytes))
    positions = collections.defaultdict(list)
    for at, value in enumerate(init.graph.outputs):
        if on_host[at] and value in source:
            positions[source[value]].append(at)
    return positions
