"""The one decoder that `finetune` and the recipes train, `plan` compiles and the benchmarks time.

What a model computes reads in this order: `decoder`, `layer`, and then `mixers` or `experts`.
`config` has its sizes, which `presets` and `families` fill in. How it is run, in pieces that fit a
device, is in `execution`. The losses are in `llm.objectives`.
"""
