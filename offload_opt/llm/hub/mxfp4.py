"""Reads MXFP4, in which gpt-oss publishes its experts. Bfloat16 holds its values exactly.

A tensor shaped (experts, inputs, outputs) is stored in two halves. Its blocks, shaped (experts,
outputs, inputs / 32, 16), have two 4-bit floats in each byte. Its scales have a power of two for
each block.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from offload_opt.llm.models.aliases import Shape

HALVES = "_blocks", "_scales"
"""What they add to the tensor's name."""
Part = tuple[int | slice, ...]
_BYTES_A_BLOCK = 16


def unpacked_shape(blocks: Shape, scales: Shape) -> Shape | None:
    """None if halves of these shapes make no tensor."""
    if len(scales) != 3 or blocks != (*scales, _BYTES_A_BLOCK):
        return None
    experts, outputs, groups = scales
    return experts, 2 * _BYTES_A_BLOCK * groups, outputs


def read(read_half: Callable[[str, Part], np.ndarray], part: Part) -> np.ndarray:
    """That part of a tensor. Only its experts and its outputs are read and unpacked."""
    experts, inputs, outputs = *part, *[slice(None)] * (3 - len(part))
    blocks, scales = (read_half(end, (experts, outputs)) for end in HALVES)
    pairs = _pairs().take(scales[..., None].astype(np.uint16) << 8 | blocks)
    values = pairs.view(jnp.bfloat16).reshape(*scales.shape[:-1], -1)
    return values.swapaxes(-1, -2)[..., inputs, :]


@functools.cache
def _pairs() -> np.ndarray:
    """For each scale and each byte, its two values in one number. The lower bits come first."""
    each_byte = np.arange(256, dtype=np.uint8)
    values = np.stack([each_byte & 15, each_byte >> 4], axis=-1).view(jnp.float4_e2m1fn)
    scales = each_byte.view(jnp.float8_e8m0fnu).astype(np.float32)
    with np.errstate(over="ignore"):
        products = scales[:, None, None] * values.astype(np.float32)
    return products.astype(jnp.bfloat16).view(np.uint32).reshape(-1)
