"""`plan`: whether a step fits an accelerator that is not here, and what each strategy costs."""

import concurrent.futures
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from offload_opt import _backends
from offload_opt._flat import PyTree
from offload_opt._hardware import chips
from offload_opt._optimizer.transform import OffloadedTransformation, engine_of, offload
from offload_opt._state import checks, known
from offload_opt._tools.planner import advice, child, hiding, job, sending, targets
from offload_opt._tools.planner.estimate import Estimate
from offload_opt._tools.planner.report import Plan
from offload_opt._training import choices
from offload_opt._training.choices import CHOICES, COMPACT, EXACT, STRATEGIES
from offload_opt._units import format_bytes, parse_bytes

_MOST_DEVICES = 1024


def plan(
    fn: Callable[..., object],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    *batch: PyTree,
    target: str,
    devices: int | None = None,
    mesh: Mapping[str, int] | None = None,
    is_step: bool = False,
    timeout: float = 600,
    progress: Callable[[str], None] | None = None,
    host_memory: int | str | None = None,
    device_memory: int | str | None = None,
    strategy: str | None = None,
    accumulate: int = 1,
    tokens: int | None = None,
) -> Plan:
    """Compiles a training step for `target` with no offload, with streaming and with host compute.

    On a GPU, if the step needs offload, it also tries gradients and weights on the host, and
    `state_bits=8`, as far as they can help. Those are the plan's `alternatives`, with
    `mode="auto"` if the host slows the best of them. Each has a `route`, which uses `UpdateFirst`
    if the optimizer clips, and keeps activations on the host if the device has no room for them.

    Each choice that was compiled has an `audit`, so this also checks a step for an absent card.

    Everything is traced and compiled in child processes, so this process's JAX is not touched.
    They get what `fn` captures and the caller's `jax.config`, and import modules afresh.

    Args:
      fn: the loss, `fn(params, *batch)`. With `is_step`, a whole step,
        `fn(tx, params, state, *batch) -> (params, state, ...)`.
      params: arrays or abstract arrays. One with a `NamedSharding` keeps its partition spec, and
        any other is split over all the devices along its largest axis that divides.
      optimizer: an optax optimizer. If it is offloaded already, its other options are kept.
      batch: arrays or abstract arrays, split along the first axis unless they have a spec.
      target: a chip, such as v5e or H100. An unknown name raises an error that lists them.
      devices: how many of them. One, or as many as `mesh` has.
      mesh: the mesh's axes and their sizes. By default, one axis called "data".
      is_step: whether `fn` is a whole step.
      timeout: seconds for each strategy.
      progress: called with a line of text as each strategy starts and ends.
      host_memory: each machine's RAM, in bytes or as in "128GiB". `fits` then covers it too.
      device_memory: each device's memory, likewise. With it, `target` may name any GPU.
      strategy: compile only the choice of this name.
      accumulate: how many times `batch` is run for one step, with the gradients summed.
      tokens: how many `batch` holds. The plan then gives modelled tokens a second.

    Example:
      >>> params, batch = jnp.ones((512, 512)), jnp.ones((8, 512))
      >>> loss = lambda params, batch: (batch @ params).sum()
      >>> offload_opt.plan(loss, params, optax.adam(1e-3), batch, target="H100").recommended
      'resident'
    """
    task = prepare(
        fn, params, optimizer, batch, target, devices, mesh, is_step, host_memory, device_memory
    )
    if type(accumulate) is not int or accumulate < 1 or (is_step and accumulate > 1):
        raise ValueError("accumulate must be a whole number from 1, and 1 for a whole step.")
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise ValueError(f"tokens must be a whole number from 1, not {tokens!r:.40}.")
    task = dataclasses.replace(task, accumulate=accumulate, tokens=tokens and tokens * accumulate)
    return compare(task, lambda name: estimate(task, name, timeout, progress), strategy)


def compare(
    task: job.Job, measure: Callable[[str], Estimate], only: str | None, *, further: bool = True
) -> Plan:
    """Measures the three strategies, and if `further`, each ladder down to a choice that fits."""
    if only not in (None, *CHOICES):
        raise ValueError(f"strategy must be one of {', '.join(CHOICES)}, not {only!r}.")
    has_ladders = _backends.named(task.chip.platform).rewrites_steps
    if only not in (None, *choices.FOR_ANY_BACKEND) and not has_ladders:
        raise ValueError(
            f"The TPU compiler has not checked {only}, so it is planned only for GPUs."
        )

    def descend(ladder: Sequence[str]) -> list[Estimate]:
        found: list[Estimate] = []
        # Only the caller can put `to_device` into a whole step.
        for name in (x for x in ladder if not (task.is_step and CHOICES[x].weights)):
            try:
                found.append(measure(name))
            except (TypeError, ValueError) as error:  # Such as an optimizer that cannot be compact.
                found.append(Estimate(name, None, error=str(error)))
            if found[-1].fits is not False:
                break
        return found

    with concurrent.futures.ThreadPoolExecutor(min(len(STRATEGIES), os.cpu_count() or 1)) as pool:
        first = tuple(pool.map(measure, [only] if only else STRATEGIES))
        ladders = []
        if further and has_ladders and not only and first[0].fits is False:
            if job.fit_of(task, first[0]).lacks_room_for_activations:
                ladders.append(["activations"])
            ladders += [] if any(e.fits for e in first) else [EXACT]
            ladders += [] if task.options.state_bits else [COMPACT]
        others = tuple(e for found in pool.map(descend, ladders) for e in found)
    if further and has_ladders and not only and (balanced := _balanced(first + others)):
        others += tuple(descend([balanced]))
    return Plan(
        task.chip.name,
        math.prod(task.axes.values()),
        task.chip.memory,
        first,
        host_memory=task.host_memory,
        alternatives=others,
        _setup=_setup(task, has_ladders=has_ladders),
        tokens=task.tokens,
    )


