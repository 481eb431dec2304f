"""One run in its folder: from the data and the latest checkpoint to the export."""

import contextlib
import dataclasses
import math
import pathlib
import shlex

import jax
from jax.sharding import Mesh

from offload_opt import Trainer
from offload_opt.checkpoint import CheckpointError
from offload_opt.llm import config_file, optimizers, processes
from offload_opt.llm.api import Result
from offload_opt.llm.console import InputError, one_line, say
from offload_opt.llm.data import dataset
from offload_opt.llm.fitting import steps
from offload_opt.llm.hub import export, loading, stored
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.models import lora
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.tensors import HEAD
from offload_opt.llm.peft import adapting
from offload_opt.llm.run import loop, metrics, preparing, saves, stopping
from offload_opt.llm.run.origin import Leg, Origin
from offload_opt.llm.run.reference import Reference
from offload_opt.llm.run.scoring import ByPair, ByToken
from offload_opt.llm.run.tuning import Tuning
from offload_opt.llm.sampling import Sampler
from offload_opt.llm.settings import Settings

_EVALUATED_BATCHES = 16
"""Where a whole tenth of the data is held out."""


class Job:
    """Whatever can be refused without the weights is, before they are downloaded."""

    def __init__(self, settings: Settings, source: Pretrained, ours: Origin) -> None:
        self.saved = saves.Saves(settings.out)
        self.saved.clear_the_way()
        self.earlier = earlier = Origin.read(settings.out, ours)
        if earlier:
            settings = earlier.resuming(settings)
            ours = dataclasses.replace(ours, holds_a_tenth=earlier.holds_a_tenth)
            if earlier.revision not in (None, source.revision):
                source = preparing.open_model(settings, earlier.revision)
        self.source, self.origin = source, dataclasses.replace(ours, revision=source.revision)
        if settings.export:
            export.prepare(source, settings.export)
        if settings.export_adapter:
            export.prepare(source, settings.export_adapter, of_adapter=True)
        self.template = preparing.template(settings)
        self.encoder = preparing.encoder_for(settings, source)
        self.dataset = self._read_data(settings)
        self.prompts = {text: self._prompt(text) for text in settings.sample}
        self.settings = self._to_its_end(preparing.sized_for(settings, source, self.dataset))
        say(f"The run's folder is {settings.out}. It ends with step {self.settings.steps:,}.")

    @property
    def leg(self) -> Leg:
        return self.origin.legs[-1]

    def _read_data(self, settings: Settings) -> dataset.Dataset:
        request = preparing.request(settings, self.source, holds_a_tenth=self.origin.holds_a_tenth)
        data = dataset.prepare(self.encoder, request, settings.out)
        say(data.report)
        if (largest := data.largest_token) >= self.source.model.vocab:
            raise InputError(
                f"The data has the token {self.encoder.decode([largest])!r}, which the tokenizer "
                f"of {self.source.name} knows and its model does not. Remove it."
            )
        return data

    def _prompt(self, text: str) -> list[int]:
        try:
            tokens = self.encoder.prompt(text)
        except ValueError as error:
            raise InputError(f"--sample {text!r:.40}: {error}") from None
        if not 0 < len(tokens) <= self.source.model.context:
            raise InputError(f"A --sample must have from 1 to {self.source.model.context} tokens.")
        if max(tokens) >= self.source.model.vocab:
            raise InputError(f"--sample {text!r:.40} has a token that the model does not know.")
        return tokens

    def _to_its_end(self, settings: Settings) -> Settings:
        """Begins a leg at the latest checkpoint, and returns `settings` with the last step."""
        rows, taken = len(self.dataset.training), self.saved.latest
        last_row = max(round(settings.epochs * rows), 1) if settings.epochs else None
        leg = Leg(taken, 0, settings.rows_a_step, last_row)
        order = f"{rows} rows and seed {settings.seed}"
        self.origin = self.origin.with_leg(self.earlier, leg, order)
        steps_left = settings.steps - taken
        if last_row:
            rows_left = last_row - self.leg.row
            steps_left = math.ceil(rows_left / leg.rows_a_step) if rows_left >= 0 else -1
        if steps_left < 0:
            raise InputError(
                f"The run in {settings.out} has taken {taken} steps, which is more than you ask "
                f"for. Give --steps {taken} to use it as it is, or choose another --out."
            )
        if not steps_left and self.earlier and (flag := self.earlier.unused_flag(settings)):
            raise InputError(
                f"The run in {settings.out} took its {taken} steps with another {flag}, and none "
                "is left. Leave that flag out, ask for more steps, or choose another --out."
            )
        return dataclasses.replace(settings, steps=taken + steps_left)

    def tune(self) -> Result | None:
        """None if it had to go back to an earlier checkpoint, and must be made anew for that."""
        with stored.opened(self.source) as weights:
            fitted, mesh = steps.start(self.settings, self._model(weights))
            self.settings = dataclasses.replace(self.settings, dtype=fitted.dtype)
            with jax.set_mesh(mesh):
                trainer = fitted.trainer(self.settings, mesh)
                scoring = self._scoring(fitted, mesh)
                self._load(trainer, weights, fitted.model, scoring)
        if self.saved.latest != self.leg.step:
            return None
        with jax.set_mesh(mesh):
            return self._train(fitted, trainer, scoring)

    def _model(self, weights: stored.Stored) -> Decoder:
        """With the head that the files hold, or that the checkpoints were trained with."""
        model = self.source.model
        differs = model.tied and weights.has_own_head()
        if differs and (self.earlier is None or self.earlier.own_head):
            say("The stored lm_head differs from the embedding, so they are not tied.")
            model = dataclasses.replace(model, tied=False)
            self.origin = dataclasses.replace(self.origin, own_head=True)
        elif differs:
            say("This run began by ignoring the stored lm_head, and goes on so.")
        loading.check(weights, model)
        self._require_the_same_base(weights)
        trains_head = lora.whole_leaf(model, HEAD) in adapting.options(self.settings, model).whole
        if self.settings.lora and not (trains_head or self.saved.latest):
            encoder = self.encoder
            ends = {*encoder.ends, *self.source.ends()}
            stopping.require_learnable_ends(
                weights, model, encoder.stop_tokens, ends, encoder.decode
            )
        return model

    def _require_the_same_base(self, weights: stored.Stored) -> None:
        base = self.earlier and self.earlier.base
        if base and not weights.has_identity(base):
            raise InputError(
                f"The checkpoints in {self.settings.out} were not trained on the weights that "
                f"{self.source.name} has now. Put those back, or choose another --out."
            )
        self.origin = dataclasses.replace(self.origin, base=weights.identity())

    def _scoring(self, fitted: steps.Fitted, mesh: Mesh) -> ByToken | ByPair:
        if not (beta := self.settings.beta):
            return ByToken(fitted, mesh)
        start = self.origin.with_settings(self.settings).first_weights
        return ByPair(fitted, mesh, Reference(self.settings.out, start), beta)

    def _load(
        self, trainer: Trainer, weights: stored.Stored, model: Decoder, scoring: ByToken | ByPair
    ) -> None:
        """Reads each array straight to where the trainer's abstract ones say that it lives."""
        settings, target = self.settings, {"params": trainer.params, "opt_state": trainer.state}
        if settings.steps > self.leg.step:
            self.saved.require_room(target)
        if settings.lora:
            trainer.load(frozen=loading.load(weights, model, trainer.frozen))
        if not self.saved.latest:
            self._load_the_start(trainer, weights, model)
        if isinstance(scoring, ByPair):
            self._score_the_reference(trainer, weights, model, scoring)
        if self.saved.latest:
            found = self.saved.restore(target)
            trainer.load(found["params"], state=found["opt_state"])

    def _load_the_start(self, trainer: Trainer, weights: stored.Stored, model: Decoder) -> None:
        if self.settings.lora:
            trainer.load(adapting.first_params(self.settings, model, weights, trainer.params))
        else:
            trainer.load(loading.load(weights, model, trainer.params))

    def _score_the_reference(
        self, trainer: Trainer, weights: stored.Stored, model: Decoder, scoring: ByPair
    ) -> None:
        """On the pairs that the run will meet, and that it has not scored before."""
        places = range(self.leg.row, self.leg.row_after(self.settings.steps))
        unscored = scoring.unscored(self.dataset, self.settings.seed, places)
        # No process may add to the file while another is still reading it.
        if not any(processes.gathered(bool(unscored))):
            return
        if self.saved.latest:
            self._load_the_start(trainer, weights, model)
        first = trainer.params
        if self.settings.lora:
            first = lora.joined(trainer.frozen, first, adapting.options(self.settings, model).scale)
        scoring.score_the_reference(first, unscored)
        if self.saved.latest:  # There may be no room for the checkpoint's weights beside these.
            jax.tree.map(lambda x: x.delete(), trainer.params)

    def _train(self, fitted: steps.Fitted, trainer: Trainer, scoring: ByToken | ByPair) -> Result:
        model = fitted.model
        settings, evaluated_rows = self.settings, None
        if self.origin.holds_a_tenth and not settings.eval_text:
            evaluated_rows = _EVALUATED_BATCHES * (settings.batch or settings.rows_a_step)
        saves.report_memory((trainer.params, trainer.frozen), trainer.state)
        run = Tuning(
            settings,
            fitted,
            trainer,
            scoring,
            dataset=self.dataset,
            leg=self.leg,
            rate=optimizers.schedule(settings),
            first_loss=self.earlier and self.earlier.first_loss,
            evaluated_rows=evaluated_rows,
        )
        stops = [token for token in self.encoder.ends if token < model.vocab]
        sampler = Sampler(model, temperature=0, stop_tokens=stops)
        self._report(run, sampler, f"at step {self.leg.step}" if self.leg.step else "before")
        # The record changes only with a save, so it always describes the weights beside it.
        record = dataclasses.replace(self.origin.with_settings(settings), first_loss=run.first_loss)

        def write_record() -> None:
            record.write(settings.out)
            config_file.write(settings)

        if not self.leg.step:
            processes.on_the_leader(write_record)
        elif not any(processes.gathered((settings.out / config_file.NAME).exists())):
            processes.on_the_leader(lambda: config_file.write(settings))
        try:
            loop.drive(run, settings, self.saved, saves_last=True, before_save=write_record)
        except (CheckpointError, OSError):
            # An export is much smaller than a checkpoint, and may still save the training.
            with contextlib.suppress(InputError):
                self._export(model, run)
            raise
        self._report(run, sampler, "after")
        self._export(model, run)
        self._say_where_the_result_is()
        losses = processes.on_the_leader(lambda: metrics.losses(settings.out))
        exports = settings.export, settings.export_adapter
        return Result(settings.out, settings.steps, losses, run.held_out_loss(), *exports)

    def _report(self, run: Tuning, sampler: Sampler, when: str) -> None:
        say(run.held_out_summary(when))
        if not self.prompts:
            return
        samples = sampler(run.weights(), list(self.prompts.values()), jax.random.key(0))
        for text, answer, has_ended in zip(
            self.prompts, samples.answers(), samples.ended.tolist(), strict=True
        ):
            cut = "" if has_ended else " [...]"
            say(f"Sample {when}: {text}\n  -> {self.encoder.decode(answer)}{cut}")

    def _export(self, model: Decoder, run: Tuning) -> None:
        settings, learned = self.settings, (self.encoder.stop_tokens, self.template)
        if settings.export_adapter:
            run.finish()
            tuned = export.Tuned(model, run.trained(), *learned, adapters=run.options)
            self._write(tuned, settings.export_adapter, "--export-adapter")
            say(f"Exported the adapter to {settings.export_adapter}. PEFT can load it from there.")
        if settings.export:
            run.finish()
            self._write(export.Tuned(model, run.weights(), *learned), settings.export, "--export")
            say(f"Exported to {settings.export}. Transformers can load it from there.")

    def _write(self, tuned: export.Tuned, folder: pathlib.Path, flag: str) -> None:
        try:
            export.write(self.source, tuned, folder)
        except OSError as error:
            raise InputError(
                f"Could not export to {folder}: {one_line(error)}\nThe training is safe in "
                f"{self.saved.folder}. Make room or choose another {flag}, and run it again."
            ) from None

    def _say_where_the_result_is(self) -> None:
        settings, checkpoint = self.settings, self.saved.folder / str(self.saved.latest)
        if settings.export or settings.export_adapter:
            say(f"The last checkpoint is {checkpoint}.")
            return
        command = ["offload-opt", "finetune", "--config", str(settings.out / config_file.NAME)]
        command += ["--export", str(settings.out / "export")]
        say(f"The result is in {checkpoint}. To export it for Transformers, run:")
        say(f"  {shlex.join(command)}")
        if settings.lora:
            say("For PEFT's adapter alone, put --export-adapter in place of --export.")
