"""Turns one PTX kernel into a C function that runs one thread.

Every register holds 64 bits. A thread that must wait for others returns to `run_grid` in
grid.cc, and is later resumed at a label, so its registers then live in a struct.
"""

import re
import sys

import instructions
import ptx

_SPECIAL = {"tid": "t->tid", "ctaid": "t->block", "ntid": "l->block", "nctaid": "l->grid"}
_PARAMETER_BYTES = 64  # As `Launch` in kernel.h has them.


class Kernel:
    """`symbols` has the C expression for the address of each of the module's variables."""

    def __init__(self, name, parameters, body, symbols):
        self.name, self._symbols = name, dict(symbols)
        self._registers = set()
        self._pauses = self._local_bytes = self._shared_bytes = 0
        self._parameter_sizes = []
        for number, text in enumerate(filter(str.strip, parameters.split(","))):
            self._parameter_sizes.append(ptx.size(text))
            address = f"(u64)(l->parameters + {_PARAMETER_BYTES * number})"
            self._symbols[ptx.declared_name(text)] = address
        self._lines = [self._statement(text.strip()) for text in body.split(";")]

    def raw(self, operand):
        """An operand's 64 bits."""
        if operand in self._symbols:
            return self._symbols[operand]
        if special := re.fullmatch(r"%(\w+)\.([xyz])", operand):
            return f"{_SPECIAL[special[1]]}[{'xyz'.index(special[2])}]"
        if operand == "%laneid":
            return "t->lane"
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):  # A float, given by its bits.
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?(0x\w+|\d+U?)", operand):
            return f"(u64){operand.rstrip('U')}ull"
        if operand.startswith("!"):
            return "!" + self.raw(operand[1:])
        self._registers.add(ptx.c_name(operand))
        return f"R(r{ptx.c_name(operand)})"

    def read(self, operand, kind):
        """An operand's value, as a C number."""
        if kind == "pred":
            return f"!!{self.raw(operand)}"
        if ptx.is_real(kind):
            return f"from_{kind}({self.raw(operand)})"
        return f"({kind.replace('b', 'u')}){self.raw(operand)}"

    def read_halves(self, operands, pair_kind):
        """The values of the operands' low halves, and those of their high halves."""
        kind = pair_kind.removesuffix("x2")
        return [[f"from_{kind}({self.raw(x)} >> {shift})" for x in operands] for shift in (0, 16)]

    def write(self, operand, kind, value):
        to_bits = f"to_{kind}" if ptx.is_real(kind) else "(u64)"
        return f"{self.raw(operand)} = {to_bits}({value});"

    def pointer(self, operand, modifiers, size):
        """For an operand such as `[base+4]`, at which `size` bytes are read or written."""
        base, _, offset = operand.strip("[] ").partition("+")
        address = f"{self.raw(base.strip())} + ({offset or 0})"
        if "shared" in modifiers:
            return f"(t->shared + (u32)({address}))"
        return f"global(l, {address}, {size})" if "global" in modifiers else f"bytes_at({address})"

    def pause(self, reason):
        """Lets the other threads catch up."""
        self._pauses += 1
        return f"t->resume = {self._pauses}; return {reason}; resume{self._pauses}:;"

    def _statement(self, text):
        labels = ""
        while prefix := re.match(r"[{}]\s*|([$\w]+):(?!:)\s*", text):  # A brace, or a label.
            labels += f"{ptx.c_name(prefix[1])}:; " if prefix[1] else ""
            text = text[prefix.end() :]
        if not text or text.startswith("."):
            self._declare(text)
            return labels
        guard, word, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
        try:
            code = instructions.to_c(self, ptx.Instruction.parse(word, rest))
        except (KeyError, IndexError, ValueError):
            sys.exit(f"softgpu: this instruction is not emulated: {' '.join(text.split())}")
        condition = f"if ({self.raw(guard)}) " if guard else ""
        return f"{labels}{condition}{{ {code} }}"

    def _declare(self, text):
        """Gives a variable its address. Registers are declared by their use."""
        if text.startswith(".shared"):
            self._symbols[ptx.declared_name(text)] = str(self._shared_bytes)
            self._shared_bytes += ptx.padded_size(text)
        elif text.startswith(".local"):
            self._symbols[ptx.declared_name(text)] = f"(u64)(R(local) + {self._local_bytes})"
            self._local_bytes += ptx.padded_size(text)

    def source(self):
        name = ptx.c_name(self.name)
        variables = "".join(f"u64 r{x};" for x in sorted(self._registers))
        variables += f"_Alignas(16) char local[{self._local_bytes + 16}];"
        if self._pauses:
            cases = "".join(f"case {n}: goto resume{n};" for n in range(1, self._pauses + 1))
            start = f"regs_{name}* r = t->registers; switch (t->resume) {{ {cases} }}"
        else:
            start = variables
        sizes = ", ".join(map(str, [*self._parameter_sizes, 0]))
        lines = [
            f"typedef struct {{ {variables} }} regs_{name};",
            "#undef R",
            f"#define R(x) {'r->x' if self._pauses else 'x'}",
            f"static int body_{name}(Launch* l, Thread* t) {{ {start}",
            *self._lines,
            "return ENDED; }",
            f"static const int sizes_{name}[] = {{ {sizes} }};",
        ]
        return "\n".join(lines)

    def table_entry(self):
        """Its `KernelEntry`."""
        name = ptx.c_name(self.name)
        kept = f"sizeof(regs_{name})" if self._pauses else 0
        count = len(self._parameter_sizes)
        return f'{{"{self.name}", body_{name}, {kept}, {count}, sizes_{name}}},'
