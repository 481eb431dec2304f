"""Brings the `run.json` of any earlier release up to date. Nothing else knows their forms.

The first run folders have no such file, and go on from their weights. The second form names only
the model and the text. The third adds the settings, but not which of them were given.
"""

import pathlib
from typing import Any

from offload_opt.llm.data import files
from offload_opt.llm.settings import LORA_RATE, RATE

_STEPS = 30
_DEFAULTS = {
    **{"learning_rate": "None", "seq_len": "512", "seed": "0", "pack": "False"},
    **{"state_bits": "None", "balancing_loss": "0.0", "batch": "4", "accumulate": "1"},
    **{"eval_text": "None", "drop_long": "True"},
}
"""Of those releases, which chose nothing from the data."""
_UNRECORDED = {
    **{"schedule": "soft_cosine", "warmup_steps": "0.1", "max_grad_norm": "1.0"},
    **{"weight_decay": "None", "decay_gains": "True", "adam_beta1": "0.9", "adam_beta2": "None"},
    **{"column": "()", "last_answer_only": "False", "beta": "None", "fp8": "False"},
    **{"lora_alpha": "None", "lora_dropout": "0.0", "from_adapter": "None"},
    **{"lora_target_modules": "[]", "lora_modules_to_save": "[]"},
}
"""What a run did before there was a setting for it."""


def upgraded(record: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """`asked` is the record of the command that opens it, and fills in what was not noted."""
    if "flags" not in record:
        record = _second_to_third(record, asked)
    if "given" not in record:
        record = _third_to_fourth(record, asked)
    flags = _UNRECORDED | record["flags"]
    if flags["learning_rate"] == "None":
        flags["learning_rate"] = str(RATE if flags["lora"] == "None" else LORA_RATE)
    return record | {"flags": flags}


def _second_to_third(record: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    usual = _DEFAULTS | _UNRECORDED
    not_given = {key: value for key, value in usual.items() if key not in asked["given"]}
    flags, text = asked["flags"] | not_given, pathlib.Path(record["text"])
    return record | {
        "sha256": files.digest(text) if text.is_file() else "",
        "flags": flags,
        "last_step": asked["last_step"] if "steps" in asked["given"] else _STEPS,
        "legs": [[0, 0, int(flags["batch"]) * int(flags["accumulate"]), None]],
    }


def _third_to_fourth(record: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    flags = _DEFAULTS | record["flags"]
    given = [key for key, default in _DEFAULTS.items() if flags[key] != default]
    if record["legs"][-1][3]:
        given.append("epochs")
    elif record["last_step"] != _STEPS:
        given.append("steps")
    return record | {
        "flags": flags,
        "given": given,
        "base": record.get("base") and f"first-rows:{record['base']}",
        "model_files": asked["model_files"],
        "holds_a_tenth": True,
    }
