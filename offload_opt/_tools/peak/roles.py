"""Tells weights, gradients and activations apart, by the flow of data and by their sizes.

Sizes alone cannot: 4,096 tokens of a model 4,096 wide are shaped like one of its matrices. But the
backward pass multiplies by activations and by their cotangents, and never by a weight's gradient.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from offload_opt._compat import Shape
from offload_opt._hlo.device.storage import Buffer
from offload_opt._hlo.view import reached
from offload_opt._tools.peak.buffers import Buffers, Work

WEIGHTS, GRADIENTS, ACTIVATIONS = "weights", "gradients", "activations"
STATE, INPUTS, REST = "optimizer state", "other arguments", "rest"
PARTS = (WEIGHTS, GRADIENTS, ACTIVATIONS, STATE, INPUTS, REST)


@dataclasses.dataclass(frozen=True)
class Argument:
    """One array that the step is given, or returns."""

    name: str
    part: str
    """`WEIGHTS`, `STATE` or `INPUTS`."""
    shape: Shape
    shard: Shape
    shard_bytes: int
    on_host: bool
    is_donated: bool = False


class Roles:
    def __init__(self, buffers: Buffers, arguments: Sequence[Argument]) -> None:
        self._buffers = buffers
        self.arguments = _matched(buffers, arguments)
        self._weight_sizes = {n for x in arguments if x.part != INPUTS for n in _sizes(x)}

        # An argument stays what it is when it is updated in place, so no flow passes through one.
        readers, sources = collections.defaultdict(set), collections.defaultdict(set)
        for work in buffers.work:
            for written in work.writes.difference(buffers.arguments):
                sources[written] |= work.reads
                for read in work.reads:
                    readers[read].add(written)

        def made_from(part: str) -> set[Buffer]:
            given = [x for x in buffers.arguments if self._given_as(x) == part]
            return reached(given, readers.__getitem__)

        backward = list(filter(_is_backward, buffers.work))
        self._made_backward = {x for work in backward for x in work.writes}
        temporaries = self._made_backward.difference(buffers.arguments)
        self._after_backward = reached(temporaries, readers.__getitem__)
        # A matmul that adds to a gradient in place reads it too, but not as a factor.
        matmuls = (work for work in backward if work.instruction.is_matmul)
        factors = (x for work in matmuls for x in work.reads - work.writes)
        self._needed_backward = reached(factors, sources.__getitem__)
        self._from_state, self._from_inputs = made_from(STATE), made_from(INPUTS)
        self._from_weights = made_from(WEIGHTS)
        self._read = {x for work in buffers.work for x in work.reads}

    def part(self, buffer: Buffer) -> str:
        if buffer in self._buffers.arguments:
            return self._given_as(buffer)
        if self._is_workspace(buffer):
            return REST
        is_for_update = buffer not in self._needed_backward
        is_weight_sized = self._buffers.shapes[buffer].size in self._weight_sizes
        if is_for_update and is_weight_sized and buffer in self._made_backward:
            return GRADIENTS
        if is_for_update and buffer in self._from_state:
            return STATE
        if buffer in self._from_weights and buffer not in self._from_inputs:
            return WEIGHTS  # Fetched, gathered, cast or transposed.
        if is_for_update and is_weight_sized and buffer in self._after_backward:
            return GRADIENTS  # Scaled, summed, or back from the host.
        is_differentiated = any("jvp(" in x.scope for x in self._buffers.writers[buffer])
        if is_weight_sized and buffer in self._from_state and not is_differentiated:
            return STATE  # An update ahead of the forward pass.
        return ACTIVATIONS if is_differentiated or not is_for_update else REST

    def _given_as(self, buffer: Buffer) -> str:
        return self.arguments[buffer].part if buffer in self.arguments else INPUTS

    def _is_workspace(self, buffer: Buffer) -> bool:
        """A library call returns its scratch space as an array of bytes that nothing reads."""
        array = self._buffers.shapes[buffer]
        return buffer not in self._read and array.dims == (array.nbytes,)


def _is_backward(work: Work) -> bool:
    return "transpose(jvp" in work.scope


def _matched(buffers: Buffers, arguments: Sequence[Argument]) -> dict[Buffer, Argument]:
    """By type and then in order, since `jit` drops unused arguments and ours regroups the rest."""
    waiting = collections.defaultdict(collections.deque)
    for argument in arguments:
        waiting[argument.shard, argument.shard_bytes, argument.on_host].append(argument)
    found = {}
    for buffer in buffers.arguments:
        array = buffers.shapes[buffer]
        kind = array.dims, array.nbytes, array.on_host
        if waiting[kind]:
            found[buffer] = waiting[kind].popleft()
    return found


def _sizes(weight: Argument) -> Iterator[int]:
    """Elements of it and of one layer of it, sharded or gathered. XLA reshapes them freely."""
    for shape in (weight.shape, weight.shard):
        size = math.prod(shape)
        yield size
        yield from (size // length for length in shape if length)
