"""The entry points. They import what needs the `finetune` extra only when they are called."""

import argparse
import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from offload_opt.llm import declaring
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.settings import Settings

if TYPE_CHECKING:
    from offload_opt.llm.hub.model_files import ModelFiles

SUMMARY = "fine-tune a Hugging Face language model on text or chat"


@dataclasses.dataclass(frozen=True)
class Result:
    """A run that has ended."""

    folder: pathlib.Path
    steps: int
    """With those before a resume."""
    losses: list[float] = dataclasses.field(repr=False)
    """The training loss of each step that `metrics.jsonl` has. NaN if it was not finite."""
    held_out_loss: float
    """Of the final weights."""
    export: pathlib.Path | None
    export_adapter: pathlib.Path | None = None


def finetune(*, config: str | os.PathLike[str] | None = None, **settings: Any) -> Result | None:
    """Does what `offload-opt finetune` does, with its flags' names as keywords.

    For example, `finetune(model="Qwen/Qwen3-0.6B", text="chat.jsonl", lora=16, export="tuned")`.
    `Settings` lists them all. They override those in the YAML file `config`. With `plan` or
    `show_data`, it only prints, and returns None.

    Raises:
      InputError: for whatever the caller can fix. Its message says how.
      Interrupted: a KeyboardInterrupt, once a signal has made the run save and stop.
    """
    with _needing_the_extra():
        from offload_opt.llm import config_file

        from_file = None if config is None else config_file.read(config)
        chosen = Settings.of(settings, from_file)
        if config and from_file and config_file.is_of_another_run(config, chosen.out):
            # Or a run that is repeated would write over the exports of the first.
            chosen = Settings.of(settings, config_file.without_exports(from_file))
        from offload_opt.llm.run import command  # Slow, so bad settings are refused first.

        return command.run(chosen)


def open_model(name: str | os.PathLike[str]) -> "ModelFiles":
    """The model in a folder or on the Hub, for a training loop of your own.

    It downloads and checks the weights, and loads none of them yet.
    """
    with _needing_the_extra():
        from offload_opt.llm.hub.model_files import ModelFiles

    return ModelFiles(os.fspath(name))


def load(name: str | os.PathLike[str], dtype: DTypeLike = "float32") -> tuple[Decoder, PyTree]:
    """The model in a folder or on the Hub, and its weights, split over all the devices."""
    files, mesh = open_model(name), Mesh(np.array(jax.devices()), ("data",))
    return files.model, files.weights(files.model.parameters(dtype, mesh=mesh))


def add_flags(parser: argparse.ArgumentParser) -> None:
    """One for each keyword of `finetune`."""
    parser.epilog = (
        "By default it learns the files once, packed into rows that are long enough for their "
        "records. It sizes the step for the data and the micro-batch for the card, and saves by "
        "the clock. A resumed run keeps its own settings, except those that a flag changes."
    )
    parser.add_argument("--config", metavar="FILE", help="YAML with these flags' names as its keys")
    declaring.add_flags(parser, Settings)


@contextlib.contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install offload-opt with its 'finetune' extra: pip install '.[finetune]'."
        ) from None
