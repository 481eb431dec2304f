"""`run.json`: what a run folder was made from, and how far into its data each step got."""

import dataclasses
import itertools
import json
import pathlib
from typing import NamedTuple, Self

from offload_opt._finetune.console import InputError, one_line, say
from offload_opt._finetune.data import files
from offload_opt._finetune.saves import Saves
from offload_opt._finetune.settings import Settings

_NAME = "run.json"
_FIXED = ("field", "chat_template", "lora", "optimizer", "dtype", "skip_nonfinite")
"""A run cannot go on with other values of these settings."""
_FREE = ("learning_rate", "batch", "accumulate", "seq_len", "seed", "pack", "state_bits")
_FREE += ("balancing_loss", "eval_text")


class Leg(NamedTuple):
    """Steps of one size. A resumed run begins a new leg, since its size may be another."""

    step: int
    row: int
    """Its place in the data's order, after that step."""
    rows_a_step: int
    last_row: int | None = None
    """With `--epochs`, the place at which it stops."""

    def row_after(self, step: int) -> int:
        row = self.row + (step - self.step) * self.rows_a_step
        return row if self.last_row is None else min(row, max(self.last_row, self.row))


@dataclasses.dataclass(frozen=True)
class Origin:
    """The first release stored only `model` and `text`. The other defaults describe its runs."""

    model: str
    text: str
    sha256: str | None = None
    flags: dict[str, str] = dataclasses.field(default_factory=dict)
    """The values of `_FIXED` and `_FREE`."""
    last_step: int | None = None
    base: str | None = None
    """A fingerprint of the weights that it began with."""
    first_loss: float | None = None
    own_head: bool = False
    """Whether a stored head overrode the config's tied embeddings."""
    order: str | None = None
    """What decides the order of the rows, besides the file."""
    legs: tuple[Leg, ...] = ()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        assert settings.text is not None
        model = pathlib.Path(settings.model)
        name = str(model.resolve() if model.exists() else model)
        flags = {key: str(getattr(settings, key)) for key in _FIXED + _FREE}
        flags["chat_template"] = (
            files.digest(settings.chat_template) if settings.chat_template else ""
        )
        return cls(name, str(settings.text.resolve()), files.digest(settings.text), flags)

    @classmethod
    def read(cls, out: pathlib.Path) -> Self | None:
        """None if the folder has no checkpoint, or no note of where that came from."""
        if not ((out / _NAME).exists() and Saves(out).latest):
            return None
        try:
            fields = json.loads((out / _NAME).read_bytes())
            return cls(**fields | {"legs": tuple(Leg(*leg) for leg in fields.get("legs", ()))})
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"{out / _NAME} is damaged: {one_line(error)}. Delete it to go on from the weights."
            ) from None

    def write(self, out: pathlib.Path) -> None:
        draft = out / "run.tmp"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(out / _NAME)

    def difference(self, stored: "Origin") -> str | None:
        """A file that has only moved is the same."""
        if self.model != stored.model:
            return "another --model"
        for key in _FIXED:
            if key in stored.flags and self.flags[key] != stored.flags[key]:
                return f"another --{key.replace('_', '-')}"
        if self.sha256 == stored.sha256 or (stored.sha256 is None and self.text == stored.text):
            return None
        return "a --text that has changed since" if self.text == stored.text else "another --text"

    def with_leg(self, stored: "Origin | None", leg: Leg, order: str) -> Self:
        """`leg` begins where the steps before it ended, if the rows are still in their order."""
        earlier = [x for x in stored.legs if x.step < leg.step] if stored else []
        row = earlier[-1].row_after(leg.step) if earlier else 0
        if stored and not stored.legs:  # The first release knew only steps of one size.
            row = leg.step * leg.rows_a_step
        elif stored and stored.order != order:
            say(
                f"The rows were ordered by {stored.order}, and now by {order}. So the data starts "
                "over, and rows that are now held out may have been trained on."
            )
            row = 0
        return dataclasses.replace(self, order=order, legs=(*earlier, leg._replace(row=row)))


def claim(settings: Settings, ours: Origin) -> tuple[pathlib.Path, Origin | None]:
    """The run's folder, and what made its checkpoints. It refuses those of another run.

    With no `--out`, it passes by the folders of other models and files, and those of runs that have
    ended with other settings.
    """
    for number in itertools.count(1):
        out = (
            settings.out.with_name(f"{settings.out.name}-{number}") if number > 1 else settings.out
        )
        stored = Origin.read(out)
        if stored and not settings.has_own_out and _is_passed_by(stored, ours, Saves(out).latest):
            continue
        if stored and (difference := ours.difference(stored)):
            raise InputError(
                f"{out} holds a run with {difference}, as {out / _NAME} shows. Choose another "
                "--out, or delete that file to go on from its weights."
            )
        out.mkdir(parents=True, exist_ok=True)
        return out, stored
    raise AssertionError("count has no end")


def _is_passed_by(stored: Origin, ours: Origin, latest: int) -> bool:
    difference = ours.difference(stored)
    if stored.last_step and latest >= stored.last_step:
        return bool(difference) or ours.flags != stored.flags
    return bool(difference) and (ours.model, ours.text) != (stored.model, stored.text)
