"""The command line of `offload-opt finetune`, and the part of it that the recipes share."""

import argparse
import math
import pathlib
import typing
from collections.abc import Callable
from typing import TypeVar

import jax

from offload_opt._finetune.settings import OptimizerName, Settings
from offload_opt._training import choices

SUMMARY = "fine-tune a Hugging Face language model on text or chat"
_LEVELS = ("none", "state", "gradients", "weights")
_STEPS, _OUT = 30, pathlib.Path("runs", "finetune")
_Number = TypeVar("_Number", int, float)


def at_least(least: _Number, most: float = 2**31) -> Callable[[str], _Number]:
    """Reads a number of the type of `least`."""

    def number(text: str) -> _Number:
        value = type(least)(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        if value > most:
            raise argparse.ArgumentTypeError(f"must be {most:,} or less")
        return value

    return number


def local_folder(text: str) -> pathlib.Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(
            f"{text} is a URL, and this must be a folder. Mount the bucket, as with gcsfuse, or "
            "write to a local folder and copy it"
        )
    return _path(text)


def _path(text: str) -> pathlib.Path:
    return pathlib.Path(text).expanduser()


def _weight(text: str) -> float | str:
    return text if text == "config" else at_least(0.0)(text)


def add_common(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, at_least(1)
    add("--text", type=_path, help="plain text, JSON Lines, a JSON array or Parquet; may be .gz")
    add("--field", help="the field of a record that holds its text, if that is not 'text'")
    add("--out", type=local_folder, help="the folder for metrics and checkpoints")
    add("--steps", type=count, default=_STEPS, help=f"updates in the whole run (default: {_STEPS})")
    add("--batch", type=count, default=4, help="rows in a micro-batch (default: %(default)s)")
    add("--seq-len", type=count, default=64, help="tokens in a row (default: %(default)s)")
    add("--learning-rate", type=at_least(0.0, math.inf), help="AdamW's peak rate")
    add(
        "--optimizer",
        choices=typing.get_args(OptimizerName),
        default="adamw",
        help="Lion runs at 1/4 of the rate, Adafactor at 20 times",
    )
    add(
        "--mode",
        choices=["host", "stream", "auto"],
        default="host",
        help="where offloaded state is updated",
    )
    add("--no-offload", action="store_true", help="keep the state on the device")
    add("--state-bits", type=int, choices=[8], help="a third of the RAM; changes the numbers")
    add("--skip-nonfinite", action="store_true", help="skip a step whose gradients are not finite")
    add(
        "--seed", type=at_least(0, math.inf), default=0, help="for new weights and the data's order"
    )
    add(
        "--checkpoint-every",
        type=at_least(0),
        default=0,
        metavar="STEPS",
        help="Ctrl-C and SIGTERM also save. A checkpoint in --out is resumed",
    )
    add("--profile", action="store_true", help="write a JAX trace of a few steps to --out")


def add_finetune(parser: argparse.ArgumentParser) -> None:
    add_common(parser)
    parser.set_defaults(seq_len=512, steps=None, sample=[])
    add, count = parser.add_argument, at_least(1)
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hub id or a folder (default: %(default)s)",
    )
    add("--export", type=local_folder, help="write the result here, for Transformers")
    add("--epochs", type=at_least(0.001, 10**6), help="passes over the data, in place of --steps")
    add("--lora", type=count, metavar="RANK", help="train only adapters, and merge them on export")
    add(
        "--balancing-loss",
        type=_weight,
        nargs="?",
        const="config",
        default=0.0,
        metavar="WEIGHT",
        help="add the loss that evens out the experts' loads; alone, at the config's weight",
    )

    add = parser.add_argument_group("data").add_argument
    add("--show-data", type=count, metavar="N", help="print the first N records as learned; exit")
    add("--chat-template", type=_path, metavar="FILE", help="a Jinja template to use instead")
    add("--pack", action="store_true", help="fill each row with records that do not see each other")
    add("--eval-text", type=_path, metavar="FILE", help="evaluate on this, and hold nothing out")
    add("--eval-every", type=at_least(0), default=0, metavar="STEPS", help="as well as at the ends")
    add("--sample", action="append", metavar="PROMPT", help="print its answer before and after")

    add = parser.add_argument_group("memory").add_argument
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="bfloat16 keeps float32 master weights, and is the default except on the CPU",
    )
    add("--accumulate", type=count, default=1, help="micro-batches in a step")
    add(
        "--offload",
        choices=["auto", *_LEVELS],
        default="auto",
        help="each also moves the ones before it to the host; auto is the first that fits",
    )
    add(
        "--strategy",
        choices=list(choices.CHOICES),
        metavar="NAME",
        help="as a plan names it, in place of --offload and --mode",
    )
    add("--plan", metavar="TARGET", help="do not train: compile for this chip and print the memory")
    add("--devices", type=count, default=1, help="with --plan: how many chips")
    add("--host-memory", metavar="SIZE", help="with --plan: the machine's RAM, as in 96GB")
    add("--device-memory", metavar="SIZE", help="with --plan: for a GPU that it does not know")


def settings(flags: argparse.Namespace) -> Settings:
    """Raises ValueError for flags that do not go together."""
    if not flags.plan and (flags.devices > 1 or flags.host_memory or flags.device_memory):
        raise ValueError("--devices, --host-memory and --device-memory need --plan.")
    if not (flags.text or flags.plan):
        raise ValueError("Name the file to learn from with --text.")
    if flags.steps and flags.epochs:
        raise ValueError("Give --steps or --epochs, and not both.")
    if flags.plan and flags.show_data:
        raise ValueError("Give --plan or --show-data, and not both.")
    return Settings.of(
        flags,
        strategy=_strategy(flags),
        steps=flags.steps or _STEPS,
        out=flags.out or _OUT,
        has_own_out=flags.out is not None,
        dtype=flags.dtype or _default_dtype(flags),
    )


def _default_dtype(flags: argparse.Namespace) -> str:
    return "bfloat16" if flags.plan or jax.default_backend() != "cpu" else "float32"


def _strategy(flags: argparse.Namespace) -> str | None:
    if flags.no_offload and flags.offload not in ("auto", "none"):
        raise ValueError(f"--no-offload contradicts --offload {flags.offload}.")
    level = "none" if flags.no_offload else flags.offload
    if flags.strategy and (level != "auto" or flags.mode != "host"):
        raise ValueError("--strategy takes the place of --offload, --no-offload and --mode.")
    if level == "auto":
        return flags.strategy
    return ["resident", *choices.ladder(flags.mode)][_LEVELS.index(level)]
