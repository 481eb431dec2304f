"""The typed view of a program, through which both the pass and the tools read it.

jaxlib's `HloModule` shows neither callees nor memory spaces, so this reads its proto into a graph.
Each node keeps its `message` for the fields that no edit changes.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
from jaxlib import xla_client

from offload_opt import _lines
from offload_opt._hlo import proto
from offload_opt._hlo.shapes import Index, Shape

BOOKKEEPING = ("bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple")
"""These run no kernel, so they neither read nor write."""
CONTROL_FLOW = ("call", "conditional", "while")
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-")

_Node = TypeVar("_Node")


def reached(starts: Iterable[_Node], neighbours: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    """`starts`, and all that any number of steps leads to."""
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


class Alias(NamedTuple):
    """A result that lies in the buffer of an operand, or of one `part` of it."""

    result: Index
    operand: int
    part: Index = ()


class Instruction:
    """Equal only to itself. So a set of them has no fixed order, and no edit may follow one's."""

    def __init__(self, message: proto.Message, parent: Computation) -> None:
        self.message, self.parent = message, parent
        self.id: int = message.id
        self.name: str = message.name
        self.op: str = message.opcode
        self.shape = Shape(message.shape)
        self.index: int = message.parameter_number or message.tuple_index
        """Which parameter it is, or which element it takes from a tuple."""
        self.backend_config: bytes = message.backend_config
        self.aliases = tuple(
            Alias(tuple(x.output_shape_index), x.operand_index, tuple(x.operand_shape_index))
            for x in message.output_operand_aliasing
        )
        self.operands: tuple[Instruction, ...] = ()
        self.users: list[Instruction] = []
        """One that reads it twice is here twice."""
        self.waits_for: list[Instruction] = []
        """Its control predecessors."""
        self.callees: tuple[Computation, ...] = ()
        """A loop's are its body and then its condition."""
        self.done: Instruction | None = None
        """For the start of asynchronous work, its end."""

    def __repr__(self) -> str:
        return self.name

    def set_operands(self, operands: Iterable[Instruction]) -> None:
        """The one way to change them, since it keeps `users` right."""
        for old in self.operands:
            old.users.remove(self)
        self.operands = tuple(operands)
        for new in self.operands:
            new.users.append(self)

    @property
    def sources(self) -> tuple[Instruction, ...]:
        """What must run before it."""
        return (*self.operands, *self.waits_for)

    @property
    def results(self) -> list[Shape]:
        return list(self.shape.arrays.values())

    @property
    def ports(self) -> list[Shape]:
        """What it reads and makes."""
        return [x for i in (*self.operands, self.done or self) for x in i.results]

    @property
    def target(self) -> str:
        return self.message.custom_call_target

    @property
    def config(self) -> dict[str, Any]:
        return json.loads(self.backend_config or "{}")

    @property
    def integers(self) -> list[int]:
        """The values of a constant of 32-bit integers."""
        return list(self.message.literal.s32s)

    @property
    def scope(self) -> str:
        """JAX's name for it, such as `jit(step)/transpose(jvp())/dot_general`."""
        return self.message.metadata.op_name

    @property
    def line(self) -> tuple[str, int] | None:
        """The user's file and line. None for an instruction that only libraries or XLA made."""
        metadata = self.message.metadata
        if metadata.source_file:
            return metadata.source_file, metadata.source_line
        return self.parent.module.users_line(metadata.stack_frame_id)

    def mark(self, name: str) -> str | None:
        """A frontend attribute. On Explicit axes, only a host call's code keeps the call's."""
        for bearer in (self, *(self.host_code.instructions if self.host_code else ())):
            for entry in bearer.message.frontend_attributes.entries:
                if entry.key == name:
                    return entry.value
        return None

    def _stated(self, name: str) -> int | None:
        stated = self.mark(name)
        return int(stated) if stated and stated.isdecimal() else None

    def inside(self) -> Iterator[Instruction]:
        for callee in self.callees:
            for inner in callee.instructions:
                yield inner
                yield from inner.inside()

    def beside(self) -> list[Instruction]:
        """What runs between the start of asynchronous work and its end."""
        order = self.parent.instructions
        return order[order.index(self) + 1 : order.index(self.done or self)]

    @property
    def work(self) -> Computation:
        """What an `async-start` runs. Its parameters are the start's operands."""
        wrapper = self.callees[0]
        is_direct = wrapper.root.op == "fusion" and [*wrapper.root.operands] == wrapper.parameters
        return wrapper.root.callees[0] if is_direct else wrapper

    @property
    def host_code(self) -> Computation | None:
        """What a GPU's host call runs. None for any other instruction."""
        is_call = self.op == "async-start" and self.callees[0].root.target == "HostExecute"
        return self.callees[0].root.callees[0] if is_call else None

    @property
    def is_host_call(self) -> bool:
        return self.op == "async-start" and self.callees[0].on_host

    @property
    def is_loop_fusion(self) -> bool:
        return self.message.fusion_kind == "kLoop"

    @property
    def is_attention(self) -> bool:
        """Whether it is cuDNN's fused attention, forward or backward."""
        return self.target.startswith("__cudnn$fmha")

    @property
    def stated_flops(self) -> int | None:
        """XLA cannot see into a custom kernel, so its author may give it the attribute `flops`."""
        return self._stated("flops") if self.op == "custom-call" else None

    @property
    def is_hand_written(self) -> bool:
        """Whether it is a kernel that does other work between its matmuls, as attention does."""
        return self.is_attention or self.stated_flops is not None

    @property
    def is_matmul(self) -> bool:
        if self.op == "fusion":
            return any(inner.is_matmul for inner in self.inside())
        is_library = self.is_hand_written or self.target.startswith("__cublas")
        return is_library or self.op in ("dot", "convolution")

    @property
    def contracted_axes(self) -> list[int] | None:
        """Of a plain matmul's first operand, whether XLA or cuBLAS runs it."""
        if self.op == "dot":
            return list(self.message.dot_dimension_numbers.lhs_contracting_dimensions)
        if self.op == "convolution":
            return [self.message.convolution_dimension_numbers.input_feature_dimension]
        if self.is_matmul and (gemm := self.config.get("gemm_backend_config")):
            axes = gemm["dot_dimension_numbers"].get("lhs_contracting_dimensions", ())
            return list(map(int, axes))
        return None

    @property
    def is_slow(self) -> bool:
        """Matmuls, library calls and loops: the work that can hide a transfer."""
        if self.op == "fusion":
            return any(inner.is_slow for inner in self.callees[0].instructions)
        return self.is_matmul or self.target.startswith("__cudnn") or self.op == "while"

    @functools.cached_property
    def link_bytes(self) -> int:
        """What crosses between the memories, both ways and without scalars, in all its turns."""
        if self.op in CONTROL_FLOW:
            return self.turns * self.usual_callee.link_bytes
        if self.op in BOOKKEEPING or self.op.endswith("-done"):
            return 0
        crosses = self.is_host_call or any(x.on_host for x in self.ports)
        return sum(x.nbytes for x in self.ports if x.dims and not x.on_host) if crosses else 0

    @functools.cached_property
    def turns(self) -> int:
        """How often control flow runs its callee. A loop that does not show it counts as once."""
        if self.op != "while":
            return 1
        if known := self.config.get("known_trip_count"):
            return int(known.get("n", 0))
        if (stated := self._stated("turns")) is not None:
            return stated
        scalars = [i for i in self.callees[1].instructions if not i.shape.dims]
        limits = [limit for i in scalars for limit in i.integers]
        return limits[0] if len(limits) == 1 else 1

    @property
    def is_rare(self) -> bool:
        """A TPU's conditional loses its own name, so this reads those of the work inside."""
        work = (i for x in self.callees for i in x.instructions if i.op not in BOOKKEEPING)
        scopes = (i.scope.split("/") for i in work)
        named = [path for path in scopes if any(part.startswith("branch_") for part in path)]
        return bool(named) and all(proto.RARE_SCOPE in path for path in named)

    @functools.cached_property
    def usual_callee(self) -> Computation:
        """What control flow runs. Of branches, the one that moves most, unless that is rare."""
        if self.op != "conditional":
            return self.callees[0]
        return (min if self.is_rare else max)(self.callees, key=lambda branch: branch.link_bytes)


