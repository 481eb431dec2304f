"""Splits a JAX function between the device and the host. It knows no optimizer.

    trace (and inline) -> rewrite -> place -> schedule -> emit

`graph` holds the record that the first passes share, and `program` the one that `emit` runs.
"""
