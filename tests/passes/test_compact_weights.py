"""Products on narrow weights: exact sums, and one set of bits for every cut and instruction set."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inspection import run_inspected
from tests.matching import assert_matches, assert_same_bits
from tests.planning import ALL_ISAS, HOST, KERNEL_SETS, graph_of, program_of, run, targets
from tests.problems import STRATEGIES, Problem, arrays, channels
from tilert.dtypes import FLOAT32, INT8, UINT8, finite_range
from tilert.graph.core import Graph, elementwise
from tilert.graph.subgraphs import extract
from tilert.jit import compiler, llvm
from tilert.jit.isa import ISAS
from tilert.kernels.window import Slide
from tilert.lowering import compose
from tilert.lowering.indexing import gather
from tilert.lowering.quantisation import dequantise, quantise
from tilert.ops.base import TensorSpec
from tilert.ops.blocks import BlockProduct, RoundBlocks
from tilert.ops.fused import Fused
from tilert.ops.integer import IntegerProduct
from tilert.ops.matmul import MatMul
from tilert.passes import optimise
from tilert.passes.packing import integers
from tilert.reference.interpreter import Interpreter
from tilert.scheduler.problem import Target
from tilert.scheduler.schedule import schedule

INT4, UINT4, UINT2 = map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.uint2))
few = settings(max_examples=settings.default.max_examples // 4)
every_isa = pytest.mark.parametrize("isa", ALL_ISAS.values(), ids=ALL_ISAS)


def built(function, *inputs):
    graph = Graph()
    values = [graph.input(f"x{n}", TensorSpec(x.shape, x.dtype)) for n, x in enumerate(inputs)]
    graph.outputs["y"] = function(*values)
    return graph


def reference(graph, *inputs):
    return Interpreter(inputs).evaluate(graph, [graph.outputs["y"]])[0]


def calls(graph, isa=HOST):
    """It compiles nothing, so `isa` may be any CPU's."""
    part = extract(graph.outputs, set(graph.inputs.values()))[0]
    optimise(part, isa)
    return list(schedule(part, Target(0, isa))[0].calls())


def heads(graph, isa=HOST):
    return [x.op.head if isinstance(x.op, Fused) else x.op for x in calls(graph, isa)]


def weight_bytes(graph):
    return program_of(graph, Target(0, HOST)).plan.weight_bytes


def integers_of(shape, dtype, seed=0):
    lowest, highest = finite_range(dtype)
    return np.asarray(np.random.default_rng(seed).integers(lowest, highest + 1, shape)).astype(
        dtype
    )


@st.composite
def blocked_weights(draw, block):
    """A function from a graph to a dequantised matrix whose rows come in blocks, and its depth."""
    dtype, groups = (
        draw(st.sampled_from([INT4, UINT4, UINT2, INT8, UINT8])),
        draw(st.integers(1, 3)),
    )
    count, seed = draw(channels()), draw(st.integers(0, 99))
    cells = integers_of((groups * block, count), dtype, seed)
    scale = draw(arrays((groups, count)))
    zero = draw(st.sampled_from([None, integers_of((groups, count), dtype, seed + 1)]))
    if draw(st.booleans()):
        return lambda g: dequantise(g.constant(cells), scale, zero, block=block), len(cells)
    stored = cells.T, scale.T, None if zero is None else zero.T
    return lambda g: compose.transpose(
        dequantise(g.constant(stored[0]), *stored[1:], axis=1, block=block)
    ), len(cells)


