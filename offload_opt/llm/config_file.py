"""Settings as YAML: the file that `--config` names, and the one that a run leaves in its folder."""

import collections
import os
import pathlib
from typing import Any

import yaml

from offload_opt.llm import declaring
from offload_opt.llm.console import InputError, one_line
from offload_opt.llm.settings import Cluster, Settings

NAME = "settings.yaml"
RUN_RECORD = "run.json"
_LARGEST = 2**20


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with pathlib.Path(path).expanduser().open("rb") as file:
            text = file.read(_LARGEST + 1)
        if len(text) > _LARGEST:
            raise ValueError("it is over 1 MiB")
        found, node = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the settings in {path}: {one_line(error)}") from None
    if found is None:
        return {}
    if not isinstance(found, dict):
        raise InputError(f"{path} must have a setting on each line, as in `seq_len: 1024`.")
    # YAML's reader would keep the last of them, and say nothing.
    counts = collections.Counter(key.value.replace("-", "_") for key, _ in node.value)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{path} sets {repeated[0]} twice. Several values go in a list: [a, b].")
    return declaring.checked(Settings, found, f"{path}: ")


def is_of_another_run(path: str | os.PathLike[str], out: pathlib.Path) -> bool:
    """Whether a run wrote this file, in another folder than `out`."""
    file = pathlib.Path(path).expanduser().resolve()
    is_of_a_run = file.name == NAME and file.with_name(RUN_RECORD).exists()
    return is_of_a_run and file.parent != out.resolve()


def without_exports(values: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if name not in ("export", "export_adapter")}


def values_of(settings: Settings) -> dict[str, Any]:
    """Plain values that ask for this same run, in any process and from any working directory."""
    values = {name: _plain(getattr(settings, name)) for name in declaring.declared(Settings)}
    values |= vars(Cluster())
    values["steps" if settings.epochs else "epochs"] = None
    values["step_tokens" if settings.accumulate else "accumulate"] = None
    if "mode" not in settings.decided:  # Naming one would narrow the search.
        values["mode"] = None
    if os.path.exists(settings.model):
        values["model"] = _plain(pathlib.Path(settings.model))
    return values


def write(settings: Settings) -> None:
    draft = settings.out / "settings.tmp"
    draft.write_text(yaml.safe_dump(values_of(settings), sort_keys=False))
    draft.replace(settings.out / NAME)


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return str(value.absolute()) if isinstance(value, pathlib.Path) else value
