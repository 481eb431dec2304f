"""The type of an instruction's result: an array with its layout, or a tuple of such types."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Iterable

from jaxlib import xla_client

from offload_opt._hlo import proto

Index = tuple[int, ...]
"""Where an array is, in tuples within tuples."""

_TUPLE, _HOST_SPACE = 13, 5


@dataclasses.dataclass(frozen=True)
class Shape:
    """It never changes, so instructions can share one."""

    message: proto.Message

    @classmethod
    def tuple_of(cls, parts: Iterable[Shape]) -> Shape:
        messages = [part.message for part in parts]
        return cls(proto.new("Shape", element_type=_TUPLE, tuple_shapes=messages))

    @property
    def is_tuple(self) -> bool:
        return self.message.element_type == _TUPLE

    @functools.cached_property
    def parts(self) -> list[Shape]:
        return list(map(Shape, self.message.tuple_shapes))

    @functools.cached_property
    def arrays(self) -> dict[Index, Shape]:
        if not self.is_tuple:
            return {(): self}
        found = {}
        for position, part in enumerate(self.parts):
            found |= {(position, *index): array for index, array in part.arrays.items()}
        return found

    def at(self, index: Index) -> Shape:
        return self.parts[index[0]].at(index[1:]) if index else self

    def with_part(self, position: int, part: Shape) -> Shape:
        return Shape.tuple_of([*self.parts[:position], part, *self.parts[position + 1 :]])

    def without_memory_space(self) -> Shape:
        message = copy.deepcopy(self.message)
        message.layout.memory_space = 0
        return Shape(message)

    @functools.cached_property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.message.dimensions)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bits(self) -> int:
        """Those of its element's type."""
        return _bits(self.message.element_type)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.bits // 8

    @property
    def stored_bits(self) -> int:
        """Those of one element. A narrow type takes a whole byte unless the layout packs it."""
        return self.message.layout.element_size_in_bits or max(self.bits, 8)

    @property
    def memory_space(self) -> int:
        """0 is the device's main memory. The others are the host's, and a TPU's caches."""
        return self.message.layout.memory_space

    @property
    def on_host(self) -> bool:
        return self.memory_space == _HOST_SPACE

    @property
    def device_bytes(self) -> int:
        return 0 if self.on_host else self.nbytes

    @property
    def is_row_major(self) -> bool:
        return self.message.layout.minor_to_major == list(reversed(range(len(self.dims))))

    @property
    def is_transposed(self) -> bool:
        """Whether its elements are out of row-major order. An axis of length 1 moves none."""
        axes = [axis for axis in self.message.layout.minor_to_major if self.dims[axis] > 1]
        return axes != sorted(axes, reverse=True)

    @property
    def tiles(self) -> list[tuple[int, ...]]:
        return [tuple(tile.dimensions) for tile in self.message.layout.tiles]

    def __hash__(self) -> int:
        return hash(self.dims)

    def __str__(self) -> str:
        """As XLA prints an array's, without the layout."""
        element = xla_client.PrimitiveType(self.message.element_type).name.lower()
        return f"{element}[{','.join(map(str, self.dims))}]"


@functools.cache
def _bits(element_type: int) -> int:
    width = re.search(r"\d+", xla_client.PrimitiveType(element_type).name)
    return int(width[0]) if width else 8
