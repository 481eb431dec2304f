"""Compiles one strategy for one target. This runs in the child process."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from offload_opt import _capacity, _donation, _observer, _rates
from offload_opt._compat import HOST_KIND
from offload_opt._compiler import traffic
from offload_opt._engine import Engine
from offload_opt._options import Options
from offload_opt._placement import abstract_state
from offload_opt._planner import cost, early, hlo
from offload_opt._planner.report import Estimate
from offload_opt._planner.targets import Target, bytes_refused, is_refusal
from offload_opt._transform import OffloadedTransformation


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array without its values or its devices."""

    shape: tuple[int, ...]
    dtype: Any
    spec: PartitionSpec | None


@dataclasses.dataclass(frozen=True)
class Job:
    fn: Callable[..., Any]
    is_step: bool
    params: Any
    batch: Any
    optimizer: Any
    options: Options
    target: str
    axes: dict[str, int]
    x64: bool
    hasty: bool = False
    """Count a TPU that is too full to be sure of as overfull, which saves minutes."""


def estimate(job: Job, strategy: str) -> Estimate:
    jax.config.update("jax_enable_x64", job.x64)
    target = Target(job.target, job.axes)
    chip, devices = target.chip, math.prod(job.axes.values())
    sharing = min(devices, chip.devices_per_host)
    rates = _rates.of_chip(chip, sharing)
    engine = Engine(job.optimizer, _options_for(job.options, strategy))
    tx = OffloadedTransformation(engine.init, engine.update)
    params = jax.tree.map(lambda x: _on(target, x, largest_axis=True), job.params)
    batch = jax.tree.map(lambda x: _on(target, x, largest_axis=False), job.batch)
    state = abstract_state(tx, params)

    def step(params: Any, state: Any, batch: Any) -> Any:
        if job.is_step:
            return job.fn(tx, params, state, *batch)
        return tx.apply(jax.grad(job.fn)(params, *batch), state, params)

    with (
        _observer.observing() as observer,
        jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh),
    ):
        flops = cost.matmul_flops(jax.make_jaxpr(step)(params, state, batch))
    moved = traffic.total(observer.programs, chip.platform)
    on_host = sum(
        _capacity.shard_bytes(x)
        for x in jax.tree.leaves(state)
        if x.sharding.memory_kind == HOST_KIND
    )
    resident = sum(map(_capacity.shard_bytes, jax.tree.leaves((params, state)))) - on_host
    touched = resident + sum(map(_capacity.shard_bytes, jax.tree.leaves(params)))

    seconds = cost.step_seconds(
        chip,
        rates,
        flops=flops / devices,
        device_bytes=2 * touched,
        link_bytes=moved.link / devices,
        host_bytes=moved.host_memory / devices,
    )
    figures = ("device_peak", "host_peak", "link_bytes")
    sources: dict[str, str] = dict.fromkeys((*figures, "step_seconds"), "modelled")
    modelled = Estimate(
        strategy, False, resident, on_host * sharing, moved.link // devices, seconds, sources
    )
    if resident > chip.memory:
        return modelled  # The arguments alone are too large.
    sure = int(early.SURE_SHARE * chip.memory) if chip.platform == "tpu" else chip.memory
    capacity = sure if job.hasty else chip.memory
    try:
        with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
            traced = _donation.jit(step, donate_argnums=(0, 1)).trace(params, state, batch)
        if chip.platform == "tpu":
            compiled = early.assignment(traced, range(sure + 1, capacity + 1))
        else:
            compiled = target.compile(traced, overlap=devices == 1)
    except jax.errors.JaxRuntimeError as error:
        if not is_refusal(error):
            raise
        return dataclasses.replace(
            modelled,
            device_peak=bytes_refused(error),
            sources=sources | {"device_peak": "compiler"},
        )
    return dataclasses.replace(
        modelled,
        fits=compiled.device_peak <= capacity,
        device_peak=compiled.device_peak,
        host_peak=compiled.host_peak * sharing,
        link_bytes=hlo.Module(compiled.text).link_bytes(),
        sources=sources | dict.fromkeys(figures, "compiler"),
    )


def _options_for(options: Options, strategy: str) -> Options:
    if strategy == "resident":
        return dataclasses.replace(options, select=False, wire_dtype=None)
    return dataclasses.replace(
        options, mode=strategy, wire_dtype=options.wire_dtype if strategy == "host" else None
    )


def _on(target: Target, leaf: Leaf, *, largest_axis: bool) -> jax.ShapeDtypeStruct:
    """Unless it has a spec, a parameter is split on its largest axis and a batch on its first."""
    count, names = target.mesh.size, tuple(target.mesh.axis_names)
    axes = (
        sorted(range(len(leaf.shape)), key=lambda a: -leaf.shape[a])
        if largest_axis
        else range(len(leaf.shape))[:1]
    )
    axis = next((a for a in axes if count > 1 and leaf.shape[a] % count == 0), None)
    default = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)
    return target.abstract(leaf, default if leaf.spec is None else leaf.spec)
