"""`run.json`: what a run folder was made from, and how far into its data each step got."""

import ast
import dataclasses
import json
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from offload_opt.llm.config_file import RUN_RECORD
from offload_opt.llm.console import InputError, one_line, say
from offload_opt.llm.data import files
from offload_opt.llm.declaring import as_flag
from offload_opt.llm.hub import pretrained
from offload_opt.llm.run import migration
from offload_opt.llm.run.saves import Saves
from offload_opt.llm.settings import Settings

_FIXED = (
    *("field", "column", "last_answer_only", "beta", "chat_template"),
    *("lora", "lora_alpha", "lora_target_modules", "lora_modules_to_save", "from_adapter"),
    *("optimizer", "dtype", "skip_nonfinite"),
)
"""A run cannot go on with other values of these settings."""
_SHAPING = (
    *("learning_rate", "seq_len", "seed", "pack", "state_bits", "fp8", "balancing_loss"),
    *("schedule", "warmup_steps", "weight_decay", "decay_gains"),
    *("adam_beta1", "adam_beta2", "max_grad_norm", "lora_dropout"),
)
"""These may change, but only for steps that are still to come."""
_STEP_SIZE = ("batch", "accumulate", "step_tokens")
_KEPT = (*_SHAPING, *_STEP_SIZE, "eval_text", "drop_long")
"""A resumed run keeps these unless a flag says otherwise."""
_MODEL_FILES = (
    *(pretrained.CONFIG, pretrained.TOKENIZER, pretrained.TOKENIZER_CONFIG),
    *(pretrained.TEMPLATE, pretrained.PROCESSOR_TEMPLATE),
)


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
    """The contents of `run.json`."""

    model: str
    text: str
    """One file to a line."""
    sha256: str
    flags: dict[str, str] = dataclasses.field(default_factory=dict)
    """The values of `_FIXED` and `_KEPT` that the run used, whether given or chosen."""
    last_step: int = 0
    base: str | None = None
    """The identity of the weights that it began with."""
    first_loss: float | None = None
    own_head: bool = False
    """Whether a stored head overrode the config's tied embeddings."""
    order: str | None = None
    """What decides the order of the rows, besides the files. It begins with their number."""
    legs: tuple[Leg, ...] = ()
    given: Sequence[str] = ()
    """Which of `_KEPT`, `steps` and `epochs` were on the command line."""
    revision: str | None = None
    """The model's commit on the Hub."""
    model_files: str | None = None
    """The hashes of the config and the tokenizer, if the model is a folder."""
    holds_a_tenth: bool = False
    """Whether it holds out a tenth of the data, and not a budget of tokens."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """What the command line asks for, before anything is chosen or kept."""
        model = pathlib.Path(settings.model)
        beside_the_weights = [model / name for name in _MODEL_FILES if (model / name).is_file()]
        return cls(
            str(model.resolve() if model.exists() else model),
            _listed(settings.text),
            _digests(settings.text),
            _flags(settings),
            last_step=settings.steps,
            given=sorted(settings.decided.intersection((*_KEPT, "steps", "epochs"))),
            model_files=_digests(beside_the_weights) or None,
        )

    @classmethod
    def read(cls, out: pathlib.Path, asked: "Origin") -> Self | None:
        """None if the folder has no checkpoint, or no note of where that came from."""
        if not ((out / RUN_RECORD).exists() and Saves(out).latest):
            return None
        try:
            fields = migration.upgraded(json.loads((out / RUN_RECORD).read_bytes()), vars(asked))
            fields["legs"] = tuple(Leg(*leg) for leg in fields["legs"])
            found = cls(**fields)
            found.recorded()
        except (AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(
                f"{out / RUN_RECORD} is damaged: {one_line(error)}. Delete it to go on from the "
                "weights."
            ) from None
        return found

    def write(self, out: pathlib.Path) -> None:
        draft = out / "run.tmp"
        draft.write_text(json.dumps(dataclasses.asdict(self)))
        draft.replace(out / RUN_RECORD)

    def with_settings(self, settings: Settings) -> Self:
        """Once they are all chosen."""
        return dataclasses.replace(self, flags=_flags(settings), last_step=settings.steps)

    @property
    def rows(self) -> int:
        """In an epoch."""
        return int(str(self.order).split()[0])

    @property
    def first_weights(self) -> str:
        """All that decides what the model computed before the run's first step."""
        flags = [self.flags[key] for key in ("dtype", "from_adapter", "lora_alpha")]
        return json.dumps([self.base, self.revision, self.model_files, self.own_head, *flags])

    def recorded(self) -> dict[str, Any]:
        """The settings that the run used, as fields of `Settings`."""
        values = {key: _parsed(key, self.flags[key]) for key in _KEPT if key != "step_tokens"}
        leg = self.legs[-1]
        return values | {
            "steps": self.last_step,
            "epochs": leg.last_row and leg.last_row / self.rows,
            "step_tokens": leg.rows_a_step * values["seq_len"],
        }

    def has_the_flags_of(self, stored: "Origin") -> bool:
        """Whether its command line is the one that made `stored`, apart from the run's length."""
        ours, theirs = (set(x.given).intersection(_KEPT) for x in (self, stored))
        return theirs <= ours and all(
            _parsed(key, self.flags[key]) == _parsed(key, stored.flags.get(key, "None"))
            for key in ours
        )

    def resuming(self, settings: Settings) -> Settings:
        """`settings`, with this run's in place of each that no flag has set."""
        recorded, given = self.recorded(), set(settings.decided)
        if given & {"steps", "epochs"}:
            given |= {"steps", "epochs"}
        if "step_tokens" in given:
            given |= set(_STEP_SIZE)
        elif "batch" in given and settings.batch != recorded["batch"]:
            given.add("accumulate")  # The step keeps its size, so it is no longer their product.
        if "seq_len" in given and settings.seq_len != recorded["seq_len"]:
            given.add("drop_long")  # Another length has another loss to accept.
        kept = {key: value for key, value in recorded.items() if key not in given}
        if settings.accumulate and not recorded["batch"]:
            kept.pop("batch", None)  # The card's choice cannot size a step.
        kept["dtype"] = settings.dtype or (
            None if self.flags["dtype"] == "None" else self.flags["dtype"]
        )
        return dataclasses.replace(settings, **kept, decided=settings.decided.union(kept))

    def unused_flag(self, settings: Settings) -> str | None:
        """The flag of `settings` that would have led to other weights than this run's, if any."""
        wanted = _flags(settings)
        for key in _SHAPING:
            if wanted[key] != self.flags[key]:
                return as_flag(key)
        if self.legs[-1].rows_a_step != settings.rows_a_step:
            return "size of step"
        return None

    def difference(self, stored: "Origin") -> str | None:
        """Why it cannot go on from `stored`. A file that has only moved is the same."""
        if self.model != stored.model:
            return "another --model"
        if stored.model_files != self.model_files:
            return "a --model whose config or tokenizer has changed since"
        for key in _FIXED:
            is_open = key == "dtype" and self.flags[key] == "None"  # It takes the run's own.
            if self.flags[key] != stored.flags[key] and not is_open:
                return f"another {as_flag(key)}"
        if self.sha256 == stored.sha256:
            return None
        return "a --text that has changed since" if self.text == stored.text else "another --text"

    def with_leg(self, stored: "Origin | None", leg: Leg, order: str) -> Self:
        """`leg` begins where the steps before it ended, if the rows are still in their order."""
        earlier = [x for x in stored.legs if x.step < leg.step] if stored else []
        row = earlier[-1].row_after(leg.step) if earlier else 0
        if stored and stored.order not in (None, order):
            say(
                f"The rows were ordered by {stored.order}, and now by {order}. So the data starts "
                "over, and rows that are now held out may have been trained on."
            )
            row = 0
        return dataclasses.replace(self, order=order, legs=(*earlier, leg._replace(row=row)))


def _flags(settings: Settings) -> dict[str, str]:
    flags = {key: str(getattr(settings, key)) for key in _FIXED + _KEPT}
    flags["chat_template"] = files.digest(settings.chat_template) if settings.chat_template else ""
    flags["eval_text"] = _listed(settings.eval_text) or "None"
    for key in ("lora_target_modules", "lora_modules_to_save"):
        flags[key] = str(sorted(set(getattr(settings, key))))
    if settings.lora_alpha == settings.lora:
        flags["lora_alpha"] = "None"
    if settings.from_adapter:
        flags["from_adapter"] = files.digest(settings.from_adapter / pretrained.ADAPTER_WEIGHTS)
    return flags


def _parsed(key: str, text: str) -> Any:
    if key == "eval_text":
        return () if text == "None" else tuple(map(pathlib.Path, text.split("\n")))
    return text if key == "schedule" or text == "config" else ast.literal_eval(text)


def _listed(paths: Iterable[pathlib.Path]) -> str:
    """A link keeps its name, which says the file's format. The Hub's cache is made of links."""
    return "\n".join(str(path.parent.resolve() / path.name) for path in paths)


def _digests(paths: Iterable[pathlib.Path]) -> str:
    return " ".join(map(files.digest, paths))
