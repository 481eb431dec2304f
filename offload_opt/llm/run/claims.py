"""Finds the folder that a run belongs in, and keeps other runs out of it meanwhile."""

import contextlib
import itertools
import pathlib
from collections.abc import Iterator

import filelock

from offload_opt.llm import processes
from offload_opt.llm.config_file import RUN_RECORD
from offload_opt.llm.console import InputError
from offload_opt.llm.run.origin import Origin
from offload_opt.llm.run.saves import Saves
from offload_opt.llm.settings import Settings

_LOCK = "run.lock"


class BusyError(InputError):
    """Another run has the folder."""


@contextlib.contextmanager
def locked(out: pathlib.Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(out / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise BusyError(
            f"Another run is using {out}. Wait for it to end, or choose another --out."
        ) from None
    with held:
        yield


@contextlib.contextmanager
def claimed(settings: Settings, ours: Origin) -> Iterator[pathlib.Path]:
    """The run's folder, locked. It refuses one whose checkpoints are another run's.

    With no `--out`, that is the folder of an earlier run of this same command. Failing that, it is
    the first that is not in use, nor another model's or file's, nor of a run that has ended.
    """
    with contextlib.ExitStack() as locks:
        out = pathlib.Path(processes.on_the_leader(lambda: str(_claim(settings, ours, locks))))
        if not all(processes.gathered((out / _LOCK).exists())):
            raise InputError(f"Not every process can see {out}. Put --out on a shared file system.")
        yield out


def _claim(settings: Settings, ours: Origin, locks: contextlib.ExitStack) -> pathlib.Path:
    out = settings.out if "out" in settings.decided else _made_by(settings, ours)
    if out:
        locks.enter_context(locked(out))
    else:
        out = _first_open(settings.out, ours, locks)
    if (stored := Origin.read(out, ours)) and (difference := ours.difference(stored)):
        raise InputError(
            f"{out} holds a run with {difference}, as {out / RUN_RECORD} shows. Choose "
            "another --out, or delete that file to go on from its weights."
        )
    return out


def _made_by(settings: Settings, ours: Origin) -> pathlib.Path | None:
    first = settings.out
    for out in [first, *sorted(first.parent.glob(f"{first.name}-[0-9]*"))]:
        if not (stored := Origin.read(out, ours)) or ours.difference(stored):
            continue
        if ours.has_the_flags_of(stored) and _reaches(settings, stored, Saves(out).latest):
            return out
    return None


def _reaches(settings: Settings, stored: Origin, latest: int) -> bool:
    """Whether the run that `settings` ask for is `stored`, or `stored` and more."""
    if "steps" in settings.decided:
        return settings.steps >= latest
    if "epochs" in settings.decided and settings.epochs and stored.order:
        return max(round(settings.epochs * stored.rows), 1) >= stored.legs[-1].row_after(latest)
    # A trial of a few steps is not the whole run that no flag asks for.
    return not (_has_ended(stored, latest) and {"steps", "epochs"}.intersection(stored.given))


def _first_open(first: pathlib.Path, ours: Origin, locks: contextlib.ExitStack) -> pathlib.Path:
    for number in itertools.count(1):
        out = first.with_name(f"{first.name}-{number}") if number > 1 else first
        with contextlib.suppress(BusyError), contextlib.ExitStack() as trial:
            trial.enter_context(locked(out))
            if not _is_passed_by(out, ours):
                locks.enter_context(trial.pop_all())
                return out
    raise AssertionError("count has no end")


def _is_passed_by(out: pathlib.Path, ours: Origin) -> bool:
    if not (stored := Origin.read(out, ours)):
        return False
    if _has_ended(stored, Saves(out).latest):
        return True
    return bool(ours.difference(stored)) and (ours.model, ours.text) != (stored.model, stored.text)


def _has_ended(stored: Origin, latest: int) -> bool:
    return latest >= stored.last_step
