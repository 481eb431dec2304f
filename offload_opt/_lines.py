"""Finds the line of the user's code behind an equation."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import sys
import traceback
from collections.abc import Iterable

from jax.extend.source_info_util import SourceInfo

from offload_opt import _compat

_LIBRARIES = ("jax", "optax", "flax", "equinox", "offload_opt")


@dataclasses.dataclass(frozen=True)
class Line:
    file: str
    number: int
    function: str
    """With the transformation of optax's that it called, if any."""

    def __str__(self) -> str:
        return f"{self.file}:{self.number} ({self.function})"


def users_line(sources: Iterable[SourceInfo]) -> Line | None:
    """The innermost one, from the first of `sources` that has any."""
    frames = [frame for source in sources for frame in _compat.frames(source.traceback)]
    return first_of_users(Line(x.file_name, x.start_line, x.function_name) for x in frames)


def caller() -> Line:
    """The one that is running now."""
    stack = [Line(x.filename, x.lineno or 0, x.name) for x in reversed(traceback.extract_stack())]
    return first_of_users(stack) or stack[-1]


def first_of_users(frames: Iterable[Line]) -> Line | None:
    """The first of `frames` that is in no library."""
    loaded = filter(None, map(sys.modules.get, _LIBRARIES))
    folders = [f"{pathlib.Path(module.__file__ or '').parent}{os.sep}" for module in loaded]
    not_the_users = (*folders, contextlib.__file__, functools.__file__)
    called = ""
    for frame in frames:
        if not frame.file.startswith(not_the_users):
            return Line(frame.file, frame.number, frame.function + called)
        if not called and f"{os.sep}optax{os.sep}transforms" in frame.file:
            called = f", in optax's {frame.function.partition('.')[0]}"
    return None
