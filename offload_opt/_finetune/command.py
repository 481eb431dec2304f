"""Does what the settings ask: shows the data, plans, or tunes and exports."""

import contextlib
import dataclasses
import math
import shutil
import sys

import jax
import numpy as np
from jax.sharding import Mesh

from offload_opt._finetune import export, loading, loop, origin, pretrained, saves, steps, stored
from offload_opt._finetune.console import InputError, one_line, say
from offload_opt._finetune.data import dataset, showing
from offload_opt._finetune.data.encoding import Encoder, Source
from offload_opt._finetune.origin import Leg, Origin
from offload_opt._finetune.pretrained import Pretrained
from offload_opt._finetune.sampling import Sampler
from offload_opt._finetune.settings import Settings
from offload_opt._finetune.tuning import Tuning
from offload_opt._flat import PyTree
from offload_opt._models import lora
from offload_opt._models.decoder import Decoder
from offload_opt._state.transfers import abstract_state
from offload_opt._training.step import Step
from offload_opt._units import format_bytes, printable
from offload_opt.checkpoint import CheckpointError


def run(settings: Settings) -> None:
    """Raises InputError for whatever the user can fix."""
    try:
        source = Pretrained.open(settings.model)
        if settings.show_data:
            return _show(settings, source)
        _require_sizes(settings, source.model)
        source = dataclasses.replace(source, model=_balanced(settings, source.model))
        if settings.plan:
            return steps.plan(settings, source.model)
        mesh = Mesh(np.array(jax.devices()), ("data",))
        with jax.set_mesh(mesh):
            _Job(settings, source).tune(mesh)
    except (CheckpointError, MemoryError, OSError) as error:
        raise InputError(error) from None


def _require_sizes(settings: Settings, model: Decoder) -> None:
    devices = settings.devices if settings.plan else len(jax.devices())
    if settings.batch % devices:
        raise InputError(f"--batch must be a multiple of the {devices} devices.")
    if settings.seq_len > model.context:
        raise InputError(f"--seq-len can be at most {model.context} for this model.")
    if (settings.lora or 0) > model.width:
        raise InputError(f"--lora can be at most {model.width}, the width of this model.")


def _balanced(settings: Settings, model: Decoder) -> Decoder:
    if not (weight := settings.balancing_loss):
        return model
    if model.experts is None:
        raise InputError("--balancing-loss is for a mixture of experts, and this model has none.")
    weight = model.experts.usual_balancing if weight == "config" else weight
    return dataclasses.replace(model, balancing=weight)


def _template(settings: Settings) -> str | None:
    return settings.chat_template and pretrained.read_template(settings.chat_template)


def _data(settings: Settings) -> Source:
    assert settings.text is not None
    return Source(settings.text, settings.seq_len, settings.field)


def _show(settings: Settings, source: Pretrained) -> None:
    """Standard output gets nothing but JSON."""
    encoder, shown = Encoder(source.tokenizer(_template(settings))), 0
    for record in encoder.read(_data(settings), settings.show_data):
        print(showing.as_json(encoder, record))
        shown += 1
    if not shown:
        raise InputError(f"{settings.text} is empty. Give a file with text in it.")
    for note in encoder.notes:
        print(printable(note), file=sys.stderr)


