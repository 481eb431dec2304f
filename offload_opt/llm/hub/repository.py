"""A model's files, in a folder or in one commit on the Hub."""

import contextlib
import dataclasses
import functools
import pathlib

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)

from offload_opt.llm.console import InputError, one_line

CONFIG = "config.json"


@dataclasses.dataclass(frozen=True)
class Folder:
    path: pathlib.Path
    revision: str | None = None

    def find(self, file: str, *, needed: bool = False) -> pathlib.Path | None:
        """None if the model has no such file. `needed` says that a run cannot do without it."""
        path = self.path / file
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to a file that is gone. Download the model again.")
        return path if path.is_file() else None

    def names_in(self, folder: str) -> set[str]:
        return {f"{folder}/{path.name}" for path in (self.path / folder).glob("*")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshot(Folder):
    """The folder in which the Hub's cache keeps a commit. Files are downloaded as they are found.

    A file is absent only if the Hub has said so, now or earlier. Not being able to ask is an error.
    """

    name: str

    def find(self, file: str, *, needed: bool = False) -> pathlib.Path | None:
        if (self.path / file).is_file():
            return self.path / file
        if self._is_known_to_lack(file):
            return None
        try:
            return pathlib.Path(
                huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
            )
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # In offline mode the user vouches for a cache that has no list of the model's files.
            if huggingface_hub.is_offline_mode() and self._listing is None and not needed:
                return None
            raise InputError(
                f"The Hub did not give {file} of {self.name}: {_reason(error)}\nThat file is not "
                f"in the cache. Run this again when the Hub can be reached.{self._way_round()}"
            ) from None

    def names_in(self, folder: str) -> set[str]:
        listed = {name for name in self._listing or () if name.startswith(f"{folder}/")}
        return listed | super().names_in(folder)

    def _way_round(self) -> str:
        if self._listing is not None:
            return ""
        if huggingface_hub.is_offline_mode():
            return f" If the model has no such file, give --model {self.path}"
        return " If the cache holds the whole model, set HF_HUB_OFFLINE=1."

    def _is_known_to_lack(self, file: str) -> bool:
        if self._listing is not None:
            return file not in self._listing
        # Neither a path nor None is the cache's note of an earlier 404.
        noted = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return not isinstance(noted, str | None)

    @functools.cached_property
    def _listing(self) -> set[str] | None:
        """The commit's files. None if neither the Hub nor the cache can list them."""
        # This leaves the list in the cache. If it fails, `find` asks for each file by itself.
        with contextlib.suppress(Exception), huggingface_hub.utils.disable_progress_bars():
            huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=CONFIG
            )
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
        except CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}


def locate(name: str, revision: str | None = None) -> Folder:
    """A folder, or a Hub id at the commit `revision`. By default, that is its latest."""
    if pathlib.Path(name).is_dir():
        return Folder(pathlib.Path(name))
    try:
        config = pathlib.Path(huggingface_hub.hf_hub_download(name, CONFIG, revision=revision))
    except Exception as error:
        advice = "Check the name. For a gated model, run `hf auth login`."
        if isinstance(error, LocalEntryNotFoundError):
            advice = "It is not in the cache. Check the name, and that the Hub can be reached."
        commit = f" of commit {revision}" if revision else ""
        raise InputError(
            f"{name} is not a folder, and the Hub did not give its {CONFIG}{commit}: "
            f"{_reason(error)}\n{advice}"
        ) from None
    return Snapshot(config.parent, revision=config.parent.name, name=name)


def _reason(error: Exception) -> str:
    """The Hub's client reports every failure to connect in the same words, with this behind it."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
    return one_line(cause if isinstance(cause, Exception) else error)
