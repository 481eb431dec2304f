"""Ties groups to the computation of their inputs, which goes on around them."""

import dataclasses
import itertools
from collections.abc import Mapping

from offload_opt._compiler.ir.graph import Value
from offload_opt._compiler.ir.schedule import Control, Group, Send, Work
from offload_opt._compiler.ir.update import Update


def pace(groups: list[Group], ready: Mapping[Value, float], large: int) -> list[Group]:
    """Sets each group's `next_inputs` and `small_inputs`."""
    pending = {value: time for value, time in ready.items() if time > 0}
    small = sorted((v for v in pending if v.size < large), key=pending.__getitem__, reverse=True)
    last_inputs: dict[int, Value] = {}
    for index, group in enumerate(groups):
        inputs = [
            v for work in group.work for v in _inputs(work) if v in pending and v.size >= large
        ]
        if group.results and inputs:
            last_inputs[index] = max(inputs, key=pending.__getitem__)

    paced = list(groups)
    followers = [*last_inputs.values(), None][1:]
    for (index, last), following in zip(last_inputs.items(), followers, strict=True):
        small_inputs = []
        while small and pending[small[-1]] <= pending[last]:
            small_inputs.append(small.pop())
        next_inputs = (following,) if following and pending[following] > pending[last] else ()
        paced[index] = dataclasses.replace(
            groups[index], next_inputs=next_inputs, small_inputs=tuple(small_inputs)
        )
    return paced


def pair_calls(groups: list[Group], update: Update) -> list[Group]:
    """Lets a host call start beside earlier ones, so that the link and the CPU both work."""
    awaited = {value for value, time in update.ready.items() if time > 0}
    limits, shares, widened = update.strategy.limits, list[float](), []
    most, busy_limit = (
        (limits.most_calls, limits.step_share) if update.in_step else (2, limits.pair_share)
    )
    for group in groups:
        inputs = {value for work in group.work for value in _inputs(work)}
        # The first call must have freed its input before the device can hold two results.
        is_idle = awaited.isdisjoint(inputs) and len(shares) > 1
        awaited -= inputs
        if group.hosted:
            shares.append(group.share)
            limit = limits.idle_pair_share if is_idle else busy_limit
            held = itertools.accumulate(reversed(shares[-most:]))
            in_flight = sum(share <= limit for share in held)
            group = dataclasses.replace(group, in_flight=max(in_flight, group.in_flight))
        widened.append(group)
    return widened


def _inputs(work: Work) -> list[Value]:
    if isinstance(work, Send):
        return []
    return work.node.inputs if isinstance(work, Control) else work.inputs


def within_turn(groups: list[Group]) -> list[Group]:
    """For one turn of a loop: everything is in flight at once, unless all of it is streamed.

    Nothing overlaps the first transfer of a turn or the last, so small groups take both ends.
    Groups that need each other keep their order.
    """
    moving = [group for group in groups if group.results]
    made = {value for group in moving for value in group.results}
    if not any(
        value in made
        for group in groups
        for work in group.work
        for value in _inputs(work)
        if value not in group.results
    ):
        rising = sorted(moving, key=lambda group: group.share)
        peaked = sorted(rising[::2] + rising[1::2][::-1], key=lambda group: group.hosted)
        groups = [group for group in groups if not group.results] + peaked
    in_flight = len(groups) + 1 if any(group.hosted for group in groups) else 2
    return [dataclasses.replace(group, in_flight=in_flight) for group in groups]
