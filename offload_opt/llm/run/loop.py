"""The training loop: progress, metrics, checkpoints, divergence and signals."""

import abc
import concurrent.futures
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Generic, NoReturn, TypeVar

import jax
from tqdm import tqdm

from offload_opt.llm import processes
from offload_opt.llm.console import InputError, Interrupted, say
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.run import saves
from offload_opt.llm.run.metrics import Metrics
from offload_opt.llm.run.saves import Saves
from offload_opt.llm.settings import Common

_PROFILED_STEPS = 3
_SAVE_SECONDS, _SAVE_SHARE = 15 * 60, 0.05
"""The least time between saves by the clock, and the most of a run's time that they may take."""
Batch = TypeVar("Batch")


class Run(abc.ABC, Generic[Batch]):
    """What the loop drives. Steps count from 1."""

    @abc.abstractmethod
    def load(self, number: int) -> Batch:
        """On a thread of its own, beside the step before."""

    @abc.abstractmethod
    def step(self, number: int, batch: Batch) -> dict[str, float]:
        """Trains on it, and returns the figures to log, which include "loss" and "tokens"."""

    @abc.abstractmethod
    def state(self) -> PyTree:
        """After every step so far."""

    def evaluate(self, number: int) -> dict[str, float]:
        """More figures, which do not count towards the step's time."""
        return {}

    def finish(self) -> dict[str, float]:
        """Called once the last step is saved. Returns more figures for that step."""
        return {}

    def is_sound(self) -> bool:
        """Whether its state is fit to replace a checkpoint."""
        return saves.is_bounded(self.state())


class _Clock:
    """Says when the next save is due. Slow saves come less often."""

    def __init__(self) -> None:
        self.restart(last_took=0)

    def restart(self, last_took: float) -> None:
        self._due = time.monotonic() + max(_SAVE_SECONDS, last_took / _SAVE_SHARE)

    def is_due(self) -> bool:
        return any(processes.gathered(time.monotonic() >= self._due))


def drive(
    run: Run,
    settings: Common,
    saved: Saves,
    *,
    saves_last: bool,
    before_save: Callable[[], None] = lambda: None,
) -> None:
    """Takes `run` from the latest checkpoint, which it must have restored, to the last step."""
    start, last, is_leader = saved.latest, settings.steps, jax.process_index() == 0
    if start >= last:
        say("No step is left to run. To train further, ask for more, or choose another --out.")
    every, clock = settings.checkpoint_every, _Clock()
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        metrics = Metrics(settings, start) if is_leader else None
        if metrics:
            stack.callback(metrics.close)
        bar = stack.enter_context(
            tqdm(total=last, initial=start, unit="step", disable=not is_leader)
        )
        steps = stack.enter_context(contextlib.closing(_steps(run, settings, start)))
        for number, figures in steps:
            watched = figures["loss"] + figures.get("grad_norm", 0)
            has_diverged = not (math.isfinite(watched) or settings.skip_nonfinite)
            if not has_diverged:
                figures |= run.evaluate(number)
            if metrics:
                metrics.log(number, figures)
            speed = f"{figures['tokens_per_second']:,.0f} tokens/s"
            bar.set_postfix_str(f"loss {figures['loss']:.3f}, {speed}", refresh=False)
            bar.update()
            if has_diverged:
                _stop_diverged(number, saved)
            # A signal to any process stops them all, after the same step.
            received = max(processes.gathered(signals[-1]))
            is_due = received or (every and number % every == 0) or (saves_last and number == last)
            if not is_due and every is None and clock.is_due():
                is_due = _has_room_to_spare(run, saved)
                clock.restart(last_took=0)
            if is_due:
                began = time.monotonic()
                if not run.is_sound():
                    _stop_diverged(number, saved)
                processes.on_the_leader(before_save)
                saved.save(number, run.state())
                clock.restart(last_took=time.monotonic() - began)
            if received:
                say(f"\nSaved step {number} in {saved.folder}. Run the same command to resume.")
                raise Interrupted(received)
        bar.close()
        if (figures := run.finish()) and metrics:
            metrics.amend(last, figures)


def _has_room_to_spare(run: Run, saved: Saves) -> bool:
    if not (has_room := saved.has_room_to_spare(run.state())):
        say(
            f"\nWarning: not saving now, since {saved.folder} would have no room for the last step."
        )
    return has_room


def _steps(
    run: Run, settings: Common, start: int
) -> Generator[tuple[int, dict[str, float]], None, None]:
    # On a GPU, a step returns only after its last host call, so batches load beside it.
    with concurrent.futures.ThreadPoolExecutor(1) as loader, contextlib.ExitStack() as profile:
        load = jax.profiler.annotate_function(run.load, "load_batch")
        coming = loader.submit(load, start + 1)
        for number in range(start + 1, settings.steps + 1):
            if settings.profile and number == min(start + 2, settings.steps):
                profile.enter_context(jax.profiler.trace(settings.out / "profile"))
            began, batch = time.perf_counter(), coming.result()
            if number < settings.steps:
                coming = loader.submit(load, number + 1)
            with jax.profiler.StepTraceAnnotation("train_step", step_num=number):
                figures = run.step(number, batch)
            speed = figures["tokens"] / (time.perf_counter() - began)
            if number == start + 1 + _PROFILED_STEPS:
                profile.close()
            yield number, figures | {"tokens_per_second": round(speed, 1)}


def _stop_diverged(number: int, saved: Saves) -> NoReturn:
    kept = f"Step {saved.latest} is kept in {saved.folder}" if saved.latest else "Nothing is saved"
    raise InputError(
        f"The run diverged by step {number}. {kept}. Run it again with a lower --learning-rate, "
        f"such as a third, to {'go on from there' if saved.latest else 'start over'}."
    )


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    received = [0]
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield received
        return
    stopping = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        stopping.append(signal.SIGHUP)
    before = {x: signal.signal(x, lambda sent, _: received.append(sent)) for x in stopping}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
