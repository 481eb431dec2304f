"""`audit`: checks that a compiled step keeps the promises of offloading."""

import dataclasses
import json
import math
import os
import pathlib
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from offload_opt._hardware import chips, rates
from offload_opt._hlo import view
from offload_opt._tools import signature, timeline
from offload_opt._tools.peak import report
from offload_opt._tools.peak.roles import STATE, Argument
from offload_opt._units import format_bytes, printable

KINDS = ("state_on_device", "stack_on_device", "not_in_place", "host_collective", "host_transpose")
_MIN_SIZE = 65_536


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    """One of `state_on_device`, `stack_on_device`, `not_in_place`, `host_collective` and
    `host_transpose`."""
    message: str


@dataclasses.dataclass(frozen=True)
class Audit:
    """What `audit` found. The figures are for one device, and are 0 for a CPU program."""

    findings: tuple[Finding, ...]
    link_bytes: int
    host_calls: int
    overlapped_calls: int
    """Host calls that have a matmul scheduled beside them."""
    _timeline: timeline.Timeline | None = dataclasses.field(default=None, repr=False, compare=False)
    peak: report.Peak | None = dataclasses.field(default=None, hash=False)
    """What fills the device when it is fullest. None for a CPU program."""

    @property
    def step_seconds(self) -> float | None:
        """Modelled by replaying the schedule. This and the next two are None except on a GPU."""
        return self._timeline and self._timeline.seconds

    @property
    def added_seconds(self) -> float | None:
        """The part of the step in which the device waits for the link or the host."""
        return self._timeline and self._timeline.added_seconds

    @property
    def busiest(self) -> str | None:
        """One of "device", "link to host", "host CPU" and "link to device"."""
        return self._timeline and self._timeline.busiest

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the modelled step as JSON that Perfetto opens."""
        if self._timeline is None:
            raise ValueError("Only a step that was compiled for a GPU has a timeline.")
        pathlib.Path(path).write_text(json.dumps(self._timeline.trace()))

    @property
    def ok(self) -> bool:
        return not self.findings

    def check(self, ignore: Collection[str] = ()) -> None:
        """Raises AssertionError if there is a finding whose kind is not in `ignore`."""
        if unknown := set(ignore) - set(KINDS):
            raise ValueError(f"Unknown kinds {sorted(unknown)} in ignore. The kinds are {KINDS}.")
        if messages := [f.message for f in self.findings if f.kind not in ignore]:
            raise AssertionError("\n".join(messages))

    def __str__(self) -> str:
        lines = [f"{finding.kind}: {printable(finding.message)}" for finding in self.findings]
        figures = [
            f"{format_bytes(self.link_bytes)} on the link a step; host calls: {self.host_calls}."
        ]
        figures += [str(self._timeline)] if self._timeline else []
        figures += [str(self.peak)] if self.peak else []
        return "\n".join([*(lines or ["No findings."]), *figures])


def audit(compiled: Any, *, min_size: int = _MIN_SIZE) -> Audit:
    """Reads a step from `jit(step).lower(...).compile()`.

    The CPU backend places nothing, so there only the arguments and results are checked.

    Args:
      compiled: the compiled step.
      min_size: optimizer state of fewer elements may be on the device.

    Example:
      >>> tx, params = offload_opt.offload(optax.adam(1e-3)), jnp.ones((256, 256))
      >>> step = offload_opt.jit(lambda p, s: tx.apply(p, s, p), donate_argnums=0)
      >>> report = offload_opt.audit(step.lower(params, tx.init(params)).compile())
      >>> [finding.kind for finding in report.findings]  # The state was not donated.
      ['not_in_place']
    """
    if not hasattr(compiled, "runtime_executable"):
        raise TypeError(
            f"audit needs a compiled step, not {type(compiled).__name__}. "
            "Pass jit(step).lower(*args).compile()."
        )
    executable = compiled.runtime_executable()
    module = view.Module.of(executable)
    given, returned = signature.inferred(compiled)
    findings = [*state_findings(given, min_size), *state_findings(returned, min_size)]
    if not module.host_parameters():  # As on the CPU, where only JAX knows what is on the host.
        findings += _undonated(given, returned)
    if not module.is_for_gpu:
        return of_module(module, findings, None, None)
    peak = report.of(module, view.peak_bytes(executable), given)
    return of_module(module, findings, timeline.replay(module, _speeds(executable)), peak)


def of_module(
    module: view.Module,
    signature_findings: Iterable[Finding],
    modelled: timeline.Timeline | None,
    peak: report.Peak | None,
) -> Audit:
    """Adds what the program alone shows. `plan` has one too, but no compiled step of JAX's."""
    calls = module.host_calls()
    findings = (*signature_findings, *_stacks_on_device(peak), *_code_findings(module))
    overlapped = sum(any(i.is_matmul for i in call.beside()) for call in calls)
    return Audit(findings, module.link_bytes(), len(calls), overlapped, modelled, peak)


