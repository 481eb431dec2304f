"""`explain`: what lives where, what runs where, and what a step moves."""

import dataclasses
import math
from typing import Any

import jax

from offload_opt import _capacity, _checks, _compat, _observer
from offload_opt._compiler import traffic
from offload_opt._flat import Flat, label
from offload_opt._placement import abstract_state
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
    """
    _checks.require_optimizer(tx, "explain")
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
    grads = params if grads is None else grads
    flat = Flat.of((grads, abstract_state(tx, params), params, extra), ())

    def step(*arrays: Any) -> None:
        grads, state, params, extra = flat.holding(arrays).tree()
        tx.update(grads, state, params, **extra)

    with _observer.observing() as observer:
        spaces = (_compat.HOST if _on_host(x) else _compat.DEVICE for x in flat.arrays)
        jax.make_jaxpr(step)(*map(_compat.abstract_type, flat.arrays, spaces))
    return traffic.total(observer.programs, platform)


def _on_host(leaf: Any) -> bool:
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == _compat.HOST_KIND


def _leaf_table(state: Flat) -> str:
    leaves = sorted(state.items(), key=lambda item: -_capacity.shard_bytes(item[1]))
    rows = [("leaf", "type", "memory", "size a device")]
    for path, x in leaves[:_ROWS]:
        size = format_bytes(_capacity.shard_bytes(x))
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
    if moved.streamed_pieces:
        lines.append(
            f"{moved.streamed_pieces} leaves are too large for one host call, and are streamed in "
            "pieces. On a TPU their pieces are computed on the host."
        )
    return "\n".join(lines)
