"""Completes a backend's record with what this machine and this process say.

The XLA pass must first prove itself here. The check trains with the whole package, so it is handed
down through `set_check`.
"""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax

from offload_opt import _backends, _compat
from offload_opt._backends.record import Backend
from offload_opt._hardware import chips, rates
from offload_opt._hlo import hook

_check: Callable[[], bool] | None = None


def set_check(check: Callable[[], bool]) -> None:
    """`check` says whether small steps with the pass give plain optax's numbers."""
    global _check
    _check = check


def with_pass(backend: Backend, *, shared: bool, is_check: bool = False) -> Backend:
    """`backend` as one lowering finds it. A `shared` program may run in several processes."""
    usable = hook.is_wanted()
    if usable and not hook.register(backend.platform, backend.pass_stages):
        # For an absent TPU the pass means only marks. They stay, so that it is a TPU's program.
        usable = not (_runs_here(backend) or backend.rewrites_steps)
    if usable and _runs_here(backend) and not is_check:
        usable = _passes_everywhere() if shared else _passes_here()
    return dataclasses.replace(backend, pass_version=hook.version() if usable else None)


def with_rates(backend: Backend) -> Backend:
    """With this machine's rates. Process 0 decides, so that every process compiles one program."""
    mine = _local_rates()
    if mine is rates.UNKNOWN and _backends.likely().has_link:
        warnings.warn(
            f"offload_opt has no figures for {jax.local_devices()[0].device_kind}, so it assumes "
            f"{mine}, as for PCIe 4. Run `offload-opt doctor` and set the {rates.VARIABLE} that it "
            "prints.",
            stacklevel=1,
        )
    agreed = rates.parse(_compat.first_process_value("offload_opt/rates", str(mine)))
    return dataclasses.replace(backend, rates=agreed)


def assuming_pass(backend: Backend) -> Backend:
    """For a report, which compiles nothing, and so checks nothing and asks no other process."""
    version = hook.version() if hook.is_wanted() else None
    return dataclasses.replace(backend, pass_version=version, rates=_local_rates())


def _local_rates() -> rates.Rates:
    return rates.of_chip(chips.identify(jax.local_devices()[0].device_kind))


def _runs_here(backend: Backend) -> bool:
    """Whether this process has such an accelerator. A compiler alone cannot run the check."""
    return backend.has_link and backend.platform == _backends.named(jax.default_backend()).platform


@functools.cache
def _passes_here() -> bool:
    assert _check is not None, "importing offload_opt sets it"
    # A new thread has none of the caller's meshes, traces or other JAX settings.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            fault = None if pool.submit(_check).result() else "gave wrong numbers"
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