def _stacks_on_device(peak: report.Peak | None) -> Iterator[Finding]:
    if peak and peak.whole_stacks:
        largest = max(peak.whole_stacks, key=lambda x: x.nbytes)
        yield Finding(
            "stack_on_device",
            f"All the layers of a host array come to the device at once: {largest.type}, "
            f"{format_bytes(largest.nbytes)} ({largest.source}). Compile the step with "
            "offload_opt.jit, and ask offload_opt.explain(step, *args) what to change.",
        )


def _speeds(executable: Any) -> timeline.Speeds:
    devices = getattr(executable, "local_devices", list)()  # A compiler alone has none.
    kind = devices[0].device_kind if devices else "this GPU"
    if (chip := chips.identify(kind)) is None:
        warnings.warn(
            f"offload_opt has no figures for {kind}, so the step is timed as on an A100.",
            stacklevel=3,
        )
    return timeline.Speeds.of(chip or chips.find("A100"), rates.of_chip(chip))


def _code_findings(module: view.Module) -> Iterator[Finding]:
    given = module.host_parameters()
    copied = [array for array, in_place in given if not in_place]
    returned = sum(x.on_host for x in module.declared_result.arrays.values())
    # Frozen weights are only read. A step that holds something twice has a result in a new buffer.
    if copied and returned > len(given) - len(copied):
        yield _not_in_place(
            f"{len(copied)} host arguments, {format_bytes(sum(a.nbytes for a in copied))},"
        )
    if found := module.host_collectives():
        yield Finding(
            "host_collective",
            f"Host code holds a collective ({found[0].name}). Keep sums, norms and matmuls of "
            "sharded arrays out of compute_on regions, or let offload_opt.on_host place them.",
        )
    if found := module.host_transposes():
        yield Finding(
            "host_transpose",
            f"Host code transposes an array ({found[0].name}). Do it on the device, or let "
            "offload_opt.on_host place the work.",
        )


def _not_in_place(what: str) -> Finding:
    return Finding(
        "not_in_place",
        f"{what} are not updated in place, so the host holds them twice. Donate the state, as in "
        "offload_opt.jit(step, donate_argnums=(0, 1)).",
    )


def state_findings(arguments: Sequence[Argument], min_size: int = _MIN_SIZE) -> Iterator[Finding]:
    on_device = [x for x in arguments if x.part == STATE and x.shape and not x.on_host]
    if names := [x.name for x in on_device if math.prod(x.shape) >= min_size]:
        yield Finding(
            "state_on_device",
            f"{len(names)} leaves of optimizer state are in device memory, such as {names[0]}. "
            "Wrap the optimizer in offload, move state with offload_opt.place, and take any "
            "in_shardings and out_shardings from offload_opt.abstract_state.",
        )


def _undonated(given: Sequence[Argument], returned: Sequence[Argument]) -> Iterator[Finding]:
    is_donated = [x.is_donated for x in given if x.on_host]
    has_new_buffers = sum(x.on_host for x in returned) > sum(is_donated)
    if has_new_buffers and not all(is_donated):
        yield _not_in_place(f"{is_donated.count(False)} host arguments")
