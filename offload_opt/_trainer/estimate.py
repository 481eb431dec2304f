"""What a search found for one strategy."""

import dataclasses

from offload_opt._hardware.need import Need
from offload_opt._tools.audit import Audit
from offload_opt._trainer.placement import Placement
from offload_opt._units import format_bytes


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One strategy on one target. A figure is None where the compiler gave none.

    Example:
      >>> params, batch = jnp.ones((512, 512)), jnp.ones((8, 512))
      >>> loss, adam = lambda params, batch: (batch @ params).sum(), optax.adam(1e-3)
      >>> row = offload_opt.plan(loss, params, adam, batch, target="H100", strategy="stream").best
      >>> row.fits, row.placement.state, row.sources["device_peak"]
      (True, 'stream', 'compiler')
    """

    strategy: str
    """`"resident"` (no offload), `"stream"`, `"host"`, or another in docs/api.md."""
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
    _need: Need | None = dataclasses.field(default=None, repr=False)
    audit: Audit | None = dataclasses.field(default=None, repr=False)
    """Of the compiled step, which is the last micro-batch. None if it was not compiled."""
    placement: Placement = dataclasses.field(default_factory=Placement)
    """The strategy, with all that its name leaves open filled in."""
    tokens_per_second: float | None = None
    """Modelled, over all devices. None unless the plan knows its tokens."""
    share: float | None = None
    """Modelled: the time that the model's own arithmetic needs at the card's bfloat16 matmul rate,
    over the step's. None unless the plan knows `flops_a_token`."""
    hiding_scale: float | None = None
    """Modelled: the least multiple of this step, in powers of two, to which offload adds a tenth
    or less. None if there is none, or no schedule to replay."""

    @property
    def route(self) -> Placement:
        """How the strategy runs: see the `activations`, `update_first` and `summed` of this."""
        return self.placement

    def summary(self) -> str:
        answer = self.error or ("fits" if self.fits else "does not fit")
        if not (self.device_peak and self.host_ram):
            return answer
        least = "at least " * (self.sources["device_peak"] == "modelled")
        device, ram = format_bytes(self.device_peak), format_bytes(self.host_ram)
        return f"{answer}, with {least}{device} of the device and {ram} of RAM"
