"""`offload-opt plan`: its flags, and what it prints."""

import dataclasses
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import optax
from jax.sharding import AbstractMesh

from offload_opt._hardware import chips
from offload_opt._trainer import largest, plan, search
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.machine import Limits
from offload_opt._trainer.placement import STRATEGIES, USUAL
from offload_opt._trainer.report import Plan
from offload_opt._trainer.task import Task, describe
from offload_opt._units import printable
from offload_opt.llm import muon, training
from offload_opt.llm.declaring import as_flag, setting
from offload_opt.llm.models import attention, configs
from offload_opt.llm.models.config import LIMITS
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.presets import PRESETS

SUMMARY = "ask the real compiler whether a step fits"
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "adamw": lambda: optax.adamw(1e-4),
    "adam": lambda: optax.adam(1e-4),
    "lion": lambda: optax.lion(1e-4),
    "sgd": lambda: optax.sgd(1e-4, momentum=0.9),
    "adafactor": lambda: optax.adafactor(1e-4),
    "muon": lambda: optax.contrib.muon(1e-4),
}
_MOST_SEQUENCES = 2**16
_OF_A_MODEL = ("largest", "batch", "seq_len", "remat", "separate_layers")


@dataclasses.dataclass(frozen=True)
class Flags:
    """Each field is a flag of the command."""

    model: str | None = setting(
        None, f"a Hugging Face id, a config.json, or one of {', '.join(PRESETS)}"
    )
    step: str | None = setting(
        None,
        "returns (loss, params, batch), and optionally an optimizer",
        metavar="MODULE:FUNCTION",
    )
    target: str | None = setting(None, ", ".join(chip.name for chip in chips.CHIPS.values()))
    devices: int | None = setting(None, "default: 1", most=plan.MOST_DEVICES)
    mesh: str | None = setting(None, "axes and sizes, as in data=4,model=2")
    host_memory: str | None = setting(None, "each machine's RAM, as in 128GiB", metavar="SIZE")
    device_memory: str | None = setting(None, "for a GPU that is not listed", metavar="SIZE")
    strategy: str | None = setting(None, "compile only this one", choices=tuple(STRATEGIES))
    accumulate: int = setting(1, "micro-batches of --batch in a step", most=2**16)
    batch: int | None = setting(
        None, "sequences in a micro-batch (default: one a device)", most=_MOST_SEQUENCES
    )
    seq_len: int = setting(1024, "default: 1024", most=2**21)
    dtype: Literal["float32", "bfloat16"] = setting("float32", "bfloat16 gets float32 masters")
    optimizer: str = setting("adamw", "default: adamw", choices=tuple(OPTIMIZERS))
    clip: bool = setting(False, "clip by global norm")
    remat: bool = setting(True, "--no-remat keeps every layer's activations")
    separate_layers: bool = setting(False, "not stacked for scan: less memory, slower to compile")
    largest: Literal["model", "batch"] | None = setting(
        None, "find the most layers, or the largest batch, that fits", alone="model"
    )
    timeout: int = setting(600, "seconds for each compile (default: 600)", most=86_400)
    json: bool = setting(False, "print JSON instead of a table")

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.step):
            raise ValueError("Give either --model, or --step for a loss of your own.")
        if self.step and (flag := self.first_set(*_OF_A_MODEL)):
            raise ValueError(f"{flag} needs --model: it cannot change a loss of your own.")
        if not (self.target or self.device_memory):
            raise ValueError("Name a chip with --target, or give a GPU's --device-memory.")

    def first_set(self, *names: str) -> str | None:
        """The flag of the first of these fields that does not have its default."""
        for name in names:
            if (value := getattr(self, name)) != getattr(Flags, name):
                return as_flag(f"no_{name}" if value is False else name)
        return None

    def limits(self) -> Limits:
        axes = _axes(self.mesh) if self.mesh else None
        return plan.limits_of(self.target, self.devices, axes, self.host_memory, self.device_memory)


def _axes(mesh: str) -> dict[str, int]:
    try:
        pairs = [part.split("=") for part in mesh.split(",")]
        return {name.strip(): int(size) for name, size in pairs}
    except ValueError:
        raise ValueError("Write --mesh as data=4,model=2.") from None


def run(args: Flags) -> int:
    """The exit status."""
    model = configs.find(args.model) if args.model else None
    limits = args.limits()
    names, sizes = plan.checked_names(args.strategy, limits), {}
    if model is None:
        result = plan.for_a_card(_own_task(args), limits, names, args.timeout, _progress)
    else:
        _progress(f"{args.model} has {model.size:,} parameters.")
        size = _Size(model, args.batch or limits.devices)
        if args.largest:
            result, sizes = _largest(args, size, limits, names or USUAL)
        else:
            task = size.task(args, limits)
            result = plan.for_a_card(task, limits, names, args.timeout, _progress)
    _print(result, sizes, args)
    return int(all(estimate.error for estimate in result.strategies))


