"""Decides whether a program gets the XLA pass, which must first prove itself on this machine."""

import concurrent.futures
import dataclasses
import functools
import threading
import warnings

import jax

from offload_opt import _backends, _compat
from offload_opt._backends.record import Backend
from offload_opt._hlo import hook

_CHECKER = "offload_opt self-check"


def with_pass(backend: Backend, *, shared: bool) -> Backend:
    """`backend` as one lowering finds it. A `shared` program may run in several processes."""
    usable = hook.is_wanted()
    if usable and not hook.register(backend.platform, backend.pass_stages):
        # For an absent TPU the pass means only marks. They stay, so that it is a TPU's program.
        usable = not (_runs_here(backend) or backend.rewrites_steps)
    if usable and _runs_here(backend) and not threading.current_thread().name.startswith(_CHECKER):
        usable = _passes_everywhere() if shared else _passes_here()
    return dataclasses.replace(backend, uses_pass=usable)


def assuming_pass(backend: Backend) -> Backend:
    """For a report, which compiles nothing and so checks nothing."""
    return dataclasses.replace(backend, uses_pass=hook.is_wanted())


def _runs_here(backend: Backend) -> bool:
    """Whether this process has such an accelerator. A compiler alone cannot run the check."""
    return backend.has_link and backend.platform == _backends.named(jax.default_backend()).platform


@functools.cache
def _passes_here() -> bool:
    from offload_opt._tools import parity  # It trains with this package, so it imports us.

    # A new thread has none of the caller's meshes, traces or other JAX settings.
    with concurrent.futures.ThreadPoolExecutor(1, _CHECKER) as pool:
        try:
            fault = None if pool.submit(parity.pass_is_sound).result() else "gave wrong numbers"
        except Exception as error:
            fault = f"failed with {error!r:.300}"
    if fault:
        warnings.warn(
            f"offload_opt's XLA pass {fault} in a small check against plain optax, so this "
            "process goes without it. Results are right, but steps are slower and need more "
            f"memory. Please report this, and set {hook.VARIABLE}=off to skip the check.",
            stacklevel=1,
        )
    return not fault


@functools.cache
def _passes_everywhere() -> bool:
    verdicts = _compat.every_process_value("offload_opt/xla_pass", str(_passes_here()))
    return set(verdicts) == {"True"}