class Computation:
    root: Instruction

    def __init__(self, message: proto.Message, module: Module) -> None:
        self.message, self.module = message, module
        self.id: int = message.id
        self.name: str = message.name
        self.on_host: bool = message.execution_thread == "host"
        self.listed: list[Instruction] = []
        """Its instructions as XLA reads them, each after its sources."""
        self.schedule: list[Instruction] = []
        """The same, in the order that they run. Empty until XLA has chosen one."""
        self.unused_ids = itertools.count(self.id << 32)
        """An instruction's id begins with its computation's."""

    @property
    def instructions(self) -> list[Instruction]:
        return self.schedule or self.listed

    @property
    def parameters(self) -> list[Instruction]:
        return sorted((i for i in self.listed if i.op == "parameter"), key=lambda i: i.index)

    @property
    def callers(self) -> list[Instruction]:
        """An edit to a computation reaches all of them."""
        return self.module.callers[self]

    @functools.cached_property
    def link_bytes(self) -> int:
        return sum(i.link_bytes for i in self.instructions)

    def read(self, callees: Mapping[int, Computation], schedule: Iterable[int]) -> None:
        """Fills it in from its message, which refers to everything by id."""
        by_id: dict[int, Instruction] = {}
        for message in self.message.instructions:
            i = by_id[message.id] = Instruction(message, self)
            i.set_operands(by_id[x] for x in message.operand_ids)
            i.waits_for = [by_id[x] for x in message.control_predecessor_ids]
            i.callees = tuple(callees[x] for x in message.called_computation_ids)
            if i.op.endswith("-done"):
                start = i.operands[0]
                while start.op == "async-update":
                    start = start.operands[0]
                if start.op not in ("get-tuple-element", "parameter"):  # As from an earlier turn.
                    start.done = i
        self.listed, self.root = list(by_id.values()), by_id[self.message.root_id]
        self.schedule = [by_id[x] for x in schedule]
        self.unused_ids = itertools.count(max(by_id) + 1)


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

    def __init__(self, source: bytes) -> None:
        self.source = source
        """What it was before any edit."""
        self.message = message = proto.new("Module").FromString(source)
        self.name: str = message.name
        self.is_scheduled: bool = message.HasField("schedule")
        # Unlike the entry's own shapes, these two always say which arrays are in host memory.
        self.declared_parameters = list(map(Shape, message.host_program_shape.parameters))
        self.declared_result = Shape(message.host_program_shape.result)
        self.donations = [
            Alias(tuple(x.output_shape_index), x.parameter_number, tuple(x.parameter_shape_index))
            for x in message.input_output_alias.entries
        ]
        self.users_line = functools.cache(self._users_line)

        orders = {x.computation_id: x.sequence.instruction_ids for x in message.schedule.orders}
        by_id = {x.id: Computation(x, self) for x in message.computations}
        for computation in by_id.values():
            computation.read(by_id, orders.get(computation.id, ()))
        self.computations, self.entry = list(by_id.values()), by_id[message.entry_computation_id]

    def _users_line(self, frame_id: int) -> tuple[str, int] | None:
        """Follows a stack from its innermost frame. XLA counts everything in the table from 1."""
        table, stack = self.message.stack_frame_index, []
        while 0 < frame_id <= len(table.stack_frames):
            frame = table.stack_frames[frame_id - 1]
            place = table.file_locations[frame.file_location_id - 1]
            file = table.file_names[place.file_name_id - 1]
            function = table.function_names[place.function_name_id - 1]
            stack.append(_lines.Line(file, place.line, function))
            frame_id = frame.parent_frame_id
        line = _lines.first_of_users(stack)
        return line and (line.file, line.number)

    def instructions(self) -> Iterator[Instruction]:
        return (i for computation in self.computations for i in computation.listed)

    def code(self, *, on_host: bool) -> Iterator[Instruction]:
        return (i for x in self.computations if x.on_host == on_host for i in x.instructions)

    def device_computations(self) -> list[Computation]:
        """The entry and the bodies of its control flow."""

        def bodies(computation: Computation) -> list[Computation]:
            return [x for i in computation.listed if i.op in CONTROL_FLOW for x in i.callees]

        return sorted(reached([self.entry], bodies), key=lambda computation: computation.id)

    @functools.cached_property
    def callers(self) -> dict[Computation, list[Instruction]]:
        found = collections.defaultdict(list)
        for i in self.instructions():
            for callee in i.callees:
                found[callee].append(i)
        return found

    @property
    def is_for_gpu(self) -> bool:
        """Only the GPU's compiler gives instructions a queue."""
        return any(b"operation_queue_id" in i.backend_config for i in self.code(on_host=False))

    def host_calls(self) -> list[Instruction]:
        return [i for i in self.instructions() if i.is_host_call]

    def host_collectives(self) -> list[Instruction]:
        """A TPU's become calls to MegaScale. A GPU's are wrapped in a call to another thread,
        or stay in device code with their arrays on the host."""
        hosted = list(self.code(on_host=True))
        wrappers = [x for i in hosted if i.op == "async-start" for x in i.callees]
        hosted += [i for wrapper in wrappers if not wrapper.on_host for i in wrapper.instructions]
        found = [
            i
            for i in hosted
            if i.op.startswith(_COLLECTIVES) or b"MegaScale" in i.message.SerializeToString()
        ]
        on_device = [i for i in self.code(on_host=False) if i.op.startswith(_COLLECTIVES)]
        return found + [i for i in on_device if any(x.on_host for x in i.results)]

    def host_transposes(self) -> list[Instruction]:
        def transposes(i: Instruction) -> bool:
            return i.op == "transpose" or any(array.is_transposed for array in i.results)

        return list(filter(transposes, self.code(on_host=True)))

    def host_parameters(self) -> list[tuple[Shape, bool]]:
        """Each argument in host memory, and whether it is updated in place."""
        donated = {alias.operand for alias in self.donations}
        return [
            (array, number in donated)
            for number, shape in enumerate(self.declared_parameters)
            for array in shape.arrays.values()
            if array.on_host
        ]

    def link_bytes(self) -> int:
        return self.entry.link_bytes