@every_isa
@few
@given(data=st.data())
def test_integer_sums_equal_those_in_int64(isa, data):
    problem = data.draw(STRATEGIES[IntegerProduct])
    answer, (graph, inputs) = problem.answer(), graph_of(problem, data.draw(st.integers(0, 3)) > 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(integers, "WIDE_WEIGHTS", data.draw(st.sampled_from([0, 0, 1 << 18])))
        program = program_of(graph, data.draw(targets(isa, answer.size)))
    assert not answer.size or all(call.launch for call in program.plan.calls())
    assert_same_bits(run_inspected(program, inputs)[0], answer)


@pytest.mark.parametrize("isa", [None, *ALL_ISAS.values()], ids=["numpy", *ALL_ISAS])
def test_the_largest_sums_neither_saturate_nor_round(isa):
    x, w = np.full((3, 33000), 255, UINT8), np.full((33000, 9), -128, INT8)
    zeros = np.zeros((), UINT8), np.full((1, 1), 127, INT8)
    graph, inputs = graph_of(Problem(IntegerProduct(MatMul()), [x, w, *zeros]), True)
    assert (run(program_of(graph, Target(0, isa)), inputs)[0] == -255 * 255 * 33000).all()


@pytest.mark.parametrize(
    ("name", "span", "instruction"),
    [
        ("avx512_vnni", 127, "vpdpbusd"),
        ("avx2_vnni", 127, "{vex}\tvpdpbusd"),
        ("avx512", 64, "vpmaddubsw"),
        ("avx512", 127, "vpmaddwd"),
        ("avx2", 64, "vpmaddubsw"),
        ("neon_dot", 127, "sdot"),
        ("neon", 127, "smlal"),
    ],
)
def test_each_set_compiles_to_its_own_instruction(name, span, instruction):
    x, w = np.ones((9, 64), INT8), np.resize(np.array([-span, span], INT8), (64, 32))
    zeros, isa = (np.ones((), INT8), np.ones((1, 1), INT8)), ISAS[name]
    exact = graph_of(Problem(IntegerProduct(MatMul()), [x, w, *zeros]), True)[0]
    weights = integers_of((64, 32), UINT4 if span == 64 else UINT8), np.full((2, 32), 2, FLOAT32)

    def in_blocks(rows):
        matrix = dequantise(rows.graph.constant(weights[0]), weights[1], block=32)
        return compose.matmul(rows.graph.add(RoundBlocks(1, 32), rows), matrix)

    for graph in exact, built(in_blocks, x.astype(FLOAT32)):
        text = compiler.generate(calls(graph, isa)[-1].launch.kernel, isa, "f")
        assert instruction in llvm.compile_ir(text, isa, assembly=True)


@pytest.mark.parametrize("isa", [name for name in KERNEL_SETS if name != "numpy"])
@few
@given(data=st.data())
def test_narrow_weights_give_the_bits_of_widened_ones(isa, data):
    isa, rows = KERNEL_SETS[isa], data.draw(st.sampled_from([1, 1, 3, 50]))
    if half := data.draw(st.sampled_from([None, None, np.float16, ml_dtypes.bfloat16])):
        cells = data.draw(arrays((depth := data.draw(st.integers(65, 99)), 70), half))

        def weights(graph):
            return compose.cast(graph.constant(cells), FLOAT32)
    else:
        weights, depth = data.draw(blocked_weights(data.draw(st.sampled_from([2, 5, 32]))))
    x, wide = data.draw(arrays((rows, depth))), weights(Graph()).constant.array()
    narrow = built(lambda x: compose.matmul(x, weights(x.graph)), x)
    widened = built(lambda x: compose.matmul(x, x.graph.constant(wide)), x)
    assert heads(narrow, isa)[0].storage
    (actual,) = run_inspected(program_of(narrow, data.draw(targets(isa, rows * 70))), [x])
    assert_same_bits(actual + 0, run(program_of(widened, Target(0, isa)), [x])[0] + 0)


@every_isa
@few
@given(data=st.data())
def test_a_product_in_blocks_has_the_same_bits_for_any_rows_cut_and_set(isa, data):
    block = data.draw(st.sampled_from([16, 32, 32, 128]))
    weights, depth = data.draw(blocked_weights(block))
    x = data.draw(arrays((data.draw(st.sampled_from([2, 7, 60])), depth)))
    x[0] = data.draw(st.sampled_from([x[0], np.sign(x[0]), 1, 0, np.inf]))

    def product(x):
        return compose.matmul(x.graph.add(RoundBlocks(1, block), x), weights(x.graph))

    graph = built(product, x)
    assert [type(op) for op in heads(graph, isa)] == [BlockProduct]
    (actual,) = run_inspected(program_of(graph, data.draw(targets(isa, len(x) * 70))), [x])
    assert_matches(actual, reference(graph, x))
    assert_same_bits(run(program_of(built(product, x[:1]), Target(0, isa)), [x[:1]])[0], actual[:1])
    if isa.has_fma:
        assert_same_bits(run(program_of(graph, Target(0, HOST)), [x])[0], actual)


@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_a_quantised_network_is_native_and_has_one_answer(dtype):
    x, zero, random = integers_of((1, 20, 20, 3), dtype), dtype.type(9), np.random.default_rng(0)

    def layer(q, count, size, groups=1, skip=None):
        w = integers_of((count, size, size, q.shape[-1] // groups), INT8, count)
        scales = random.uniform(1, 2, count).astype(FLOAT32) / 200 / np.sqrt(w[0].size)
        real = dequantise(q.graph.constant(w), scales.astype(FLOAT32))
        y = compose.conv(dequantise(q, 0.1, zero), real, (Slide(size).same(20),) * 2, groups)
        y += random.standard_normal(count)
        y = y if skip is None else y + dequantise(skip, 0.1, zero)
        return quantise(compose.clip(y, -0.5, 6), 0.1, zero, dtype)

    def network(q):
        first = layer(q, 16, 3)
        last = layer(layer(layer(first, 40, 1), 40, 3, 40), 16, 3, skip=first)
        pooled = compose.pool(dequantise(last, 0.1, zero), "max", (Slide(3, 2, 1, 1, 1),) * 2)
        return quantise(pooled, 0.1, zero, dtype)

    graph = built(network, x)
    assert all(call.launch for call in calls(graph))
    assert all(op.dot.sum_type != FLOAT32 for op in heads(graph) if hasattr(op, "dot"))
    (expected,) = run(program_of(graph, Target(0, None)), [x])
    assert np.abs(expected.astype(int) - reference(graph, x)).max() <= 1
    assert len(np.unique(expected)) > 30
    for isa in ALL_ISAS.values():
        assert_same_bits(run_inspected(program_of(graph, Target(3, isa, 500)), [x])[0], expected)


@given(data=st.data())
def test_folded_scales_stay_within_a_step(data):
    a, b = integers_of((50, 8), UINT8), integers_of((50, 8), INT8, 1)
    vector, number = data.draw(arrays((8,))), data.draw(st.sampled_from([-2, -0.3, 0.0, 0.7, 3]))
    functions = {
        "add": lambda y, _: y + vector,
        "join": lambda y, other: y + other,
        "scale": lambda y, _: number * y,
        "scales": lambda y, _: y * vector,
        "divide": lambda y, _: y / vector,
        "invert": lambda y, _: 1 / (y + 1000),
        "relu": lambda y, _: elementwise("relu", y),
        "floor": lambda y, _: elementwise("maximum", number, y),
        "ceiling": lambda y, _: elementwise("minimum", y, number),
        "clip": lambda y, _: compose.clip(y, number, 1.5),
    }
    names = data.draw(st.lists(st.sampled_from(list(functions)), max_size=4))

    def requantised(a, b):
        y = dequantise(a, 0.03, np.uint8(100))
        for name in names:
            y = functions[name](y, dequantise(b, 0.02))
        return quantise(y, data.draw(st.sampled_from([0.03, 0.011])), np.uint8(100), UINT8)

    graph = built(requantised, a, b)
    errors = run(program_of(graph, Target(0, None)), [a, b])[0] - reference(graph, a, b).astype(int)
    assert np.abs(errors).max() <= 1


@pytest.mark.parametrize(("dtype", "bits"), [(INT4, 4), (UINT4, 4), (UINT2, 2), (INT8, 8)])
@pytest.mark.parametrize("block", [0, 32])
def test_a_table_is_gathered_as_it_is_stored(dtype, bits, block):
    cells, words = integers_of((300, 256), dtype), np.array([[5, -1, 7], [0, 299, 5]])
    shape = (300, 256 // block) if block else (300,)
    scale, zero = np.random.default_rng(0).random(shape, FLOAT32), integers_of(shape, dtype, 1)

    def looked_up(words):
        table = dequantise(words.graph.constant(cells), scale, zero, axis=bool(block), block=block)
        return gather(table, words)

    graph = built(looked_up, words)
    assert all(call.launch for call in calls(graph))
    assert weight_bytes(graph) < cells.size * bits / 8 + 5 * scale.size + 1000
    assert_same_bits(run(program_of(graph, Target(0, HOST)), [words])[0], reference(graph, words))
