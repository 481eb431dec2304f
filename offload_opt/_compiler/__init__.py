"""Divides the work of a training step between the device and the host. It knows no optimizer.

An update waits in the jaxpr as a marker until the step is lowered. Each folder imports only those
below it:

    step/       fits each update to the step around it
    passes/     compiles one update: rewrite, place, group, order, pin, emit
    analysis/   answers questions about a graph
    tracing/    goes from JAX to a graph, and back
    ir/         the records that the passes hand each other, and `verify`

A *step* is always the user's training step, and an *op* is one line of a program. A *slab* is the
part of an array that one turn of a loop works on. To *pin* an array is to fix its sharding.
"""
