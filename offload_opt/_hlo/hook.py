"""Registers the rewrites with each backend, the first time that a host call is lowered for it."""

import functools
import hashlib
import os
import pathlib
import threading
import warnings
from collections.abc import Callable, Sequence

import jax
from jax.extend import xla

from offload_opt import _compat
from offload_opt._hlo import editing, proto
from offload_opt._hlo.device import (
    buffers,
    dma,
    hazards,
    lifetimes,
    overlap,
    signature,
    slice_writes,
)
from offload_opt._hlo.host import in_place, loops, slice_code, threads
from offload_opt._hlo.view import Module

VARIABLE = "OFFLOAD_OPT_XLA_PASS"
Edit = Callable[[Module], Module | None]
"""Returns the module for XLA to go on with, or None to leave XLA's own as it is."""
Stage = tuple[xla.PipelineStage, Edit]

_registered: set[str] = set()
_lock = threading.Lock()


def is_turned_off() -> bool:
    setting = os.environ.get(VARIABLE, "").strip().lower() or "on"
    if setting not in ("on", "off"):
        raise ValueError(f"Cannot read {VARIABLE}={os.environ[VARIABLE]!r}. Write on or off.")
    return setting == "off"


def is_wanted() -> bool:
    return not is_turned_off() and _compat.SUPPORTS_XLA_PASS


def version() -> str:
    """The value of our marks.

    It is in the program, and so in the key of JAX's compile cache, which does not otherwise know
    what the pass does or how many threads it asks for.
    """
    return f"{_source_hash()}_{cores()}"


@functools.cache
def _source_hash() -> str:
    sources = map(pathlib.Path.read_bytes, sorted(pathlib.Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def register(platform: str, stages: Sequence[Stage]) -> bool:
    """False if the platform's plugin takes no passes, or is not here."""
    with _lock:
        if platform not in _registered:
            try:
                for stage, edit in stages:
                    xla.register_hlo_module_transformation(
                        functools.partial(_rewrite, edit),
                        name=proto.MARK,
                        stage=stage,
                        platforms=platform,
                    )
            except RuntimeError:
                return False
            _registered.add(platform)
    return True


def _rewrite(edit: Edit, serialized: bytes) -> bytes | None:
    """XLA calls this for every module that it compiles."""
    if proto.MARK.encode() not in serialized:
        return None
    try:
        edited = edit(Module(serialized))
        return edited and editing.serialize(edited)
    except Exception as error:
        raise RuntimeError(
            f"offload_opt's XLA pass failed on JAX {jax.__version__}: {error!r}. Please report "
            f"this, and set {VARIABLE}=off to train without the pass."
        ) from error


def _before_scheduling(module: Module) -> Module | None:
    if pairs := in_place.declare(module):
        if not slice_code.rebuild(module, pairs):
            in_place.apply(module, pairs, loops.merge(module))
        threads.partition(module, cores())
        return module
    # A TPU's own program is scheduled already. Its host code comes later, in modules of its own.
    if module.is_scheduled or not signature.keep_results(module):
        return None
    if buffers.share(module):
        signature.keep_parameters(module)
        return module
    loops.merge(module)
    return module if threads.partition(module, cores()) else None


def _after_scheduling(module: Module) -> Module | None:
    if not any(i.op in ("async-start", "copy-start") for i in module.instructions()):
        return None  # Such as host code.
    _reschedule(module)
    faults = hazards.faults(module)
    # Sharing is overestimated, so XLA's own order can seem to have faults too.
    if faults and (faults := faults - hazards.faults(Module(module.source))):
        module = Module(module.source)
        warnings.warn(
            f"offload_opt's XLA pass made an unsafe schedule for {module.name} ({min(faults)}), so "
            "the step keeps XLA's order. Results are right, but it is slower and may need more "
            "memory. Please report this.",
            stacklevel=1,
        )
    dma.fix_offsets(module)
    in_place.announce(module)
    return module


def _reschedule(module: Module) -> None:
    overlap.give_fetches_buffers(module)
    added = hazards.pin(module)  # What follows moves instructions, and looks only at edges.
    slice_writes.move_into_calls(module)
    lifetimes.shorten(module)
    has_overlap = overlap.reorder(module)
    lifetimes.delay_fills(module)
    hazards.unpin(added)
    if has_overlap:
        overlap.forbid_recomputation(module)


def cores() -> int:
    return len(_compat.usable_cores())


HOST_CODE_ONLY: Sequence[Stage] = ((xla.PipelineStage.PRE_SCHEDULER, _before_scheduling),)
# On a GPU the earlier stage is unsafe without the later one, so it is registered last.
WHOLE_PROGRAM: Sequence[Stage] = (
    (xla.PipelineStage.POST_SCHEDULER, _after_scheduling),
    *HOST_CODE_ONLY,
)
