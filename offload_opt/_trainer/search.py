"""The one search, for `Trainer`, `plan` and `finetune`: which strategies are worth measuring."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from offload_opt._trainer import advice, measure, timing
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.machine import Limits
from offload_opt._trainer.placement import COMPACT, EXACT, STRATEGIES, USUAL, name_of
from offload_opt._trainer.report import Plan
from offload_opt._trainer.task import Leaf, Task

Names = str | Sequence[str] | None


def names_in(strategy: Names) -> list[str]:
    """Checks what a user gave as `strategy`."""
    names = list(strategy) if isinstance(strategy, list | tuple) else [strategy]
    if strategy is not None and not (names and all(x in tuple(STRATEGIES) for x in names)):
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r:.60}.")
    return [] if strategy is None else names  # pyright: ignore[reportReturnType]


@dataclasses.dataclass(frozen=True)
class Search:
    task: Task
    limits: Limits
    measure: Callable[[str], Estimate]
    each: Callable[..., Iterable[Any]] = map
    """May run side by side."""

    def run(self, names: Sequence[str] = (), *, for_a_table: bool = False) -> Plan:
        """With `names`, only those, up to the first that fits.

        `for_a_table` adds the rows that a reader wants to see, and that no run would pick.
        """
        if names:
            return self.plan_of(self._down_to_a_fit(names))
        if for_a_table:
            usual = list(self.each(self.measure, USUAL))
        else:
            usual = [self.measure("resident")]
            usual += [] if usual[0].fits else self.each(self.measure, USUAL[1:])
        if usual[0].fits is not False or not self.limits.backend.rewrites_steps:
            return self.plan_of(usual)

        ladders: list[Sequence[str]] = []
        if measure.fit_of(usual[0], self.limits).lacks_room_for_activations:
            ladders.append(["activations"])
        if not any(found.fits for found in usual):
            ladders.append(EXACT)
        if for_a_table and not self.task.options.state_bits:
            ladders.append(COMPACT)
        others = [found for rows in self.each(self._alternatives, ladders) for found in rows]
        return self.plan_of(usual, others + self._alternatives(_balanced(usual + others)))

    def _down_to_a_fit(self, names: Sequence[str]) -> list[Estimate]:
        found: list[Estimate] = []
        for name in names:
            found.append(self.measure(name))
            if found[-1].fits is not False:
                break
        return found

    def _alternatives(self, ladder: Sequence[str]) -> list[Estimate]:
        def or_its_error(name: str) -> Estimate:
            try:
                return self.measure(name)
            except (TypeError, ValueError) as error:  # Such as an optimizer that cannot be compact.
                return Estimate(name, None, error=str(error))

        # Only the caller can put `to_device` into a whole step.
        names = [x for x in ladder if not (self.task.is_step and STRATEGIES[x].weights == "host")]
        return dataclasses.replace(self, measure=or_its_error)._down_to_a_fit(names)

    def plan_of(self, rows: Sequence[Estimate], alternatives: Sequence[Estimate] = ()) -> Plan:
        return Plan(
            self.limits.chip.name,
            self.limits.devices,
            self.limits.chip.memory,
            tuple(rows),
            host_memory=self.limits.ram,
            alternatives=tuple(alternatives),
            tokens=self.task.tokens,
            _room=self.limits.room,
            _setup=self._setup(),
        )

    def _setup(self) -> advice.Setup:
        task, has_ladders = self.task, self.limits.backend.rewrites_steps
        weights: list[Leaf] = jax.tree.leaves((task.params, task.frozen))

        def are_most(leaves: Iterable[Leaf]) -> bool:
            return 2 * sum(x.nbytes for x in leaves) > sum(x.nbytes for x in weights)

        rows = [x.shape[0] for x in jax.tree.leaves(task.batch) if x.shape]
        # A bfloat16 model often keeps its norms in float32, and a host model its small leaves here.
        return advice.Setup(
            has_wide_weights=are_most(x for x in weights if jnp.dtype(x.dtype).itemsize > 2),
            can_split_batch=max(rows, default=0) > self.limits.devices,
            has_ladders=has_ladders,
            is_step=task.is_step,
            has_host_gradients=task.options.gradients == "host",
            has_host_weights=are_most(x for x in weights if x.on_host),
            is_compact=bool(task.options.state_bits),
        )


def _balanced(rows: Sequence[Estimate]) -> list[str]:
    """The fastest exact strategy with `mode="auto"`, if it waits for the host or the link."""
    exact = (e for e in rows if e.fits and not e.changes_numbers)
    best = min(exact, key=lambda e: e.step_seconds or 0.0, default=None)
    if best is None or not best.placement.offloads:
        return []
    if timing.is_hidden(best.step_seconds or 0.0, best.added_seconds or 0.0):
        return []
    return [name_of(dataclasses.replace(STRATEGIES[best.strategy], state="auto"))]


def reporting(
    measure: Callable[[str], Estimate], chip: str, say: Callable[[str], None] | None
) -> Callable[[str], Estimate]:
    """`measure`, with a line as each strategy starts and ends."""
    if say is None:
        return measure

    def run(name: str) -> Estimate:
        say(f"Compiling {name} for {chip}")
        found = measure(name)
        say(f"{name}: {found.summary()}")
        return found

    return run
