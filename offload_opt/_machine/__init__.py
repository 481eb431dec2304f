"""The machine: known chips, its rates and its memory, and `doctor`, which measures them."""
