"""`explain`: what lives where, what runs where, and what a step moves."""

import collections
import dataclasses
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.extend.core import Jaxpr

from offload_opt import _backends, _compat
from offload_opt._backends import gate
from offload_opt._backends.record import Backend
from offload_opt._compiler.ir.program import Nested, Program
from offload_opt._compiler.step import obstacles, whole_step
from offload_opt._flat import Flat, PyTree, label
from offload_opt._jit.jitted import jit
from offload_opt._optimizer.transform import OffloadedTransformation, engine_of
from offload_opt._state import capacity, checks, known
from offload_opt._state.transfers import abstract_state
from offload_opt._tools import traffic
from offload_opt._units import format_bytes, format_table, printable

_ROWS, _NAMES = 24, 6


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. Sizes are in bytes, summed over all shards."""

    host_bytes: int
    device_bytes: int
    link_bytes: int | None
    """Both ways, for one step. None if `update` could not be traced without more arguments."""
    _text: str

    def __repr__(self) -> str:
        return self._text


def explain(
    tx: optax.GradientTransformation, params: PyTree, *args: object, **extra: object
) -> Explanation:
    """Describes an optimizer's update, or a whole step. Arguments may be abstract.

    `explain(tx, params, **extra)` passes `extra` to `update`, for optimizers that need a `value`
    or a `value_fn`. `explain(step, *args, **kwargs)` takes the step's own arguments, and also says
    which line keeps a scan's gradients from being used a layer at a time.

    Example:
      >>> params = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
      >>> offload_opt.explain(offload_opt.offload(optax.adam(1e-3)), params).link_bytes // 1024**2
      8
    """
    if callable(tx) and not isinstance(tx, type) and (args or hasattr(tx, "trace")):
        return _explain_step(tx, (params, *args), extra)
    checks.require_optimizer(tx, "explain")
    if args:
        raise TypeError("explain(tx, params) takes the rest of update's arguments by keyword.")
    state = Flat.of(abstract_state(tx, params))
    try:
        moved = step_traffic(tx, params, jax.default_backend(), **extra)
    except (TypeError, ValueError) as error:
        advice = f"The step could not be traced: {error}\nPass update's keywords to explain."
        return _explanation("State", "state", state, None, advice)
    parameters = sum(math.prod(x.shape) for x in Flat.of(params, ()).arrays)
    amount = f"{moved.link / max(parameters, 1):.1f} bytes a parameter"
    text = "\n\n".join([_describe(moved, amount), *_forms(tx, params)])
    return _explanation("State", "state", state, moved.link, text)


def _forms(tx: object, params: PyTree) -> Iterator[str]:
    """With `state_bits`: which leaves are compact, and why the others are not."""
    if not (isinstance(tx, OffloadedTransformation) and engine_of(tx).options.state_bits):
        return
    names = collections.defaultdict(list)
    for path, form in engine_of(tx).compaction(Flat.of(params, ())).forms(params).items():
        names[f"Not in 8 bits ({form.reason})" if form.reason else "In 8 bits"].append(
            label("state.inner", path)
        )
    yield "\n".join(
        printable(f"{kind}: {', '.join(found[:_NAMES])}")
        + f" and {len(found) - _NAMES} more" * (len(found) > _NAMES)
        for kind, found in names.items()
    )


def _explain_step(fn: Any, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> Explanation:
    is_foreign = hasattr(fn, "lower") and not hasattr(fn, "trace")  # As `eqx.filter_jit` is.
    jitted = fn if hasattr(fn, "trace") or is_foreign else _jit_for(args, kwargs)(fn)
    backend = gate.assuming_pass(_backends.likely(*map(_compat.type_of, Flat.of(args, ()).arrays)))
    if is_foreign:
        jaxpr = _jaxpr_of(functools.partial(fn, **kwargs), Flat.of(args, ()))
    else:
        jaxpr = getattr(jitted.trace(*args, **kwargs), "jaxpr", None)
    if jaxpr is None:
        raise TypeError(
            "explain cannot read this step. Pass the function itself, or wrap it in "
            "offload_opt.jit or offload_opt.nnx.jit."
        )
    program = program_of(jaxpr, backend)
    moved = traffic.count(program, backend)
    parts = [_describe(moved, format_bytes(moved.link)), *obstacles.describe(program.obstacles)]
    if _updates_in_a_scan(program) and not program.obstacles:
        parts.append("Scanned layers are updated one at a time, inside the backward pass.")
    if not backend.rewrites_steps:
        parts.append(f"On the {backend.platform} backend, updates do not yet move into a scan.")
    elif is_foreign or isinstance(jitted, type(jax.jit(abs))):
        parts.append("Under jax.jit, updates do not move into a scan. Use offload_opt.jit.")
    return _explanation("Arguments", "args", Flat.of(args, ()), moved.link, "\n\n".join(parts))


def _jit_for(*arguments: PyTree) -> Callable[..., Any]:
    """An NNX step changes its arguments and returns nothing, which only its own `jit` can see."""
    flax = sys.modules.get("flax.nnx")
    kinds = (flax.Module, flax.Optimizer) if flax else ()
    leaves = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, kinds))
    if any(isinstance(x, kinds) for x in leaves):
        return importlib.import_module("offload_opt.nnx").jit
    return jit


def _updates_in_a_scan(program: Program) -> bool:
    return any(
        bool(x.node.update and x.node.update.turn) or any(map(_updates_in_a_scan, x.bodies))
        for x in program.ops
        if isinstance(x, Nested)
    )


def _explanation(title: str, root: str, arrays: Flat, link: int | None, step: str) -> Explanation:
    sizes = {True: 0, False: 0}
    for leaf in arrays.arrays:
        sizes[_on_host(leaf)] += leaf.size * leaf.dtype.itemsize
    on_host, on_device = format_bytes(sizes[True]), format_bytes(sizes[False])
    heading = f"{title}: {on_host} in pinned_host, {on_device} on the device."
    return Explanation(
        sizes[True], sizes[False], link, "\n\n".join([heading, _leaf_table(root, arrays), step])
    )


def step_traffic(
    tx: optax.GradientTransformation,
    params: PyTree,
    platform: str,
    grads: PyTree = None,
    **extra: object,
) -> traffic.Traffic:
    """What one `update` moves and computes when it is compiled for `platform`."""

    def update(grads: PyTree, state: PyTree, params: PyTree, extra: PyTree) -> PyTree:
        return tx.update(grads, state, params, **extra)

    backend = gate.assuming_pass(_backends.named(platform))
    args = params if grads is None else grads, abstract_state(tx, params), params, extra
    return traffic.count(compiled_step(update, args, backend), backend)


def compiled_step(fn: Callable[..., object], args: Sequence[PyTree], backend: Backend) -> Program:
    """`fn`, compiled as `offload_opt.jit` would. Leaves that are not arrays are static."""
    flat = Flat.of(args, ())
    shardings = list(map(known.sharding_of, flat.arrays))
    return whole_step.compile_step(_jaxpr_of(fn, flat), shardings, backend)


def _jaxpr_of(fn: Callable[..., object], args: Flat) -> Jaxpr:
    spaces = (_compat.HOST if _on_host(x) else _compat.DEVICE for x in args.arrays)
    return jax.make_jaxpr(lambda *xs: Flat.of(fn(*args.holding(xs).tree()), ()).arrays)(  # pyright: ignore
        *map(_compat.abstract_type, args.arrays, spaces)
    )


def program_of(traced: Jaxpr, backend: Backend) -> Program:
    """From the jaxpr of either `jit`. Under JAX's, each update is compiled alone."""
    jaxpr = _compat.open_jaxpr(traced)[0]
    if whole := next((eqn for eqn in jaxpr.eqns if eqn.primitive is whole_step.step_p), None):
        step, shardings, parks = map(whole.params.get, ("jaxpr", "shardings", "parks_activations"))
        return whole_step.compile_step(step, shardings, backend, parks_activations=parks)  # pyright: ignore
    return whole_step.compile_step(traced, [None] * len(jaxpr.invars), backend, whole=False)


