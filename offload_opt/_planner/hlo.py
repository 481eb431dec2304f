"""Reads a compiled program's HLO text: its host code, its link traffic, its schedule."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator

from offload_opt._compiler.control_flow import RARE

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\](?:\{([\d,]*)([^}]*)\})?")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}([^\n]*)", re.MULTILINE | re.DOTALL)
_COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|reduce-scatter|collective-")
_BOOKKEEPING = {"parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "constant"}


@dataclasses.dataclass(frozen=True)
class Array:
    dims: tuple[int, ...]
    nbytes: int
    on_host: bool
    row_major: bool
    linear: bool
    """Untiled, or in tiles as wide as the array."""


def _arrays(text: str) -> list[Array]:
    found = []
    for dtype, dims, order, rest in _ARRAY.findall(text):
        shape = tuple(int(n) for n in dims.split(",") if n)
        bits = re.search(r"\d+", dtype)
        axes = [int(n) for n in order.split(",") if n and shape[int(n)] > 1]
        nbytes = math.prod(shape) * (int(bits[0]) if bits else 8) // 8
        tile = re.search(r"T\(\d+,(\d+)\)(\()?", rest)
        linear = not tile or (shape[-1:] == (int(tile[1]),) and not tile[2])
        row_major = axes == sorted(axes, reverse=True)
        found.append(Array(shape, nbytes, "S(5)" in rest, row_major, linear))
    return found


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    results: list[Array]
    op: str
    operands: list[str]
    attributes: str

    @property
    def is_host_call(self) -> bool:
        return self.op.endswith("-start") and 'execution_thread="host"' in self.attributes

    def callees(self, key: str) -> list[str]:
        found = re.search(rf"\b{key}=(\{{[^}}]*\}}|%[^,\s]+)", self.attributes)
        return re.findall(r"%([^,\s}]+)", found[1]) if found else []

    @property
    def branches(self) -> list[str]:
        keys = ("branch_computations", "true_computation", "false_computation")
        return [name for key in keys for name in self.callees(key)]


@dataclasses.dataclass(frozen=True)
class HostCall:
    link_bytes: int
    beside_matmul: bool
    beside_call: bool
    """Another host call starts or ends while this one runs."""
    retiled_bytes: int
    """Of host arrays whose tiles are not in linear order, which the host must rearrange."""


class Module:
    """One device's program."""

    def __init__(self, text: str) -> None:
        self.header = text.partition("\n")[0]
        self.computations: dict[str, dict[str, Instruction]] = {}
        self.host_computations: list[str] = []
        self.entry = ""
        counters = re.findall(r"%(\S+) = s32\[\]\S* constant\((\d+)\)", text)
        self.constants = {name: int(value) for name, value in counters}
        for is_entry, name, body, tail in _COMPUTATION.findall(text):
            lines = filter(None, map(_INSTRUCTION.match, body.splitlines()))
            self.computations[name] = {
                m[1]: Instruction(m[1], _arrays(m[2]), m[3], re.findall(r"%([^,\s]+)", m[4]), m[5])
                for m in lines
            }
            if 'execution_thread="host"' in tail:
                self.host_computations.append(name)
            if is_entry:
                self.entry = name

    def host_code(self) -> Iterator[Instruction]:
        for name in self.host_computations:
            yield from self.computations[name].values()

    def host_collectives(self) -> list[Instruction]:
        return [
            i for i in self.host_code() if _COLLECTIVE.match(i.op) or "MegaScale" in i.attributes
        ]

    def host_custom_calls(self) -> list[Instruction]:
        """Calls from host code to anything but more host code."""
        calls = (i for i in self.host_code() if i.op == "custom-call")
        return [i for i in calls if '"HostExecute"' not in i.attributes]

    def host_transposes(self) -> list[Instruction]:
        def transposes(i: Instruction) -> bool:
            return i.op == "transpose" or not all(array.row_major for array in i.results)

        return list(filter(transposes, self.host_code()))

    def host_parameters(self) -> list[tuple[str, Array, bool]]:
        """Each argument in host memory: its name, its type, and whether it is updated in place."""
        aliased = set(re.findall(r"\((\d+), \{\}, \w+-alias\)", self.header))
        layout = re.search(r"entry_computation_layout=\{\((.*?)\)->", self.header)
        return [
            (f"argument {number}", array, str(number) in aliased)
            for number, array in enumerate(_arrays(layout[1]) if layout else [])
            if array.on_host
        ]

    def host_calls(self) -> list[HostCall]:
        calls = []
        for computation in self.computations.values():
            order = list(computation.values())
            for index, start in enumerate(order):
                if start.is_host_call:
                    done = _completion(start, order[index:])
                    during = order[index + 1 : order.index(done, index)]
                    arrays = _operand_arrays(start, computation) + done.results
                    calls.append(
                        HostCall(
                            _crossing(start, done, computation),
                            any(map(self._is_matmul, during)),
                            any(_belongs_to_host_call(i, computation) for i in during),
                            sum(a.nbytes for a in arrays if a.on_host and not a.linear),
                        )
                    )
        return calls

    def link_bytes(self, name: str | None = None) -> int:
        """Both ways, for one run. A conditional counts as its dearest branch, unless `RARE`."""
        computation = self.computations[name or self.entry]
        order = list(computation.values())
        total = 0
        for index, i in enumerate(order):
            if i.op == "conditional":
                total += (min if self._is_rare(i) else max)(map(self.link_bytes, i.branches))
            elif i.op == "while":
                total += self._turns(i) * self.link_bytes(*i.callees("body"))
            elif i.op == "call":
                total += self.link_bytes(*i.callees("to_apply"))
            elif i.op not in _BOOKKEEPING and not i.op.endswith("-done"):
                done = _completion(i, order[index:]) if i.op.endswith("-start") else i
                touched = done.results + _operand_arrays(i, computation)
                if i.is_host_call or any(array.on_host for array in touched):
                    total += _crossing(i, done, computation)
        return total

    def branch_link_bytes(self) -> list[list[int]]:
        """For each conditional in device code, what each of its branches moves."""
        device_code = (
            c for name, c in self.computations.items() if name not in self.host_computations
        )
        conditionals = (i for c in device_code for i in c.values() if i.op == "conditional")
        return [list(map(self.link_bytes, i.branches)) for i in conditionals]

    def _is_rare(self, conditional: Instruction) -> bool:
        """A TPU's conditional loses its own name, so this reads those of the work inside."""
        inside = (i for name in conditional.branches for i in self.computations[name].values())
        named = [i for i in inside if i.op not in _BOOKKEEPING and "/branch_" in i.attributes]
        return bool(named) and all(RARE in i.attributes for i in named)

    def _turns(self, loop: Instruction) -> int:
        """A loop's trip count, or 1 where it is not a constant."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        test = self.computations[loop.callees("condition")[0]].values()
        limits = [self.constants[i.name] for i in test if i.name in self.constants]
        return limits[0] if len(limits) == 1 else 1

    def _is_matmul(self, i: Instruction) -> bool:
        if i.op in ("dot", "convolution") or "__cublas" in i.attributes:
            return True
        inner = (self.computations[name].values() for name in i.callees("calls"))
        return i.op == "fusion" and any(self._is_matmul(x) for body in inner for x in body)


def _completion(start: Instruction, rest: list[Instruction]) -> Instruction:
    return next((i for i in rest if i.op.endswith("-done") and start.name in i.operands), start)


def _belongs_to_host_call(i: Instruction, computation: dict[str, Instruction]) -> bool:
    return i.is_host_call or (i.op.endswith("-done") and computation[i.operands[0]].is_host_call)


def _operand_arrays(i: Instruction, computation: dict[str, Instruction]) -> list[Array]:
    return [array for name in i.operands for array in computation[name].results]


def _crossing(start: Instruction, done: Instruction, computation: dict[str, Instruction]) -> int:
    arrays = _operand_arrays(start, computation) + done.results
    return sum(array.nbytes for array in arrays if array.dims and not array.on_host)
