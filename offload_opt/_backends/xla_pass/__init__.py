"""A pass inside XLA, for what a JAX program cannot ask for. Results stay the same, to rounding.

`hook` registers it. `loops` and `threads` rewrite host code. `buffers` rewrites a GPU's program,
helped by `residence`, and `in_place` carries that over to its host code. All edit a `proto`.
"""
