"""Reads a compiled program: its host code, its link traffic and its schedule.

jaxlib's `HloModule` shows neither callees nor memory spaces, so this reads its proto.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import jax
from jaxlib import xla_client

from offload_opt._compat import Shape
from offload_opt._hlo import proto
from offload_opt._hlo.device.storage import BOOKKEEPING
from offload_opt._hlo.proto import Message

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-")
_COPIES = ("copy", "copy-start")


@dataclasses.dataclass(frozen=True)
class Array:
    dims: Shape
    nbytes: int
    on_host: bool
    row_major: bool
    linear: bool
    """Untiled, or in tiles as wide as the array."""


def _arrays(shape: Message) -> list[Array]:
    if shape.element_type == proto.TUPLE:
        return [array for part in shape.tuple_shapes for array in _arrays(part)]
    dims, tiles = tuple(shape.dimensions), shape.layout.tiles
    axes = [axis for axis in shape.layout.minor_to_major if dims[axis] > 1]
    width = tuple(tiles[0].dimensions[1:]) if tiles else ()
    linear = not width or (dims[-1:] == width and len(tiles) == 1)
    nbytes = proto.nbytes(shape)
    return [
        Array(dims, nbytes, proto.is_on_host(shape, ()), axes == sorted(axes, reverse=True), linear)
    ]


@dataclasses.dataclass(eq=False, repr=False)
class Instruction:
    message: Message
    operands: list[Instruction] = dataclasses.field(default_factory=list)
    callees: list[Computation] = dataclasses.field(default_factory=list)
    """A loop's are its body and then its condition."""
    done: Instruction | None = None
    """For the start of asynchronous work, its end."""

    @property
    def name(self) -> str:
        return self.message.name

    @property
    def op(self) -> str:
        return self.message.opcode

    @property
    def target(self) -> str:
        return self.message.custom_call_target

    @functools.cached_property
    def results(self) -> list[Array]:
        return _arrays(self.message.shape)

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.message.backend_config or "{}")

    @property
    def ports(self) -> list[Array]:
        """What it reads and makes."""
        return [x for i in (*self.operands, self.done or self) for x in i.results]

    def inside(self) -> Iterator[Instruction]:
        for callee in self.callees:
            for inner in callee.instructions:
                yield inner
                yield from inner.inside()

    @property
    def is_host_call(self) -> bool:
        return self.op == "async-start" and self.callees[0].on_host

    @property
    def is_attention(self) -> bool:
        """Whether it is cuDNN's fused attention, forward or backward."""
        return self.target.startswith("__cudnn$fmha")

    @property
    def is_matmul(self) -> bool:
        is_library = self.is_attention or self.target.startswith("__cublas")
        if is_library or self.op in ("dot", "convolution"):
            return True
        return self.op == "fusion" and any(inner.is_matmul for inner in self.inside())

    @property
    def link_bytes(self) -> int:
        """For anything but control flow: what crosses between the memories, without scalars."""
        if self.op in BOOKKEEPING or self.op.endswith("-done"):
            return 0
        crosses = self.is_host_call or any(x.on_host for x in self.ports)
        return sum(x.nbytes for x in self.ports if x.dims and not x.on_host) if crosses else 0

    @property
    def crosses_in_kernel(self) -> bool:
        """On a GPU: whether its `link_bytes` are moved by the device's cores, and not by DMA.

        DMA copies a whole array, or a slice whose offset XLA has noted for each turn of a loop.
        """
        if not self.link_bytes or self.is_host_call:
            return False
        work = [i for i in (self, *self.inside()) if not i.callees and i.op not in BOOKKEEPING]
        return not all(i.op in _COPIES or "dynamic_slice_config" in i.config for i in work)

    @property
    def turns(self) -> int:
        """A loop's trip count, or 1 where it is not a constant."""
        if known := self.config.get("known_trip_count"):
            return int(known.get("n", 0))
        scalars = (
            i.message.literal
            for i in self.callees[1].instructions
            if not i.message.shape.dimensions
        )
        limits = [limit for literal in scalars for limit in literal.s32s]
        return limits[0] if len(limits) == 1 else 1

    @property
    def is_rare(self) -> bool:
        """A TPU's conditional loses its own name, so this reads those of the work inside."""
        work = (i for x in self.callees for i in x.instructions if i.op not in BOOKKEEPING)
        scopes = (i.message.metadata.op_name.split("/") for i in work)
        named = [path for path in scopes if any(part.startswith("branch_") for part in path)]
        return bool(named) and all(proto.RARE_SCOPE in path for path in named)

    def usual_branch(self) -> Computation:
        """Of a conditional: the one that moves most, unless that is rare."""
        return (min if self.is_rare else max)(self.callees, key=lambda branch: branch.link_bytes)


@dataclasses.dataclass(eq=False, repr=False)
class Computation:
    message: Message
    on_host: bool
    instructions: list[Instruction]
    """In the order that they run."""
    root: Instruction

    @functools.cached_property
    def link_bytes(self) -> int:
        """Both ways, for one run."""
        total = 0
        for i in self.instructions:
            if i.op == "conditional":
                total += i.usual_branch().link_bytes
            elif i.op in ("while", "call"):
                total += i.callees[0].link_bytes * (i.turns if i.op == "while" else 1)
            else:
                total += i.link_bytes
        return total


