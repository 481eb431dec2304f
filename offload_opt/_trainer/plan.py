"""`plan`: the search of `Trainer`, for an accelerator that is not here."""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import optax

from offload_opt._flat import PyTree
from offload_opt._hardware import chips, rates
from offload_opt._tools.planner import child, sending, targets
from offload_opt._trainer import machine, measure, search
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.machine import Limits
from offload_opt._trainer.placement import FOR_ANY_BACKEND, USUAL
from offload_opt._trainer.report import Plan
from offload_opt._trainer.task import Task, describe, require_count
from offload_opt._units import parse_bytes

MOST_DEVICES = 1024


def plan(
    fn: Callable[..., object],
    params: Any,
    optimizer: optax.GradientTransformation,
    *batch: PyTree,
    target: str | None,
    devices: int | None = None,
    mesh: Mapping[str, int] | None = None,
    host_memory: int | str | None = None,
    device_memory: int | str | None = None,
    has_aux: bool = False,
    frozen: Any = None,
    accumulate: int = 1,
    strategy: search.Names = None,
    takes_whole_batch: bool = False,
    logs_norm: bool = False,
    is_step: bool = False,
    tokens: int | None = None,
    flops_a_token: float | None = None,
    timeout: float = 600,
    progress: Callable[[str], None] | None = None,
) -> Plan:
    """Finds what a `Trainer` would pick on `target`, by compiling its step for that chip.

    The plan has no offload, streaming and host compute. On a GPU, if the step needs offload, its
    `alternatives` also have gradients and weights on the host, `mode="auto"` and `state_bits=8`, as
    far as they can help. Each that was compiled has an `audit`. A `Trainer` takes a plan as its
    `strategy`, and then searches no more.

    Everything is traced and compiled in child processes, so this process's JAX is not touched.
    They get what `fn` captures and the caller's `jax.config`, and import modules afresh.

    Args:
      fn: the loss, as for `Trainer`. With `is_step`, a whole step of your own,
        `fn(tx, params, state, *batch) -> (params, state, ...)`.
      params: arrays or abstract arrays. One with a `NamedSharding` keeps its partition spec, and
        any other is split over all the devices along its largest axis that divides.
      optimizer: as for `Trainer`, and so are `has_aux`, `frozen`, `takes_whole_batch`, `logs_norm`.
      batch: one micro-batch. Its arrays are split along the first axis unless they have a spec.
      target: a chip, such as v5e or H100. An unknown name raises an error that lists them.
      devices: how many of them. One, or as many as `mesh` has.
      mesh: the mesh's axes and their sizes. By default, one axis called "data".
      host_memory: each machine's RAM, in bytes or as in "128GiB". `fits` then covers it too.
      device_memory: each device's memory, likewise. With it, `target` may name any GPU.
      accumulate: how many such micro-batches make a step.
      strategy: compile only the one of this name, or those in a list up to the first that fits.
      is_step: whether `fn` is a whole step.
      tokens: how many `batch` holds. The plan then gives modelled tokens a second.
      flops_a_token: what the model needs, which is about 6 for each weight. With `tokens`, the plan
        then gives the share of the card's matmul rate that the step puts to use.
      timeout: seconds for each strategy.
      progress: called with a line of text as each strategy starts and ends.

    Example:
      >>> params, batch = jnp.ones((512, 512)), jnp.ones((8, 512))
      >>> loss = lambda params, batch: (batch @ params).sum()
      >>> offload_opt.plan(loss, params, optax.adam(1e-3), batch, target="H100").recommended
      'resident'
    """
    limits = limits_of(target, devices, mesh, host_memory, device_memory)
    if type(accumulate) is not int or accumulate < 1 or (is_step and accumulate > 1):
        raise ValueError("accumulate must be a whole number from 1, and 1 for a whole step.")
    if tokens is not None:
        require_count("tokens", tokens)
    if flops_a_token is not None and not (tokens and 0 < flops_a_token < math.inf):
        raise ValueError("flops_a_token must be a positive number, and needs `tokens` too.")
    task = describe(
        "plan",
        fn,
        params,
        optimizer,
        batch,
        frozen,
        accumulate=accumulate,
        has_aux=has_aux,
        takes_whole_batch=takes_whole_batch,
        logs_norm=logs_norm,
        is_step=is_step,
        tokens=tokens and tokens * accumulate,
        flops_a_token=flops_a_token,
    )
    return for_a_card(task, limits, checked_names(strategy, limits), timeout, progress)


def for_a_card(
    task: Task,
    limits: Limits,
    names: Sequence[str],
    timeout: float,
    progress: Callable[[str], None] | None,
) -> Plan:
    in_a_child = search.reporting(Child(task, limits, timeout), limits.chip.name, progress)
    with side_by_side() as each:
        return search.Search(task, limits, in_a_child, each).run(names, for_a_table=True)


@contextlib.contextmanager
def side_by_side() -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` for work that is done by child processes."""
    with concurrent.futures.ThreadPoolExecutor(min(len(USUAL), os.cpu_count() or 1)) as pool:
        yield pool.map


def checked_names(strategy: search.Names, limits: Limits) -> list[str]:
    names = search.names_in(strategy)
    unchecked = [name for name in names if name not in FOR_ANY_BACKEND]
    if unchecked and not limits.backend.rewrites_steps:
        raise ValueError(
            f"The TPU compiler has not checked {unchecked[0]}, so it is planned only for GPUs."
        )
    targets.require_compiler(limits.chip)
    return names


def limits_of(
    target: str | None,
    devices: int | None = None,
    mesh: Mapping[str, int] | None = None,
    host_memory: int | str | None = None,
    device_memory: int | str | None = None,
) -> Limits:
    """From the arguments of `plan`."""
    room = None if device_memory is None else parse_bytes(device_memory, "The device's memory")
    ram = None if host_memory is None else parse_bytes(host_memory, "The host's memory")
    chip = chips.find(target, room)
    axes = dict(getattr(mesh, "shape", mesh) or {"data": 1 if devices is None else devices})
    if (
        not all(type(n) is int and n > 0 for n in axes.values())
        or math.prod(axes.values()) > MOST_DEVICES
    ):
        raise ValueError(f"The mesh {axes} must have from 1 to {MOST_DEVICES} devices.")
    if devices not in (None, math.prod(axes.values())):
        raise ValueError(f"The mesh {axes} does not have {devices} devices. Give only one of them.")
    return Limits.of_a_card(chip, axes, ram)


@dataclasses.dataclass(frozen=True)
class Child:
    """Measures each strategy in a process of its own, which has the compilers and may abort."""

    task: Task
    limits: Limits
    timeout: float
    skip_doubtful: bool = False
    settings: Mapping[str, object] = dataclasses.field(default_factory=sending.settings)
    """The caller's `jax.config`, read in its own thread."""

    def __call__(self, name: str) -> Estimate:
        job = self.task, name, self.limits, self.skip_doubtful
        try:
            return child.run(_measured, *job, timeout=self.timeout, settings=self.settings)
        except child.CompilerFailure as error:
            return Estimate(name, None, error=str(error))


def _measured(task: Task, name: str, limits: Limits, skip_doubtful: bool) -> Estimate:
    # mode="auto" must divide the work as it would on that machine, and not on this one.
    os.environ[rates.VARIABLE] = str(rates.of_chip(limits.chip))
    return measure.of_strategy(task, name, machine.absent(limits, skip_doubtful=skip_doubtful))
