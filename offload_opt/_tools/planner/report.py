"""What `plan` returns, and how it prints."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

from offload_opt._hardware.need import PROCESS_BYTES
from offload_opt._tools.planner.choices import CHOICES
from offload_opt._units import format_bytes, format_table, printable

_BAR = 20


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One strategy on one target. A figure is None where the compiler gave none."""

    strategy: str
    """`"resident"` (no offload), `"stream"`, `"host"`, or another in docs/planning.md."""
    fits: bool | None
    """None if the compiler failed; `error` then says why."""
    device_peak: int | None = None
    """Bytes on each device."""
    host_peak: int | None = None
    """Bytes on each machine."""
    link_bytes: int | None = None
    """For each device and step, both ways."""
    step_seconds: float | None = None
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    """`"compiler"` or `"modelled"` for each figure."""
    error: str | None = None
    added_seconds: float | None = None
    """The part of the step in which the device waits for the link or the host."""
    busiest: str | None = None
    host_ram: int | None = None
    """Bytes of RAM on each machine, under `settings`: `host_peak`, staging and the process."""
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    """Environment variables to set before JAX starts."""
    code: str | None = None
    changes_numbers: bool = False
    """Whether its results differ from plain optax's by more than rounding."""
    _host_parts: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Print it for a table."""

    target: str
    devices: int
    capacity: int
    """Bytes on each device."""
    strategies: tuple[Estimate, ...]
    _candidates: tuple[str, ...] = tuple(CHOICES)
    host_memory: int | None = None
    """Bytes of RAM on each machine. If None, `fits` is about the device alone."""
    alternatives: tuple[Estimate, ...] = ()
    """The further choices that were worth compiling."""

    @property
    def _rows(self) -> tuple[Estimate, ...]:
        return self.strategies + self.alternatives

    def _fastest(self, *, exact_first: bool) -> Estimate | None:
        return min(
            (e for e in self._rows if e.fits and e.strategy in self._candidates),
            key=lambda e: (exact_first and e.changes_numbers, e.step_seconds or 0.0),
            default=None,
        )

    @property
    def recommended(self) -> str | None:
        """The fastest choice that fits, by the model. It changes the numbers only if all do."""
        best = self._fastest(exact_first=True)
        return best and best.strategy

    @property
    def code(self) -> str | None:
        """The lines that build the recommended optimizer."""
        best = self._fastest(exact_first=True)
        return best and best.code

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        fields = dataclasses.asdict(
            self, dict_factory=lambda items: {k: v for k, v in items if not k.startswith("_")}
        )
        return fields | {"recommended": self.recommended, "code": self.code}

    def __repr__(self) -> str:
        header = (
            "strategy",
            "fits",
            "device peak",
            f"of {format_bytes(self.capacity)}",
            "host peak",
            "RAM" + (f" of {format_bytes(self.host_memory)}" if self.host_memory else ""),
            "link a step",
            "step",
            "offload adds",
            "busiest",
        )
        lines = [
            f"{self.devices} x {printable(self.target)}. Figures with ~ are modelled; the compiler "
            "gave the rest.",
            format_table([header, *map(self._row, self._rows)]),
            *(f"{e.strategy}: {printable(e.error)}" for e in self._rows if e.error),
        ]
        lines += ["* changes the numbers."] * any(e.changes_numbers for e in self._rows)
        best, fastest = (self._fastest(exact_first=flag) for flag in (True, False))
        if best:
            lines += [self._offer("Recommended", best), *self._advice(best)]
        elif not any(e.error for e in self.strategies):
            lines.append(
                "Nothing fits. Try more devices or RAM, a smaller batch, or bfloat16 parameters."
            )
        if fastest and fastest is not best:
            lines.append(self._offer("Faster", fastest))
        return "\n\n".join(lines)

    def _offer(self, title: str, e: Estimate) -> str:
        code = textwrap.indent(e.code or "", "    ")
        return f"{title}: {e.strategy}{', which changes the numbers' * e.changes_numbers}\n{code}"

    def _advice(self, e: Estimate) -> Iterator[str]:
        if e.settings:
            exports = (f"    export {name}={value}" for name, value in e.settings.items())
            yield "\n".join(["Set, before JAX starts:", *exports])
        if e.host_peak and e.host_ram:
            unchecked = "" if self.host_memory else " Pass --host-memory to have `fits` cover it."
            yield (
                f"It takes {format_bytes(e.host_ram)} of RAM: {e._host_parts}, and "
                f"{format_bytes(PROCESS_BYTES)} for the process.{unchecked}\nA background save "
                "holds the state twice, in RAM and in a GPU's pinned pool."
            )

    def _row(self, e: Estimate) -> tuple[str, ...]:
        def size(name: str) -> str:
            value = getattr(e, name)
            return (
                "-"
                if value is None
                else "~" * (e.sources[name] == "modelled") + format_bytes(value)
            )

        share = (e.device_peak or 0) / self.capacity
        bar = (
            f"[{'#' * min(round(_BAR * share), _BAR):.<{_BAR}}] {share:.0%}"
            if e.device_peak
            else ""
        )
        fits = {True: "yes", False: "no", None: "unknown"}[e.fits]
        times = ("-" if x is None else f"~{x:.3g} s" for x in (e.step_seconds, e.added_seconds))
        return (
            e.strategy + "*" * e.changes_numbers,
            fits,
            size("device_peak"),
            bar,
            size("host_peak"),
            "-" if e.host_ram is None else f"~{format_bytes(e.host_ram)}",
            size("link_bytes"),
            *times,
            e.busiest or "-",
        )
