"""Fills in what a strategy leaves open: activations, the order of work, and weights that stay."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax

from offload_opt._compiler.ir.graph import ancestors
from offload_opt._compiler.tracing import trace
from offload_opt._trainer import extra_args
from offload_opt._trainer.placement import Placement
from offload_opt._trainer.step import traced_by_layer
from offload_opt._trainer.task import AnyMesh, Task

_NEAR_MISS = 1 / 8
"""Of the device. An update ahead of the forward pass holds a few more layers, and no more."""
_FOR_THE_WORK = 1 / 4
"""Of the device: a first guess at what a step needs beside its weights."""
_GUESSES = 3


@dataclasses.dataclass(frozen=True)
class Work:
    """What decides which routes are open."""

    rewrites_steps: bool
    """Whether the backend has activations on the host, and updates ahead of the forward pass."""
    micro_batches: int = 1
    in_pieces: bool = False
    """Whether all of a step's rows can go through one layer before the next, a piece at a time."""
    is_native: bool = False
    """Whether the loss does that by itself."""
    update_waits: bool = False
    """Whether no update can begin until the backward pass has ended."""
    saved_bytes: int = 0
    """The inputs of all layers, for a whole step."""
    sum_bytes: int = 0
    """A float32 sum of the gradients."""

    @classmethod
    def of(cls, task: Task, mesh: AnyMesh, *, rewrites_steps: bool) -> "Work":
        if task.is_step:
            return cls(rewrites_steps)
        params, given = task.traceable(mesh)
        _, traced = traced_by_layer(task, params, given)
        can_be_turned = traced.has_layers and not jax.tree.leaves(traced.results.rest)
        return cls(
            rewrites_steps,
            task.accumulate,
            in_pieces=task.takes_whole_batch or (task.accumulate > 1 and can_be_turned),
            is_native=task.takes_whole_batch,
            # An update that waits for the next step would no longer have this one's loss.
            update_waits=rewrites_steps and not task.extra_args and update_waits(task),
            saved_bytes=task.accumulate * traced.saved_bytes,
            sum_bytes=sum(4 * x.size for x in jax.tree.leaves(params)),
        )


def update_waits(task: Task) -> bool:
    """Whether one weight's update reads the gradient of every other, as under clipping."""
    shapes = extra_args.stand_ins(task.params)
    updates = functools.partial(extra_args.first_updates, task.optimizer, task.extra_args)
    graph = trace.graph_of(jax.make_jaxpr(updates)(shapes, shapes))  # pyright: ignore[reportArgumentType]
    grads = set(graph.inputs[: len(jax.tree.leaves(shapes))])
    largest = max(graph.outputs, key=lambda value: value.size)
    read = {value for node in ancestors(graph.nodes, [largest]) for value in node.inputs}
    return len(grads & read) > 1


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a placement fits a machine. Sizes are in bytes."""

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


Measure = Callable[[Placement], tuple[Placement, Fit]]
"""It also gives back the placement, with the bytes of the weights that really stay."""


def preferred(strategy: Placement, work: Work) -> Placement:
    """The fastest route, if there is memory for it."""
    if not work.rewrites_steps:
        return dataclasses.replace(strategy, summed=work.micro_batches)
    # With nothing on the host, a step has no transfers that going layer by layer would save.
    uses_host = strategy.offloads or strategy.activations == "host"
    in_pieces = work.in_pieces and (uses_host or work.is_native)
    summed = 1 if in_pieces else work.micro_batches
    return dataclasses.replace(
        strategy,
        activations="host" if strategy.offloads and in_pieces else strategy.activations,
        update_first=strategy.offloads and work.update_waits and summed == 1,
        summed=summed,
    )


def pick(strategy: Placement, work: Work, measure: Measure) -> tuple[Placement, Fit]:
    """The first route that fits, or else the nearest. Each one measured costs a compile."""
    tried = [measure(preferred(strategy, work))]

    def nearest() -> tuple[Placement, Fit]:
        return min(tried, key=lambda pair: pair[1].missing)

    if not work.rewrites_steps:
        return nearest()
    if strategy.weights == "host" and tried[0][1].ram_gap > 0:
        tried += _with_weights_that_stay(*tried[0], measure)
    if nearest()[1].missing and strategy.activations == "device":
        for placement in _fallbacks(*nearest(), work):
            tried.append(measure(placement))
            if not tried[-1][1].missing:
                break
    return nearest()


def _with_weights_that_stay(
    placement: Placement, fit: Fit, measure: Measure
) -> Iterator[tuple[Placement, Fit]]:
    """RAM is short, so the device's spare memory takes some of the weights."""
    for _ in range(_GUESSES):
        spare = -fit.device_gap
        if fit.activations is None:  # It was not compiled, so only its arguments were counted.
            spare -= int(_FOR_THE_WORK * fit.capacity)
        budget = placement.weights_on_device + spare
        if budget <= 0 or not fit.missing or (fit.device_gap > 0 and fit.ram_gap > 0):
            return
        before = placement
        placement, fit = measure(dataclasses.replace(placement, weights_on_device=budget))
        if placement == before:
            return
        yield placement, fit


def _fallbacks(placement: Placement, fit: Fit, work: Work) -> Iterator[Placement]:
    """Only those that save the kind of memory that `placement` lacks."""
    if fit.activations is None:
        return
    summing = []
    if placement.summed < work.micro_batches:
        changes = {"activations": "device", "update_first": False, "summed": work.micro_batches}
        summing.append(dataclasses.replace(placement, **changes))
    if not placement.offloads:
        yield from summing if fit.device_gap > 0 else ()
    elif fit.device_gap <= 0:
        if placement.activations == "host":
            gap = fit.ram_gap + work.sum_bytes
            yield from _in_a_few_big_parts(placement, work, work.saved_bytes, gap)
            yield dataclasses.replace(placement, activations="device")
            yield from summing
    elif fit.ram_gap <= 0:
        if placement.activations == "device" and fit.lacks_room_for_activations:
            yield dataclasses.replace(placement, activations="host")
        if placement.update_first and fit.device_gap <= _NEAR_MISS * fit.capacity:
            yield dataclasses.replace(placement, update_first=False)
        # Even with its activations on the host, a big step holds a few layers' on the device.
        if fit.lacks_room_for_activations:
            yield from _in_a_few_big_parts(placement, work, fit.activations, fit.device_gap)
            yield from summing


def _in_a_few_big_parts(
    placement: Placement, work: Work, activations: int, gap: int
) -> Iterator[Placement]:
    """The fewest parts that take `gap` bytes off `activations`. Each fetches the weights again."""
    for parts in range(2, work.micro_batches):
        if work.micro_batches % parts == 0 and activations - activations // parts >= gap:
            yield dataclasses.replace(placement, update_first=False, summed=parts)
            return
