"""From the settings to the model, its encoder and the size of a step, for a run and its plan."""

import dataclasses

from offload_opt.llm import sizes
from offload_opt.llm.console import InputError
from offload_opt.llm.data import locating
from offload_opt.llm.data.dataset import Dataset, Request
from offload_opt.llm.data.encoding import Encoder, Reading, Source
from offload_opt.llm.hub import pretrained
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.peft import adapting
from offload_opt.llm.settings import Settings

_NAMEABLE = (
    *("messages", "prompt", "completion", "question", "answer", "instruction", "input", "output"),
    *("text", "system", "history", "tools", "chosen", "rejected", "weight"),
)


def with_files(settings: Settings) -> Settings:
    """With the files that each folder, glob and Hub dataset stands for, and their objective."""
    eval_text = locating.files_of(settings.eval_text, locating.EVALUATION)
    text = locating.files_of(settings.text, locating.TRAINING, apart_from=eval_text)
    settings = dataclasses.replace(settings, text=text, eval_text=eval_text)
    first = Source(text[0], settings.seq_len, _reading(settings)) if text else None
    if settings.beta or (first and first.begins_with_a_preference()):
        return settings.for_preferences()
    return settings


def _reading(settings: Settings) -> Reading:
    columns: dict[str, str] = {}
    for given in settings.column:
        field, _, name = map(str.strip, given.partition("="))
        if field not in _NAMEABLE or not name or field in columns:
            raise InputError(
                f"--column {given!r:.40} must be FIELD=NAME, where NAME is the file's own, and "
                f"FIELD stands once and is one of {', '.join(_NAMEABLE)}."
            )
        columns[field] = name
    return Reading(settings.field, columns, settings.last_answer_only, bool(settings.beta))


def open_model(settings: Settings, revision: str | None = None) -> Pretrained:
    """Refuses settings that this model cannot take."""
    source = Pretrained.open(settings.model, revision)
    model = source.model
    if "seq_len" in settings.decided and settings.seq_len > model.context:
        raise InputError(f"--seq-len can be at most {model.context} for this model.")
    if (settings.lora or 0) > model.width:
        raise InputError(f"--lora can be at most {model.width}, the width of this model.")
    if settings.balancing_loss and model.experts is None:
        raise InputError("--balancing-loss is for a mixture of experts, and this model has none.")
    adapting.options(settings, model)
    return source


def template(settings: Settings) -> str | None:
    return settings.chat_template and pretrained.read_template(settings.chat_template)


def encoder_for(settings: Settings, source: Pretrained) -> Encoder:
    return Encoder(source.tokenizer(template(settings)))


def request(settings: Settings, source: Pretrained, *, holds_a_tenth: bool = False) -> Request:
    return Request(
        settings.text,
        source.model.context,
        seq_len=settings.seq_len if "seq_len" in settings.decided else None,
        reading=_reading(settings),
        pack=settings.pack,
        drop_long=settings.drop_long,
        eval_paths=settings.eval_text,
        holds_a_tenth=holds_a_tenth,
    )


def sized_for(settings: Settings, source: Pretrained, data: Dataset) -> Settings:
    """With the length of a row and the tokens of a step, where those were left to the data."""
    step_tokens = settings.step_tokens
    if "step_tokens" not in settings.decided:
        most = sizes.most_step_tokens(source.model)
        step_tokens = sizes.step_tokens(len(data.training) * data.seq_len, data.seq_len, most)
    return dataclasses.replace(settings, seq_len=data.seq_len, step_tokens=step_tokens)
