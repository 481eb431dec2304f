"""The one decoder that the recipes train, `plan` compiles and the benchmarks time.

`decoder` joins the parts: `layer` says what a layer computes, and `stack` and `loss` run a big step
in pieces. `presets`, `families` and `configs` give it its sizes.
"""
