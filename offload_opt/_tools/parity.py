"""Small donated steps, compared with plain optax on this machine's first device."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from offload_opt._backends.gate import Trial
from offload_opt._compat import Array
from offload_opt._flat import PyTree
from offload_opt._jit.jitted import Jitted
from offload_opt._optimizer.transform import apply_any, offload
from offload_opt._state.placing import place
from offload_opt._state.transfers import abstract_state, to_device, to_host

_LAYERS, _WIDTH, _HIDDEN = 4, 128, 1024
"""A layer's matrix is then large enough for two of the host's threads."""
_ADAM = optax.adamw(0.01, eps=1.0)
"""With a usual `eps`, a gradient near zero would turn rounding into a whole step."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to train a small residual network."""

    name: str
    mode: str = "host"
    scanned: bool = True
    masters: bool = False
    """Whether the weights are bfloat16, with float32 masters."""
    clip: bool = False
    gradients: str = "device"
    host_weights: bool = False
    tokens: int = 8

    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), _ADAM) if self.clip else _ADAM

    def offloaded(self) -> optax.GradientTransformation:
        return offload(
            self.optimizer(),
            mode=self.mode,
            gradients=self.gradients,
            master_dtype=jnp.float32 if self.masters else None,
        )

    def arguments(self) -> tuple[PyTree, np.ndarray]:
        """The weights and a batch."""
        random, dtype = np.random.default_rng(0), jnp.bfloat16 if self.masters else np.float32

        def matrix(*shape: int) -> np.ndarray:
            return random.normal(0, shape[-2] ** -0.5, shape).astype(dtype)

        def layer(*lead: int) -> PyTree:
            return {"up": matrix(*lead, _WIDTH, _HIDDEN), "down": matrix(*lead, _HIDDEN, _WIDTH)}

        layers = layer(_LAYERS) if self.scanned else [layer() for _ in range(_LAYERS)]
        batch = random.normal(size=(self.tokens, _WIDTH)).astype(dtype)
        return {"layers": layers, "head": matrix(_WIDTH, _HIDDEN)}, batch

    def loss(self, params: PyTree, x: Array) -> Array:
        # Rematerialized weights would be read from a copy, which hides a fetch that comes early.
        layer = _layer if self.scanned else jax.checkpoint(_layer)
        params = optax.tree.cast(params, x.dtype)
        if self.scanned:
            x, _ = jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, params["layers"])
        else:
            for weights in params["layers"]:
                x = layer(x, weights)
        return jnp.square(x @ params["head"]).astype(jnp.float32).mean()


def _layer(x: Array, weights: PyTree) -> Array:
    return x + jnp.tanh(x @ weights["up"]) @ weights["down"]


FIRST_USE = (
    Case("separate layers", scanned=False, clip=True, tokens=2048),
    Case("weights on the host", masters=True, host_weights=True),
)
"""Together they take every rewrite of the XLA pass. See `test_the_check_takes_each_rewrite`."""
WIDER = (
    *FIRST_USE,
    Case("gradients and weights on the host", clip=True, gradients="host", host_weights=True),
    Case('mode="stream"', mode="stream", masters=True),
    Case('mode="stream" and clipping', mode="stream", clip=True, host_weights=True),
    Case("master weights and clipping", masters=True, clip=True),
    Case("separate layers on the host", scanned=False, masters=True, host_weights=True),
)


def is_sound(trial: Trial) -> bool:
    return all(matches(case, trial) for case in FIRST_USE)


def failures() -> Iterator[str]:
    """Names each case of the wider set that goes wrong."""
    yield from (case.name for case in WIDER if not matches(case))
    for mode in ("host", "stream"):
        if not non_finite_values_match(mode):
            yield f'mode="{mode}" and gradients that are not finite'


def matches(case: Case, trial: Trial | None = None) -> bool:
    """Whether the weights move as under plain optax, and the state ends up the same."""
    start, batch = case.arguments()
    wide = jax.tree.map(lambda x: x.astype(np.float32), start)
    want_params, want_state = _train(case.loss, case.optimizer(), _on_device(wide), batch)
    placed = to_host(start) if case.host_weights else _on_device(start)
    params, state = _train(case.loss, case.offloaded(), placed, batch, trial)
    if case.masters:
        rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), state.master.weights)
        if not jax.tree.all(jax.tree.map(np.array_equal, params, rounded)):
            return False
        params, state = state.master.weights, state.inner
    got, want = (jax.tree.map(np.subtract, x, wide) for x in (params, want_params))
    # A card may multiply float32 matrices with ten bits. A wrong buffer is off by about 1.
    tolerance = 0.1 if case.masters else 0.02

    def is_close(got: np.ndarray, want: np.ndarray) -> bool:
        return bool(np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want))

    return jax.tree.all(jax.tree.map(is_close, (got, state), (want, want_state)))


def non_finite_values_match(mode: str) -> bool:
    ramp = np.linspace(-1, 1, 3 * 2**17, dtype=np.float32).reshape(3, -1)
    ramp[0, :3] = np.nan, np.inf, -np.inf

    def loss(params: PyTree, _: None) -> Array:
        return jax.lax.scan(lambda x, w: (x + w * w * x, None), params[0], params[1])[0].sum()

    def train(tx: optax.GradientTransformation) -> list[np.ndarray]:
        return jax.tree.leaves(_train(loss, tx, _on_device([ramp[0], ramp[1:]]), None))

    for inner in (optax.adamw(0.1), optax.adamax(0.1)):
        for got, want in zip(train(offload(inner, mode=mode)), train(inner), strict=True):
            if not np.allclose(got, want, rtol=1e-3, atol=1e-5, equal_nan=True):
                return False
    return True


def _on_device(tree: PyTree) -> PyTree:
    return jax.device_put(jax.tree.map(np.copy, tree), jax.local_devices()[0])


def _step(loss: Callable[..., Array], tx: optax.GradientTransformation, trial: Trial | None) -> Any:
    def step(params: PyTree, state: PyTree, batch: Any) -> tuple[PyTree, PyTree]:
        return apply_any(tx, jax.grad(loss)(to_device(params), batch), state, params)

    return Jitted(step, {"donate_argnums": (0, 1)}, trial=trial)


def _train(
    loss: Callable[..., Array],
    tx: optax.GradientTransformation,
    params: PyTree,
    batch: Any,
    trial: Trial | None = None,
) -> PyTree:
    """Two steps, the second of which reads state that the first wrote in place."""
    # From NumPy, which saves compiling `init`. Masters of zero are reloaded from the weights.
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract_state(tx, params))
    step, state = _step(loss, tx, trial), place(tx, zeros, params)
    for _ in range(2):
        params, state = step(params, state, batch)
    return jax.tree.map(np.array, (params, state))