@dataclasses.dataclass(frozen=True)
class HostCall:
    link_bytes: int
    beside_matmul: bool
    beside_call: bool
    """Another host call starts or ends while this one runs."""
    retiled_bytes: int
    """Of host arrays whose tiles are not in linear order, which the host must rearrange."""


def peak_bytes(executable: Any, *, on_host: bool = False) -> int:
    """What the compiler set aside for one of jaxlib's executables, for each device."""
    memory, prefix = executable.get_compiled_memory_stats(), "host_" * on_host
    parts = ("argument", "temp", "output", "alias")
    given, temp, made, reused = (getattr(memory, f"{prefix}{p}_size_in_bytes") for p in parts)
    return given + temp + made - reused


class Module:
    """One device's program."""

    @classmethod
    def of(cls, executable: Any) -> Module:
        """From one of jaxlib's executables."""
        return cls(executable.hlo_modules()[0].as_serialized_hlo_module_proto())

    @classmethod
    def parse(cls, text: str) -> Module:
        """With XLA's own parser, so a line that it does not understand is an error."""
        try:
            parsed = xla_client.hlo.hlo_module_from_text(text)  # pyright: ignore
        except jax.errors.JaxRuntimeError as error:
            raise ValueError(f"This is not HLO that jaxlib can read: {error!s:.300}") from None
        return cls(parsed.as_serialized_hlo_module_proto())

    def __init__(self, serialized: bytes) -> None:
        self.message = module = proto.Module.FromString(serialized)
        orders = {x.computation_id: x.sequence.instruction_ids for x in module.schedule.orders}
        built: dict[int, Computation] = {}
        for computation in module.computations:  # Callees come first, as do operands.
            made: dict[int, Instruction] = {}
            for i in computation.instructions:
                operands = [made[x] for x in i.operand_ids]
                made[i.id] = Instruction(i, operands, [built[x] for x in i.called_computation_ids])
                if i.opcode.endswith("-done"):
                    operands[0].done = made[i.id]
            ordered = [made[x] for x in orders.get(computation.id, made)]
            on_host = computation.execution_thread == "host"
            built[computation.id] = Computation(
                computation, on_host, ordered, made[computation.root_id]
            )
        self.computations, self.entry = list(built.values()), built[module.entry_computation_id]

    @property
    def is_for_gpu(self) -> bool:
        """Only the GPU's compiler gives instructions a queue."""
        return any(
            b"operation_queue_id" in i.message.backend_config for i in self.code(on_host=False)
        )

    def code(self, *, on_host: bool) -> Iterator[Instruction]:
        return (i for x in self.computations if x.on_host == on_host for i in x.instructions)

    def host_code(self) -> Iterator[Instruction]:
        return self.code(on_host=True)

    def host_collectives(self) -> list[Instruction]:
        """A TPU's become calls to MegaScale. A GPU's are wrapped in a call to another thread,
        or stay in device code with their arrays on the host."""
        wrappers = (i for i in self.host_code() if i.op == "async-start")
        wrapped = (i for call in wrappers for callee in call.callees for i in callee.instructions)
        strays = (i for i in self.code(on_host=False) if any(x.on_host for x in i.results))
        return [
            i
            for i in dict.fromkeys(
                [*self.host_code(), *wrapped, *(i for i in strays if i.op.startswith(_COLLECTIVES))]
            )
            if i.op.startswith(_COLLECTIVES) or b"MegaScale" in i.message.SerializeToString()
        ]

    def host_custom_calls(self) -> list[Instruction]:
        """Calls from host code to anything but more host code."""
        return [i for i in self.host_code() if i.op == "custom-call" and i.target != "HostExecute"]

    def host_transposes(self) -> list[Instruction]:
        def transposes(i: Instruction) -> bool:
            return i.op == "transpose" or not all(array.row_major for array in i.results)

        return list(filter(transposes, self.host_code()))

    def host_parameters(self) -> list[tuple[str, Array, bool]]:
        """Each argument in host memory: its name, its type, and whether it is updated in place."""
        aliased = {pair.parameter_number for pair in self.message.input_output_alias.entries}
        return [
            (f"argument {number}", array, number in aliased)
            for number, shape in enumerate(self.message.host_program_shape.parameters)
            for array in _arrays(shape)
            if array.on_host
        ]

    def host_results(self) -> list[Array]:
        return [x for x in _arrays(self.message.host_program_shape.result) if x.on_host]

    def host_calls(self) -> list[HostCall]:
        calls = []
        for order in (computation.instructions for computation in self.computations):
            place = {instruction: at for at, instruction in enumerate(order)}
            ends = {x for i in order if i.is_host_call for x in (i, i.done)}
            for start in (i for i in order if i.is_host_call):
                during = order[place[start] + 1 : place[start.done or start]]
                retiled = sum(x.nbytes for x in start.ports if x.on_host and not x.linear)
                beside_matmul = any(i.is_matmul for i in during)
                calls.append(
                    HostCall(start.link_bytes, beside_matmul, not ends.isdisjoint(during), retiled)
                )
        return calls

    def link_bytes(self) -> int:
        return self.entry.link_bytes

    def branch_link_bytes(self) -> list[list[int]]:
        """For each conditional in device code, what each of its branches moves."""
        conditionals = (i for i in self.code(on_host=False) if i.op == "conditional")
        return [[branch.link_bytes for branch in i.callees] for i in conditionals]
