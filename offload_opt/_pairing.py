"""Matches donated arguments with the results that should take over their memory."""

import collections
from collections.abc import Hashable, Sequence

from offload_opt._flat import Path

Leaf = tuple[Hashable, Path]
"""What must be equal for two arrays to share a buffer, and the array's path."""


def pair(donated: Sequence[Leaf], results: Sequence[Leaf]) -> dict[int, int]:
    """Positions in `donated` and their partners' in `results`, by longest shared path ending."""
    pairs: dict[int, int] = {}
    free = dict.fromkeys(range(len(results)))
    for length in range(max((len(path) for _, path in donated), default=0), -1, -1):
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for index in free:
            kind, path = results[index]
            if len(path) >= length:
                waiting[kind, path[len(path) - length :]].append(index)
        for index, (kind, path) in enumerate(donated):
            partners = waiting.get((kind, path[len(path) - length :]))
            if partners and index not in pairs and len(path) >= length:
                pairs[index] = partners.popleft()
                del free[pairs[index]]
    return dict(sorted(pairs.items()))
