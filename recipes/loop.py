"""The training loop that the recipes share: progress, metrics, checkpoints and signals."""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import math
import pathlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from matplotlib.figure import Figure
from tqdm import tqdm

from offload_opt import checkpoint
from recipes.data import InputError

_PROFILED_STEPS = 3


def say(text: str) -> None:
    """Prints on process 0. A sample can hold anything, so control characters are spelled out."""
    if jax.process_index() == 0:
        text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class Run(Protocol):
    """A training run, which may hold an update back until its state is asked for."""

    def step(self, batch: Any, /) -> jax.Array:
        """Trains on it, and returns the loss."""
        ...

    def state(self) -> Any:
        """After every step so far."""
        ...


class _PlainRun:
    def __init__(self, step: Callable[[Any, Any], tuple[Any, jax.Array]], state: Any) -> None:
        self._step, self._state = step, state

    def step(self, batch: Any) -> jax.Array:
        self._state, loss = jax.block_until_ready(self._step(self._state, batch))
        return loss

    def state(self) -> Any:
        return self._state


def train(
    args: argparse.Namespace,
    step: Callable[[Any, Any], tuple[Any, jax.Array]],
    state: Any,
    batch: Callable[[int], Any],
) -> Any:
    """Runs `state, loss = step(state, batch(number))` up to `args.steps`, and returns the state."""
    return drive(args, functools.partial(_PlainRun, step), state, batch)


def drive(
    args: argparse.Namespace, begin: Callable[[Any], Run], state: Any, batch: Callable[[int], Any]
) -> Any:
    """The same for the run that `begin` makes of `state`, or of a checkpoint if there is one."""
    folder = args.out / "checkpoints"
    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(_deferred_signals())
        saves = stack.enter_context(checkpoint.Manager(folder, keep=2))
        start = saves.latest_step or 0
        if start:
            state = saves.restore(_release(state))
            say(f"Resumed from step {start} in {folder}.")
            if start >= args.steps:
                say("No step is left to run. Raise --steps, or choose another --out to start over.")
        run, leader = begin(state), jax.process_index() == 0
        log = (
            stack.enter_context(_metrics_log(args.out / "metrics.jsonl", start)) if leader else None
        )
        bar = stack.enter_context(
            tqdm(total=args.steps, initial=start, unit="step", disable=not leader)
        )
        profile = stack.enter_context(contextlib.ExitStack())
        # On a GPU, a step returns only after its last host call, so batches load beside it.
        loader = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        load = jax.profiler.annotate_function(batch, "load_batch")
        coming = loader.submit(load, start + 1)
        for number in range(start + 1, args.steps + 1):
            if args.profile and number == min(start + 2, args.steps):
                profile.enter_context(jax.profiler.trace(args.out / "profile"))
            began = time.perf_counter()
            tokens = coming.result()
            if number < args.steps:
                coming = loader.submit(load, number + 1)
            with jax.profiler.StepTraceAnnotation("train_step", step_num=number):
                loss = float(run.step(tokens))
            speed = tokens.size // tokens.shape[-1] * args.seq_len / (time.perf_counter() - began)
            if number == start + 1 + _PROFILED_STEPS:
                profile.close()
            if log:
                log(
                    {
                        "step": number,
                        "loss": loss if math.isfinite(loss) else None,
                        "tokens_per_second": round(speed, 1),
                    }
                )
            bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update()
            received = _agreed(stop[-1])
            due = args.checkpoint_every and (
                number % args.checkpoint_every == 0 or number == args.steps
            )
            if received or due:
                with jax.profiler.TraceAnnotation("save_checkpoint"):
                    saves.save(number, run.state())
            if received:
                say(f"\nSaved step {number} in {folder}. Run the same command to resume.")
                sys.exit(128 + received)
    if jax.process_index() == 0:
        _plot(args.out)
    return run.state()


def claim(out: pathlib.Path, **sources: str | pathlib.Path) -> None:
    """Notes what a run is made from, and refuses to resume one that was made from anything else."""
    note, paths = out / "run.json", {flag: pathlib.Path(x) for flag, x in sources.items()}
    ours = {flag: str(x.resolve() if x.exists() else x) for flag, x in paths.items()}
    with checkpoint.Manager(out / "checkpoints") as saves:
        if saves.latest_step and note.exists() and note.read_text() != json.dumps(ours):
            flags = " or ".join(f"--{flag}" for flag in ours)
            raise InputError(
                f"{out} holds a run with another {flags}, as {note} shows. Choose another --out, "
                "or delete that file to go on from its weights."
            )
    note.write_text(json.dumps(ours))


def _release(state: Any) -> Any:
    """Frees the arrays that a restore is about to replace, and returns their types."""
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    for array in jax.tree.leaves(state):
        array.delete()
    return target


def _agreed(signal_number: int) -> int:
    """A signal to any process stops them all, after the same step."""
    if jax.process_count() == 1:
        return signal_number
    return int(np.max(multihost_utils.process_allgather(np.int32(signal_number))))


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    received = [0]
    before = {
        s: signal.signal(s, lambda number, _: received.append(number))
        for s in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _read_metrics(path: pathlib.Path) -> Iterator[dict[str, Any]]:
    with (
        contextlib.suppress(FileNotFoundError),
        path.open(encoding="utf-8-sig", errors="replace") as file,
    ):
        for line in file:
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                yield json.loads(line)


@contextlib.contextmanager
def _metrics_log(path: pathlib.Path, start: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Keeps the lines up to step `start`; later ones belong to steps that will run again."""
    draft = path.with_suffix(".tmp")
    draft.write_text(
        "".join(json.dumps(row) + "\n" for row in _read_metrics(path) if row["step"] <= start)
    )
    draft.replace(path)
    with path.open("a") as file:
        yield lambda row: print(json.dumps(row), file=file, flush=True)


def _plot(out: pathlib.Path) -> None:
    rows = [row for row in _read_metrics(out / "metrics.jsonl") if row["loss"] is not None]
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    axes.plot([row["step"] for row in rows], [row["loss"] for row in rows])
    figure.savefig(out / "loss.png", dpi=120)


def report_memory(params: Any, opt_state: Any) -> None:
    def megabytes(tree: Any, kind: str) -> str:
        arrays = (x for x in jax.tree.leaves(tree) if x.sharding.memory_kind == kind)
        return f"{sum(x.nbytes for x in arrays) / 2**20:,.1f} MiB"

    is_split = any(x.sharding.memory_kind != "device" for x in jax.tree.leaves(params))
    elsewhere = f", {megabytes(params, 'pinned_host')} on the host" * is_split
    say(
        f"Parameters: {megabytes(params, 'device')} on the device{elsewhere}. Optimizer state: "
        f"{megabytes(opt_state, 'pinned_host')} on the host, {megabytes(opt_state, 'device')} on "
        "the device."
    )
