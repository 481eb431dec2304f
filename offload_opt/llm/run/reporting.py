"""Sends a run's figures to Weights & Biases, whose own variables choose the project and mode."""

import importlib.util
import uuid
from collections.abc import Mapping

from offload_opt.llm import declaring
from offload_opt.llm.console import InputError, one_line, say
from offload_opt.llm.settings import Common

_ID = "wandb-id"


def require_installed(settings: Common) -> None:
    if settings.report_to and not importlib.util.find_spec("wandb"):
        raise InputError("--report-to wandb needs the 'wandb' extra: pip install '.[wandb]'.")


class Wandb:
    """One of its runs for each of ours, however often that resumes. A failure only warns."""

    def __init__(self, settings: Common, start: int) -> None:
        require_installed(settings)
        import wandb

        note, self._run = settings.out / _ID, None
        if not (start and note.exists()):
            note.write_text(uuid.uuid4().hex)
        config = {name: getattr(settings, name) for name in declaring.declared(type(settings))}
        try:
            self._run = wandb.init(
                dir=settings.out,
                id=note.read_text(),
                resume="allow",
                reinit="create_new",  # A caller's own run is left alone.
                config=config,
                allow_val_change=True,
            )
        except wandb.Error as error:
            say(f"Warning: not reporting to wandb: {one_line(error)}")
            return
        # Its own counter refuses to go back, as a run does to its last checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        if self._run:
            self._run.log({"step": step, **figures})

    def close(self) -> None:
        if self._run:
            self._run.finish()
