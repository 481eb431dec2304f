"""Host Adam against the memory bandwidth limit, MultiSteps, and the cost model's host term."""

import jax
import jax.numpy as jnp
import optax
from jax.experimental.xla_metadata import set_xla_metadata

import offload_opt
from benchmarks import pytorch, timing
from offload_opt import _compat
from offload_opt._compiler.analysis import slicing
from offload_opt._hlo import hook, proto
from offload_opt._tools import measure

SHAPES = [(2048, 4096)] * 8
MICRO_STEPS = 8


def arrays() -> list[jax.Array]:
    return [jnp.full(shape, 0.01, jnp.float32) for shape in SHAPES]


def adam() -> None:
    tx = offload_opt.offload(optax.scale_by_adam())
    grads = arrays()
    # As beside an accelerator: the state is updated in place, and the update has its own buffer.
    update = offload_opt.jit(lambda spare, s, g: tx.update(g, s), donate_argnums=(0, 1))
    scale = offload_opt.jit(
        offload_opt.on_host(lambda _, s: (None, jax.tree.map(lambda x: 0.999 * x, s))),
        donate_argnums=1,
    )
    calls = {
        "limit: three arrays scaled in place": timing.looping(
            lambda s: scale(None, s)[1],
            offload_opt.jit(offload_opt.on_host(lambda _, s: (None, s)))(
                None, [arrays() for _ in range(3)]
            )[1],
        ),
        "ours": timing.looping(lambda c: update(*c, grads), (arrays(), tx.init(arrays()))),
    }
    times = timing.interleaved(calls | pytorch.contenders(SHAPES), 9)
    for name, took in times.items():
        print(
            f"  {name:38}{took!s:24}{took.median / next(iter(times.values())).median:.2f} x limit"
        )


def slices() -> None:
    """A GPU's host code for one layer, as the XLA pass hands it to the CPU compiler."""
    if not hook.is_wanted():
        return
    adam = optax.scale_by_adam()

    def code(index: jax.Array, grads: jax.Array, *wholes: jax.Array) -> tuple[jax.Array, ...]:
        with set_xla_metadata(**{proto.MARK: hook.version()}):  # pyright: ignore[reportArgumentType]
            mu, nu = (slicing.read(x, index, 0, len(x)) for x in wholes)
            update, new = adam.update(grads, optax.ScaleByAdamState(index, mu, nu))
            pairs = zip(wholes, new[1:], strict=True)  # pyright: ignore
            return update, *(slicing.write(whole, x, index, 0) for whole, x in pairs)  # pyright: ignore

    code.__name__ = f"{proto.MARK}.result_1_over_2.result_2_over_3"
    hook.register("cpu", hook.HOST_CODE_ONLY)
    calls, run = {}, jax.jit(code, donate_argnums=1)
    with jax.default_device(jax.devices("cpu")[0]):
        for layers in (2, 8, 32):
            carry = [jnp.ones((count, *SHAPES[0])) for count in (1, layers, layers)]
            calls[f"of {layers} layers"] = timing.looping(lambda c: run(1, *c), carry)
    for name, took in timing.interleaved(calls, 9).items():
        print(f"  {name:38}{took}")


def multi_steps() -> None:
    stock = optax.MultiSteps(optax.adamw(1e-3), MICRO_STEPS)
    # In a chain the object cannot be recognized, so it runs as optax wrote it.
    optimizers = {"as optax runs it": optax.chain(stock.gradient_transformation()), "ours": stock}
    grads, calls = arrays(), {}
    for name, inner in optimizers.items():
        tx = offload_opt.offload(inner)
        apply = offload_opt.jit(tx.apply, donate_argnums=(1, 2))

        def cycle(carry: tuple, apply=apply) -> tuple:  # noqa: ANN001
            for _ in range(MICRO_STEPS):
                carry = apply(grads, carry[1], carry[0])
            return carry

        calls[name] = timing.looping(cycle, (arrays(), tx.init(grads)))
    for name, took in timing.interleaved(calls, 3).items():
        print(f"  {name:38}{took}")


def host_term() -> None:
    """The rate comes from one size, as `doctor` measures it, and predicts the others."""
    link = measure.link_rate(2**25)
    rate = measure.host_rate(2**25, link)
    for elements in (2**24, 3 * 2**24, 10 * 2**24):
        seconds, host_bytes, link_bytes = measure.adam_seconds(elements)
        modelled = (
            host_bytes / rate / 1e9 + (jax.default_backend() != "cpu") * link_bytes / link / 1e9
        )
        print(
            f"  {elements:>12,} parameters: measured {1e3 * seconds:.1f}, modelled "
            f"{1e3 * modelled:.1f} ({modelled / seconds - 1:+.0%})"
        )


def main() -> None:
    _compat.avoid_absent_accelerators(cpu_only=False)
    print(f"Executed on {timing.machine()}. Milliseconds: median (range).")
    print("Adam on 67M parameters")
    adam()
    print("Adam on one layer of 8M parameters")
    slices()
    print(f"MultiSteps on 67M parameters, a cycle of {MICRO_STEPS} micro-steps")
    multi_steps()
    print("The cost model")
    host_term()


if __name__ == "__main__":
    main()
