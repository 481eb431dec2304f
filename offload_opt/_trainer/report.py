"""What `plan` returns, and how it prints."""

import copy
import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

from offload_opt._hardware.need import PROCESS_BYTES
from offload_opt._trainer import advice, timing
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.placement import STRATEGIES
from offload_opt._units import format_bytes, format_table, printable

_BAR = 20


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What a search found, with a row for each strategy that it tried. Print it for a table.

    Example:
      >>> params, batch = jnp.ones((512, 512)), jnp.ones((8, 512))
      >>> loss, adam = lambda params, batch: (batch @ params).sum(), optax.adam(1e-3)
      >>> found = offload_opt.plan(loss, params, adam, batch, target="H100", strategy="host")
      >>> found.recommended, found.to_dict()["devices"]
      ('host', 1)
    """

    target: str
    devices: int
    capacity: int
    """Bytes on each device."""
    strategies: tuple[Estimate, ...]
    _candidates: tuple[str, ...] = tuple(STRATEGIES)
    host_memory: int | None = None
    """Bytes of RAM on each machine. If None, `fits` is about the device alone."""
    alternatives: tuple[Estimate, ...] = ()
    """The further choices that were worth compiling."""
    _setup: advice.Setup = dataclasses.field(default_factory=advice.Setup)
    tokens: int | None = None
    """In one step, if they are known."""
    _room: int = 0
    """What a step may take of `capacity`."""

    @property
    def _rows(self) -> tuple[Estimate, ...]:
        return self.strategies + self.alternatives

    def _fastest(self, *, exact_first: bool) -> Estimate | None:
        return min(
            (e for e in self._rows if e.fits and e.strategy in self._candidates),
            # A step with nothing on the host is taken whenever it fits, with no model to trust.
            key=lambda e: (
                exact_first and e.changes_numbers,
                e.strategy != "resident",
                e.step_seconds or 0.0,
            ),
            default=None,
        )

    @property
    def best(self) -> Estimate | None:
        """The fastest choice that fits, by the model. It changes the numbers only if all do."""
        return self._fastest(exact_first=True)

    @property
    def recommended(self) -> str | None:
        """The name of `best`."""
        return self.best and self.best.strategy

    @property
    def code(self) -> str | None:
        """The lines that build the recommended optimizer."""
        return self.best and self.best.code

    def shortage(self) -> str:
        """If nothing fits: how near it came, and what could close the gap."""
        if not any(e.fits is False for e in self._rows):
            return "\n".join(f"{e.strategy}: {e.error}" for e in self._rows if e.error)
        return self._nearest()[1]

    def _nearest(self) -> tuple[Estimate, str]:
        room = self._room or self.capacity
        return advice.nothing_fits(self._rows, room, self.host_memory, self._setup)

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        rows = {
            "strategies": tuple(map(_row_dict, self.strategies)),
            "alternatives": tuple(map(_row_dict, self.alternatives)),
        }
        return _public(self) | rows | {"recommended": self.recommended, "code": self.code}

    def __repr__(self) -> str:
        cells = [self._cells(e) for e in self._rows]
        lines = [
            f"{self.devices} x {printable(self.target)}. Figures with ~ are modelled; the compiler "
            "gave the rest.",
            format_table([list(cells[0]), *(list(row.values()) for row in cells)]),
            *(f"{e.strategy}: {printable(e.error)}" for e in self._rows if e.error),
        ]
        if any(e.changes_numbers for e in self._rows):
            lines.append("* changes the numbers.")
        if routes := [f"{e.strategy}: {e.placement}" for e in self._rows if _has_a_route(e)]:
            lines.append("\n    ".join(["How each runs:", *routes]))
        best, fastest = self.best, self._fastest(exact_first=False)
        if best:
            trainer = "" if self._setup.is_step else "\n    # Trainer does this by itself."
            lines += [self._offer("Recommended", best) + trainer, *self._speed(best)]
            lines += [*self._advice(best), *_audited(best)]
        elif not any(e.error for e in self.strategies):
            nearest, text = self._nearest()
            lines += [text, *_audited(nearest)]
        if fastest and fastest is not best:
            lines.append(self._offer("Faster", fastest))
        return "\n\n".join(lines)

    def _offer(self, title: str, e: Estimate) -> str:
        code = textwrap.indent(e.code or "", "    ")
        caveat = ", which changes the numbers" if e.changes_numbers else ""
        return f"{title}: {e.strategy}{caveat}\n{code}"

    def _speed(self, e: Estimate) -> Iterator[str]:
        if e.tokens_per_second and self.tokens:
            share = f" That puts {e.share:.0%} of the card's matmul rate to use." if e.share else ""
            yield (
                f"Modelled: {e.tokens_per_second:,.0f} tokens a second, at {self.tokens:,} a step."
                + share
            )
        if e.hiding_scale:
            size = f"{e.hiding_scale:g} times this one"
            if self.tokens:
                size = f"{e.hiding_scale * self.tokens:,.0f} tokens"
            unplanned = " Plan that size to see if it fits." * (e.hiding_scale > 1)
            yield (
                f"Modelled: a step of {size} hides the host's work, so that offload adds at most "
                f"{timing.HIDDEN:.0%}.{unplanned}"
            )

    def _advice(self, e: Estimate) -> Iterator[str]:
        if e.settings:
            exports = (f"    export {name}={value}" for name, value in e.settings.items())
            yield "\n".join(["Set, before JAX starts:", *exports])
        if e.host_peak and e.host_ram:
            unchecked = (
                ""
                if self.host_memory
                else " Give --host-memory, or host_memory=, to have `fits` cover it."
            )
            yield (
                f"It takes {format_bytes(e.host_ram)} of RAM: {e._need}, and "
                f"{format_bytes(PROCESS_BYTES)} for the process.{unchecked}\nA background save "
                "holds the state twice, in RAM and in a GPU's pinned pool."
            )

    def _cells(self, e: Estimate) -> dict[str, str]:
        """A row of the table, by the columns' headings."""

        def size(name: str) -> str:
            if (nbytes := getattr(e, name)) is None:
                return "-"
            is_modelled = e.sources.get(name) != "compiler"
            return f"~{format_bytes(nbytes)}" if is_modelled else format_bytes(nbytes)

        ram = f"RAM of {format_bytes(self.host_memory)}" if self.host_memory else "RAM"
        cells = {
            "strategy": f"{e.strategy}*" if e.changes_numbers else e.strategy,
            "fits": {True: "yes", False: "no", None: "unknown"}[e.fits],
            "device peak": size("device_peak"),
            f"of {format_bytes(self.capacity)}": _bar((e.device_peak or 0) / self.capacity),
            "host peak": size("host_peak"),
            ram: size("host_ram"),
            "link a step": size("link_bytes"),
            "step": _modelled("{:.3g} s", e.step_seconds),
            "offload adds": _modelled("{:.3g} s", e.added_seconds),
            "busiest": e.busiest or "-",
        }
        if self.tokens:
            cells["tokens/s"] = _modelled("{:,.0f}", e.tokens_per_second)
        return cells


