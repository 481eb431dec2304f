"""Compiles the PTX that XLA's own emitters write into a library for this CPU.

Usage: translate.py MODULE.ptx OUT.so. Every register holds 64 bits. An instruction that is not
listed here is an error. Approximate instructions are computed exactly, and subnormals are kept.
"""

import os
import re
import struct
import subprocess
import sys

TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|bf16|b?f16x2")
SPECIAL = {"tid": "t->tid", "ctaid": "t->block", "ntid": "l->block", "nctaid": "l->grid"}
PLAIN = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
COMPARE = dict(
    zip(
        ["eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"],
        ["==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">="],
        strict=False,
    )
)
ROUND = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
REAL = {
    "fma": "fma({0}, {1}, {2})", "mad": "fma({0}, {1}, {2})", "div": "{0} / {1}", "neg": "-{0}",
    "abs": "fabs({0})", "sqrt": "sqrt({0})", "rsqrt": "1 / sqrt({0})", "rcp": "1 / {0}",
    "ex2": "exp2({0})", "lg2": "log2({0})", "sin": "sin({0})", "cos": "cos({0})",
    "tanh": "tanh({0})",
    "min": "fmin({0}, {1})", "max": "fmax({0}, {1})", "copysign": "copysign({1}, {0})",
}  # fmt: skip
WHOLE = {
    "div": "{1} ? {0} / {1} : -1", "rem": "{1} ? {0} % {1} : 0", "neg": "-{0}", "not": "~{0}",
    "abs": "{0} < 0 ? -{0} : {0}", "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}",
    "popc": "__builtin_popcountll({0})",
}  # fmt: skip


def bits(kind):
    return 8 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


def is_real(kind):
    return "f" in kind


def c_name(name):
    return re.sub(r"\W", "_", name)


def split(text):
    return [x.strip() for x in re.findall(r"(?:\{[^}]*\}|[^,])+", text)]


class Kernel:
    def __init__(self, name, parameters, body, symbols):
        self.name, self.symbols, self.registers, self.yields = name, dict(symbols), set(), 0
        self.sizes, self.local, self.shared = [], 0, 0
        for number, text in enumerate(filter(str.strip, parameters.split(","))):
            self.sizes.append(size_of(text))
            self.symbols[declared(text)] = f"(u64)(l->parameters + {64 * number})"
        self.lines = [self.statement(x.strip()) for x in body.split(";")]

    def raw(self, x):
        if x in self.symbols:
            return self.symbols[x]
        if special := re.fullmatch(r"%(\w+)\.([xyz])", x):
            return f"{SPECIAL[special[1]]}[{'xyz'.index(special[2])}]"
        if x == "%laneid":
            return "t->lane"
        if re.fullmatch(r"0[fd][0-9A-F]+", x):
            return f"0x{x[2:]}ull"
        if re.fullmatch(r"-?(0x\w+|\d+U?)", x):
            return f"(u64){x.rstrip('U')}ull"
        if x.startswith("!"):
            return "!" + self.raw(x[1:])
        self.registers.add(c_name(x))
        return f"R(r{c_name(x)})"

    def read(self, x, kind):
        if kind == "pred":
            return f"!!{self.raw(x)}"
        return (
            f"from_{kind}({self.raw(x)})"
            if is_real(kind)
            else f"({kind.replace('b', 'u')}){self.raw(x)}"
        )

    def write(self, x, kind, value):
        return f"{self.raw(x)} = {f'to_{kind}' if is_real(kind) else '(u64)'}({value});"

    def address(self, text, mods, size):
        base, _, offset = text.strip("[] ").partition("+")
        at = f"{self.raw(base.strip())} + ({offset or 0})"
        if "shared" in mods:
            return f"(t->shared + (u32)({at}))"
        return f"global(l, {at}, {size})" if "global" in mods else f"bytes_at({at})"

    def pause(self, why):
        self.yields += 1
        return f"t->resume = {self.yields}; return {why}; resume{self.yields}:;"

    def statement(self, text):
        labels = ""
        while head := re.match(r"[{}]\s*|([$\w]+):(?!:)\s*", text):
            labels, text = labels + (f"{c_name(head[1])}:; " if head[1] else ""), text[head.end() :]
        if text.startswith(".shared"):
            self.symbols[declared(text)] = str(self.shared)
            self.shared += -(-size_of(text) // 16) * 16
        elif text.startswith(".local"):
            self.symbols[declared(text)] = f"(u64)(R(local) + {self.local})"
            self.local += -(-size_of(text) // 16) * 16
        if not text or text.startswith("."):
            return labels
        guard, word, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
        op, *mods = (part.partition("::")[0] for part in word.split("."))
        try:
            code = self.instruction(op, mods, [m for m in mods if TYPE.fullmatch(m)], split(rest))
        except (KeyError, IndexError, ValueError):
            sys.exit(f"softgpu: this instruction is not emulated: {' '.join(text.split())}")
        return labels + (f"if ({self.raw(guard)}) " if guard else "") + f"{{ {code} }}"

    def instruction(self, op, mods, kinds, args):
        if op in ("griddepcontrol", "membar", "fence", "prefetch"):
            return ""
        if op in ("bar", "barrier"):
            return self.pause("AT_SHUFFLE" if "warp" in mods else "AT_BARRIER")
        if op in ("ldmatrix", "stmatrix") and "m8n8" in mods:
            return self.matrices(
                op == "ldmatrix", "trans" in mods, *(args if op == "ldmatrix" else args[::-1])
            )
        if op in ("ret", "exit", "trap", "bra"):
            return (
                f"goto {c_name(args[0])};"
                if op == "bra"
                else "abort();"
                if op == "trap"
                else "return ENDED;"
            )
        kind, (out, *ins) = kinds[-1], args
        if op in ("ld", "st"):
            names, place = (out, ins[0]) if op == "ld" else (ins[0], out)
            names, cell = split(names.strip("{}")), f"{'s' if kind[0] == 's' else 'u'}{bits(kind)}"
            moves = ((self.raw(x), f"p[{i}]") for i, x in enumerate(names) if x != "_")
            code = "".join(f"{a} = {b};" if op == "ld" else f"{b} = {a};" for a, b in moves)
            at = self.address(place, mods, len(names) * bits(kind) // 8)
            return f"{cell}* p = ({cell}*){at}; {code}"
        if op in ("atom", "red"):
            return self.atomic(op, mods, kind, args)
        if op == "shfl":
            return self.shuffle(mods[1], out.split("|"), *map(self.raw, ins[:3]))
        if op in ("redux", "vote"):
            return self.fold(mods[1], kind, out, *map(self.raw, ins))
        if op == "cvta":
            base = f" {'-' if 'to' in mods else '+'} (u64)t->shared" if "shared" in mods else ""
            return f"{self.raw(out)} = {self.raw(ins[0])}{base};"
        if op == "mov":
            return self.move(kind, out, ins[0])
        if op == "selp":
            return (
                f"{self.raw(out)} = {self.raw(ins[2])} ? {self.raw(ins[0])} : {self.raw(ins[1])};"
            )
        if op == "cvt":
            return self.convert(mods, *kinds, out, ins)
        if op == "setp":
            return self.test(mods, kind, out.split("|"), ins)
        if op == "testp":
            test = {
                "finite": "isfinite",
                "infinite": "isinf",
                "notanumber": "isnan",
                "number": "!isnan",
            }[mods[0]]
            return f"{self.raw(out)} = !!{test}({self.read(ins[0], kind)});"
        if "cc" in mods or op in ("addc", "subc", "madc"):
            return self.carrying(op, mods, kind, out, ins)
        if kind.endswith("x2"):

            def half(by):
                return real(
                    op, mods, kind[:-2], [f"from_{kind[:-2]}({self.raw(x)} >> {by})" for x in ins]
                )

            return (
                f"{self.raw(out)} = to_{kind[:-2]}({half(0)}) | to_{kind[:-2]}({half(16)}) << 16;"
            )
        if is_real(kind):
            return self.write(out, kind, real(op, mods, kind, [self.read(x, kind) for x in ins]))
        return self.write(out, kind, self.integer(op, mods, kind, ins))

    def integer(self, op, mods, kind, ins):
        xs, raws, n = [self.read(x, kind) for x in ins], [self.raw(x) for x in ins], bits(kind)
        if op in ("mul", "mad"):
            wide = (
                {"s": "__int128", "u": "unsigned __int128"}[kind[0]] if n == 64 else f"{kind[0]}64"
            )
            product = f"({wide}){xs[0]} * {xs[1]}"
            return (f"(u64)({product} >> {n})" if "hi" in mods else f"(u64)({product})") + (
                f" + {raws[2]}" if op == "mad" else ""
            )
        if op == "shl":
            return f"(u32){raws[1]} >= {n} ? 0 : {raws[0]} << (u32){raws[1]}"
        if op == "shr":
            return (
                f"(u32){raws[1]} >= {n} ? ({xs[0]} < 0 ? -1 : 0) : (s64)({xs[0]} >> (u32){raws[1]})"
            )
        if op == "shf":
            by = f"({xs[2]} & 31)" if "wrap" in mods else f"({xs[2]} > 32 ? 32 : {xs[2]})"
            both = f"((u64){xs[1]} << 32 | {xs[0]})"
            return f"{both} << {by} >> 32" if "l" in mods else f"{both} >> {by}"
        if op == "bfe":
            spare = f"(64 - (u8){raws[2]})"
            return f"({kind[0]}64)((u64)({xs[0]} >> (u8){raws[1]}) << {spare}) >> {spare}"
        if op == "bfi":
            mask = f"(((1ull << (u8){raws[3]}) - 1) << (u8){raws[2]})"
            return f"({raws[1]} & ~{mask}) | ({raws[0]} << (u8){raws[2]} & {mask})"
        if op == "prmt" and len(mods) == 1:
            return f"permute({', '.join(xs)})"
        if op == "szext":
            return f"({kind[0]}64)({raws[0]} << (64 - {xs[1]})) >> (64 - {xs[1]})"
        if op == "lop3":
            rows = (
                " & ".join(("" if n >> (2 - i) & 1 else "~") + xs[i] for i in range(3))
                for n in range(8)
                if int(ins[3], 0) >> n & 1
            )
            return " | ".join(rows) or "0"
        if op == "clz":
            return f"{xs[0]} ? __builtin_clzll({xs[0]}) - {64 - n} : {n}"
        if op == "not" and kind == "pred":
            return f"!{xs[0]}"
        if "sat" in mods:
            raise ValueError
        value = f"{xs[0]} {PLAIN[op]} {xs[1]}" if op in PLAIN else WHOLE[op].format(*xs)
        return f"({value}) < 0 ? 0 : ({value})" if "relu" in mods else value

    def carrying(self, op, mods, kind, out, ins):
        cell, carry = f"(unsigned __int128)(u{bits(kind)})", self.raw("carry")
        first = (
            self.integer("mul", set(mods) - {"cc"}, kind, ins[:2])
            if "mad" in op
            else self.raw(ins[0])
        )
        terms = [f"{cell}({first})", cell + self.raw(ins[-1]), *[carry] * op.endswith("c")]
        total = (" - " if "sub" in op else " + ").join(terms)
        code = f"unsigned __int128 v = {total}; {self.raw(out)} = v;"
        return code + f"{carry} = v >> {bits(kind)} & 1;" * ("cc" in mods)

    def test(self, mods, kind, outs, ins):
        if kind.endswith("x2"):
            halves = (
                [f"from_{kind[:-2]}({self.raw(x)} >> {by})" for x in ins[:2]] for by in (0, 16)
            )
            first, second = (compare(mods[0], *half) for half in halves)
        else:
            first = compare(mods[0], *(self.read(x, kind) for x in ins[:2]))
            second = f"!({first})"
        also = f" {PLAIN[mods[1]]} !!{self.raw(ins[2])}" if ins[2:] else ""
        stores = "".join(f"{self.raw(p)} = p{i};" for i, p in enumerate(outs))
        return f"int p0 = ({first}){also}, p1 = ({second}){also}; {stores}"

    def move(self, kind, out, source):
        if source.startswith("{"):
            parts = split(source.strip("{}"))
            n = bits(kind) // len(parts)
            return (
                f"{self.raw(out)} = "
                + " | ".join(f"(u64)(u{n}){self.raw(x)} << {n * i}" for i, x in enumerate(parts))
                + ";"
            )
        parts = split(out.strip("{}"))
        n, value = (
            bits(kind) // len(parts),
            f"!!{self.raw(source)}" if kind == "pred" else self.raw(source),
        )
        return f"u64 v = {value};" + "".join(
            f"{self.raw(x)} = v >> {n * i};" for i, x in enumerate(parts) if x != "_"
        )

    def convert(self, mods, to, source, out, ins):
        if to.endswith("x2"):
            high, low = (f"to_{to[:-2]}({self.read(x, source)})" for x in ins)
            return f"{self.raw(out)} = {high} << 16 | {low};"
        value = self.read(ins[0], source)
        for mode in set(mods) & set(ROUND):
            value = f"{ROUND[mode]}({value})"
        if "sat" in mods:
            value = f"fmin(fmax({value}, 0), 1)" if is_real(to) else {}[to]
        if is_real(source) and not is_real(to):
            n = bits(to) - (to[0] == "s")
            value = (
                f"saturated({value}, {-(2.0**n) if to[0] == 's' else 0}, {2.0**n}, {2**n - 1}ull)"
            )
        return self.write(out, to, value if is_real(to) else f"({to})({value})")

    def atomic(self, op, mods, kind, args):
        """Threads take turns, so a plain read and write will do."""
        outs, place, values, *swap = args if op == "atom" else [None, *args]
        (how,) = set(mods) & {"add", "min", "max", "and", "or", "xor", "cas", "exch"}
        values, cell, old, new = (
            split(values.strip("{}")),
            f"u{bits(kind)}",
            self.raw("old"),
            self.raw("new"),
        )
        code = f"{cell}* p = ({cell}*){self.address(place, mods, len(values) * bits(kind) // 8)};"
        for i, value in enumerate(values):
            if how == "cas":
                same = f"({cell}){old} == ({cell}){self.raw(value)}"
                change = f"{new} = {same} ? {self.raw(swap[0])} : {old};"
            else:
                change = self.instruction(
                    how.replace("exch", "mov"), [kind], [kind], ["new", value, "old"]
                )
            code += f"{old} = p[{i}]; {{ {change} }} p[{i}] = {new};"
            code += f"{self.raw(split(outs.strip('{}'))[i])} = {old};" if outs else ""
        return code

    def shuffle(self, mode, outs, value, step, limits):
        lane = {
            "up": "me - b",
            "down": "me + b",
            "bfly": "me ^ b",
            "idx": "(me & mask) | (b & ~mask)",
        }[mode]
        return (
            f"t->lanes[++t->shuffles & 1][t->lane] = {value}; {self.pause('AT_SHUFFLE')}"
            f"int me = t->lane, b = {step} & 31, mask = {limits} >> 8 & 31,"
            f"edge = (me & mask) | ({limits} & 31 & ~mask);"
            f"int from = {lane}, ok = from {'>=' if mode == 'up' else '<='} edge;"
            f"{self.raw(outs[0])} = t->lanes[t->shuffles & 1][ok ? from : me];"
        ) + "".join(f"{self.raw(p)} = ok;" for p in outs[1:])

    def matrices(self, loads, transposed, names, place):
        """Each lane gives the address of one row of 8, and holds two elements of each matrix."""
        row = f"{self.address(place, ['shared'], 0)} - t->shared"
        code = f"t->lanes[++t->shuffles & 1][t->lane] = {row}; {self.pause('AT_SHUFFLE')}"
        for i, name in enumerate(map(self.raw, split(names.strip("{}")))):
            spots = (
                ("t->lane / 4", f"t->lane % 4 * 2 + {half}")[:: -1 if transposed else 1]
                for half in (0, 1)
            )
            low, high = (
                f"((u16*)(t->shared + t->lanes[t->shuffles & 1][{8 * i} + {row}]))[{column}]"
                for row, column in spots
            )
            code += (
                f"{name} = {low} | (u32){high} << 16;"
                if loads
                else f"{low} = {name}; {high} = {name} >> 16;"
            )
        return code + self.pause("AT_SHUFFLE")

    def fold(self, how, kind, out, value, members):
        """Over the lanes of a warp."""
        how, total, lane = (
            {"any": "or", "all": "and"}.get(how, how),
            self.raw("total"),
            self.raw("lane"),
        )
        step = (
            f"{total} |= {lane} << i;"
            if how == "ballot"
            else self.instruction(how, [kind], [kind], ["total", "total", "lane"])
        )
        return (
            f"t->lanes[++t->shuffles & 1][t->lane] = {value}; {self.pause('AT_SHUFFLE')}"
            f"for (int i = 0, seen = 0; i < 32; ++i) if ((u32){members} >> i & 1) {{"
            f"{lane} = t->lanes[t->shuffles & 1][i];"
            f"if (seen++) {{ {step} }} else {total} = {lane}{' << i' * (how == 'ballot')}; }}"
            f"{self.raw(out)} = {total};"
        )

    def source(self):
        name = c_name(self.name)
        fields = (
            "".join(f"u64 r{x};" for x in sorted(self.registers))
            + f"_Alignas(16) char local[{self.local + 16}];"
        )
        resume = "".join(f"case {n}: goto resume{n};" for n in range(1, self.yields + 1))
        start = (
            f"regs_{name}* r = t->registers; switch (t->resume) {{ {resume} }}"
            if self.yields
            else fields
        )
        return "\n".join([
            f"typedef struct {{ {fields} }} regs_{name};",
            f"#undef R\n#define R(x) {'r->' if self.yields else ''}x",
            f"static int body_{name}(Launch* l, Thread* t) {{ {start}",
            *self.lines, "return ENDED; }",
            f"static void run_{name}(Launch* l) {{",
            f"run_grid(l, body_{name}, sizeof(regs_{name}), {self.yields}); }}",
            f"static const int sizes_{name}[] = {{ {', '.join(map(str, [*self.sizes, 0]))} }};",
        ])  # fmt: skip


def compare(how, a, b):
    unordered = f"__builtin_isunordered({a}, {b})"
    if how in ("nan", "num"):
        return unordered if how == "nan" else f"!{unordered}"
    if how.endswith("u"):
        return f"{unordered} || {a} {COMPARE[how[:-1]]} {b}"
    return f"{a} < {b} || {a} > {b}" if how == "ne" else f"{a} {COMPARE[how]} {b}"


def real(op, mods, kind, xs):
    if op in ("min", "max"):
        value = xs[0]
        for x in xs[1:]:
            either = REAL[op].format(value, x)
            value = (
                f"(__builtin_isunordered({value}, {x}) ? NAN : {either})"
                if "NaN" in mods
                else either
            )
    elif (
        kind == "f32" and op == "fma" and {"rm", "rz", "rp"} & set(mods)
    ):  # exp and log rely on these
        exact, toward = (
            "(double){} * {} + {}".format(*xs),
            "-INFINITY" if "rm" in mods else "INFINITY" if "rp" in mods else "0",
        )
        value = f"({{ double e = {exact}, to = {toward}; float f = e;"
        value += "(e > to ? f > e : f < e) ? nextafterf(f, to) : f; })"
    elif kind != "f64" and op == "fma":
        value = f"fmaf({', '.join(xs)})"
    else:
        value = f"{xs[0]} {PLAIN[op]} {xs[1]}" if op in PLAIN else REAL[op].format(*xs)
    return f"fmin(fmax({value}, 0), 1)" if "sat" in mods else value


def declared(text):
    return re.search(r"([\w$]+)\s*(\[\d*\])?\s*$", text.split("=")[0])[1]


def size_of(text):
    count = re.search(r"\[(\d+)\]", text)
    return bits(re.search(r"\.([bsuf]\d+)\b", text)[1]) // 8 * int(count[1] if count else 1)


def translate(ptx):
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.M)
    symbols, table, source, shared = {}, [], ['#include "threads.h"'], 128 << 10
    for text in re.findall(
        r"^(?:\.(?:visible|weak|extern) )?\.(?:global|const|shared) [^;]*", ptx, re.M
    ):
        if ".shared" in text:
            symbols[declared(text)], shared = str(shared), shared + -(-size_of(text) // 16) * 16
            continue
        width = size_of(re.sub(r"\[\d+\]", "", text))
        values = re.findall(r"-?\w+", text.partition("=")[2])
        numbers = (int(x[2:], 16) if x[:2] in ("0f", "0d") else int(x, 0) for x in values)
        start = b"".join(struct.pack("<Q", x % 2**64)[:width] for x in numbers)
        symbols[declared(text)] = f"l->globals[{len(table)}]"
        escaped = "".join(f"\\x{b:02x}" for b in start)
        table.append(f'{{"{declared(text)}", {size_of(text)}, {len(start)}, "{escaped}"}},')
    found = re.findall(r"\.entry ([\w$]+)\((.*?)\)[^{]*\{(.*?)^\}", ptx, re.S | re.M)
    kernels = [Kernel(*parts, symbols) for parts in found]
    entries = (
        f'{{"{k.name}", run_{c_name(k.name)}, {len(k.sizes)}, sizes_{c_name(k.name)}}},'
        for k in kernels
    )
    source += [k.source() for k in kernels]
    source += [
        "const KernelEntry kernel_table[] = {",
        *entries,
        "{0}};",
        "const GlobalEntry global_table[] = {",
        *table,
        "{0}};",
    ]
    return "\n".join(source)


if __name__ == "__main__":
    path, library = sys.argv[1:]
    with open(path) as file:
        code = translate(file.read())
    flags = [
        "-O1",
        "-march=native",
        "-ffp-contract=off",
        "-fwrapv",
        "-fno-strict-aliasing",
        "-fno-math-errno",
        "-w",
        "-shared",
        "-fPIC",
    ]
    subprocess.run(
        ["gcc", *flags, "-I", os.path.dirname(__file__), "-xc", "-", "-lm", "-o", path + ".so"],
        input=code,
        text=True,
        check=True,
    )
    os.replace(path + ".so", library)
    os.remove(path)
