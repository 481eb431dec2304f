"""Attention between one block of queries and one block of keys, forwards and backwards.

Queries, keys and values are shaped (rows, tokens, heads, width), and several query heads may share
a key's head. A mask is shaped (rows, queries, keys), and is true where a query sees a key.
"""

import abc
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

Gradients = tuple[jax.Array, jax.Array, jax.Array]
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
_UNSEEN = -(2.0**41)
"""The score of a masked pair. It is finite, so that a query which sees no key gives no NaN."""


class Pair(NamedTuple):
    q: jax.Array
    k: jax.Array
    v: jax.Array
    mask: jax.Array | None
    is_causal: bool
    """Whether they are the same tokens, so that each query also sees no later key."""


class Softmax(NamedTuple):
    result: jax.Array
    log_totals: jax.Array
    """The log of each query's sum over its keys, in float32, shaped (rows, heads, tokens)."""


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Its fields say how a row is cut for it."""

    block: int = 1024
    """The most tokens in a block."""
    multiple: int = 1
    """A block's tokens are a multiple of this."""
    wide: tuple[int, ...] = ()
    """Blocks along each side of a wide pair, for each size of those, from the largest."""

    @abc.abstractmethod
    def forward(self, pair: Pair) -> Softmax: ...

    @abc.abstractmethod
    def backward(self, pair: Pair, whole: Softmax, gradient: jax.Array) -> Gradients:
        """This pair's part of the gradients. `whole` is over all the keys of the row."""


class Plain(Kernel):
    """In the einsums, `b` is a row, `k` a key's head, `g` one of the query heads that share it, `q`
    a query, `s` a key, and `d` a head's width."""

    def forward(self, pair: Pair) -> Softmax:
        scores = self._scores(pair)
        peaks = scores.max(-1)
        shares = jnp.exp(scores - peaks[..., None])
        totals = shares.sum(-1)
        weighted = _einsum("bkgqs,bskd->bkgqd", shares.astype(pair.v.dtype), pair.v)
        result = jnp.moveaxis(weighted / totals[..., None], 3, 1).reshape(pair.q.shape)
        return Softmax(result, jax.lax.collapse(peaks + jnp.log(totals), 1, 3))

    def backward(self, pair: Pair, whole: Softmax, gradient: jax.Array) -> Gradients:
        q, k, v = self._grouped(pair.q, pair), pair.k, pair.v
        scores, incoming = self._scores(pair), self._grouped(gradient, pair)
        log_totals, means = (
            x.reshape(*scores.shape[:-1], 1)
            for x in (whole.log_totals, mean_gradients(whole, gradient))
        )
        shares = jnp.exp(scores - log_totals)
        of_shares = _einsum("bqkgd,bskd->bkgqs", incoming, v)
        of_products = (shares * (of_shares - means) / math.sqrt(q.shape[-1])).astype(q.dtype)
        return (
            _einsum("bkgqs,bskd->bqkgd", of_products, k).reshape(pair.q.shape),
            _einsum("bkgqs,bqkgd->bskd", of_products, q),
            _einsum("bkgqs,bqkgd->bskd", shares.astype(v.dtype), incoming),
        )

    @staticmethod
    def _grouped(x: jax.Array, pair: Pair) -> jax.Array:
        return x.reshape(*x.shape[:2], pair.k.shape[2], -1, x.shape[3])

    def _scores(self, pair: Pair) -> jax.Array:
        products = _einsum("bqkgd,bskd->bkgqs", self._grouped(pair.q, pair), pair.k)
        is_seen = True if pair.mask is None else pair.mask[:, None, None]
        if pair.is_causal:
            is_seen &= jnp.tri(pair.q.shape[1], dtype=bool)
        return jnp.where(is_seen, products / math.sqrt(pair.q.shape[-1]), _UNSEEN)


