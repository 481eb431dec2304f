"""Spends what a step leaves of the device, the RAM and the link on a faster step.

A layer recomputes its forward pass for the backward pass. Each result that it saves instead spares
some of that work. Larger pieces make better use of the card. The sizes here are only estimates: the
caller compiles the proposed step, and takes it if it fits and is faster.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from offload_opt import STRATEGIES, hardware
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.training import Rows, Training

_DEVICE_SHARE, _RAM_SHARE = 0.9, 0.95
"""That a faster step may fill. The rest is for others."""
_SHARE_BEFORE_XLA_RECOMPUTES = 0.8
"""Of the device. Only a step that moves something to the host is safe from that."""
_PROCESS_BYTES = 5 * 2**30
"""The RAM that a step takes beside its arrays, once no weight is staged for the CPU."""
_POOL_MARGIN = 1.02
"""The pinned pool is this much larger than its arrays."""
_GOOD_PIECE, _GOOD_HEAD_PIECE = 4096, 2048
"""Tokens. With fewer, adding to a weight's float32 sum takes about as long as the matmul."""
_LAYERS_ON_THE_DEVICE = 3
"""Of saved results that wait on the host: one in use, one on its way, and a copy between turns."""
_FREED_SHARE = 0.85
"""Of the layers' share of the weights. The embedding and the head still come to the device."""
_ATTENTION_COST = {"plain": 5.0, "cudnn": 1.5, "stand-in": 1.5}
"""Of one FLOP, beside a matmul's."""


class _Result(NamedTuple):
    """For one token in one layer."""

    name: str
    nbytes: int
    flops: float


class _Spare(NamedTuple):
    """Bytes, of each device and of the machine."""

    device: float
    ram: float


def proposal(
    training: Training, plan: Any, names: Collection[str] | None, *, may_change_rows: bool
) -> tuple[Decoder, Rows, str]:
    """The model, the rows and the strategy, which is one of any `names`.

    `plan` is that of `training`, and has a strategy that fits.
    """
    best = plan.best
    ram = _RAM_SHARE * (plan.host_memory or 0)
    share = _DEVICE_SHARE if best.link_bytes else _SHARE_BEFORE_XLA_RECOMPUTES
    spare = _Spare(share * plan.capacity - best.device_peak, ram - best.host_ram)
    as_it_is = *_spent(training, plan, spare, may_change_rows), best.strategy

    # With the weights on the host too, the device has room for much more of the rest.
    moved = dataclasses.replace(STRATEGIES[best.strategy], weights="host")
    name = next((name for name, placement in STRATEGIES.items() if placement == moved), None)
    if name in (None, best.strategy) or name not in (names or STRATEGIES):
        return as_it_is
    leaves = jax.tree.leaves((training.params, training.frozen))
    weights = sum(x.size * x.dtype.itemsize for x in leaves)
    freed = weights * (1 - _LAYERS_ON_THE_DEVICE / training.model.layers) / training.mesh.size
    ram -= _POOL_MARGIN * (best.host_peak + weights) + _PROCESS_BYTES
    spare = _Spare(spare.device + freed * _FREED_SHARE, ram)
    if spare.ram < 0 or best.placement.activations == "device":
        return as_it_is
    other = *_spent(training, plan, spare, may_change_rows), name
    return max(as_it_is, other, key=lambda x: (_spared(training, x[0]), x[1].batch))


def _spent(
    training: Training, plan: Any, spare: _Spare, may_change_rows: bool
) -> tuple[Decoder, Rows]:
    model, rows, summed = training.model, training.rows, plan.best.placement.summed
    tokens = rows.tokens // training.mesh.size // summed
    if training.frozen is None:  # A frozen weight has no sum, and so gains little.
        may_double = may_change_rows and summed == 1
        model, rows, left = _with_larger_pieces(training, tokens, spare.device, may_double)
        spare = spare._replace(device=left)
    room = _room_a_layer(training, plan, spare) / tokens
    return model.run_with(saved=_worth_the_most(_results(training), room)), rows


def _with_larger_pieces(
    training: Training, tokens: int, spare: float, may_double: bool
) -> tuple[Decoder, Rows, float]:
    """For this many tokens on each device. Also returns what is left of `spare`."""
    model, rows = training.model, training.rows
    logits = min(_GOOD_HEAD_PIECE, tokens) * model.vocab
    if 0 < (needed := 6 * (logits - model.execution.piece_logits)) <= spare:
        model, spare = model.run_with(piece_logits=logits), spare - needed

    piece = rows.batch // training.mesh.size * rows.length
    needed = piece * 16 * (model.hidden + 2 * model.width)
    can_double = 2 * piece <= min(_GOOD_PIECE, tokens // 2) and rows.micro_batches % 2 == 0
    if may_double and can_double and needed <= spare:
        halved = rows.micro_batches // 2
        rows = dataclasses.replace(rows, batch=2 * rows.batch, micro_batches=halved)
        spare -= needed
    return model, rows, spare


def _spared(training: Training, model: Decoder) -> float:
    return sum(x.flops for x in _results(training) if x.name in model.execution.saved)


def _results(training: Training) -> list[_Result]:
    model, weights = training.model, training.params | (training.frozen or {})
    itemsize, shapes = jnp.dtype(weights["embed"].dtype).itemsize, model.parameters()["layers"]
    found = []
    for name in model.dense_names():
        rows, columns = shapes[name].shape[-2:]
        # The backward pass does not read a layer's last product, so saving that spares nothing.
        flops = 2 * rows * columns if name != "down" else 0
        found.append(_Result(name, itemsize * columns, flops))
    width, seen = (
        model.heads * model.head,
        min(training.rows.length, 2 * (model.window or math.inf)),
    )
    flops = 2 * seen * width * _ATTENTION_COST[model.execution.attention]
    return [*found, _Result("attention", itemsize * width + 4 * model.heads, flops)]


def _room_a_layer(training: Training, plan: Any, spare: _Spare) -> float:
    """The bytes that each layer may save on each device, for all its tokens."""
    model, best, devices = training.model, plan.best, training.mesh.size
    if best.placement.activations == "device":
        return spare.device / model.layers
    in_ram = spare.ram / _POOL_MARGIN / devices / model.layers
    # They leave during the forward pass, which takes about a quarter of the device's time.
    forward_seconds = (best.step_seconds - best.added_seconds) / 4 / best.placement.summed
    leaving = best.link_bytes / 2 / best.placement.summed
    link = hardware.chip(plan.target, plan.capacity).link * 1e9
    on_the_link = (forward_seconds * link - leaving) / model.layers
    return min(spare.device / _LAYERS_ON_THE_DEVICE, in_ram, on_the_link)


def _worth_the_most(results: list[_Result], room: float) -> tuple[str, ...]:
    """Those that spare the most work for their size, and of equal ones the largest first."""
    saved = []
    for result in sorted(results, key=lambda x: (x.flops / x.nbytes, x.nbytes), reverse=True):
        if result.flops and result.nbytes <= room:
            saved.append(result.name)
            room -= result.nbytes
    return tuple(saved)
