"""The one training step, which `finetune` runs and `plan` compiles.

A strategy (`choices`) says what lives on the host, and a route (`routes`) how the step goes about
it. `step` makes the programs for a pair of them, and `training` runs those.
"""
