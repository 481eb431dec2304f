"""Ties groups to the computation of their inputs, which goes on around them.

A backward pass gives the gradient `a`, then a small `bias`, then `b`:

    group 0: update a        group 0: update a      its results wait for b
    group 1: update b   ->   group 1: update b      bias must exist by now
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from offload_opt._compat import Shape
from offload_opt._compiler.ir import Update, Value
from offload_opt._compiler.ir.schedule import Control, Group
from offload_opt._compiler.ir.update import Turn


def pace(groups: list[Group], ready: Mapping[Value, float], large: int) -> list[Group]:
    """Sets each group's `next_inputs` and `small_inputs`."""
    pending = {value: time for value, time in ready.items() if time > 0}
    # For each group that moves something, the large input that comes last.
    last_inputs: dict[int, Value] = {}
    for index, group in enumerate(groups):
        inputs = [value for value in _inputs(group) if value in pending and value.size >= large]
        if group.results and inputs:
            last_inputs[index] = max(inputs, key=pending.__getitem__)

    # A stack, with the earliest on top. Each goes to the first group that waits at least as long.
    small = sorted((v for v in pending if v.size < large), key=pending.__getitem__, reverse=True)
    paced = list(groups)
    followers = list(last_inputs.values())[1:]
    for (index, last), following in itertools.zip_longest(last_inputs.items(), followers):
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
    limits = update.strategy.limits
    most_calls = limits.most_calls if update.in_step else 2
    busy_limit = limits.step_share if update.in_step else limits.pair_share
    shares, paired = [], []
    for group in groups:
        inputs = set(_inputs(group))
        # The first call must have freed its input before the device can hold two results.
        is_idle = awaited.isdisjoint(inputs) and len(shares) > 1
        awaited -= inputs
        if group.hosted:
            shares.append(group.share)
            limit = limits.idle_pair_share if is_idle else busy_limit
            # What this call holds alone, with the one before, with the two before, and so on.
            held = itertools.accumulate(reversed(shares[-most_calls:]))
            in_flight = sum(share <= limit for share in held)
            group = dataclasses.replace(group, in_flight=max(in_flight, group.in_flight))
        paired.append(group)
    return paired


def within_turn(groups: list[Group], turn: Turn) -> list[Group]:
    """For one turn of a loop: all is in flight at once, unless it is streamed and room is short.

    Nothing overlaps the first transfer of a turn or the last, so small groups take both ends.
    Groups that need each other keep their order.
    """
    made = {value for group in groups for value in group.results}
    if all(made.isdisjoint(set(_inputs(group)) - set(group.results)) for group in groups):
        rising = sorted((group for group in groups if group.results), key=lambda x: x.share)
        peaked = rising[::2] + rising[1::2][::-1]  # 1 2 3 4 5 becomes 1 3 5 4 2.
        peaked.sort(key=lambda group: group.hosted)
        if turn.has_room and not any(group.hosted for group in groups):
            peaked = _largest_first(peaked)
        groups = [group for group in groups if not group.results] + peaked
    is_all_at_once = turn.has_room or any(group.hosted for group in groups)
    in_flight = len(groups) + 1 if is_all_at_once else 2
    return [dataclasses.replace(group, in_flight=in_flight) for group in groups]


def _largest_first(groups: list[Group]) -> list[Group]:
    """If all fetches start at once, this lets the sends keep up with them, and end soonest.

    Groups of one shape count as one, since XLA fuses their kernels.
    """
    by_shape = collections.defaultdict[Shape, list[Group]](list)
    for group in groups:
        by_shape[max(group.results, key=lambda value: value.size).shape].append(group)
    falling = sorted(by_shape.values(), key=lambda alike: -sum(group.share for group in alike))
    return list(itertools.chain.from_iterable(falling))


def _inputs(group: Group) -> Iterator[Value]:
    for work in group.work:
        yield from work.node.inputs if isinstance(work, Control) else work.inputs
