"""What `plan` found for one strategy."""

import dataclasses

from offload_opt._tools.audit import Audit
from offload_opt._training.routes import Route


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
    audit: Audit | None = dataclasses.field(default=None, repr=False)
    """Of the compiled step, which is the last micro-batch. None if it was not compiled."""
    route: Route = dataclasses.field(default_factory=Route)
    """Where its activations wait, whether it updates first, and the micro-batches that it sums."""
    tokens_per_second: float | None = None
    """Modelled, over all devices. None unless the plan knows its tokens."""
    hiding_scale: float | None = None
    """Modelled: the least multiple of this step, in powers of two, to which offload adds a tenth
    or less. None if there is none, or no schedule to replay."""
