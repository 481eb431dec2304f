"""The step that the settings describe, planned for an absent card or fitted to this machine."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

import offload_opt
from offload_opt import Estimate, Plan, hardware
from offload_opt.llm import muon, optimizers, processes, sizes
from offload_opt.llm.console import InputError, say
from offload_opt.llm.fitting import child, machine, spending
from offload_opt.llm.models import attention
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.objectives import Balancing
from offload_opt.llm.peft import adapting
from offload_opt.llm.settings import Settings
from offload_opt.llm.training import Rows, Training

_COMPILE_SECONDS = 900
Progress = Callable[[str], None] | None


class _Found(NamedTuple):
    training: Training
    plan: Plan | None
    """None on the CPU, where nothing is measured."""
    placement: offload_opt.Placement | None = None
    """That of a `Trainer`, where one was asked."""


Search = Callable[[Decoder, Rows, list[str] | None], _Found]
"""Compiles the step under these strategies in turn."""


class NothingFitsError(InputError):
    """Under no strategy that was tried."""


@dataclasses.dataclass(frozen=True)
class Fitted:
    """How this machine takes a step. It holds no device, so it can pass between processes."""

    model: Decoder
    dtype: str
    rows: Rows
    placement: offload_opt.Placement
    variables: dict[str, str]
    """What the step wants in the environment before JAX starts."""

    def trainer(self, settings: Settings, mesh: Mesh) -> offload_opt.Trainer:
        """It is waiting for its weights."""
        training = _training(settings, self.model, self.rows, self.dtype, mesh)
        optimizer = _optimizer(settings, self.dtype)
        return training.trainer(optimizer, strategy=self.placement, progress=None)


def _optimizer(settings: Settings, dtype: str) -> offload_opt.OffloadedTransformation:
    """A strategy then says what of it lives on the host."""
    masters = jnp.float32 if settings.has_masters(dtype) else None
    make = muon.on_stacks if settings.optimizer == "muon" else None
    return optimizers.build(settings, masters, make)


def _training(
    settings: Settings, model: Decoder, rows: Rows, dtype: str, mesh: Mesh | AbstractMesh
) -> Training:
    balancing = None
    if (weight := settings.balancing_loss) and model.experts:
        weight = model.experts.usual_balancing if weight == "config" else weight
        balancing = Balancing(weight, settings.balanced_rows)
    options = adapting.options(settings, model)
    objective = {"balancing": balancing, "beta": settings.beta}
    return Training.of(model, rows, dtype, mesh, rank=settings.lora, options=options, **objective)


def _say_the_size(settings: Settings, rows: Rows) -> None:
    say(
        f"A step is {settings.rows_a_step} x {rows.length:,} tokens, in micro-batches of "
        f"{rows.batch} x {rows.length:,}."
    )


def plan(settings: Settings, model: Decoder) -> None:
    """Prints how a run on the card of `--plan` would go."""
    try:
        chip = hardware.chip(settings.plan, settings.device_memory)
        model = _with_fp8(settings, model, chip.name, is_possible=chip.has_fp8)
        if attention.can_be_fused(model, settings.dtype or "bfloat16", chip.capability):
            model = model.run_with(attention="stand-in")
        search = functools.partial(_planned, settings)
        layouts = sizes.layouts(settings, settings.devices, chip.memory)
        names = settings.strategies(chip.platform)
        found = _with_rows_that_fit(settings, search, model, layouts, names)
        if chip.platform == "cuda":  # No TPU's compiler has seen the faster steps.
            found = _faster(settings, search, found)
    except (ImportError, ValueError) as error:
        raise InputError(error) from None
    training, result, _ = found
    assert result is not None
    # A plan tells its reader what to export, but a run sets those variables itself.
    say(str(_with_each_row(result, lambda row: dataclasses.replace(row, settings={}))))
    say(f"\n{_described(training.model)}")
    if name := result.recommended:
        needs_bits = settings.state_bits and not offload_opt.STRATEGIES[name].state_bits
        bits = " --state-bits 8" if needs_bits else ""
        say(f"\nIn this command, that is: --strategy {name}{bits}")


def _with_fp8(settings: Settings, model: Decoder, card: str, *, is_possible: bool) -> Decoder:
    if settings.fp8 and not is_possible:
        raise InputError(
            f"The {card} has no FP8 matmuls. Leave out --fp8, or use an NVIDIA card of compute "
            "capability 8.9 or more, such as an RTX 4090, an L4 or an H100."
        )
    return model.run_with(fp8=settings.fp8)


def _has_fp8(device: Any) -> bool:
    """The CPU gives FP8's numbers, though not its speed."""
    return device.platform == "cpu" or attention.capability_of(device) >= (8, 9)