class _Job:
    """Everything that can be refused is, before the weights are downloaded."""

    def __init__(self, settings: Settings, source: Pretrained) -> None:
        self.source, ours = source, Origin.of(settings)
        out, self.earlier = origin.claim(settings, ours)
        if settings.export:
            export.prepare(source, settings.export)
        self.template = _template(settings)
        self.encoder = Encoder(source.tokenizer(self.template))
        self.dataset = dataset.prepare(
            self.encoder, _data(settings), out, pack=settings.pack, eval_path=settings.eval_text
        )
        say(self.dataset.report)
        self.prompts = {text: self._prompt(text) for text in settings.sample}
        if (largest := self.dataset.largest_token) >= source.model.vocab:
            raise InputError(
                f"The data has the token {self.encoder.decode([largest])!r}, which the tokenizer "
                f"of {source.name} knows and its model does not. Remove it."
            )

        self.saved, rows = saves.Saves(out), len(self.dataset.training)
        last_row = max(round(settings.epochs * rows), 1) if settings.epochs else None
        leg = Leg(self.saved.latest, 0, settings.rows_a_step, last_row)
        self.origin = ours.with_leg(self.earlier, leg, f"{rows} rows and seed {settings.seed}")
        self.leg, last_step = self.origin.legs[-1], settings.steps
        if last_row:
            last_step = leg.step + math.ceil(max(last_row - self.leg.row, 0) / leg.rows_a_step)
        self.settings = dataclasses.replace(settings, out=out, steps=last_step)
        say(f"The run's folder is {out}.")

    def _prompt(self, text: str) -> list[int]:
        try:
            tokens = self.encoder.prompt(text)
        except ValueError as error:
            raise InputError(f"--sample {text!r:.40}: {error}") from None
        if not 0 < len(tokens) <= self.source.model.context:
            raise InputError(f"A --sample must have from 1 to {self.source.model.context} tokens.")
        return tokens

    def tune(self, mesh: Mesh) -> None:
        with stored.opened(self.source) as weights:
            model, step = steps.fitted(self.settings, self._model(weights), mesh)
            frozen = step.frozen and loading.load(weights, model, step.frozen)
            state = self._first_state(weights, model, step)
        saves.report_memory((state["params"], frozen), state["opt_state"])
        self._warn_of_a_full_disk(state)
        run = Tuning(
            *(self.settings, model, step, state, frozen),
            dataset=self.dataset,
            leg=self.leg,
            rate=steps.rate(self.settings),
            first_loss=self.earlier and self.earlier.first_loss,
        )
        notes = {"last_step": self.settings.steps, "first_loss": run.first_loss}
        dataclasses.replace(self.origin, **notes).write(self.settings.out)
        sampler = Sampler(model, self.encoder.ends)
        self._report(run, sampler, f"at step {self.leg.step}" if self.leg.step else "before")
        try:
            loop.drive(run, self.settings, self.saved, saves_last=True)
        except CheckpointError:
            # An export is much smaller than a checkpoint, and may still save the training.
            with contextlib.suppress(InputError):
                self._export(model, run, frozen)
            raise
        self._report(run, sampler, "after")
        self._export(model, run, frozen)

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
        if self.settings.lora:  # Its checkpoints hold only the adapters.
            self.origin = dataclasses.replace(self.origin, base=weights.fingerprint())
            if self.earlier and self.earlier.base != self.origin.base:
                raise InputError(
                    f"The adapters in {self.settings.out} were not trained on the weights that "
                    f"{self.source.name} has now. Put those back, or choose another --out."
                )
        return model

    def _first_state(self, weights: stored.Stored, model: Decoder, step: Step) -> dict[str, PyTree]:
        if self.saved.latest:
            opt_state = abstract_state(step.tx, step.params)
            return self.saved.restore({"params": step.params, "opt_state": opt_state})
        if rank := self.settings.lora:
            fresh = lora.init(model, rank, jax.random.key(self.settings.seed))
            params = jax.device_put(fresh, jax.tree.map(lambda x: x.sharding, step.params))
        else:
            params = loading.load(weights, model, step.params)
        return {"params": params, "opt_state": step.tx.init(params)}

    def _warn_of_a_full_disk(self, state: PyTree) -> None:
        needed = sum(x.nbytes for x in jax.tree.leaves(state))
        if (free := shutil.disk_usage(self.settings.out).free) < needed:
            say(
                f"Warning: a checkpoint takes {format_bytes(needed)}, and {self.settings.out} has "
                f"{format_bytes(free)} free. Make room before the next one."
            )

    def _report(self, run: Tuning, sampler: Sampler, when: str) -> None:
        say(f"Held-out loss {when}: {run.held_out_loss():.4f}")
        for text, prompt in self.prompts.items():
            answer, has_ended = sampler.answer(run.weights(), prompt)
            cut = "" if has_ended else " [...]"
            say(f"Sample {when}: {text}\n  -> {self.encoder.decode(answer)}{cut}")

    def _export(self, model: Decoder, run: Tuning, frozen: PyTree) -> None:
        if not (folder := self.settings.export):
            return
        trained = run.state()["params"]
        params, adapters = (frozen, jax.device_get(trained)) if frozen else (trained, None)
        tuned = export.Tuned(model, params, adapters, self.encoder.stop_tokens, self.template)
        try:
            with stored.opened(self.source) as weights:
                export.write(self.source, weights, tuned, folder)
        except OSError as error:
            raise InputError(
                f"Could not export to {folder}: {one_line(error)}\nThe training is safe in "
                f"{self.saved.folder}. Make room or choose another --export, and run it again."
            ) from None
        say(f"Exported to {folder}.")
