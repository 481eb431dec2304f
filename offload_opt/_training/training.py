"""Runs a `Step`, by whichever route, behind one interface."""

import numpy as np

from offload_opt._flat import PyTree
from offload_opt._jit.jitted import jit
from offload_opt._training.step import Logged, Step
from offload_opt._update_first import UpdateFirst


class _UpdateLast:
    """The ordinary loop, with the attributes of `UpdateFirst`."""

    def __init__(self, step: Step, params: PyTree, state: PyTree) -> None:
        self.params, self.state = params, state
        # The sum starts afresh in each step, so it is no part of a checkpoint.
        self._total = step.summing.init(params) if step.route.summed > 1 else None
        self._earlier = jit(step.earlier, donate_argnums=0, activations=step.route.activations)
        self._last = step.jitted()

    def step(self, *batches: tuple) -> Logged:
        *others, final = batches
        losses = []
        for number, batch in enumerate(others):
            self._total, loss = self._earlier(self._total, self.params, batch, np.bool(number == 0))
            losses.append(loss)
        self.params, self.state, self._total, logged = self._last(
            self.params, self.state, self._total, final
        )
        return logged._replace(loss=sum(losses, logged.loss))


class Training:
    """Owns the weights and the optimizer's state, which are donated to each step."""

    def __init__(self, step: Step, params: PyTree, state: PyTree, frozen: PyTree = None) -> None:
        self._summed, self._frozen = step.route.summed, frozen
        self._loop: UpdateFirst | _UpdateLast
        if step.route.update_first:
            activations = step.route.activations
            self._loop = UpdateFirst(step.gradient, step.tx, params, state, activations=activations)
        else:
            self._loop = _UpdateLast(step, params, state)

    def step(self, *batches: tuple) -> Logged:
        """One update. It takes the step's rows in `route.summed` equal batches."""
        if len(batches) != self._summed:
            raise ValueError(f"This route takes {self._summed} batches a step, not {len(batches)}.")
        if self._frozen is not None:
            batches = tuple((self._frozen, *batch) for batch in batches)
        if isinstance(self._loop, UpdateFirst):
            return self._loop.step(*batches[0])
        return self._loop.step(*batches)

    def settled(self) -> tuple[PyTree, PyTree]:
        """The weights and the state after every step so far. That may cost an unhidden update."""
        return self._loop.params, self._loop.state
