"""What `plan` returns, and how it prints."""

import dataclasses
from typing import Any

from offload_opt._units import format_bytes, format_table, printable

STRATEGIES = ("resident", "stream", "host")
_CODE = {
    "resident": "tx = optimizer",
    "stream": 'tx = offload_opt.offload(optimizer, mode="stream"{})',
    "host": "tx = offload_opt.offload(optimizer{})",
}
_BAR = 20


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One strategy on one target. A figure is None where the compiler gave none."""

    strategy: str
    """`"resident"` (no offload), `"stream"` or `"host"`."""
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


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Print it for a table."""

    target: str
    devices: int
    capacity: int
    """Bytes on each device."""
    strategies: tuple[Estimate, ...]
    _keywords: str = ""
    _candidates: tuple[str, ...] = STRATEGIES

    @property
    def recommended(self) -> str | None:
        """The fastest strategy that fits, by the model."""
        fitting = (e for e in self.strategies if e.fits and e.strategy in self._candidates)
        best = min(fitting, key=lambda e: e.step_seconds or 0.0, default=None)
        return best and best.strategy

    @property
    def code(self) -> str | None:
        """The line that builds the recommended optimizer."""
        if self.recommended == "resident" and self._keywords:
            return f"tx = offload_opt.offload(optimizer, select=False{self._keywords})"
        return self.recommended and _CODE[self.recommended].format(self._keywords)

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        fields = {k: v for k, v in dataclasses.asdict(self).items() if not k.startswith("_")}
        return fields | {"recommended": self.recommended, "code": self.code}

    def __repr__(self) -> str:
        header = (
            "strategy",
            "fits",
            "device peak",
            f"of {format_bytes(self.capacity)}",
            "host peak",
            "link a step",
            "step",
        )
        lines = [
            f"{self.devices} x {self.target}. Figures with ~ are modelled; the compiler gave the "
            "rest.",
            format_table([header, *map(self._row, self.strategies)]),
            *(f"{e.strategy}: {printable(e.error)}" for e in self.strategies if e.error),
        ]
        if self.recommended:
            lines.append(f"Recommended: {self.recommended}\n    {self.code}")
        elif not any(e.error for e in self.strategies):
            lines.append("Nothing fits. Try more devices, a smaller batch, or bfloat16 parameters.")
        return "\n\n".join(lines)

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
        seconds = "-" if e.step_seconds is None else f"~{e.step_seconds:.3g} s"
        return (
            e.strategy,
            fits,
            size("device_peak"),
            bar,
            size("host_peak"),
            size("link_bytes"),
            seconds,
        )
