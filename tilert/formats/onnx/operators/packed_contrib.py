"""The operators of the com.microsoft domain whose weights have a few bits, and scales in blocks."""

from tilert.dtypes import FLOAT32, UINT8
from tilert.errors import UnsupportedError
from tilert.formats.onnx.registry import Context, imports
from tilert.graph.core import Value, elementwise
from tilert.kernels.native.block_product import BLOCKS
from tilert.lowering import compose
from tilert.lowering.functions import plus
from tilert.lowering.indexing import gather
from tilert.lowering.padding import pad
from tilert.lowering.quantisation import dequantise
from tilert.ops.base import common_type, require
from tilert.ops.blocks import RoundBlocks
from tilert.region import ceil_div

ROUNDS_TO_BYTES = 4
"""The `accuracy_level` at which the input is rounded to int8. The others allow 16-bit floats at
least, and get float32, which on a CPU is no slower."""


@imports("com.microsoft::MatMulNBits", only_at={"weight_prepacked": 0})
def packed_product(
    _: Context,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    order: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
) -> Value:
    if order is not None or bits not in (2, 4, 8):
        raise UnsupportedError("tilert supports weights of 2, 4 or 8 bits, without g_idx")
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    require(a.shape[-1:] == (K,), f"its input must have {K} columns")
    dtype, blocks = common_type("f", a.spec, scales.spec), ceil_div(K, block_size)
    if zeros is None:
        zeros = a.graph.constant(2 ** (bits - 1), UINT8)
    elif zeros.dtype == UINT8:
        zeros = compose.unsqueeze(_unpacked(compose.reshape(zeros, (N, -1)), bits, blocks), [2])
    else:
        zeros = compose.reshape(zeros, (N, blocks, 1))
    cells = _unpacked(compose.reshape(b, (N, blocks, -1)), bits, block_size)
    weights = dequantise(cells, compose.reshape(scales, (N, blocks, 1)), zeros)
    # The last block is stored whole, so the input gets zeros to meet it.
    rows = pad(compose.cast(a, FLOAT32), [*[(0, 0)] * (a.rank - 1), (0, -K % block_size)])
    if accuracy_level == ROUNDS_TO_BYTES and block_size in BLOCKS:
        rows = compose.with_rank(rows, max(a.rank, 2))
        rows = a.graph.add(RoundBlocks(rows.rank - 1, block_size), rows)
    product = compose.matmul(rows, compose.transpose(compose.reshape(weights, (N, -1))))
    return plus(compose.cast(compose.reshape(product, (*a.shape[:-1], N)), dtype), bias)


@imports("com.microsoft::GatherBlockQuantized")
def packed_gather(
    _: Context,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """A table of uint8 holds cells of `bits` along its last axis, and so do its zero points.

    `passes/gathers.py` moves the gather before the widening.
    """
    common_type("iu", *(x.spec for x in (table, zeros) if x is not None))
    require(block_size > 0, "its block size must be positive")
    require(scales.rank == table.rank > 0, "its scales must have the rank of its table")
    if table.dtype == UINT8:
        require(bits in (2, 4, 8), "its cells must have 2, 4 or 8 bits")
        table = _unpacked(table, bits, table.shape[-1] * 8 // bits)
        if zeros is None:
            zeros = compose.full(table.graph, scales.shape, 2 ** (bits - 1), UINT8)
        else:
            zeros = _unpacked(zeros, bits, scales.shape[-1])
    real = dequantise(table, scales, zeros, scales.dtype, axis=quantize_axis, block=block_size)
    return gather(real, indices, gather_axis)


def _unpacked(packed: Value, bits: int, count: int) -> Value:
    """The first `count` cells of each row. A row starts a byte, and the low bits come first."""
    require(packed.dtype == UINT8, "its weights must be packed in uint8")
    require(packed.rank and packed.shape[-1] * 8 >= count * bits, "its weights have too few bytes")
    if bits < 8:
        shifts = packed.graph.constant(range(0, 8, bits), UINT8)
        fields = elementwise("shift_right", compose.unsqueeze(packed, [-1]), shifts)
        fields = elementwise("and", fields, (1 << bits) - 1)
        packed = compose.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))
    return compose.sliced(packed, {-1: slice(count)})
