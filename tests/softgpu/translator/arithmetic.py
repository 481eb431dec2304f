"""C expressions for PTX's arithmetic. Approximations are exact here, and subnormals are kept."""

import ptx

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"ne": "!=", "lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_DIRECTED_ROUNDING = {"rm": "-INFINITY", "rp": "INFINITY", "rz": "0"}
_REAL = {
    "abs": "fabs({0})",
    "copysign": "copysign({1}, {0})",
    "cos": "cos({0})",
    "div": "{0} / {1}",
    "ex2": "exp2({0})",
    "fma": "fma({0}, {1}, {2})",
    "lg2": "log2({0})",
    "mad": "fma({0}, {1}, {2})",
    "max": "fmax({0}, {1})",
    "min": "fmin({0}, {1})",
    "neg": "-{0}",
    "rcp": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "sin": "sin({0})",
    "sqrt": "sqrt({0})",
    "tanh": "tanh({0})",
}
_INTEGER = {
    "abs": "{0} < 0 ? -{0} : {0}",
    "div": "{1} ? {0} / {1} : -1",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "popc": "__builtin_popcountll({0})",
    "rem": "{1} ? {0} % {1} : 0",
}


def compare(how, a, b):
    unordered = f"__builtin_isunordered({a}, {b})"
    if how in ("nan", "num"):
        return unordered if how == "nan" else f"!{unordered}"
    if how.endswith("u"):
        return f"{unordered} || {a} {_COMPARISONS[how[:-1]]} {b}"
    if how == "ne":  # Unlike C's, it is false for a NaN.
        return f"{a} < {b} || {a} > {b}"
    return f"{a} {_COMPARISONS[how]} {b}"


def real(instruction, values):
    """For floats, or for one half of a pair of them."""
    op, kind = instruction.op, instruction.kind
    toward = [limit for mode, limit in _DIRECTED_ROUNDING.items() if instruction.has(mode)]
    if op in ("min", "max"):
        result = _extreme(op, values, keeps_nan=instruction.has("NaN"))
    elif op == "fma" and kind == "f32" and toward:
        result = _directed_fma(*values, toward[0])
    elif op == "fma" and kind != "f64":
        result = f"fmaf({', '.join(values)})"
    else:
        result = _plain(op, values, _REAL)
    return clamped(result) if instruction.has("sat") else result


def clamped(value):
    return f"fmin(fmax({value}, 0), 1)"


def _extreme(op, values, *, keeps_nan):
    result, *others = values
    for value in others:
        chosen = _REAL[op].format(result, value)
        if keeps_nan:
            chosen = f"(__builtin_isunordered({result}, {value}) ? NAN : {chosen})"
        result = chosen
    return result


def _directed_fma(a, b, c, toward):
    """CUDA's exp and log rely on this rounding. It steps back if the nearest float overshot."""
    return (
        f"({{ double e = (double){a} * {b} + {c}, to = {toward}; float f = e;"
        "(e > to ? f > e : f < e) ? nextafterf(f, to) : f; })"
    )


def _plain(op, values, formulas):
    if op in OPERATORS:
        return f"{values[0]} {OPERATORS[op]} {values[1]}"
    return formulas[op].format(*values)


def integer(kernel, instruction):
    """For integers, bits and predicates."""
    op, kind = instruction.op, instruction.kind
    width = ptx.bits(kind)
    values = [kernel.read(x, kind) for x in instruction.ins]
    raws = [kernel.raw(x) for x in instruction.ins]
    if op in ("mul", "mad"):
        result = product(instruction, values)
        return f"{result} + {raws[2]}" if op == "mad" else result
    if op in ("shl", "shr", "shf"):
        return _shift(instruction, values, raws)
    if op in ("bfe", "bfi", "szext"):
        return _bit_field(instruction, values, raws)
    if op == "prmt" and len(instruction.modifiers) == 1:
        return f"permute({', '.join(values)})"
    if op == "lop3":
        return _truth_table(values[:3], int(instruction.ins[3], 0))
    if op == "clz":
        return f"{values[0]} ? __builtin_clzll({values[0]}) - {64 - width} : {width}"
    if op == "not" and kind == "pred":
        return f"!{values[0]}"
    if instruction.has("sat"):
        raise ValueError("saturating integers")
    result = _plain(op, values, _INTEGER)
    return f"({result}) < 0 ? 0 : ({result})" if instruction.has("relu") else result


def product(instruction, values):
    """Of the first two values, in twice their width."""
    width, sign = ptx.bits(instruction.kind), instruction.kind[0]
    wide = {"s": "__int128", "u": "unsigned __int128"}[sign] if width == 64 else f"{sign}64"
    whole = f"({wide}){values[0]} * {values[1]}"
    return f"(u64)({whole} >> {width})" if instruction.has("hi") else f"(u64)({whole})"


def _shift(instruction, values, raws):
    """Unlike C, PTX defines a shift by the whole width or more."""
    count, width = f"(u32){raws[1]}", ptx.bits(instruction.kind)
    if instruction.op == "shl":
        return f"{count} >= {width} ? 0 : {raws[0]} << {count}"
    if instruction.op == "shr":
        return f"{count} >= {width} ? ({values[0]} < 0 ? -1 : 0) : (s64)({values[0]} >> {count})"
    low, high, count = values  # A funnel shift, of two registers as one.
    count = f"({count} & 31)" if instruction.has("wrap") else f"({count} > 32 ? 32 : {count})"
    both = f"((u64){high} << 32 | {low})"
    return f"{both} << {count} >> 32" if instruction.has("l") else f"{both} >> {count}"


def _bit_field(instruction, values, raws):
    """Inserts or extracts one. A shift to the top and back extends its sign."""
    wide = f"{instruction.kind[0]}64"
    if instruction.op == "bfi":
        field, base, start, length = raws
        mask = f"(((1ull << (u8){length}) - 1) << (u8){start})"
        return f"({base} & ~{mask}) | ({field} << (u8){start} & {mask})"
    if instruction.op == "bfe":
        spare = f"(64 - (u8){raws[2]})"
        return f"({wide})((u64)({values[0]} >> (u8){raws[1]}) << {spare}) >> {spare}"
    spare = f"(64 - {values[1]})"
    return f"({wide})({raws[0]} << {spare}) >> {spare}"


def _truth_table(values, table):
    """Bit `row` of `table` is the result where the three values have the bits of `row`."""
    terms = []
    for row in range(8):
        if table >> row & 1:
            factors = (
                x if row & bit else f"~{x}" for x, bit in zip(values, (4, 2, 1), strict=True)
            )
            terms.append(" & ".join(factors))
    return " | ".join(terms) or "0"
