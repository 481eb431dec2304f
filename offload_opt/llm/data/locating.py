"""Finds the files that `--text` means by a folder, a glob or a dataset on the Hub."""

import fnmatch
import functools
import glob
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath

import huggingface_hub

from offload_opt.llm.console import InputError, one_line, printable
from offload_opt.llm.data import files

TRAINING = ("train(ing)?",)
EVALUATION = ("validation|valid|val|dev", "test(ing)?|eval(uation)?")
"""The words that name a split in a file's path, from the most wanted."""
_SUFFIXES = (*files.RECORD_SUFFIXES, ".txt", ".md")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|config|dataset_(infos?|dict))\.\w+", re.I)
_ON_THE_HUB = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<part>.+))?")


def files_of(
    names: Iterable[Path], splits: Sequence[str], apart_from: Collection[Path] = ()
) -> tuple[Path, ...]:
    """A file in `apart_from` is taken only if it is named itself."""
    found, others = list[Path](), {path.resolve() for path in apart_from}
    for name in names:
        matches = _matches(name, splits)
        if not (kept := [x for x in matches if x == name or x.resolve() not in others]):
            raise InputError(f"All of {name} is in --eval-text, so nothing of it is left to learn.")
        found += kept
    # A file that is named twice would be learned from rows that are also held out.
    return tuple({path.resolve(): path for path in found}.values())


def _matches(name: Path, splits: Sequence[str]) -> list[Path]:
    if name.is_dir():
        return _in_folder(name, splits)
    if name.exists():
        return [name]
    if paths := sorted(map(Path, glob.glob(str(name), recursive=True))):
        found = [path for path in paths if path.is_file()]
        return found or [x for folder in paths for x in _in_folder(folder, splits)]
    asked = _ON_THE_HUB.fullmatch(name.as_posix())
    # A mistyped path is no reason to send its name to the Hub.
    if asked and not (Path(name.parts[0]).exists() or _is_data(PurePath(asked["id"]))):
        return _downloaded(asked["id"], asked["revision"], asked["part"], splits)
    raise InputError(f"Cannot read {name}: there is no such file.")


def _in_folder(folder: Path, splits: Sequence[str]) -> list[Path]:
    filled = (x for x in sorted(folder.rglob("*")) if x.is_file() and x.stat().st_size)
    inside = _data_among([x.relative_to(folder) for x in filled], folder)
    chosen = _of_split(inside, splits) or inside
    if splits == TRAINING:  # Only the other splits must stay out.
        chosen = sorted({*chosen, *(x for x in inside if not _has_split(x))})
    if left_out := [str(x) for x in inside if x not in chosen]:
        listed = ", ".join(left_out)
        print(printable(f"Left out of {folder}, as other splits: {listed:.300}"), file=sys.stderr)
    return [folder / x for x in chosen]


def _is_data(path: PurePath) -> bool:
    is_hidden = any(part.startswith((".", "__", "~$")) for part in path.parts)
    return files.suffix(path) in _SUFFIXES and not (is_hidden or _NOT_DATA.fullmatch(path.name))


def _data_among(paths: Iterable[PurePath], place: object) -> list[PurePath]:
    if not (found := list(filter(_is_data, paths))):
        raise InputError(f"{place} has no file whose name ends in {', '.join(_SUFFIXES)}.")
    return found


def _of_split(paths: Iterable[PurePath], splits: Sequence[str]) -> list[PurePath]:
    """The files of the first of these splits that has any."""
    for words in splits:
        word = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.I)
        if found := [path for path in paths if word.search(str(path))]:
            return found
    return []


def _has_split(path: PurePath) -> bool:
    return bool(_of_split([path], (*TRAINING, *EVALUATION)))


def _downloaded(
    name: str, revision: str | None, part: str | None, splits: Sequence[str]
) -> list[Path]:
    """Only the chosen files, all of one commit. Without the Hub, the cache's will do."""
    download = functools.partial(huggingface_hub.snapshot_download, name, repo_type="dataset")
    try:
        # This leaves the list of its files in the cache.
        with huggingface_hub.utils.disable_progress_bars():
            small = ["README.md", ".gitattributes"]
            snapshot = Path(download(revision=revision, allow_patterns=small))
        tree = huggingface_hub.get_cached_repo_tree(name, repo_type="dataset", revision=revision)
        chosen = _chosen(name, sorted(PurePath(x.path) for x in tree), part, splits)
        download(revision=snapshot.name, allow_patterns=[glob.escape(x.as_posix()) for x in chosen])
    except InputError:
        raise
    except Exception as error:  # The client raises those of its HTTP library too.
        raise InputError(
            f"{name} is no file or folder, and the Hub did not give it as a dataset: "
            f"{one_line(error)}\nCheck the name, and that the Hub can be reached. For a gated "
            "dataset, run `hf auth login`."
        ) from None
    return [snapshot / x for x in chosen]


def _chosen(
    name: str, paths: list[PurePath], part: str | None, splits: Sequence[str]
) -> list[PurePath]:
    """The files that `part` matches, or else the shards of one split of one subset."""
    paths = every = _data_among(paths, name)
    if part and (matching := [x for x in paths if fnmatch.fnmatchcase(x.as_posix(), part)]):
        return matching
    paths = [x for x in paths if x.is_relative_to(part or "")]
    unsplit = [x for x in paths if not _has_split(x)] if splits == TRAINING else []
    chosen = _of_split(paths, splits) or unsplit
    if len(_globs(chosen)) != 1:
        choices = ", ".join(f"{name}/{x}" for x in _globs(chosen or every)[:20])
        raise InputError(f"Say which files of the dataset {name} you mean. It has {choices}")
    return chosen


def _globs(paths: Iterable[PurePath]) -> list[str]:
    """Shards differ only from the first digit of their names on."""
    return list(dict.fromkeys(re.sub(r"\d[^/]*$", "*", x.as_posix()) for x in paths))
