"""Graphs of float16 and bfloat16 compute in float32, and round only where they say so."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import noise, run_in_onnx_runtime
from tests.formats.onnx.models import parse
from tests.matching import assert_matches, assert_same_bits
from tests.planning import HOST, KERNEL_SETS, program_of, run
from tests.releases import needs
from tests.running import built, run_everywhere
from tilert.dtypes import FLOAT16, FLOAT32, is_half
from tilert.formats import open_model
from tilert.graph.constant import Derived
from tilert.graph.subgraphs import extract
from tilert.ops.base import TensorSpec
from tilert.ops.indexing import Gather
from tilert.ops.movers import Concat
from tilert.passes.halves import widen_halves
from tilert.scheduler.problem import Target

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
ONNX_CODES = {"float32": 1, "float16": 10, "bfloat16": 16}

for_each_half = pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)


def typed(text, dtype, opset=21, **weights):
    """A model in which HALF is a type and CODE its number. Weights of floats take that type."""
    name = "float" if dtype == FLOAT32 else dtype.name
    text = text.replace("HALF", name).replace("CODE", str(ONNX_CODES[dtype.name]))
    return parse(text, opset=opset, **as_type(weights, dtype))


def as_type(arrays, dtype):
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}


def traced(model, inputs):
    return open_model(model).trace([TensorSpec(x.shape, x.dtype) for x in inputs.values()])


def widened(model, inputs):
    """The values that a run computes, after the pass."""
    graph = traced(model, inputs)
    part = extract(graph.outputs, set(graph.inputs.values()))[0]
    widen_halves(part)
    return part.computed()


def exactly(model, inputs):
    """The reference's outputs, once both kinds of kernel have given the same bits."""
    expected = list(tilert.reference.run(model, inputs).values())
    for isa in None, HOST:
        program = program_of(traced(model, inputs), Target(0, isa))
        for ours, theirs in zip(run(program, list(inputs.values())), expected, strict=True):
            assert_same_bits(ours, theirs)
    return expected


def lost_in(half):
    """A number that is too small to change 1 in this type."""
    return float(ml_dtypes.finfo(half).eps) / 4


@pytest.mark.parametrize(
    ("centring", "axis"),
    [("Sub(x, mean)", 2), ("Identity(x)", 2), ("Sub(x, mean)", 1)],
    ids=["layer", "rms", "channel"],
)
@pytest.mark.parametrize("kernels", ["native", "numpy"])
def test_a_norm_that_is_written_out_survives_squares_above_65504(centring, axis, kernels):
    text = f"""(HALF[1, A, B] x) => (HALF[1, A, B] y) {{
        mean = ReduceMean(x, axes)   centred = {centring}   squares = Pow(centred, two)
        variance = ReduceMean(squares, axes)   safe = Add(variance, epsilon)
        deviation = Sqrt(safe)   y = Div(centred, deviation) }}"""
    model, x = typed(text, FLOAT16, axes=[axis], two=2.0, epsilon=1e-3), noise(1, 6, 64)
    x[..., 5] = 800
    inputs = {"x": np.ascontiguousarray(np.moveaxis(x, 2, axis), FLOAT16)}
    (expected,) = run_in_onnx_runtime(model, inputs)
    assert 7.5 < expected.max() < 8.1
    (y,) = run_everywhere(model, inputs, kernels=kernels)
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-2 * expected.max())


@for_each_half
@pytest.mark.parametrize(
    ("step", "rounds"),
    [
        ("seen = Identity(sum)", False),
        ("seen = Transpose(sum)", False),
        ("seen = Clip(sum, x)", False),
        ("wide = Cast<to = 1>(sum)   seen = Cast<to = CODE>(wide)", True),
        ("wide = Cast<to = 11>(sum)   seen = CastLike(wide, x)", True),
        ("bits = BitCast<to = 4>(sum)   seen = BitCast<to = CODE>(bits)", True),
    ],
)
def test_only_a_cast_or_an_operator_of_that_type_rounds(half, step, rounds):
    needs(onnx="1.21")
    text = f"""(HALF x) => (HALF y, HALF sum)
        {{ sum = Add(x, small)   {step}   y = Sub(seen, x) }}"""
    model = typed(text, half, opset=26, small=lost_in(half))
    y, total = exactly(model, {"x": np.ones((), half)})
    assert (float(y), float(total)) == (0 if rounds else lost_in(half), 1)


def test_the_builders_cast_rounds():
    def differences(g, x):
        total = x + lost_in(FLOAT16)
        return [total - x, g.cast(total, FLOAT16) - x]

    kept, rounded = built(differences, np.ones(3, FLOAT16))
    assert (kept.tolist(), rounded.tolist()) == ([lost_in(FLOAT16)] * 3, [0] * 3)


def test_a_bound_that_is_left_out_does_not_clip_a_square_at_65504():
    text = "(HALF x) => (HALF y) { square = Mul(x, x)   safe = Clip(square, low)   y = Sqrt(safe) }"
    assert exactly(typed(text, FLOAT16, low=1e-3), {"x": np.array(800, FLOAT16)}) == [800]


def test_text_is_that_of_the_rounded_number():
    text = "(HALF x) => (string y) { sum = Add(x, small)   y = Cast<to = 8>(sum) }"
    model = typed(text, FLOAT16, small=lost_in(FLOAT16))
    assert run_everywhere(model, {"x": np.ones((), FLOAT16)})[0].item() == "1"


@for_each_half
def test_rounded_positions_serve_as_indices(half):
    text = """(HALF[N] x) => (HALF[N] y) {
        size = Size(x)   cells = Range(zero, size, one)   rounded = Cast<to = CODE>(cells)
        halved = Mul(rounded, factor)   indices = Cast<to = 7>(halved)   y = Gather(x, indices) }"""
    model, x = typed(text, half, zero=0, one=1, factor=0.5), noise(3001).astype(half)
    with tilert.Session(model, workers=0, max_tile_elements=100) as session:
        indices = np.arange(x.size).astype(half).astype(int) // 2
        assert_same_bits(session.run(x)[0], x[indices])


