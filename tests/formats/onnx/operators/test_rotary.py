"""The rotary embeddings, against ONNX Runtime."""

import pytest

import tilert
from tests.formats.onnx.calls import Call, Stored, ints, noise, run_in_onnx_runtime
from tests.formats.onnx.suite import in_session
from tests.matching import assert_matches

FLAT, SPLIT, POSITIONS = noise(2, 3, 16), noise(2, 2, 3, 8), ints([4, 0, 8], [1, 2, 3])


def contrib(x, positions, pairs=4, **attributes):
    caches = noise(2, 9, pairs, dtype=x.dtype)
    return Call("com.microsoft::RotaryEmbedding", x, positions, *caches, **attributes)


@pytest.mark.parametrize(
    "call",
    [
        contrib(FLAT, POSITIONS),
        contrib(FLAT, ints(5), interleaved=1),
        contrib(FLAT, POSITIONS, 2, num_heads=2, rotary_embedding_dim=4),
        contrib(SPLIT, ints(2)),
        contrib(SPLIT, POSITIONS, 3, num_heads=2, rotary_embedding_dim=6, interleaved=1),
        contrib(FLAT.astype("float16"), POSITIONS),
        Call("RotaryEmbedding", SPLIT, *noise(2, 9, 4), POSITIONS, opset=23),
        Call("RotaryEmbedding", FLAT, *noise(2, 2, 3, 4), num_heads=2, interleaved=1, opset=23),
    ],
)
def test_matches_onnx_runtime(call):
    ours = in_session(call.model(), call.inputs, kernels="numpy", max_tile_elements=10)
    assert_matches(ours[0], run_in_onnx_runtime(call.model(), call.inputs)[0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (contrib(FLAT, ints(7)), tilert.InputError, "out of range"),
        (contrib(FLAT, ints(-1)), tilert.InputError, "out of range"),
        (contrib(FLAT, ints(1, 2)), tilert.ModelError, "one position"),
        (contrib(SPLIT, POSITIONS, 3), tilert.ModelError, "3 angles"),
        (contrib(FLAT, POSITIONS, is_packed_batching=1), tilert.UnsupportedError, "packed"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        in_session(call.model(), call.inputs, kernels="numpy")


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_long_sequence_stores_only_its_angles(interleaved):
    operands = noise(1, 1, 2048), *map(Stored, noise(2, 64, 32)), ints([0])
    call = Call("RotaryEmbedding", *operands, num_heads=32, interleaved=interleaved, opset=23)
    model, tokens = call.model(), 100_000
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[1].dim_value = tokens
    plan = tilert.Session(model, workers=0, memory_limit="16MiB").plan()
    assert plan.spill_bytes < tokens * 2048
