"""Does what the settings ask: shows the data, plans, or tunes and exports."""

import dataclasses
import sys

import jax

from offload_opt.checkpoint import CheckpointError
from offload_opt.llm import config_file, processes, sizes
from offload_opt.llm.api import Result
from offload_opt.llm.console import InputError, printable
from offload_opt.llm.data import dataset, showing
from offload_opt.llm.declaring import as_flag
from offload_opt.llm.fitting import machine, steps
from offload_opt.llm.peft import adapting
from offload_opt.llm.run import claims, preparing, reporting
from offload_opt.llm.run.job import Job
from offload_opt.llm.run.origin import Origin
from offload_opt.llm.settings import Settings


def run(settings: Settings) -> Result | None:
    """Raises InputError for whatever the user can fix."""
    if not (settings.show_data or settings.plan):
        reporting.require_installed(settings)  # Before any data is downloaded.
    try:
        settings = preparing.with_files(adapting.adopted(settings))
        if settings.show_data:
            _show(_as_a_run_would(settings))
        elif settings.plan:
            _plan(_as_a_run_would(settings))
        else:
            return _tune(settings)
    except (CheckpointError, MemoryError, OSError) as error:
        raise InputError(error) from None


def _tune(settings: Settings) -> Result:
    processes.join(settings)
    if jax.distributed.is_initialized() and (cards := machine.cards_to_come()):
        machine.set_device_share(cards)  # The first word between processes starts JAX.
    with processes.failing_together():
        source, ours = preparing.open_model(settings), Origin.of(settings)
    contents = {"text": ours.sha256, "model": [source.revision, ours.model_files]}
    _require_the_same_everywhere(config_file.values_of(settings) | contents)
    with claims.claimed(settings, ours) as out, machine.keeping_compiled_steps():
        settings, result = dataclasses.replace(settings, out=out), None
        # A damaged checkpoint sends the run back, to another step and another place in the data.
        while result is None:
            with processes.failing_together():
                job = Job(settings, source, ours)
            result = job.tune()
        return result


def _require_the_same_everywhere(values: dict[str, object]) -> None:
    """Or the processes would each take other steps, on weights that they share."""
    first, *others = processes.gathered(values)
    for number, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                raise InputError(
                    f"Process {number} has another {as_flag(name)} than process 0. Give them all "
                    "the same flags and files."
                )


def _as_a_run_would(settings: Settings) -> Settings:
    """With the settings of the run that `--out` names, if this command would resume that."""
    record = settings.out / config_file.RUN_RECORD
    if not ("out" in settings.decided and settings.text and record.exists()):
        return settings
    ours = Origin.of(settings)
    if (stored := Origin.read(settings.out, ours)) and not ours.difference(stored):
        return stored.resuming(settings)
    return settings


def _plan(settings: Settings) -> None:
    source = preparing.open_model(settings)
    has_step_size = settings.accumulate or "step_tokens" in settings.decided
    if settings.text and not (has_step_size and "seq_len" in settings.decided):
        encoder = preparing.encoder_for(settings, source)
        data = dataset.prepare(encoder, preparing.request(settings, source))
        settings = preparing.sized_for(settings, source, data)
    elif not has_step_size:
        settings = dataclasses.replace(settings, step_tokens=sizes.most_step_tokens(source.model))
    seq_len = min(settings.seq_len, source.model.context)
    steps.plan(dataclasses.replace(settings, seq_len=seq_len), source.model)


def _show(settings: Settings) -> None:
    """The first records of each file. Standard output gets nothing but JSON."""
    assert settings.show_data
    source = preparing.open_model(settings)
    encoder, request = preparing.encoder_for(settings, source), preparing.request(settings, source)
    for record in dataset.first_records(encoder, request, settings.show_data):
        print(showing.as_json(encoder, record))
    for note in encoder.notes:
        print(printable(note), file=sys.stderr)
