"""The last micro-batch of a step that sums its gradients as docs/fitting.md shows."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from offload_opt._flat import PyTree
from offload_opt._optimizer.transform import OffloadedTransformation, offload
from offload_opt._state import capacity
from offload_opt._tools.planner.report import Estimate
from offload_opt._tools.timeline import Speeds


def reader(*, on_host: bool) -> OffloadedTransformation:
    """Its state is the float32 sum of the earlier micro-batches, and its update includes it."""

    def update(grads: PyTree, total: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda g, t: (t + g).astype(g.dtype), grads, total), total

    def init(params: PyTree) -> PyTree:
        return optax.tree.zeros_like(params, jnp.float32)

    return offload(optax.GradientTransformation(init, update), select=on_host)  # pyright: ignore


def with_earlier(last: Estimate, count: int, params: PyTree, speeds: Speeds) -> Estimate:
    """Adds `count` micro-batches, in each of which the device, the link and the host overlap."""
    if not count or last.step_seconds is None or last.added_seconds is None:
        return last
    leaves = jax.tree.leaves(params) if last.strategy != "resident" else []
    sent = sum(map(capacity.shard_bytes, leaves))
    summed = sum(8 * capacity.shard_bytes(x) // x.dtype.itemsize for x in leaves)
    fetched = 2 * sum(capacity.shard_bytes(x) for x in leaves if x.sharding.memory_kind != "device")
    computing = last.step_seconds - last.added_seconds
    each = max(
        computing, max(sent, fetched) / speeds.link_bytes, (sent + summed) / speeds.host_bytes
    )
    return dataclasses.replace(
        last,
        step_seconds=last.step_seconds + count * each,
        added_seconds=last.added_seconds + count * (each - computing),
        link_bytes=(last.link_bytes or 0) + count * (sent + fetched),
        sources=last.sources | {"link_bytes": "modelled"},
        code=f"{last.code}\n# Sum the {count + 1} micro-batches as docs/fitting.md shows.",
    )
