"""The run that the loop drives: a decoder's step on a dataset's rows."""

import math

import numpy as np
import optax

import offload_opt
from offload_opt.llm.console import say
from offload_opt.llm.data.dataset import Batch, Dataset
from offload_opt.llm.fitting.steps import Fitted
from offload_opt.llm.hub import loading
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.peft import adapting
from offload_opt.llm.run import loop
from offload_opt.llm.run.origin import Leg
from offload_opt.llm.run.scoring import ByPair, ByToken, Figures
from offload_opt.llm.settings import Settings

_CHECKED_ROWS = 16
"""Of those that are held out, to tell whether a state has diverged."""


class Tuning(loop.Run[Batch]):
    def __init__(
        self,
        settings: Settings,
        fitted: Fitted,
        trainer: offload_opt.Trainer,
        scoring: ByToken | ByPair,
        *,
        dataset: Dataset,
        leg: Leg,
        rate: optax.Schedule,
        first_loss: float | None,
        evaluated_rows: int | None = None,
    ) -> None:
        """`evaluated_rows` limits the held-out loss to the first so many. None takes them all."""
        self._settings, self._dataset, self._leg, self._rate = settings, dataset, leg, rate
        self._trainer, self._scoring, self._rows = trainer, scoring, fitted.rows
        self._model = model = fitted.model
        self.options = adapting.options(settings, model)
        self._has_masters, self._evaluated_rows = settings.has_masters(fitted.dtype), evaluated_rows
        self._rounded = self._merged = None
        self._known: dict[int, Figures] = {}
        """Of the present weights, by the number of held-out rows."""
        self.first_loss = first_loss or self._held_out(_CHECKED_ROWS)["loss"]
        """Of the held-out rows that check a state, before the run's first step."""
        # Even guessing scores the logarithm of the vocabulary.
        self._worst_loss = 2 * max(math.log(model.vocab), self.first_loss)

    def load(self, number: int) -> Batch:
        places = range(self._leg.row_after(number - 1), self._leg.row_after(number))
        return self._dataset.training.shuffled(self._settings.seed, places, self._rows.count)

    def step(self, number: int, batch: Batch) -> dict[str, float]:
        arguments = self._scoring.arguments(batch)
        if self.options.dropout:  # A row's seed is the same however many empty rows follow it.
            seeds = np.random.SeedSequence([self._settings.seed, number])
            arguments += (seeds.generate_state(self._rows.count),)
        result = self._trainer.step(*arguments)
        loss, figures = result if self._settings.beta else (result, {})
        self._known.clear()
        assert self._trainer.gradient_norm is not None
        return {
            "loss": float(loss),
            **{name: float(value) for name, value in figures.items()},
            "grad_norm": float(self._trainer.gradient_norm),
            "learning_rate": np.asarray(self._rate(number - 1)).item(),
            "tokens": batch.unpadded,
        }

    def state(self) -> dict[str, PyTree]:
        return {"params": self._trainer.params, "opt_state": self._trainer.state}

    def trained(self) -> PyTree:
        """The leaves that the steps change."""
        return self._trainer.params if self._rounded is None else self._rounded

    def weights(self) -> PyTree:
        """All that the model reads, after every step so far."""
        if self._merged is not None:
            return self._merged
        params, frozen = self.trained(), self._trainer.frozen
        return params if frozen is None else lora.joined(frozen, params, self.options.scale)

    def evaluate(self, number: int) -> dict[str, float]:
        every = self._settings.eval_every
        if not every or number % every or number == self._settings.steps:
            return {}
        say("\n" + self.held_out_summary(f"at step {number}"))
        return self._held_out_metrics()

    def finish(self) -> dict[str, float]:
        """From now on, `weights` and every loss are those of the export. No step may follow."""
        settings, trainer, model = self._settings, self._trainer, self._model
        if self._has_masters and self._rounded is None:
            self._rounded = loading.from_masters(model, trainer.params, trainer.state)
            self._known.clear()
        keeps_apart = settings.export_adapter and not settings.export
        if settings.lora and not keeps_apart and self._merged is None:
            self._merged = loading.merge(model, trainer.frozen, self.trained(), self.options.scale)
            self._known.clear()
        return self._held_out_metrics()

    def is_sound(self) -> bool:
        return super().is_sound() and self._held_out(_CHECKED_ROWS)["loss"] <= self._worst_loss

    def held_out_loss(self) -> float:
        return self._held_out(self._evaluated_rows)["loss"]

    def held_out_summary(self, when: str) -> str:
        figures = self._held_out(self._evaluated_rows)
        line = f"Held-out loss {when}: {figures['loss']:.4f}"
        if self._settings.beta:
            line += f", reward accuracy {figures['reward_accuracy']:.1%}"
            line += f", reward margin {figures['reward_margin']:.3f}"
        return line

    def _held_out_metrics(self) -> Figures:
        return {f"eval_{name}": x for name, x in self._held_out(self._evaluated_rows).items()}

    def _held_out(self, most_rows: int | None) -> Figures:
        rows = self._dataset.held_out
        count = min(most_rows or len(rows), len(rows))
        if count not in self._known:
            self._known[count] = self._scoring.held_out(self.weights(), rows, count)
        return self._known[count]
