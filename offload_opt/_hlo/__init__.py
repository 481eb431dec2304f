"""Compiled programs: how to read them, what their kernels cost, and a pass inside XLA.

`view` reads a module into a typed graph, and `editing` changes that graph and writes it back. Only
those two and `shapes` touch the `proto`. `cost` counts a kernel's FLOPs and bytes.

The pass does what a JAX program cannot ask for. Results stay the same, to rounding. `hook`
registers it. `host` edits host code, and `device` a GPU's own program. Every order of instructions
comes from `scheduler`.
"""
