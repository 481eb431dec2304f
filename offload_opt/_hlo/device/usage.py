"""Estimates the device memory that a computation needs, in any order of its instructions."""

from collections.abc import Sequence

from offload_opt._hlo import editing
from offload_opt._hlo.device.storage import Buffer, Storage
from offload_opt._hlo.proto import Message


class Usage:
    """The temporary buffers that each instruction of a computation makes and reads."""

    def __init__(self, storage: Storage, computation: Message, order: Sequence[int]) -> None:
        self.instructions = {i.id: i for i in computation.instructions}
        self.makes: dict[int, set[Buffer]] = {this: set() for this in order}
        self.reads: dict[int, set[Buffer]] = {this: set() for this in order}
        ends = [computation.root_id, *(i.id for i in editing.parameters(computation))]
        callers_own, temporary = storage.buffers(ends), set[Buffer]()
        accesses = storage.accesses(computation)
        for this in filter(accesses.__contains__, order):
            access = accesses[this]
            self.reads[this] = temporary & access.reads
            self.makes[this] = set(access.writes - callers_own - temporary)
            temporary |= self.makes[this]
            if access.end != this:  # A transfer holds both sides until it ends.
                self.reads[access.end] = self.reads[this] | self.makes[this]

    def peak(self, order: Sequence[int]) -> int:
        last_use = {buffer: x for x in order for buffer in self.makes[x] | self.reads[x]}
        live = peak = 0
        for this in order:
            live += sum(buffer.device_bytes for buffer in self.makes[this])
            peak = max(peak, live)
            used = self.makes[this] | self.reads[this]
            live -= sum(buffer.device_bytes for buffer in used if last_use[buffer] == this)
        return peak
