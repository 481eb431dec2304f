"""The run that the loop drives: a decoder's step on a dataset's rows."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from offload_opt._finetune import loop
from offload_opt._finetune.console import say
from offload_opt._finetune.data.dataset import Batch, Dataset
from offload_opt._finetune.origin import Leg
from offload_opt._finetune.settings import Settings
from offload_opt._flat import PyTree
from offload_opt._jit.jitted import jit
from offload_opt._models import lora
from offload_opt._models.decoder import Decoder
from offload_opt._state.transfers import to_device
from offload_opt._training.step import Step
from offload_opt._training.training import Training

HELD_OUT_BATCHES = 16
"""The most that are evaluated, unless the user gave a file for that."""
_CHECKED_BATCHES = 4


def sharding_of(mesh: Mesh, x: np.ndarray | np.generic | jax.ShapeDtypeStruct) -> NamedSharding:
    """For an argument of the loss."""
    return NamedSharding(mesh, PartitionSpec("data") if x.shape else PartitionSpec())


class Tuning(loop.Run[Batch]):
    def __init__(
        self,
        settings: Settings,
        model: Decoder,
        step: Step,
        state: dict[str, PyTree],
        frozen: PyTree,
        *,
        dataset: Dataset,
        leg: Leg,
        rate: optax.Schedule,
        first_loss: float | None,
    ) -> None:
        self._settings, self._dataset, self._leg, self._rate = settings, dataset, leg, rate
        self._training = Training(step, state["params"], state["opt_state"], frozen)
        self._frozen, self._summed = frozen, step.route.summed
        self._mesh: Mesh = jax.tree.leaves(step.params)[0].sharding.mesh
        unbalanced = dataclasses.replace(model, balancing=0.0)
        self._loss = jit(lambda weights, batch: unbalanced.loss(to_device(weights), *batch))
        self._held_out_loss: float | None = None
        self.first_loss = first_loss or self._loss_on(_CHECKED_BATCHES)
        """Of the held-out batches that check a state, before the run's first step."""
        # Even guessing scores the logarithm of the vocabulary.
        self._worst_loss = 2 * max(math.log(model.vocab), self.first_loss)

    def load(self, number: int) -> Batch:
        places = range(self._leg.row_after(number - 1), self._leg.row_after(number))
        return self._dataset.training.shuffled(self._settings.seed, places, self._leg.rows_a_step)

    def step(self, number: int, batch: Batch) -> dict[str, float]:
        parts = zip(*(np.split(x, self._summed) for x in batch), strict=True)
        count = _scored([batch])
        logged = self._training.step(*(self._placed(Batch(*part), count) for part in parts))
        self._held_out_loss = None
        assert logged.gradient_norm is not None
        return {
            "loss": float(logged.loss),
            "grad_norm": float(logged.gradient_norm),
            "learning_rate": np.asarray(self._rate(number - 1)).item(),
            "tokens": batch.tokens[:, 1:].size,
        }

    def state(self) -> dict[str, PyTree]:
        params, opt_state = self._training.settled()
        return {"params": params, "opt_state": opt_state}

    def weights(self) -> PyTree:
        """All that the model reads, after every step so far."""
        params = self.state()["params"]
        return params if self._frozen is None else lora.joined(self._frozen, params)

    def evaluate(self, number: int) -> dict[str, float]:
        every = self._settings.eval_every
        if number == self._settings.steps:
            return {"eval_loss": self.held_out_loss()}
        if not every or number % every:
            return {}
        say(f"\nHeld-out loss at step {number}: {self.held_out_loss():.4f}")
        return {"eval_loss": self.held_out_loss()}

    def is_sound(self) -> bool:
        return super().is_sound() and self._loss_on(_CHECKED_BATCHES) <= self._worst_loss

    def held_out_loss(self) -> float:
        if self._held_out_loss is None:
            most = None if self._settings.eval_text else HELD_OUT_BATCHES
            self._held_out_loss = self._loss_on(most)
        return self._held_out_loss

    def _loss_on(self, batches: int | None) -> float:
        rows, size, weights = self._dataset.held_out, self._settings.batch, self.weights()
        count = _scored(rows.in_batches(size, batches))
        placed = (self._placed(batch, count) for batch in rows.in_batches(size, batches))
        return sum(float(self._loss(weights, batch)) for batch in placed)

    def _placed(self, batch: Batch, count: np.float32) -> tuple[jax.Array, ...]:
        arrays = batch.tokens, count, *[batch.segments] * self._settings.pack
        return tuple(jax.device_put(x, sharding_of(self._mesh, x)) for x in arrays)


def _scored(batches: Iterable[Batch]) -> np.float32:
    """Every learned token has one weight, whichever of the batches it is in."""
    return np.float32(max(sum(np.count_nonzero(batch.tokens >= 0) for batch in batches), 1))
