"""Reads pieces of PTX. A "kind" is the name of one of its types, such as `u32` or `bf16x2`."""

import re

_KIND = re.compile(r"pred|[bsuf](8|16|32|64)|bf16|b?f16x2")


class Instruction:
    """`add.rn.f32 a, b, c` has the op `add`, the modifiers `rn` and `f32`, and three operands."""

    def __init__(self, op, modifiers, operands):
        self.op, self.modifiers, self.operands = op, modifiers, operands
        self.kinds = [x for x in modifiers if _KIND.fullmatch(x)]

    @classmethod
    def parse(cls, word, operands):
        op, *modifiers = (part.partition("::")[0] for part in word.split("."))
        return cls(op, modifiers, _split(operands))

    def has(self, modifier):
        return modifier in self.modifiers

    @property
    def kind(self):
        return self.kinds[-1]

    @property
    def out(self):
        return self.operands[0]

    @property
    def ins(self):
        return self.operands[1:]


def bits(kind):
    if kind == "pred":
        return 8
    return 32 if is_pair(kind) else int(re.search(r"\d+", kind)[0])


def is_real(kind):
    return "f" in kind


def is_pair(kind):
    """Whether it packs two 16-bit floats."""
    return kind.endswith("x2")


def elements(operand):
    """Of a vector such as `{a, b}`, or else the operand alone."""
    return _split(operand.strip("{}"))


def _split(text):
    """At the commas outside braces."""
    return [x.strip() for x in re.findall(r"(?:\{[^}]*\}|[^,])+", text)]


def declared_name(declaration):
    return re.search(r"([\w$]+)\s*(\[\d*\])?\s*$", declaration.split("=")[0])[1]


def element_size(declaration):
    return bits(re.search(r"\.([bsuf]\d+)\b", declaration)[1]) // 8


def size(declaration):
    count = re.search(r"\[(\d+)\]", declaration)
    return element_size(declaration) * int(count[1] if count else 1)


def padded_size(declaration):
    """Keeps the next variable aligned for the widest load."""
    return -(-size(declaration) // 16) * 16


def c_name(name):
    return re.sub(r"\W", "_", name)
