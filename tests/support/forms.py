"""One Llama, written in the other ways that people write one."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

import offload_opt
from tests.support import plain_apply, runtime


def each(change):
    return functools.partial(jax.tree.map, change)


def scan(layer, x, stack):
    return lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, stack)[0]


def second_axis(layer, x, stack):
    return scan(layer, x, each(lambda w: w.swapaxes(0, 1))(stack))


def in_turn(layer, x, stacks):
    return functools.reduce(functools.partial(scan, layer), stacks, x)


def in_pairs(layer, x, stack):
    def pair(x, w):
        return layer(layer(x, each(lambda a: a[0])(w)), each(lambda a: a[1])(w))

    return scan(pair, x, each(lambda w: w.reshape(-1, 2, *w.shape[1:]))(stack))


def halves(stack):
    count = len(stack["q"]) // 2
    return [each(lambda w: w[:count])(stack), each(lambda w: w[count:])(stack)]


def clipped(grads):
    factor = jnp.minimum(1, 0.5 / optax.tree.norm(optax.tree.cast(grads, jnp.float32)))
    return each(lambda g: g * factor.astype(g.dtype))(grads)


def muon():
    def matrices(x):
        return optax.contrib.MuonDimensionNumbers(1, 2) if x.ndim == 3 and x.shape[1] > 2 else None

    # Orthogonalizing would blow up the rounding of a gradient of low rank, but for this `eps`.
    return optax.contrib.muon(0.1, eps=10.0, muon_weight_dimension_numbers=each(matrices))


@dataclasses.dataclass(frozen=True)
class Form:
    stored_as: Callable = lambda stack: stack
    through: Callable = scan
    optimizer: optax.GradientTransformation = runtime.ADAM
    gradients: str = "device"
    casts: bool = False
    """Whether the weights are float32, and cast at the top of the loss."""
    passes: int = 1
    change: Callable = lambda grads: grads

    @property
    def dtype(self):
        return jnp.float32 if self.casts else jnp.bfloat16

    def stored(self, params):
        return params | {"layers": self.stored_as(params["layers"])}

    def offloaded(self, masters=True, **options):
        wide = jnp.float32 if masters and not self.casts else None
        options = {"master_dtype": wide, "gradients": self.gradients} | options
        return offload_opt.offload(self.optimizer, **options)

    def gradient(self, model, params, tokens):
        def one_pass(params, tokens):
            x = self.through(model._layer, params["embed"][tokens], params["layers"])
            # Without it the loss is in the hundreds, and training magnifies bfloat16's rounding.
            x *= lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)
            logits = ((x * params["norm"]) @ params["head"].T).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[::-1]).mean()

        def loss(params):
            params = optax.tree.cast(params, jnp.bfloat16 if self.casts else None)
            losses = [one_pass(params, (tokens + n) % model.vocab) for n in range(self.passes)]
            return losses[0] if self.passes == 1 else jax.nn.softplus(losses[0] - 0.5 * losses[1])

        return self.change(jax.grad(loss)(params))

    def step(self, model, tx):
        def step(params, state, tokens):
            is_ours = hasattr(tx, "apply")
            grads = self.gradient(
                model, offload_opt.to_device(params) if is_ours else params, tokens
            )
            params, state = (tx.apply if is_ours else plain_apply(tx))(grads, state, params)
            return params, state, optax.tree.norm(optax.tree.cast(grads, jnp.float32))

        return step

    def train(self, model, tx, params, batches):
        jit = offload_opt.jit if hasattr(tx, "apply") else jax.jit
        step, state = jit(self.step(model, tx), donate_argnums=(0, 1)), tx.init(params)
        for batch in batches:
            params, state, norm = step(params, state, batch)
        return params, state, norm


FORMS = {
    "layers on axis 1": Form(each(lambda w: w.swapaxes(0, 1)), second_axis),
    "two stacks": Form(halves, in_turn),
    "pairs of layers": Form(through=in_pairs),
    "cast first": Form(casts=True),
    "two passes": Form(passes=2, gradients="host"),
    "clipped by hand": Form(change=clipped, gradients="host"),
    "clipped MultiSteps": Form(optimizer=optax.MultiSteps(runtime.CLIPPED, 2), gradients="host"),
    "Muon": Form(optimizer=muon()),
}