def _bar(share: float) -> str:
    filled = "#" * min(round(_BAR * share), _BAR)
    return f"[{filled.ljust(_BAR, '.')}] {share:.0%}" if share else ""


def _modelled(form: str, figure: float | None) -> str:
    return "-" if figure is None else "~" + form.format(figure)


def _has_a_route(e: Estimate) -> bool:
    """Whether there is more to its placement than its name says."""
    return e.error is None and e.placement != STRATEGIES[e.strategy]


def _audited(e: Estimate) -> Iterator[str]:
    if e.audit is None:
        return
    for finding in e.audit.findings:
        # With no offload, state on the device is what was asked for.
        if e.placement.offloads or finding.kind != "state_on_device":
            yield f"{finding.kind}: {printable(finding.message)}"
    yield str(e.audit.peak)


def _public(record: Any) -> dict[str, Any]:
    return {name: copy.copy(value) for name, value in vars(record).items() if name[0] != "_"}


def _row_dict(e: Estimate) -> dict[str, Any]:
    row = _public(e) | dict.fromkeys(("placement", "route"), dataclasses.asdict(e.placement))
    if e.audit is None:
        return row
    findings = [dataclasses.asdict(finding) for finding in e.audit.findings]
    peak = e.audit.peak and dataclasses.asdict(e.audit.peak)
    return row | {"audit": _public(e.audit) | {"findings": findings, "peak": peak}}
