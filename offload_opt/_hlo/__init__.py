"""A pass inside XLA, for what a JAX program cannot ask for. Results stay the same, to rounding.

`hook` registers it. `host` edits host code, and `device` a GPU's own program. Both work on the
module's `proto`, with the help of `editing`. Every order of instructions comes from `scheduler`.
"""
