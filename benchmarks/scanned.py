"""The step that people train with, compiled for an H100. Nothing is executed.

A Llama with scanned, rematerialized layers and bfloat16 weights. AdamW keeps float32 master
weights, and the step logs the norm of the gradients.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

import offload_opt
from benchmarks import contenders
from offload_opt._planner import child
from offload_opt._planner.models import Transformer
from offload_opt._planner.targets import Target


def with_masters(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Float32 master weights, as one would write them without this library."""

    def init(params: Any) -> Any:
        masters = optax.tree.cast(params, jnp.float32)
        return masters, inner.init(masters)

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        steps, new = inner.update(optax.tree.cast(updates, jnp.float32), state[1], state[0])
        masters = optax.apply_updates(state[0], steps)
        return optax.tree.sub(masters, params), (masters, new)

    return optax.GradientTransformation(init, update)


def ours(clip: bool, **options: Any) -> contenders.Contender:
    return contenders.ours(contenders.adamw(clip), master_dtype=jnp.float32, **options)


@dataclasses.dataclass(frozen=True)
class Row:
    make: Callable[[], contenders.Contender]
    devices: int = 1


ROWS = {
    "sgd": Row(lambda: contenders.plain(optax.sgd(1e-3))),
    "optax": Row(lambda: contenders.plain(with_masters(contenders.adamw(False)))),
    "guide": Row(lambda: contenders.guide_streaming(with_masters(contenders.adamw(False)))),
    "host": Row(lambda: ours(False)),
    "stream": Row(lambda: ours(False, mode="stream")),
    "clip": Row(lambda: ours(True)),
    "clip-gradients": Row(lambda: ours(True, gradients="host")),
    "clip-fsdp": Row(lambda: ours(True), 4),
}


def measure(name: str, layers: int, sequences: int) -> str:
    row = ROWS[name]
    target, contender = Target("H100", {"data": row.devices}), row.make()
    model = Transformer(layers, 4096, 14336, 32, 8, 32768, 0, gated=True, tied=False)

    def by_rows(x: Any) -> jax.ShapeDtypeStruct:
        is_matrix = min(x.shape[-2:]) > layers and x.ndim > 1
        return target.abstract(
            x, PartitionSpec(*[None] * (x.ndim - 2), "data") if is_matrix else None
        )

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(model.loss)(params, tokens)
        return *contender.apply(grads, state, params), (loss, optax.tree.norm(grads))

    params = jax.tree.map(by_rows, model.parameters(jnp.bfloat16))
    batch = jax.ShapeDtypeStruct((sequences * row.devices, 1024), jnp.int32)
    state, tokens = (
        offload_opt.abstract_state(contender.tx, params),
        target.abstract(batch, PartitionSpec("data")),
    )
    traced = offload_opt.jit(step, donate_argnums=(0, 1)).trace(params, state, tokens)
    compiled, count = target.compile(traced, overlap=row.devices == 1), model.size / row.devices
    return (
        f"device {compiled.device_peak / 2**30:5.1f} GiB, "
        f"{compiled.device_peak / (2 * count):.2f} x weights; bytes a parameter: "
        f"host {compiled.host_peak / count:4.1f}, "
        f"link {compiled.module().link_bytes() / count:4.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batch", type=int, default=4, help="sequences of 1,024 tokens a device")
    args = parser.parse_args()
    print(f"Compiled only, for an H100, with JAX {jax.__version__}.")
    for name in args.rows:
        figures = child.run(measure, name, args.layers, args.batch, timeout=900)
        print(f"{name:16}{figures}", flush=True)


if __name__ == "__main__":
    main()
