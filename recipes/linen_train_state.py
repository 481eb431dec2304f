"""Trains a small byte-level model with Flax Linen's `TrainState` and offloaded state."""

import pathlib
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent))

import offload_opt
from offload_opt.linen import TrainState
from recipes import data, loop, options


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Conv(256, (8,), padding="CAUSAL")(nn.Embed(256, 64)(tokens))
        return nn.Dense(256)(nn.gelu(x))


def step(state: TrainState, tokens: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    with jax.named_scope("gradients"):
        loss, grads = jax.value_and_grad(loss_of)(state.params)
    with jax.named_scope("optimizer"):
        return state.apply_gradients(grads=grads), loss


def main(argv: list[str] | None = None) -> None:
    args = options.parser(__doc__, "linen").parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    corpus = data.Corpus.load(args.text, args.field, data.encode_bytes, args.seq_len, args.out)
    model = Model()
    params = jax.jit(model.init)(jax.random.key(args.seed), jnp.zeros((1, args.seq_len), jnp.int32))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=options.optimizer(args, 3e-3))
    state = state.replace(
        step=jnp.int32(0)
    )  # An array, so that a checkpoint gives back the same type.
    loop.report_memory(state.params, state.opt_state)
    loop.train(
        args,
        offload_opt.jit(step, donate_argnums=0),
        state,
        lambda n: corpus.batch(args.seed, n, args.batch),
    )


if __name__ == "__main__":
    options.run(main)