def _balanced(rows: Sequence[Estimate]) -> str | None:
    """The fastest exact choice with `mode="auto"`, if it waits for the host or the link."""
    exact = (e for e in rows if e.fits and not e.changes_numbers)
    best = min(exact, key=lambda e: e.step_seconds or 0.0, default=None)
    if best is None or CHOICES[best.strategy].mode is None:
        return None
    if hiding.is_hidden(best.step_seconds or 0.0, best.added_seconds or 0.0):
        return None
    return choices.name_of(dataclasses.replace(CHOICES[best.strategy], mode="auto"))


def _setup(task: job.Job, *, has_ladders: bool) -> advice.Setup:
    weights, devices = jax.tree.leaves((task.params, task.frozen)), math.prod(task.axes.values())

    def nbytes(leaves: Sequence[job.Leaf]) -> int:
        return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in leaves)

    # A bfloat16 model often keeps its norms in float32, and a host model its small leaves here.
    wide = [x for x in weights if jnp.dtype(x.dtype).itemsize > 2]
    on_host = [x for x in weights if x.on_host]
    return advice.Setup(
        has_wide_weights=2 * nbytes(wide) > nbytes(weights),
        can_split_batch=any(x.shape and x.shape[0] > devices for x in jax.tree.leaves(task.batch)),
        has_ladders=has_ladders,
        is_step=task.is_step,
        accumulates=task.accumulate > 1 and not (task.in_pieces and has_ladders),
        has_host_gradients=task.options.gradients == "host",
        has_host_weights=2 * nbytes(on_host) > nbytes(weights),
        is_compact=bool(task.options.state_bits),
    )


def prepare(
    fn: Callable[..., object],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    batch: Sequence[PyTree],
    target: str | None,
    devices: int | None,
    mesh: Mapping[str, int] | None,
    is_step: bool = False,
    host_memory: int | str | None = None,
    device_memory: int | str | None = None,
) -> job.Job:
    """Checks the arguments, and strips them to what a child needs."""
    room = None if device_memory is None else parse_bytes(device_memory, "The device's memory")
    chip = chips.find(target, room)
    if not callable(fn):
        raise TypeError(f"plan needs a loss or a step function first, not {type(fn).__name__}.")
    checks.require_optimizer(optimizer, "plan")
    axes = mesh_axes(devices, mesh)
    ram = None if host_memory is None else parse_bytes(host_memory, "The host's memory")
    targets.require_compiler(chip)
    engine = engine_of(
        optimizer if isinstance(optimizer, OffloadedTransformation) else offload(optimizer)
    )
    params, batch = jax.tree.map(as_leaf, (params, tuple(batch)))
    settings = sending.settings()
    return job.Job(
        fn, is_step, params, batch, engine.inner, engine.options, chip, axes, settings, ram
    )


def mesh_axes(devices: int | None, mesh: Mapping[str, int] | None) -> dict[str, int]:
    """The sizes of the axes, from either argument of `plan`."""
    axes = dict(getattr(mesh, "shape", mesh) or {"data": 1 if devices is None else devices})
    if (
        not all(type(n) is int and n > 0 for n in axes.values())
        or math.prod(axes.values()) > _MOST_DEVICES
    ):
        raise ValueError(f"The mesh {axes} must have from 1 to {_MOST_DEVICES} devices.")
    if devices not in (None, math.prod(axes.values())):
        raise ValueError(f"The mesh {axes} does not have {devices} devices. Give only one of them.")
    return axes


def as_leaf(x: Any) -> job.Leaf:
    if not hasattr(x, "shape"):
        raise TypeError(
            f"plan needs arrays or ShapeDtypeStructs, not {x!r:.60}. Close over it instead."
        )
    spec = getattr(getattr(x, "sharding", None), "spec", None)
    return job.Leaf(tuple(x.shape), x.dtype, spec, known.is_on_host(x))


def estimate(
    task: job.Job, strategy: str, timeout: float, progress: Callable[[str], None] | None
) -> Estimate:
    say = progress or (lambda _: None)
    say(f"Compiling {strategy} for {task.chip.name}")
    try:
        result = child.run(job.estimate, task, strategy, timeout=timeout, settings=task.settings)
    except child.CompilerFailure as error:
        result = Estimate(strategy, None, error=str(error))
    answer = result.error or ("fits" if result.fits else "does not fit")
    if result.device_peak and result.host_ram:
        least = "at least " * (result.sources["device_peak"] == "modelled")
        sizes = map(format_bytes, (result.device_peak, result.host_ram))
        answer += ", with {}{} of the device and {} of RAM".format(least, *sizes)
    say(f"{strategy}: {answer}")
    return result
