"""Writes docs/optimizers.md: where each of optax's optimizers runs, and what it moves.

Given names, it prints the table for those alone instead.
"""

import collections
import pathlib
import sys
import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp

import offload_opt
from offload_opt import _compat
from offload_opt._tools.explain import step_traffic
from tests.support import optimizers

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "optimizers.md"
_SHAPES = {"w": (1024, 1024), "v": (1024, 1024), "b": (8,)}
_INTRODUCTION = """\
# Optimizers

This table shows what each of optax's optimizers keeps on the host, and what it moves in a step.
Figures are bytes for each float32 parameter. *Streamed* is the state that comes to the device even
in host mode, because a norm or a matmul needs it. *Link* is everything that moves between the
device and the host, in each `mode`.

`python -m tests.tables.optimizers` counts them in the compiled program for two 1024 x 1024
matrices, with default options. A `cond` counts as its most costly branch, and wrappers hold Adam.
Transformations with no offloaded state run on the device, and are left out.

| Optimizers | State on the host | Computed on the host | Streamed | Link, `host` | Link, `stream` |
|---|---|---|---|---|---|
"""


def figures(name: str) -> str:
    """The cells of its row. Empty if it has no offloaded state."""
    shapes = {key: jax.ShapeDtypeStruct(shape, jnp.float32) for key, shape in _SHAPES.items()}
    count = sum(x.size for x in shapes.values())
    params = optimizers.parameters(name, shapes)
    grads, extra = optimizers.arguments(
        name, optimizers.parameters(name, jax.tree.map(jnp.zeros_like, shapes))
    )
    host, stream = (
        offload_opt.offload(optimizers.build(name), mode=mode) for mode in ("host", "stream")
    )
    leaves = jax.tree.leaves(offload_opt.abstract_state(host, params))
    state = sum(x.size * x.dtype.itemsize for x in leaves if _compat.is_host_sharding(x.sharding))
    if not state:
        return ""
    moved, streamed = (step_traffic(tx, params, "tpu", grads, **extra) for tx in (host, stream))
    work = "nothing" if not moved.host_calls else "part" if moved.streamed else "all work on state"
    sizes = (f"{round(size / count, 1):g}" for size in (moved.streamed, moved.link, streamed.link))
    return f"{round(state / count, 1):g} | {work} | {' | '.join(sizes)}"


def rows(names: Iterable[str]) -> str:
    """Optimizers with the same figures share a row."""
    alike = collections.defaultdict(list)
    for name in names:
        if cells := figures(name):
            alike[cells].append(f"`{name}`")
    return "".join(f"| {', '.join(group)} | {cells} |\n" for cells, group in alike.items())


def main() -> None:
    _compat.avoid_absent_accelerators(cpu_only=True)
    warnings.simplefilter("ignore", DeprecationWarning)
    if names := sys.argv[1:]:
        print(rows(names))
        return
    PAGE.write_text(_INTRODUCTION + rows(optimizers.factories()))


if __name__ == "__main__":
    main()
