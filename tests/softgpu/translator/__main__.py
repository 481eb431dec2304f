"""Compiles the PTX that XLA's own emitters write into a library for this CPU.

Usage: python translator MODULE.ptx OUT.so. The library exports `kernel_table` and `global_table`,
as kernel.h describes. An instruction that has no rule is an error.
"""

import os
import re
import subprocess
import sys

import kernels
import ptx

_COMMENT = re.compile(r"//.*|^\s*\.(loc|file)\b.*", re.M)
_VARIABLE = re.compile(r"^(?:\.(?:visible|weak|extern) )?\.(?:global|const|shared) [^;]*", re.M)
_KERNEL = re.compile(r"\.entry ([\w$]+)\((.*?)\)[^{]*\{(.*?)^\}", re.S | re.M)
_KERNELS_SHARED_BYTES = 128 << 10
"""The start of shared memory is for a kernel's own variables. The module's come after."""
_GCC = (
    *("gcc", "-O1", "-march=native", "-w", "-shared", "-fPIC", "-fno-math-errno"),
    # The process has the C library already, and linking it again takes time.
    *("-nostdlib", "-pipe"),
    # As in PTX: only `fma` is fused, integers wrap, and memory has no type.
    *("-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"),
)


def translate(module):
    """The C source for a module's PTX."""
    module = _COMMENT.sub("", module)
    symbols, global_entries, shared_end = {}, [], _KERNELS_SHARED_BYTES
    for declaration in _VARIABLE.findall(module):
        name = ptx.declared_name(declaration)
        if ".shared" in declaration:
            symbols[name] = str(shared_end)
            shared_end += ptx.padded_size(declaration)
        else:
            symbols[name] = f"l->globals[{len(global_entries)}]"
            global_entries.append(_global_entry(name, declaration))
    found = [kernels.Kernel(*parts, symbols) for parts in _KERNEL.findall(module)]
    lines = ['#include "threads.h"', *(kernel.source() for kernel in found)]
    lines += ["const KernelEntry kernel_table[] = {", *(x.table_entry() for x in found), "{0}};"]
    lines += ["const GlobalEntry global_table[] = {", *global_entries, "{0}};"]
    return "\n".join(lines)


def _global_entry(name, declaration):
    """A variable's `GlobalEntry`, with the bytes of any values that it starts with."""
    width, start = ptx.element_size(declaration), b""
    for word in re.findall(r"-?\w+", declaration.partition("=")[2]):
        is_float = word.startswith(("0f", "0d"))
        number = int(word[2:], 16) if is_float else int(word, 0)
        start += (number % 256**width).to_bytes(width, "little")
    escaped = "".join(f"\\x{byte:02x}" for byte in start)
    return f'{{"{name}", {ptx.size(declaration)}, {len(start)}, "{escaped}"}},'


def main(path, library):
    with open(path) as file:
        source = translate(file.read())
    headers, unfinished = os.path.dirname(os.path.dirname(__file__)), path + ".so"
    command = [*_GCC, "-I", headers, "-xc", "-", "-lm", "-lgcc", "-o", unfinished]
    subprocess.run(command, input=source, text=True, check=True)
    os.replace(unfinished, library)  # Other processes share the cache.
    os.remove(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
