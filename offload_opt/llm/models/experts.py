"""A mixture of experts: each token goes to the few that its router scores highest. None is dropped.

The experts' matrices are leaves shaped (experts, rows, columns), with the layers in front.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from offload_opt.llm.models import grouped, parts
from offload_opt.llm.models.aliases import Shape, Shapes, Weights
from offload_opt.llm.models.config import Config, Experts
from offload_opt.llm.models.parts import DOWN, UP
from offload_opt.llm.models.tensors import Tensor, Within

MATRICES = {"experts_gate": "gate_proj", "experts_up": "up_proj", "experts_down": "down_proj"}
SCALES = "experts_gain"
"""A layer may have this weight, which multiplies the share of each expert."""
_BIASES = [f"{name}_bias" for name in MATRICES]


class Routed(NamedTuple):
    inputs: jax.Array
    scores: jax.Array
    """The choice is made from these stored values, so the backward pass cannot make another."""


class Tally(NamedTuple):
    """For each row and expert, a sum over tokens and layers."""

    choices: jax.Array
    """How often the expert was chosen."""
    probabilities: jax.Array
    """What the router gave it, whether it was chosen or not."""


def shapes(config: Config) -> Shapes:
    assert config.experts is not None
    count, hidden, width = config.experts.count, config.experts.hidden, config.width
    found: Shapes = {"router": (width, count)}
    found |= {"experts_gate": (count, width, hidden), "experts_up": (count, width, hidden)}
    found["experts_down"] = count, hidden, width
    if config.experts.biased:
        found |= {f"{name}_bias": (*shape[:-2], shape[-1]) for name, shape in found.items()}
    return found | ({"shared_router": (width, 1)} if config.experts.has_shared else {})


def tensors(config: Config) -> Iterator[Tensor]:
    assert config.experts is not None
    scorers = parts.dense_tensors(
        router=config.experts.modules[0], shared_router="mlp.shared_expert_gate"
    )
    for name, shape in shapes(config).items():
        if name in scorers:
            yield Tensor(scorers[name], (name,), shape)
        else:
            yield from _of_each_expert(config.experts, name, shape[1:])


def _of_each_expert(experts: Experts, name: str, shape: Shape) -> Iterator[Tensor]:
    """A checkpoint may hold all experts in one tensor, and there join their gates to their ups."""
    module, is_bias = experts.modules[1], name.endswith("_bias")
    own = MATRICES[name.removesuffix("_bias")]
    *inputs, outputs = shape
    joined, columns = own, slice(None)
    if own != "down_proj":
        start = ("gate_proj", "up_proj").index(own)
        halves = slice(start * outputs, (start + 1) * outputs)
        joined, outputs = "gate_up_proj", 2 * outputs
        columns = slice(start, None, 2) if experts.interleaved else halves
    if experts.interleaved:  # Such a checkpoint also has the outputs last, as we do.
        whole, part = (*inputs, outputs), (*[slice(None)] * len(inputs), columns)
    else:
        whole, part = (outputs, *inputs), (columns,)
    joined = f"{module}.{joined}{'_bias' if is_bias else ''}"
    for number in range(experts.count):
        apart = f"{module}.{number}.{own}.{'bias' if is_bias else 'weight'}"
        within = Within(joined, (experts.count, *whole), (number, *part))
        yield Tensor(apart, (name,), shape, (number,), not experts.interleaved, within)


def shared(config: Config, x: jax.Array, weights: Weights) -> jax.Array:
    """The expert that every token goes to, with a weight of its own."""
    return jax.nn.sigmoid(x @ weights["shared_router"]) * parts.mlp(config, x, weights)


def route(x: jax.Array, weights: Weights) -> Routed:
    scores = x @ weights["router"]
    return Routed(x, scores + weights["router_bias"] if "router_bias" in weights else scores)


def apply(
    config: Config,
    routed: Routed,
    counted: jax.Array | None,
    weights: Weights,
    *,
    fp8: bool = False,
) -> tuple[jax.Array, Tally | None]:
    assert config.experts is not None
    probabilities = jax.nn.softmax(routed.scores.astype(jnp.float32))
    shares, chosen = jax.lax.top_k(probabilities, config.experts.active)
    if config.experts.normalizes:
        shares /= shares.sum(-1, keepdims=True)
    if SCALES in weights:
        shares *= weights[SCALES].astype(jnp.float32)[chosen]
    own = {name: weights[name] for name in (*MATRICES, *_BIASES) if name in weights}
    for name in MATRICES:
        if name + DOWN in weights:
            own[name + DOWN], own[name + UP] = parts.factors(weights, name, routed.inputs.dtype)
    expert, rows = functools.partial(_expert, config), (routed.inputs, chosen, shares)
    added = grouped.apply(expert, rows, own, in_fp8=MATRICES if fp8 else ())
    if counted is None:
        return added, None
    choices = jax.nn.one_hot(chosen, config.experts.count).sum(-2)
    return added, Tally(*((x * counted[..., None]).sum(1) for x in (choices, probabilities)))


def _expert(config: Config, x: jax.Array, shares: jax.Array, own: Weights) -> jax.Array:
    def times(x: jax.Array, name: str) -> jax.Array:
        product = x @ own[name]
        return product + x @ own[name + DOWN] @ own[name + UP] if name + DOWN in own else product

    gate, up = times(x, "experts_gate"), times(x, "experts_up")
    if "experts_gate_bias" in own:
        gate, up = gate + own["experts_gate_bias"], up + own["experts_up_bias"]
    # With the share applied first, its gradient does not need the last product again.
    result = times((_gated(config, gate, up) * shares[:, None]).astype(x.dtype), "experts_down")
    if "experts_down_bias" in own:
        result += (shares[:, None] * own["experts_down_bias"]).astype(x.dtype)
    return result


def _gated(config: Config, gate: jax.Array, up: jax.Array) -> jax.Array:
    clamped = config.experts and config.experts.clamped
    if not clamped:
        return parts.activate(config, gate) * up
    gate, up = gate.clip(max=clamped.limit), up.clip(-clamped.limit, clamped.limit)
    return gate * jax.nn.sigmoid(clamped.steepness * gate) * (up + 1)