def _progress(line: str) -> None:
    sys.stderr.write(printable(line) + "\n")


def _optimizer(args: Flags) -> optax.GradientTransformation:
    inner = OPTIMIZERS[args.optimizer]()
    if args.optimizer == "muon" and not (args.step or args.separate_layers):
        inner = muon.on_stacks(1e-4)
    return optax.chain(optax.clip_by_global_norm(1.0), inner) if args.clip else inner


@dataclasses.dataclass(frozen=True)
class _Size:
    model: Decoder
    batch: int

    def task(self, args: Flags, limits: Limits) -> Task:
        model = self.model.run_with(remat=args.remat)
        if attention.can_be_fused(model, args.dtype, limits.chip.capability):
            model = model.run_with(attention="stand-in")
        rows = training.Rows(self.batch, args.seq_len, args.accumulate)
        mesh = AbstractMesh(tuple(limits.axes.values()), tuple(limits.axes))
        step = training.Training.of(model, rows, args.dtype, mesh, stacked=not args.separate_layers)
        given = step.loss, step.params, _optimizer(args), rows.abstract(rows.batch)
        work = {"tokens": rows.tokens, "flops_a_token": step.flops_a_token}
        return describe("plan", *given, **work, **step.keywords)

    def figures(self) -> dict[str, int]:
        return {"layers": self.model.layers, "parameters": self.model.size, "batch": self.batch}


def _own_task(args: Flags) -> Task:
    module, _, name = str(args.step).partition(":")
    sys.path.insert(0, os.getcwd())
    function = getattr(importlib.import_module(module), name, None) if module and name else None
    if not callable(function):
        raise ValueError(f"--step {args.step} names no function. Write it as module:function.")
    contract = (
        f"{args.step} must take no arguments, and return (loss, params, batch) or (loss, params, "
        "batch, optimizer)."
    )
    try:
        parts = function()
    except TypeError as error:
        raise TypeError(f"{error}. {contract}") from error
    if not isinstance(parts, tuple) or len(parts) not in (3, 4):
        raise TypeError(contract)
    loss, params, batch = parts[:3]
    if len(parts) == 4 and (flag := args.first_set("optimizer", "clip")):
        raise ValueError(f"{args.step} returns its own optimizer. Leave out {flag}.")
    tx = parts[3] if len(parts) == 4 else _optimizer(args)
    task = describe("plan", loss, params, tx, [batch], accumulate=args.accumulate)
    has_bfloat16 = any(x.dtype == "bfloat16" for x in jax.tree.leaves(task.params))
    if args.dtype == "bfloat16" and not has_bfloat16:
        raise ValueError(f"--dtype does not cast your own weights. Cast them in {args.step}.")
    return task


def _largest(
    args: Flags, start: _Size, limits: Limits, names: Sequence[str]
) -> tuple[Plan, dict[str, _Size]]:
    """For each strategy, the most layers or rows that fit, and its estimate at that size."""
    by_depth, sizes = args.largest == "model", dict[str, _Size]()

    def sized(n: int) -> _Size:
        if by_depth:
            return _Size(dataclasses.replace(start.model, layers=n), start.batch)
        return _Size(start.model, n * limits.devices)

    def of_strategy(name: str) -> Estimate:
        def measure(n: int) -> Estimate:
            label = f"{n} layers" if by_depth else f"batch {sized(n).batch}"
            task = sized(n).task(args, limits)
            child = plan.Child(task, limits, args.timeout, skip_doubtful=True)
            run = search.reporting(child, limits.chip.name, lambda x: _progress(f"{label}: {x}"))
            return run(name)

        most = LIMITS["layers"] if by_depth else _MOST_SEQUENCES // limits.devices
        first = start.model.layers if by_depth else 1
        found, estimate = largest.largest(measure, first, most, limits.room)
        if found:
            sizes[name] = sized(found)
        return estimate

    with plan.side_by_side() as each:
        rows = list(each(of_strategy, names))
    result = search.Search(start.task(args, limits), limits, of_strategy).plan_of(rows)
    # Each strategy has its own size, so the fastest one means nothing.
    ranks = {name: (size.model.size, size.batch) for name, size in sizes.items()}
    best = tuple(name for name, rank in ranks.items() if rank == max(ranks.values()))
    return dataclasses.replace(result, _candidates=best, tokens=None), sizes


def _print(result: Plan, sizes: dict[str, _Size], args: Flags) -> None:
    figures = {name: size.figures() for name, size in sizes.items()}
    if args.json:
        report = result.to_dict()
        for row in report["strategies"] if args.largest else ():
            row["largest"] = figures.get(row["strategy"])
        print(json.dumps(report, indent=2))
        return
    print(result)
    if args.largest:
        print(f"\nLargest {args.largest} that fits, which each row above describes:")
        form = "{layers} layers, {parameters:,} parameters, batch {batch}"
        for name in (row.strategy for row in result.strategies):
            print(f"  {name}: {form.format(**figures[name]) if name in figures else 'none'}")
