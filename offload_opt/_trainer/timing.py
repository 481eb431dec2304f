"""What the model of time says beyond the replay of one compiled program."""

import dataclasses

import jax

from offload_opt._flat import PyTree
from offload_opt._hlo import view
from offload_opt._state import capacity, known
from offload_opt._tools import timeline
from offload_opt._tools.traffic import Traffic
from offload_opt._trainer.estimate import Estimate

HIDDEN = 0.1
"""The most that offload may add to the device's own time."""
_LEAST, _MOST = 1 / 8, 256


def in_turn(
    speeds: timeline.Speeds, moved: Traffic, *, flops: float, device_bytes: float, devices: int
) -> timeline.Timeline:
    """A plain sum that counts on no overlap, where there is no GPU schedule to replay.

    `device_bytes` is for one device, and the rest for all of them.
    """
    busy = {
        timeline.DEVICE: flops / devices / speeds.flops + device_bytes / speeds.device_bytes,
        timeline.OUT: moved.to_host / devices / speeds.link_bytes,
        timeline.HOST: moved.host_memory / devices / speeds.host_bytes,
        timeline.BACK: moved.to_device / devices / speeds.link_bytes,
    }
    return timeline.Timeline(sum(busy.values()), busy, [])


def with_earlier_calls(last: Estimate, params: PyTree, speeds: timeline.Speeds) -> Estimate:
    """Adds the summed calls before the last. In each, the device, the link and the host overlap."""
    count = last.placement.summed - 1
    if not count or last.step_seconds is None or last.added_seconds is None:
        return last
    sent = summed = fetched = 0
    for weight in jax.tree.leaves(params) if last.placement.offloads else []:
        nbytes = capacity.shard_bytes(weight)
        sent += nbytes  # Its gradient.
        summed += 8 * nbytes // weight.dtype.itemsize  # Its float32 sum is read and written.
        if known.is_on_host(weight):
            fetched += 2 * nbytes  # For the forward pass, and for the backward pass.
    computing = last.step_seconds - last.added_seconds
    each = max(
        computing,
        max(sent, fetched) / speeds.link_bytes,
        (sent + summed) / speeds.host_bytes,
        (2 * sent + summed + fetched) / speeds.ram_bytes,
    )
    return dataclasses.replace(
        last,
        step_seconds=last.step_seconds + count * each,
        added_seconds=last.added_seconds + count * (each - computing),
        link_bytes=(last.link_bytes or 0) + count * (sent + fetched),
        sources=last.sources | {"link_bytes": "modelled"},
    )


def is_hidden(seconds: float, added_seconds: float) -> bool:
    return added_seconds <= HIDDEN * (seconds - added_seconds)


def smallest_scale(
    module: view.Module, speeds: timeline.Speeds, replayed: timeline.Timeline
) -> float | None:
    """The least power of two by which to multiply the step's tokens. None if none is enough.

    More tokens give the device more work, and leave the update as it is. So the same schedule on a
    slower device stands for a bigger step. `replayed` is the step as it is.
    """

    def hides(scale: float) -> bool:
        found = timeline.replay(module, speeds.with_slower_device(scale))
        return is_hidden(found.seconds, found.added_seconds)

    scale = 1.0
    if is_hidden(replayed.seconds, replayed.added_seconds):
        while scale > _LEAST and hides(scale / 2):
            scale /= 2
        return scale
    while scale < _MOST:
        scale *= 2
        if hides(scale):
            return scale
    return None
