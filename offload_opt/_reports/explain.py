"""`explain`: what lives where, what runs where, and what a step moves."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from offload_opt import _backends, _compat
from offload_opt._backends import gate
from offload_opt._backends.record import Backend
from offload_opt._compiler import step, traffic
from offload_opt._compiler.program import Program
from offload_opt._flat import Flat, label
from offload_opt._machine import capacity
from offload_opt._state import checks, known
from offload_opt._state.placement import abstract_state
from offload_opt._units import format_bytes, format_table

_ROWS = 24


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


def explain(tx: Any, params: Any, **extra: Any) -> Explanation:
    """Describes a step of `tx` on `params`, which may be abstract. Allocates nothing.

    `extra` goes to `update`, for optimizers that need a `value` or a `value_fn`.

    Example:
      >>> params = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
      >>> offload_opt.explain(offload_opt.offload(optax.adam(1e-3)), params).link_bytes // 1024**2
      8
    """
    checks.require_optimizer(tx, "explain")
    state = Flat.of(abstract_state(tx, params))
    sizes = {True: 0, False: 0}
    for leaf in state.arrays:
        sizes[_on_host(leaf)] += leaf.size * leaf.dtype.itemsize
    lines = [
        f"State: {format_bytes(sizes[True])} in pinned_host, {format_bytes(sizes[False])} on the "
        "device.",
        _leaf_table(state),
    ]
    link = None
    try:
        moved = step_traffic(tx, params, jax.default_backend(), **extra)
    except (TypeError, ValueError) as error:
        lines.append(f"The step could not be traced: {error}\nPass update's keywords to explain.")
    else:
        link = moved.link
        lines.append(_describe(moved, sum(math.prod(x.shape) for x in Flat.of(params, ()).arrays)))
    return Explanation(sizes[True], sizes[False], link, "\n\n".join(lines))


def step_traffic(
    tx: Any, params: Any, platform: str, grads: Any = None, **extra: Any
) -> traffic.Traffic:
    """What one `update` moves and computes when it is compiled for `platform`."""

    def update(grads: Any, state: Any, params: Any, extra: Any) -> Any:
        return tx.update(grads, state, params, **extra)

    backend = gate.assuming_pass(_backends.named(platform))
    args = params if grads is None else grads, abstract_state(tx, params), params, extra
    return traffic.count(program_of(update, args, backend), backend)


def program_of(fn: Callable[..., Any], args: Sequence[Any], backend: Backend) -> Program:
    """`fn`, compiled as `offload_opt.jit` would. The arguments may be abstract."""
    flat = Flat.of(args, ())
    spaces = (_compat.HOST if _on_host(x) else _compat.DEVICE for x in flat.arrays)
    jaxpr = jax.make_jaxpr(lambda *xs: Flat.of(fn(*flat.holding(xs).tree()), ()).arrays)(
        *map(_compat.abstract_type, flat.arrays, spaces)
    )
    return step.compile_step(jaxpr, list(map(known.sharding_of, flat.arrays)), backend)  # pyright: ignore


def _on_host(leaf: Any) -> bool:
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == _compat.HOST_KIND


def _leaf_table(state: Flat) -> str:
    leaves = sorted(state.items(), key=lambda item: -capacity.shard_bytes(item[1]))
    rows = [("leaf", "type", "memory", "size a device")]
    for path, x in leaves[:_ROWS]:
        size = format_bytes(capacity.shard_bytes(x))
        rows.append(
            (label("state", path), f"{x.dtype}{list(x.shape)}", x.sharding.memory_kind, size)
        )
    rest = [x for _, x in leaves[_ROWS:]]
    more = (
        f"\nand {len(rest)} more, {sum(map(_on_host, rest))} of them in pinned_host" if rest else ""
    )
    return format_table(rows) + more


def _describe(moved: traffic.Traffic, parameters: int) -> str:
    lines = [
        f"Each step moves {moved.link / max(parameters, 1):.1f} bytes a parameter: "
        f"{format_bytes(moved.to_host)} to the host and {format_bytes(moved.to_device)} back."
    ]
    if moved.host_calls:
        work = ", ".join(sorted(moved.host_work))
        lines.append(
            f"On the host, because it is elementwise work on state ({moved.host_calls} calls): "
            f"{work}."
        )
    if moved.device_work:
        work = ", ".join(sorted(moved.device_work))
        lines.append(
            f"On the device, because it needs no state, mixes elements or is streamed: {work}."
        )
    if moved.streamed:
        lines.append(
            f"{format_bytes(moved.streamed)} of state is streamed to the device for that work."
        )
    return "\n".join(lines)
