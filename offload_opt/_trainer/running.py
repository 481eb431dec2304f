"""Runs a `Step`, in whichever order its placement has, behind one interface."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from offload_opt._flat import PyTree
from offload_opt._jit.jitted import jit
from offload_opt._optimizer.interrupts import uninterrupted
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import Given, Outcome
from offload_opt._update_first import UpdateFirst


class _UpdateLast:
    """The ordinary loop, with the attributes of `UpdateFirst`."""

    def __init__(self, step: Step, params: PyTree, state: PyTree) -> None:
        self.params, self.state = params, state
        # The sum starts afresh in each step, so it is no part of a checkpoint.
        self._total = None
        if step.placement.summed > 1:
            self._total = step.summing.init(step.summands(params, jnp.zeros(())))
        self._earlier = jit(step.earlier, donate_argnums=0, activations=step.placement.activations)
        self._last = step.jitted()

    def add(self, given: Given, *, first: bool) -> Outcome:
        with uninterrupted(donated=self._total):
            self._total, outcome = self._earlier(self._total, self.params, given, np.bool(first))
        return outcome

    def step(self, given: Given) -> Outcome:
        self.params, self.state, self._total, outcome = self._last(
            self.params, self.state, self._total, given
        )
        return outcome


class Running:
    """Owns the weights and the optimizer's state, which are donated to each step."""

    def __init__(
        self, step: Step, params: PyTree, state: PyTree, rest: list[Any], steps: int
    ) -> None:
        self.rest, self.steps = rest, steps
        self.loop: UpdateFirst | _UpdateLast
        if step.placement.update_first:
            activations = step.placement.activations
            self.loop = UpdateFirst(step.gradient, step.tx, params, state, activations=activations)
        else:
            self.loop = _UpdateLast(step, params, state)

    def step(self, frozen: Any, calls: Sequence[tuple]) -> list[Outcome]:
        """One update, from the batch of each call. If it is interrupted, it is whole or undone."""
        rest, outcomes = self.rest, list[Outcome]()
        for batch in calls[:-1]:
            assert isinstance(self.loop, _UpdateLast)
            outcomes.append(self.loop.add(Given(rest, frozen, batch), first=not outcomes))
            rest = _renewed(rest, outcomes[-1])
        with uninterrupted():
            outcomes.append(self.loop.step(Given(rest, frozen, calls[-1])))
            self.rest, self.steps = _renewed(rest, outcomes[-1]), self.steps + 1
        return outcomes


def _renewed(rest: list[Any], outcome: Outcome) -> list[Any]:
    return [old if new is None else new for old, new in zip(rest, outcome.rest, strict=True)]