def _planned(settings: Settings, model: Decoder, rows: Rows, names: list[str] | None) -> _Found:
    dtype, mesh = settings.dtype or "bfloat16", AbstractMesh((settings.devices,), ("data",))
    training = _training(settings, model, rows, dtype, mesh)
    result = training.plan(
        _optimizer(settings, dtype),
        target=settings.plan,
        host_memory=settings.host_memory,
        device_memory=settings.device_memory,
        strategy=names,
        tokens=max(settings.rows_a_step * rows.length // rows.micro_batches, 1),  # No empty rows.
        timeout=_COMPILE_SECONDS,
        progress=say,
    )
    return _Found(training, result)


def _faster(settings: Settings, search: Search, found: _Found) -> _Found:
    """The step that spends the memory which `found` leaves, if it too fits and is faster."""
    training, plan, _ = found
    if not (plan and (before := plan.best)):
        return found
    names = settings.strategies("gpu")
    model, rows, name = spending.proposal(training, plan, names, may_change_rows=not settings.batch)
    if (model, rows, name) == (training.model, training.rows, before.strategy):
        return found
    with contextlib.suppress(NothingFitsError):
        proposed = search(model, rows, [name])
        best = proposed.plan and proposed.plan.best
        if best and (best.step_seconds or 0) < (before.step_seconds or 0):
            if rows != training.rows:
                _say_the_size(settings, rows)
            return proposed._replace(plan=_with_the_row(plan, best))
    return found


def _described(model: Decoder) -> str:
    execution = model.execution
    kernel = execution.attention.replace("stand-in", "cudnn, if it passes its check on the card")
    sentences = [f"Attention: {kernel}."]
    if execution.saved:
        sentences.append(f"Saved for the backward pass: {', '.join(execution.saved)}.")
    if execution.fp8:  # A resumed run keeps it without the flag.
        sentences.append("The layers' matmuls are in FP8, which changes the numbers.")
    return " ".join(sentences)


def _with_the_row(plan: Plan, row: Estimate) -> Plan:
    """In place of the row for its strategy, if there is one."""
    if all(x.strategy != row.strategy for x in plan.strategies + plan.alternatives):
        return dataclasses.replace(plan, alternatives=(*plan.alternatives, row))
    return _with_each_row(plan, lambda x: row if x.strategy == row.strategy else x)


def _with_each_row(plan: Plan, change: Callable[[Estimate], Estimate]) -> Plan:
    strategies, others = tuple(map(change, plan.strategies)), tuple(map(change, plan.alternatives))
    return dataclasses.replace(plan, strategies=strategies, alternatives=others)


def start(settings: Settings, model: Decoder) -> tuple[Fitted, Mesh]:
    """Fits the step to this machine, and starts JAX with the memory that the step needs.

    Only a compile on the card tells how much must be pinned, and by then the pool's size is fixed.
    So on a GPU a child process does the fitting. What it compiled comes back through the cache.
    """
    if cards := machine.cards_to_come():
        machine.set_device_share(cards)
    if cards and not machine.has_pool_limit():
        say("Compiling the step to see what fits. The first time, that takes a few minutes.")
        found = child.call(fitted, settings, model, None)
        machine.set_pool(found.variables, len(cards))
    else:
        found = fitted(settings, model, say)
    return found, _mesh()


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",))


def fitted(settings: Settings, model: Decoder, progress: Progress) -> Fitted:
    """The usual micro-batch for such a card, or if no strategy fits that, a row on each device."""
    mesh, platform = _mesh(), jax.default_backend()
    dtype = settings.dtype or ("float32" if platform == "cpu" else "bfloat16")
    card = mesh.local_devices[0]
    model = _with_fp8(settings, model, card.device_kind, is_possible=_has_fp8(card))
    if all(processes.gathered(attention.fused_kernel_agrees(model, settings.seq_len, dtype))):
        model = model.run_with(attention="cudnn")
    room = (card.memory_stats() or {}).get("bytes_limit")
    search = functools.partial(_search, settings, dtype, None if platform == "cpu" else progress)
    layouts, names = sizes.layouts(settings, mesh.size, room), settings.strategies(platform)
    found = _with_rows_that_fit(settings, search, model, layouts, names)
    training, plan, placement = _faster(settings, search, found) if platform == "gpu" else found
    assert placement is not None

    name, variables = (names or ["resident"])[0], {}
    if plan is not None:
        if plan.best is None:  # The user has named this strategy, so it is taken anyway.
            say(f"Warning: this step may run out of memory. {plan.shortage()}")
        taken = plan.best or plan.strategies[0]
        name, variables = taken.strategy, taken.settings
    say(f"Using --strategy {name} ({placement}). {_described(training.model)}")
    return Fitted(training.model, dtype, training.rows, placement, variables)


def _with_rows_that_fit(
    settings: Settings, search: Search, model: Decoder, layouts: list[Rows], names: list[str] | None
) -> _Found:
    *larger, smallest = layouts
    for rows in larger:
        _say_the_size(settings, rows)
        with contextlib.suppress(NothingFitsError):
            found = search(model, rows, names)
            if found.plan is None or found.plan.best:
                return found
    _say_the_size(settings, smallest)
    return search(model, smallest, names)


def _search(
    settings: Settings,
    dtype: str,
    progress: Progress,
    model: Decoder,
    rows: Rows,
    names: list[str] | None,
) -> _Found:
    """Asks a `Trainer` that has no weights, and so allocates nothing."""
    training = _training(settings, model, rows, dtype, _mesh())
    try:
        with warnings.catch_warnings():
            # The caller may yet find rows that fit, so it is the one to warn.
            warnings.filterwarnings("ignore", "This step may run out of memory")
            optimizer = _optimizer(settings, dtype)
            trainer = training.trainer(optimizer, strategy=names, progress=progress)
    except MemoryError as error:
        raise NothingFitsError(
            f"{error}\nIn this command: if the device is short, lower --batch if you gave it, or "
            "--seq-len. If RAM is short, add --state-bits 8 or --lora 16, or lower --step-tokens."
        ) from None
    return _Found(training, trainer.plan, trainer.placement)
