"""Divides the work of a step between the device and the host. It knows no optimizer.

An update waits in the jaxpr as a `marker` until the step is lowered. Then each pass, a pure
function, makes the next printable record:

    trace -> Update -> rewrite -> Update -> place -> Placement -> group -> Schedule
          -> order -> Program -> emit

`passes` runs them for one update. `step` first fits each update to the step around it.
"""
