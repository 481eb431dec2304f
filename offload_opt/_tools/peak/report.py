"""The parts of a step's peak and its largest buffers, and how they print."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Sequence

from offload_opt._hlo import view
from offload_opt._hlo.device.storage import Buffer
from offload_opt._tools.peak.buffers import Buffers
from offload_opt._tools.peak.roles import PARTS, REST, WEIGHTS, Argument, Roles
from offload_opt._units import format_bytes, format_table

_LISTED = 8
_STACK_SHARE = 1 / 16
"""Of all weights. A smaller one may be the experts of one layer, which has a loop of its own."""


@dataclasses.dataclass(frozen=True)
class LiveBuffer:
    nbytes: int
    part: str
    type: str
    """Such as `bf16[32,4096,4096]`, on one device."""
    source: str
    """The user's line that makes it, or an argument's path. Failing those, JAX's name for it."""


@dataclasses.dataclass(frozen=True)
class Peak:
    """What one device holds when it is fullest."""

    nbytes: int
    """The compiler's figure."""
    parts: dict[str, int]
    """They add up to `nbytes`."""
    largest: tuple[LiveBuffer, ...]
    whole_stacks: tuple[LiveBuffer, ...] = ()
    """Copies of all the layers of a host array, at any moment of the step."""

    def __str__(self) -> str:
        parts = [
            (part, format_bytes(size), f"{size / self.nbytes:.0%}")
            for part, size in self.parts.items()
            if size
        ]
        largest = [(format_bytes(x.nbytes), x.part, x.type, x.source) for x in self.largest]
        lines = [f"At its peak the device holds {format_bytes(self.nbytes)}:", _indented(parts)]
        return "\n".join([*lines, "The largest buffers:", _indented(largest)] if largest else lines)


def _indented(rows: Sequence[Sequence[str]]) -> str:
    return textwrap.indent(format_table(rows), "    ")


def of(module: view.Module, nbytes: int, arguments: Sequence[Argument]) -> Peak:
    """Divides up `nbytes`, which is the peak that the compiler gave for `module`."""
    buffers = Buffers(module)
    roles, fullest = Roles(buffers, arguments), buffers.fullest(nbytes)
    live = [x for x in buffers.shapes if x in fullest]  # In the program's order, to break ties.
    parts: dict[str, int] = dict.fromkeys(PARTS, 0)
    for buffer in live:
        parts[roles.part(buffer)] += buffers.device_bytes(buffer)
    parts[REST] += nbytes - sum(parts.values())  # Padding, and gaps between buffers.

    def described(buffer: Buffer) -> LiveBuffer:
        source = _source(buffers, roles, buffer)
        kind = str(buffers.shapes[buffer])
        return LiveBuffer(buffers.device_bytes(buffer), roles.part(buffer), kind, source)

    largest = sorted(live, key=buffers.device_bytes, reverse=True)[:_LISTED]
    stacks = _whole_stacks(module, buffers, roles)
    return Peak(nbytes, parts, tuple(map(described, largest)), tuple(map(described, stacks)))


def _whole_stacks(module: view.Module, buffers: Buffers, roles: Roles) -> Iterator[Buffer]:
    """A stack is a weight that a loop carries. Streaming whole state is the optimizer's choice."""
    weights = [x for x in roles.arguments.values() if x.part == WEIGHTS]
    least = _STACK_SHARE * sum(x.shard_bytes for x in weights)
    loops = (i for i in module.code(on_host=False) if i.op == "while")
    carried = {array.dims for loop in loops for array in loop.results if len(array.dims) > 2}
    sizes = {math.prod(x.shard) for x in weights if x.shard in carried and x.shard_bytes >= least}
    others = {buffer for buffer, x in roles.arguments.items() if x.part != WEIGHTS}
    for work in buffers.work:
        read = (buffers.shapes[x] for x in work.reads - others)
        stored = sizes.intersection(array.size for array in read if array.on_host)
        if stored and not work.instruction.is_host_call:
            on_device = filter(buffers.device_bytes, work.writes)
            yield from (x for x in on_device if buffers.shapes[x].size in stored)


def _source(buffers: Buffers, roles: Roles, buffer: Buffer) -> str:
    def origin(this: Buffer) -> str | None:
        if this in roles.arguments:
            return roles.arguments[this].name
        lines = filter(None, (i.line for i in _makers(buffers, this)))
        return next((f"{file}:{number}" for file, number in lines), None)

    if found := origin(buffer):
        return found
    # Our fetches and XLA's copies have no line of the user's, but what they copy has.
    copied = {x for work in buffers.writers[buffer] for x in work.reads} - {buffer}
    if found := min(filter(None, map(origin, copied)), default=None):
        return f"from {found}"
    makers = _makers(buffers, buffer)
    return next((x.scope for x in makers if x.scope), makers[0].name)


def _makers(buffers: Buffers, buffer: Buffer) -> list[view.Instruction]:
    if buffer in buffers.arguments:
        return [buffers.arguments[buffer]]
    # The zeros that a loop starts from say less than the work that fills them.
    writers = (x.instruction for x in sorted(buffers.writers[buffer], key=lambda x: not x.reads))
    return [i for writer in writers for i in (writer, *writer.inside())]