@for_each_half
@pytest.mark.parametrize("is_stored", [True, False])
def test_rows_are_gathered_before_they_are_widened(half, is_stored):
    ports = "int64[3] i" if is_stored else "int64[3] i, HALF[64, 500] table"
    text = f"""({ports}) => (HALF[3, 64] y)
        {{ turned = Transpose(table)   rows = Gather(turned, i)   y = Add(rows, rows) }}"""
    table, inputs = {"table": noise(64, 500).astype(half)}, {"i": np.array([7, 499, 0])}
    model = typed(text, half, **(table if is_stored else {}))
    inputs |= {} if is_stored else table
    values = widened(model, inputs)
    assert [x.dtype for x in values if isinstance(x.op, Gather)] == [half]
    tensors = [x for value in values for x in (value, *value.inputs)]
    assert max(x.spec.size for x in tensors if x.dtype == FLOAT32) == 3 * 64
    exactly(model, inputs)


@for_each_half
def test_a_weight_is_widened_by_a_recipe(half):
    text = "(HALF[2, 80] x) => (HALF[2, 80] y) { y = MatMul(x, w) }"
    values = widened(typed(text, half, w=noise(80, 80)), {"x": noise(2, 80).astype(half)})
    (weight,) = [x for value in values for x in value.inputs if x.constant]
    assert isinstance(weight.constant, Derived)
    (stored,) = weight.constant.inputs
    assert (weight.dtype, stored.spec.dtype) == (FLOAT32, half)


@for_each_half
def test_a_cache_grows_in_16_bits_and_is_read_as_it_is_returned(half):
    text = """(HALF[5] past, HALF[1] x) => (HALF[6] present, HALF[6] y)
        { new = Add(x, small)   present = Concat<axis = 0>(past, new)   y = Sub(present, x) }"""
    model = typed(text, half, small=lost_in(half))
    inputs = {"past": np.full(5, 3, half), "x": np.ones(1, half)}
    assert [x.dtype for x in widened(model, inputs) if isinstance(x.op, Concat)] == [half]
    assert exactly(model, inputs)[1].tolist() == [2, 2, 2, 2, 2, 0]


def convolutions():
    text = """(HALF[1, 32, 24, 24] x) => (HALF[1, 32, 24, 24] y) {
        padded = Pad(x, widths)   a = Conv(padded, w)   b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, w)   y = Add(c, x) }"""
    weights = {"w": noise(32, 32, 3, 3) / 17, "widths": [0, 0, 1, 1] * 2}
    return text, weights, {"x": noise(1, 32, 24, 24)}


def decoder(queries):
    """Two heads share each cached key, and the softmax is cast to float32 and back."""
    text = """(HALF[4, Q, 8] x, HALF[2, 1, 21, 8] past, HALF[2, 1, Q, 8] new, HALF[Q, K] mask)
        => (HALF[4, Q, 8] y, HALF[2, 1, K, 8] present) {
        q = LayerNormalization(x, gain)   k = Tanh(new)   present = Concat<axis = 2>(past, k)
        repeated = Expand(present, repeats)   v = Reshape(repeated, heads)
        keys = Transpose<perm = [0, 2, 1]>(v)   products = MatMul(q, keys)
        scores = Add(products, mask)   wide = Cast<to = 1>(scores)   soft = Softmax(wide)
        weights = Cast<to = CODE>(soft)   y = MatMul(weights, v) }"""
    weights = {"gain": noise(8), "repeats": [1, 2, 1, 1], "heads": [4, -1, 8]}
    inputs = {"x": noise(4, queries, 8), "past": noise(2, 1, 21, 8), "new": noise(2, 1, queries, 8)}
    mask = np.where(np.tri(queries, 21 + queries, 21), 0, -np.inf)
    return text, weights, inputs | {"mask": mask}


@for_each_half
@pytest.mark.parametrize(
    ("example", "fused"),
    [(convolutions(), "WinogradConv"), (decoder(1), "Attention"), (decoder(19), "Attention")],
    ids=["convolutions", "one query", "many queries"],
)
def test_halves_get_the_native_operators_that_float32_does(half, example, fused):
    text, weights, arrays = example

    def operators(dtype, isa):
        model, inputs = typed(text, dtype, **weights), as_type(arrays, dtype)
        program = program_of(traced(model, inputs), Target(0, isa))
        expected = tilert.reference.run(model, inputs).values()
        for ours, theirs in zip(run(program, list(inputs.values())), expected, strict=True):
            assert_matches(ours, theirs)
        assert not [call.op for call in program.plan.calls() if not call.launch]
        heads = (getattr(call.op, "head", call.op) for call in program.plan.calls())
        return Counter(type(op).__name__ for op in heads)

    for isa in dict.fromkeys([HOST, KERNEL_SETS["baseline"]]):
        narrow, wide = operators(half, isa), operators(FLOAT32, isa)
        assert narrow[fused]
        assert set(narrow - wide) <= {"Elementwise"}


@for_each_half
def test_one_plan_serves_every_length(half, plans):
    text, weights, _ = decoder(1)
    model = typed(text, half, **weights)
    with tilert.Session(model, workers=0) as session:
        for queries in 19, 30, 23:
            inputs = as_type(decoder(queries)[2], half)
            actual, expected = session.run(inputs), tilert.reference.run(model, inputs)
            for name in expected:
                assert is_half(actual[name].dtype)
                assert_matches(actual[name], expected[name])
    assert len(plans) == 1
