"""The equation that an update leaves in a jaxpr. It is compiled when its backend is known.

`whole_step` finds markers and compiles them with the step around them. One that it has not seen, as
under plain `jax.jit`, is compiled alone, by the rules here.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from offload_opt import _backends, _compat
from offload_opt._backends import aliases, gate, hints
from offload_opt._backends.record import Backend
from offload_opt._compat import DEVICE, HOST, Array, Type
from offload_opt._compiler.analysis import readiness
from offload_opt._compiler.ir import Update
from offload_opt._compiler.passes.emit import emit
from offload_opt._compiler.passes.pipeline import compile_update
from offload_opt._compiler.tracing import trace

update_p = Primitive("offload_update")
update_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Batch:
    """One `vmap` around an update."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    size: int
    name: Hashable
    spmd_name: Hashable


def bind(update: Update, jaxpr: Jaxpr | None, operands: Sequence[Array]) -> list[Array]:
    """Stages `update`. `vmap` needs the `jaxpr` that its graph was read from."""
    values, nodes, arrays = readiness.history(operands)
    update, extra = readiness.ranked(update, values, nodes)
    x64 = jax.config.values["jax_enable_x64"]
    operands = [*operands, *(arrays[value] for value in extra)]
    moves = _a_move_to_the_host() if any(update.ports.outputs) else None
    return update_p.bind(*operands, jaxpr=jaxpr, update=update, batches=(), x64=x64, moves=moves)


@functools.cache
def _a_move_to_the_host() -> Jaxpr:
    """JAX gives a result its memory kind only if it finds a move somewhere in the jaxpr.

    See `test_init_eagerly_jitted_and_abstract`.
    """
    traced = jax.make_jaxpr(lambda x: jax.device_put(x, HOST))(jax.ShapeDtypeStruct((1,), "int32"))
    return _compat.open_jaxpr(traced)[0]


def as_given(update: Update, on_host: Sequence[bool], batches: Sequence[Batch] = ()) -> Update:
    """`update` for operands that are typed as `on_host` says, under `batches`."""
    strategy = update.strategy
    if batches:
        # A batched predicate turns control flow into a select, which host arrays cannot take.
        strategy = dataclasses.replace(strategy, control_flow="device")
    typed = set(itertools.compress(update.graph.inputs, on_host))
    facts = dataclasses.replace(update.facts, on_host=typed)
    return dataclasses.replace(update, strategy=strategy, facts=facts)


def _expand(
    backend: Backend, *args: Array, update: Update, batches: Sequence[Batch], x64: bool, **_: object
) -> list[Array]:
    program = compile_update(as_given(update, list(map(hints.is_on_host, args)), batches), backend)

    def run(*args: Array) -> tuple[Array, ...]:
        return tuple(emit(program, args))

    for x in batches:
        run = jax.vmap(run, x.inputs, x.outputs, x.name, x.size, x.spmd_name)
    with jax.enable_x64(x64):
        return list(run(*args))


def _weighs_costs(params: Mapping[str, Any]) -> bool:
    """Whether an equation with these parameters is, or holds, an update with `mode="auto"`."""
    nested = [params, *(eqn.params for eqn in trace.equations_in(params))]
    return any(x["update"].strategy.mode == "auto" for x in nested if "update" in x)


def _check_callers(update: Update) -> None:
    """Under plain `jax.jit`, only lowering comes late enough to see what the step does next."""
    if update.check_step:
        update.check_step(trace.graph_of(_compat.outermost_being_lowered()))


def lower_with(primitive: Primitive, expand: Callable[..., Sequence[Array]]) -> None:
    """Lowers `primitive` as `expand(backend, *operands, **params)`, and runs it under a `jit`."""

    def rule(platform: str | None, ctx: Any, *args: Any, **params: Any) -> Any:
        is_state = ()
        if primitive is update_p:
            _check_callers(params["update"])
            is_state = params["update"].ports.inputs
        state = itertools.compress(zip(args, ctx.avals_in, strict=True), is_state)
        strayed = [x for x, aval in state if aval.memory_space != HOST]
        aliases.keep_in_one_memory(ctx.module_context.module, strayed)
        name = platform or (ctx.platforms or ctx.module_context.platforms)[0]
        axes = ctx.module_context.axis_context
        devices = getattr(axes, "num_devices", None) or axes.mesh.size
        trial = params.get("trial")
        backend = gate.with_pass(_backends.named(name), shared=devices > 1, trial=trial)
        backend = gate.with_rates(backend) if _weighs_costs(params) else backend
        return mlir.lower_fun(lambda *xs: expand(backend, *xs, **params))(ctx, *args)

    def run(*args: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return _backends.host_jit(functools.partial(primitive.bind, **params))(*args)

    primitive.def_impl(run)
    for platform in (None, *_backends.KNOWN):
        lower = functools.partial(rule, platform)
        mlir.register_lowering(primitive, lower, platform=platform, cacheable=False)


def _types(
    *_: Type, jaxpr: Jaxpr | None, update: Update, **params: object
) -> tuple[list[Type], object]:
    results = update.results() if jaxpr is None else jaxpr.outvars
    spaces = (HOST if on_host else DEVICE for on_host in update.ports.outputs)
    types = [x.aval.update(memory_space=space) for x, space in zip(results, spaces, strict=True)]
    if jaxpr is None:
        return types, {effect for node in update.graph.nodes for effect in node.eqn.effects}
    return types, _compat.effects_of(jaxpr)


def _batch(axis: Any, args: Sequence[Array], dims: Sequence[int | None], **params: Any) -> object:
    jaxpr, results = _compat.batch_jaxpr(params["jaxpr"], axis, dims[: len(params["jaxpr"].invars)])
    batch = Batch(tuple(dims), tuple(results), axis.size, axis.name, axis.spmd_name)
    params.update(jaxpr=jaxpr, batches=(*params["batches"], batch))
    return update_p.bind(*args, **params), results


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[object], **params: Mapping
) -> object:
    """Differentiates the compiled update, so the backend has to be guessed."""
    backend = gate.with_pass(_backends.likely(*map(jax.typeof, primals)), shared=False)
    backend = gate.with_rates(backend) if _weighs_costs(params) else backend
    moving = {at: x for at, x in enumerate(tangents) if type(x) is not ad.Zero}

    def run(changed: dict[int, Array]) -> list[Array]:
        return _expand(backend, *(changed.get(at, x) for at, x in enumerate(primals)), **params)  # pyright: ignore

    results, derivatives = jax.jvp(run, [{at: primals[at] for at in moving}], [moving])
    types = (jax.typeof(x).to_tangent_aval() for x in results)
    return results, [
        ad.Zero(aval) if aval.dtype == jax.dtypes.float0 else tangent
        for aval, tangent in zip(types, derivatives, strict=True)
    ]


update_p.def_effectful_abstract_eval(_types)
batching.fancy_primitive_batchers[update_p] = _batch
ad.primitive_jvps[update_p] = _differentiate
lower_with(update_p, _expand)
