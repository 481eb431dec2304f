"""Lets `jit`, `abstract_state` and `explain` talk to offloaded optimizers deep in a trace."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from offload_opt import _compat
from offload_opt._compiler.program import Program


@dataclasses.dataclass
class Observer:
    """What is known about one trace. Tracers are held so that their ids stay their own."""

    shardings: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    slipped: dict[int, Any] = dataclasses.field(default_factory=dict)
    """State that reached an optimizer in device memory, though it belongs on the host."""
    programs: list[Program] = dataclasses.field(default_factory=list)


_current: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def observing() -> Iterator[Observer]:
    observer = Observer()
    token = _current.set(observer)
    try:
        yield observer
    finally:
        _current.reset(token)


def current() -> Observer:
    """The active observer, or one that nobody reads."""
    return _current.get() or Observer()


def note_sharding(tracer: Any, sharding: Any) -> None:
    current().shardings[id(tracer)] = (tracer, sharding)


def sharding_of(x: Any) -> Any:
    """Where an array, an abstract array or a noted tracer is bound to be. None if anywhere."""
    if isinstance(x, _compat.Tracer):
        return current().shardings.get(id(x), (x, None))[1]
    return getattr(x, "sharding", None) if getattr(x, "committed", True) else None
