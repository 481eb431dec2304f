"""How a step goes about its strategy. A run and its plan both pick that here, and so agree."""

import dataclasses
from collections.abc import Callable, Iterator

from offload_opt._training.choices import Choice

_NEAR_MISS = 1 / 8
"""Of the device. An update ahead of the forward pass holds a few more layers, and no more."""


@dataclasses.dataclass(frozen=True)
class Route:
    activations: str = "device"
    update_first: bool = False
    summed: int = 1
    """Micro-batches that each go through the whole model, and meet in `sum_gradients`."""

    def __str__(self) -> str:
        features = {
            "activations on the host": self.activations == "host",
            "update first": self.update_first,
            f"{self.summed} summed micro-batches": self.summed > 1,
        }
        return ", ".join(name for name, is_used in features.items() if is_used)

    def code(self) -> str:
        """Comments that follow the lines which build the optimizer."""
        keyword = ', activations="host"' if self.activations == "host" else ""
        lines = []
        if self.update_first:
            lines.append(
                f"Train with offload_opt.UpdateFirst(gradient, tx, params, state{keyword})."
            )
        elif keyword:
            lines.append(f"Compile with offload_opt.jit(step, donate_argnums=(0, 1){keyword}).")
        if self.summed > 1:
            lines.append(f"Sum the {self.summed} micro-batches with offload_opt.sum_gradients.")
        return "".join(f"\n# {line}" for line in lines)


@dataclasses.dataclass(frozen=True)
class Work:
    """What decides which routes are open."""

    rewrites_steps: bool
    """Whether the backend has activations on the host, and updates ahead of the forward pass."""
    micro_batches: int = 1
    in_pieces: bool = False
    """Whether the loss can take the whole step, which it then cuts up inside each layer."""
    update_waits: bool = False
    """Whether no update can begin until the backward pass has ended."""


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a route fits a machine. Sizes are in bytes."""

    capacity: int
    """Of one device."""
    device_gap: int
    ram_gap: int
    """What is missing of each. 0 or less where there is enough."""
    activations: int | None = None
    """Their part of the device's peak. None if the step was too large to be worth compiling."""

    @property
    def missing(self) -> int:
        return max(self.device_gap, 0) + max(self.ram_gap, 0)

    @property
    def lacks_room_for_activations(self) -> bool:
        """Whether the device is short, by no more than they take."""
        return self.activations is not None and 0 < self.device_gap <= self.activations


def preferred(choice: Choice, work: Work) -> Route:
    """The fastest route, if there is memory for it."""
    if not work.rewrites_steps:
        return Route(summed=work.micro_batches)
    offloads = choice.mode is not None
    summed = 1 if work.in_pieces else work.micro_batches
    on_host = choice.activations or (offloads and work.in_pieces)
    is_first = offloads and work.update_waits and summed == 1
    return Route("host" if on_host else "device", is_first, summed)


def pick(choice: Choice, work: Work, measure: Callable[[Route], Fit]) -> tuple[Route, Fit]:
    """The first route that fits, or else the nearest. Each one measured costs a compile."""
    first = preferred(choice, work)
    fits = {first: measure(first)}
    if fits[first].missing and work.rewrites_steps:
        for route in _fallbacks(choice, work, first, fits[first]):
            fits[route] = measure(route)
            if not fits[route].missing:
                break
    return min(fits.items(), key=lambda pair: pair[1].missing)


def _fallbacks(choice: Choice, work: Work, route: Route, fit: Fit) -> Iterator[Route]:
    """Only those that save the kind of memory that `route` lacks."""
    if fit.activations is None or choice.activations:
        return
    summing = [Route(summed=work.micro_batches)] if route.summed < work.micro_batches else []
    if choice.mode is None:
        yield from summing if fit.device_gap > 0 else ()
    elif fit.device_gap <= 0:
        if route.activations == "host":
            yield dataclasses.replace(route, activations="device")
            yield from summing
    elif fit.ram_gap <= 0:
        if route.activations == "device" and fit.lacks_room_for_activations:
            yield dataclasses.replace(route, activations="host")
        if route.update_first and fit.device_gap <= _NEAR_MISS * fit.capacity:
            yield dataclasses.replace(route, update_first=False)
        # Even with its activations on the host, a big step holds a few layers' on the device.
        yield from summing if fit.lacks_room_for_activations else ()
