"""What a kernel costs: the one count of its arithmetic, and the bytes that it reads and writes."""

import math
from collections.abc import Iterable

from offload_opt._compat import Shape
from offload_opt._hlo.view import Computation, Instruction, reached

_READS_A_PART = ("slice", "dynamic-slice", "gather")
_WRITES_A_PART = {"dynamic-update-slice": (1,), "scatter": (-1, -1)}
"""With the operand that is as large as the part. A scatter reads the part before it writes it."""
_KERNELS = ("convolution", "copy", "custom-call", "dot", "fusion", "sort")
_HAND_WRITTEN_SHARE = 0.7
"""Of the matmul rate. Published fused attention kernels reach about this, on long rows."""


def is_kernel(i: Instruction) -> bool:
    return i.op in _KERNELS and i.target != "AllocateBuffer"


def matmul_flops(left: Shape, contracted: Iterable[int], result: Shape) -> int:
    """A multiplication and an addition for each term of each element of the result."""
    return 2 * math.prod(result) * math.prod(left[axis] for axis in contracted)


def flops(i: Instruction) -> int:
    """Of matmuls and attention, whether XLA or a library runs them. 0 for any other work."""
    if i.stated_flops is not None:
        return i.stated_flops
    if i.is_attention:
        return _attention_flops(i)
    if i.op == "fusion":
        return sum(map(flops, i.callees[0].instructions))
    if (axes := i.contracted_axes) is None:
        return 0
    # A library's second result is its workspace.
    return matmul_flops(i.operands[0].shape.dims, axes, i.results[0].dims)


def bfloat16_flops(i: Instruction, *, has_fp8: bool) -> float:
    """The size of a plain bfloat16 matmul that takes as long as its arithmetic."""
    if i.op == "fusion":
        return sum(bfloat16_flops(x, has_fp8=has_fp8) for x in i.callees[0].instructions)
    if not (count := flops(i)):
        return 0
    if i.is_hand_written:
        return count / _HAND_WRITTEN_SHARE
    # Tensor cores take 8-bit operands at twice the rate, and float32, as TF32, at half of it.
    bits = max(operand.shape.bits for operand in i.operands[:2])
    return count * max(bits, 8 if has_fp8 else 16) / 16


def _attention_flops(call: Instruction) -> int:
    """Each of its matmuls pairs queries with keys, over the width of a key or of a value."""
    config = call.config["cudnn_fmha_backend_config"]
    batch, heads, queries, keys = map(int, config["intermediate_tensor_shape"]["dimensions"])
    seen = min(int(config.get("sliding_window_length", 0)) or keys, keys)
    pairs = queries * seen
    if "CAUSAL" in config.get("mask_type", ""):  # The kernel skips what the mask hides.
        pairs -= min(queries, seen) ** 2 // 2
    key_width, value_width = (x.shape.dims[-1] for x in call.operands[1:3])
    # The backward call computes the scores again, and two gradients for each forward matmul.
    over_keys, over_values = (3, 2) if "Backward" in call.target else (1, 1)
    return 2 * batch * heads * pairs * (over_keys * key_width + over_values * value_width)


def moved_bytes(kernel: Instruction) -> int:
    if kernel.op == "fusion":
        return _bytes_of_a_pass(kernel.callees[0])
    # cuBLAS's last result is a workspace, of which it touches little.
    has_workspace = kernel.target.startswith("__cublas") and len(kernel.results) > 1
    return sum(x.nbytes for x in (kernel.ports[:-1] if has_workspace else kernel.ports))


def host_bytes(call: Instruction) -> int:
    """What the code of a host call reads and writes."""
    code = call.callees[0]
    while code.root.op in ("call", "custom-call") and code.root.callees:
        code = code.root.callees[0]
    return _bytes_of_a_pass(code) + _reread_bytes(code)


def _bytes_of_a_pass(code: Computation) -> int:
    """What it reads and writes in one pass. Of an array that it only slices, the slices."""
    cuts = [i for i in code.instructions if i.op in (*_READS_A_PART, *_WRITES_A_PART)]
    skipped = {_unshaped(i.operands[0]) for i in cuts}
    skipped |= {i for i in cuts if i.op in _WRITES_A_PART}
    pieces = []
    for i in cuts:
        if _unshaped(i.operands[0]).op == "parameter":
            written = _WRITES_A_PART.get(i.op)
            pieces += [i.operands[at] for at in written] if written else [i]
    results = code.root.operands if code.root.op == "tuple" else [code.root]
    ports = [i for i in (*code.parameters, *results) if _unshaped(i) not in skipped]
    return sum(x.nbytes for i in (*pieces, *ports) for x in i.results if x.dims)


def _reread_bytes(code: Computation) -> int:
    """A second loop makes the device's results from the new slices, which it reads again."""
    results = code.root.operands if code.root.op == "tuple" else []
    written = {_unshaped(i.operands[1]) for i in results if i.op == "dynamic-update-slice"}
    for_device = [i for i in results if i.op != "dynamic-update-slice"]
    read = reached(for_device, lambda i: () if i in written else i.operands)
    return sum(i.results[0].nbytes for i in read & written)


def _unshaped(i: Instruction) -> Instruction:
    return _unshaped(i.operands[0]) if i.op in ("reshape", "bitcast") else i