def _on_host(leaf: object) -> bool:
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == _compat.HOST_KIND


def _shard_bytes(x: Any) -> int:
    return capacity.shard_bytes(x) if hasattr(x, "sharding") else x.nbytes


def _leaf_table(root: str, arrays: Flat) -> str:
    leaves = sorted(arrays.items(), key=lambda item: -_shard_bytes(item[1]))
    rows = [("leaf", "type", "memory", "size a device")]
    for path, x in leaves[:_ROWS]:
        memory = _compat.HOST_KIND if _on_host(x) else _compat.DEVICE_KIND
        rows.append(
            (label(root, path), f"{x.dtype}{list(x.shape)}", memory, format_bytes(_shard_bytes(x)))
        )
    rest = [x for _, x in leaves[_ROWS:]]
    more = (
        f"\nand {len(rest)} more, {sum(map(_on_host, rest))} of them in pinned_host" if rest else ""
    )
    return format_table(rows) + more


def _describe(moved: traffic.Traffic, amount: str) -> str:
    lines = [
        f"Each step moves {amount}: "
        f"{format_bytes(moved.to_host)} to the host and {format_bytes(moved.to_device)} back."
    ]
    if moved.host_calls:
        work = ", ".join(sorted(moved.host_work))
        calls = f"{moved.host_calls} call" + "s" * (moved.host_calls > 1)
        lines.append(f"On the host, because it is elementwise work on state ({calls}): {work}.")
    if moved.device_work:
        work = ", ".join(sorted(moved.device_work))
        lines.append(
            f"On the device, because it needs no state, mixes elements or is streamed: {work}."
        )
    if moved.streamed:
        lines.append(
            f"{format_bytes(moved.streamed)} of state is streamed to the device for that work."
        )
    if moved.fetched:
        lines.append(
            f"{format_bytes(moved.fetched)} of weights and activations come from the host."
        )
    return "\n".join(lines)