def mean_gradients(whole: Softmax, gradient: jax.Array) -> jax.Array:
    """The gradient of each query's shares, averaged over its keys. Shaped like `log_totals`."""
    return (whole.result.astype(jnp.float32) * gradient).sum(-1).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Cudnn(Kernel):
    """NVIDIA's fused kernels, which never write the scores.

    `jax.nn.dot_product_attention` rounds `log_totals` to 16 bits, and its gradient cannot be given
    those of a whole row. So this calls the two halves beneath it. They are private to JAX, and
    `attention.fused_kernel_agrees` checks them before a run relies on them.
    """

    block: int = 2048
    multiple: int = 64
    """cuDNN refuses a mask for an odd length, and works on tiles of this many tokens."""
    wide: tuple[int, ...] = (8, 2)

    def forward(self, pair: Pair) -> Softmax:
        return Softmax(*self._call("fwd", pair, is_training=True))

    def backward(self, pair: Pair, whole: Softmax, gradient: jax.Array) -> Gradients:
        saved = {"activation": whole.log_totals, "fwd_output": whole.result}
        return tuple(self._call("bwd", pair, grad_output=gradient, **saved))

    @staticmethod
    def _call(half: str, pair: Pair, **own: Any) -> Any:
        from jax._src.cudnn import fused_attention_stablehlo as cudnn

        kernel: Callable[..., Any] = getattr(cudnn, f"_dot_product_attention_{half}_impl")
        unused = jnp.zeros(0, pair.q.dtype)
        arguments = {
            **{"query": pair.q, "key": pair.k, "value": pair.v},
            "bias": unused if pair.mask is None else _bias(pair.mask, pair.q),
            "variadic_args": (pair.mask is not None, False),  # A bias, and no gradient for it.
            "mask_type": cudnn.MaskType.CAUSAL if pair.is_causal else cudnn.MaskType.NO_MASK,
            "scale": 1 / math.sqrt(pair.q.shape[-1]),
            "layout": cudnn.AttentionLayout.BTNH.value,
            **{"seed": 0, "dropout_rate": 0.0, "sliding_window_length": None},
            **dict.fromkeys(("q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets"), unused),
            **dict.fromkeys(("page_table_k", "page_table_v"), unused),
        }
        if "score_mod" in inspect.signature(kernel).parameters:  # JAX 0.10.2 has none.
            arguments |= {"score_mod": None, "score_mod_args": ()}
        return kernel(**arguments, **own)


def _bias(mask: jax.Array, q: jax.Array) -> jax.Array:
    return jnp.where(mask[:, None], 0, _UNSEEN).astype(q.dtype)


class StandIn(Cudnn):
    """Has the operands, results and workspace of `Cudnn`, which a plan cannot compile with no card.

    It is for plans, and cannot run. `test_the_stand_in_has_cudnns_memory` compares the two.
    """

    def forward(self, pair: Pair) -> Softmax:
        rows, tokens, heads, _ = pair.q.shape
        log_totals = jax.ShapeDtypeStruct((rows, heads, tokens), jnp.float32)
        return Softmax(*self._like(pair, [], [pair.q, log_totals], matmuls=2, workspace=0))

    def backward(self, pair: Pair, whole: Softmax, gradient: jax.Array) -> Gradients:
        # As cuDNN 9.25 asks for on an RTX 4090. Where heads share their keys and values, it also
        # holds those two gradients for each query head, in 16 bits, before their sum.
        shares_keys = pair.k.shape[2] < pair.q.shape[2]
        workspace = (8 + 4 * shares_keys) * pair.q.size + 4 * whole.log_totals.size + 128
        results = [pair.q, pair.k, pair.v]
        return tuple(self._like(pair, [*whole, gradient], results, 5, workspace))

    @staticmethod
    def _like(
        pair: Pair, others: list[jax.Array], results: list[Any], matmuls: int, workspace: int
    ) -> Any:
        operands = [pair.q, pair.k, pair.v, *others]
        if pair.mask is not None:
            operands.append(_bias(pair.mask, pair.q))
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        types.append(jax.ShapeDtypeStruct((workspace,), jnp.uint8))
        flops = matmuls * pair.q.size * pair.k.shape[1] * (1 if pair.is_causal else 2)
        with set_xla_metadata(flops=flops):
            return jax.ffi.ffi_call("fused_attention_stand_in", types)(*operands)[:-1]
