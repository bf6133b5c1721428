"""Weights of a few bits with scales in blocks, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import Call, Stored, noise
from tests.formats.onnx.operators.test_contrib import contrib, scales
from tests.releases import needs

WORDS = np.array([[3, 0, -1], [39, 3, 7]])


def stored(*arrays):
    return [None if x is None else Stored(x) for x in arrays]


def weight_bytes(call):
    with tilert.Session(call.model(np.float32), workers=0) as session:
        return session.plan().weight_bytes


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(4, None), (4, noise(5 * 2, dtype="uint8")), (4, noise(5, 3)), (8, None), (2, None)],
)
def test_packed_weights_may_end_within_a_block(bits, zeros):
    weights = stored(noise(5, 3, 2 * bits, dtype="uint8"), scales(5 * 3), zeros)
    call = contrib("MatMulNBits", noise(2, 40), *weights, K=40, N=5, bits=bits, block_size=16)
    call.assert_as_onnx_runtime()


@pytest.mark.parametrize("shape", [(160,), (1, 1, 160), (2, 9, 160)])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("block", [32, 64])
def test_accuracy_level_4_rounds_the_input_as_onnx_runtime_does(shape, has_zeros, block):
    blocks = -(-160 // block)
    zeros = noise(21, (blocks + 1) // 2, dtype="uint8") if has_zeros else None
    weights = stored(noise(21, blocks, block // 2, dtype="uint8"), scales(21, blocks), zeros)
    rounded, exact = (
        contrib(
            "MatMulNBits", noise(*shape), *weights, K=160, N=21, block_size=block, accuracy_level=n
        )
        for n in (4, 0)
    )
    rounded.assert_as_onnx_runtime()
    assert 1e-3 < np.abs(rounded.run() - exact.run()).max() / np.abs(exact.run()).max() < 2e-2


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("depth", [256, 8704])
def test_4_bit_weights_stay_4_bits(level, dtype, depth):
    cells, scale = noise(48, depth // 32, 16, dtype="uint8"), scales(48, depth // 32).astype(dtype)
    settings = {"K": depth, "N": 48, "block_size": 32, "accuracy_level": level}
    call = contrib("MatMulNBits", noise(1, depth, dtype=dtype), *stored(cells, scale), **settings)
    with tilert.Session(call.model(), workers=0) as session:
        assert session.plan().weight_bytes < 1.7 * cells.nbytes


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_that_are_dequantised_in_blocks_stay_4_bits(dtype):
    cells = (noise(256, 48, dtype="int8") >> 4).astype(ml_dtypes.int4)
    parts = stored(cells, scales(8, 48).astype(dtype))
    weights = Call("DequantizeLinear", *parts, axis=0, block_size=32)
    call = Call("MatMul", noise(3, 256, dtype=dtype), weights)
    assert call.run().shape == (3, 48)
    with tilert.Session(call.model(), workers=0) as session:
        assert session.plan().weight_bytes < cells.size


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_table_packed_in_bytes_is_gathered(bits, has_zeros):
    if has_zeros and bits == 4:
        needs(onnxruntime="1.32")
    table = noise(100, 12 * bits, dtype="uint8")
    zeros = noise(100, (3 * bits + 7) // 8, dtype="uint8") if has_zeros else None
    parts = Stored(table), WORDS, *stored(scales(100, 3), zeros)
    call = contrib("GatherBlockQuantized", *parts, block_size=32, bits=bits)
    call.assert_as_onnx_runtime(np.float32)
    assert weight_bytes(call) < table.nbytes + 2000


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (0, 0), (1, 0)])
def test_a_table_of_4_bit_cells_is_gathered(dtype, has_zeros, gather_axis, quantize_axis):
    shape = (3, 48) if quantize_axis == 0 else (40, 3)
    table, zeros = ((noise(*x, dtype="uint8") >> 4).astype(dtype) for x in ((40, 48), shape))
    parts = Stored(table), WORDS, *stored(scales(*shape), zeros if has_zeros else None)
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    contrib("GatherBlockQuantized", *parts, block_size=16, **axes).assert_as_onnx_runtime(
        np.float32
    )


def test_an_index_beyond_a_packed_table_is_refused():
    parts = Stored(noise(39, 16, dtype="uint8")), WORDS, Stored(scales(39, 1))
    with pytest.raises(tilert.TilertError, match="39"):
        contrib("GatherBlockQuantized", *parts, block_size=32).run(np.float32)


def test_weights_with_too_few_bytes_are_refused():
    weights = stored(noise(5, 1, 8, dtype="uint8"), scales(5))
    with pytest.raises(tilert.ModelError, match="too few bytes"):
        contrib("MatMulNBits", noise(2, 32), *weights, K=32, N=5, block_size=32).run()
