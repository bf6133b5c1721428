"""However a graph is cut and placed, and whichever kernels run it, the answer is the same."""

from copy import copy
from functools import wraps
from inspect import Signature, signature

import numpy as np
import pytest
from hypothesis import Phase, assume, find, given, settings
from hypothesis import strategies as st

import tilert
from tests.inspection import run_inspected
from tests.matching import assert_matches, assert_same_bits
from tests.networks import Network, networks
from tests.planning import HOST, KERNEL_SETS, graph_of, program_of, run, targets, traced
from tests.problems import STRATEGIES, Problem, arrays, channels
from tests.problems.windowed import slides
from tilert.dtypes import TEXT
from tilert.graph.core import Graph
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.sliding import SlidingKernel
from tilert.kernels.native.untransformed_winograd import STRETCH, untransformed_tile
from tilert.kernels.native.vector_product import VectorProductKernel
from tilert.kernels.strings import spelled
from tilert.kernels.window import Slide
from tilert.lowering import compose
from tilert.ops import packed, windowed, winograd
from tilert.ops.base import Op, TensorSpec
from tilert.ops.matmul import MatMul
from tilert.ops.reductions import Reduce
from tilert.ops.resampling import Resample
from tilert.passes import packing, reductions
from tilert.scheduler import arena, memo
from tilert.scheduler.problem import Target
from tilert.session.string_lowering import StringFreeModel

CONTRACTIONS = [windowed.Conv, windowed.Pool, MatMul]
NATIVE = [*CONTRACTIONS, Resample] + [op for op in STRATEGIES if op.native is not Op.native]
CASES = [(op, name) for op in STRATEGIES for name in KERNEL_SETS if op in NATIVE or name == "numpy"]
PADS = st.integers(0, 3)


def for_random_data(test):
    """As `given(data=st.data())`, with half the examples for another CPU's `kernels`.

    Nearly all the time goes into compiling, and all instruction sets share one kernel body.
    """

    @wraps(test)
    def run_examples(**arguments):
        share = 2 if KERNEL_SETS[arguments["kernels"]] in (None, HOST) else 4

        @settings(max_examples=settings.default.max_examples // share)
        @given(st.data())
        def holds(data):
            test(data=data, **arguments)

        holds()

    parameters = [x for x in signature(test).parameters.values() if x.name != "data"]
    run_examples.__signature__ = Signature(parameters)
    return run_examples


def check(graph, inputs, expected, target):
    """If the plan is portable, its bits are held against those of this CPU's own kernels."""
    results = run_inspected(program := program_of(graph, target), inputs)
    for actual, answer in zip(results, expected, strict=True):
        assert_matches(actual, answer)
    if target.isa:
        isa = HOST if program.plan.portable and HOST.has_fma else target.isa
        uncut = run(program_of(graph, Target(0, isa)), inputs)
        for actual, answer in zip(results, uncut, strict=True):
            assert_same_bits(actual, answer)


def holds_text(problem):
    return TEXT in [spec.dtype for spec in (problem.op.infer(*problem.specs), *problem.specs)]


def check_text(problem, target):
    """Text is lowered to numbers before it is planned. Each plan on the way is inspected."""
    lowered = StringFreeModel(graph_of(problem)[0])
    encoded = lowered.encode(problem.inputs)

    def compute(graph, values):
        part = copy(graph)
        part.outputs = {f"y{number}": value for number, value in enumerate(values)}
        return run_inspected(program_of(part, target), encoded)

    graph = lowered.trace([TensorSpec(x.shape, x.dtype) for x in encoded], compute)
    outputs = compute(graph, graph.outputs.values())
    (actual,) = lowered.decode(encoded, outputs, binary=False)
    expected = problem.answer()  # A Session spells its outputs as its inputs are spelled.
    assert_matches(actual, spelled(expected, binary=False) if expected.dtype == TEXT else expected)


def kernels_of(problem, isa):
    """The types of the native kernels in a plan for the problem."""
    plan = program_of(graph_of(problem, constant_weights=True)[0], Target(0, isa)).plan
    return {type(call.launch.kernel) for call in plan.calls() if call.launch}


def check_network(network, target):
    expected = tilert.reference.run(network.graph, network.input).values()
    check(*traced(network), expected, target)


@pytest.mark.parametrize(("op_type", "kernels"), CASES, ids=lambda x: getattr(x, "__name__", x))
@for_random_data
def test_an_operator_keeps_to_its_boxes_and_its_bits(op_type, kernels, data):
    problem = data.draw(STRATEGIES[op_type])
    answer = problem.answer()
    target = data.draw(targets(KERNEL_SETS[kernels], answer.size))
    if holds_text(problem):
        check_text(problem, target)
        return
    if target.isa and op_type in CONTRACTIONS and answer.dtype == np.float64:
        target = target._replace(isa=None)  # these go through BLAS
    check(*graph_of(problem, data.draw(st.booleans())), [answer], target)


@pytest.mark.parametrize("op_type", NATIVE, ids=lambda op: op.__name__)
def test_the_problems_of_a_native_operator_reach_a_native_kernel(op_type):
    """Otherwise the test above would pass on the NumPy kernels alone."""
    assert find(
        STRATEGIES[op_type],
        lambda problem: not holds_text(problem) and kernels_of(problem, HOST),
        settings=settings(max_examples=200, phases=[Phase.generate]),
    )


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@for_random_data
def test_a_network_keeps_to_its_boxes_and_its_bits(kernels, data):
    network = data.draw(networks())
    check_network(network, data.draw(targets(KERNEL_SETS[kernels], 8 * network.input.size)))


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("kernels", [name for name in KERNEL_SETS if name != "numpy"])
@for_random_data
def test_winograd_keeps_to_its_boxes_and_its_bits(kernels, side, data):
    isa, untransformed = KERNEL_SETS[kernels], data.draw(st.booleans())
    depth = STRETCH * data.draw(st.integers(1, 3)) if untransformed else data.draw(channels())
    window = tuple(Slide(3, 1, 1, data.draw(PADS), data.draw(PADS)) for _ in range(2))
    pixels = [data.draw(st.integers(max(1, 3 - s.before - s.after), 22)) for s in window]
    x = data.draw(arrays((data.draw(st.integers(1, 2)), *pixels, depth)))
    filters = data.draw(arrays((count := data.draw(channels()), 3, 3, depth)))
    tile = untransformed_tile(isa, depth, count) if untransformed else RegisterTile.best(isa, count)
    problem = Problem(windowed.Conv(window), [x, filters])
    graph, inputs = graph_of(problem, constant_weights=True)
    target = data.draw(targets(isa, problem.answer().size))
    with pytest.MonkeyPatch.context() as patch:
        convolution = winograd.WinogradConv(tile, window, count, side, untransformed)
        stored = winograd.WinogradConv(RegisterTile.best(HOST, count), window, count, side, False)
        # The last goes to the uncut plan, whose bits the other is compared with.
        variants = iter([convolution, convolution, stored if isa.has_fma else convolution])
        patch.setattr(packing, "quickest_winograd", lambda *_: next(variants))
        patch.setattr(winograd, "FAR_BYTES", data.draw(st.sampled_from([0, winograd.FAR_BYTES])))
        (call,) = program_of(graph, target).plan.calls()
        assert (call.op.side, bool(call.launch)) == (side, True)
        check(graph, inputs, [problem.answer()], target)


@pytest.mark.parametrize("kernels", [name for name in KERNEL_SETS if name != "numpy"])
@pytest.mark.parametrize(
    ("depths", "untransformed"), [((16, 32, 5), False), ((16, STRETCH, 16), True)]
)
def test_winograd_reads_the_parts_of_a_concatenation_where_they_lie(
    kernels, depths, untransformed, monkeypatch
):
    random, isa = np.random.default_rng(0), KERNEL_SETS[kernels]
    parts = [random.standard_normal((2, 13, 18, depth), np.float32) for depth in depths]
    filters = random.standard_normal((20, 3, 3, sum(depths)), np.float32)
    window, own_tile = (Slide(3, 1, 1, 1, 1),) * 2, untransformed_tile(isa, sum(depths), 20)
    tile = own_tile if untransformed and own_tile else RegisterTile.best(isa, 20)
    convolution = winograd.WinogradConv(tile, window, 20, 4, tile is own_tile)
    monkeypatch.setattr(packing, "quickest_winograd", lambda *_: convolution)
    monkeypatch.setattr(winograd, "FAR_BYTES", 0)

    def convolved(arrays, target):
        graph = Graph()
        inputs = [graph.input(f"x{n}", TensorSpec(x.shape, x.dtype)) for n, x in enumerate(arrays)]
        x = compose.concat(inputs, 3) if len(inputs) > 1 else inputs[0]
        graph.outputs["y"] = compose.conv(x, graph.constant(filters), window)
        program = program_of(graph, target)
        assert [call.op for call in program.plan.calls()] == [convolution]
        return run(program, arrays)[0]

    whole = convolved([np.concatenate(parts, 3)], Target(0, isa))
    np.testing.assert_array_equal(convolved(parts, Target(0, isa, 700)), whole)


@pytest.mark.parametrize("kernels", [name for name in KERNEL_SETS if name != "numpy"])
@pytest.mark.parametrize(("batch", "columns"), [((), 5 * 64 + 7), ((2,), 70)])
def test_one_row_gets_the_bits_that_it_has_among_others(kernels, batch, columns):
    random, isa = np.random.default_rng(0), KERNEL_SETS[kernels]
    rows, matrix = (
        random.standard_normal((*batch, *x), np.float32) for x in ((3, 9), (9, columns))
    )
    alone, together = (Problem(MatMul(), [x, matrix]) for x in (rows[..., :1, :].copy(), rows))
    assert kernels_of(alone, isa) == {VectorProductKernel}
    graph, inputs = graph_of(together, constant_weights=True)
    (expected,) = run(program_of(graph, Target(0, isa)), inputs)
    for cap in None, 100:
        graph, inputs = graph_of(alone, constant_weights=True)
        (actual,) = run_inspected(program_of(graph, Target(0, isa, cap)), inputs)
        assert_same_bits(actual, expected[..., :1, :])


@pytest.mark.parametrize("isa", [None, HOST], ids=["numpy", "native"])
@given(data=st.data(), problem=STRATEGIES[Reduce])
def test_a_reduction_in_blocks_keeps_to_its_boxes_and_its_bits(isa, data, problem):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"LONG_REDUCTION": 4, "BLOCK_CELLS": 6, "MAX_BLOCK_WIDTH": 3}.items():
            patch.setattr(reductions, name, value)
        check(*graph_of(problem), [problem.answer()], data.draw(targets(isa, 200)))


@pytest.fixture
def forgetful_scheduler(monkeypatch):
    """The scheduler remembers footprints, which a broken one must neither meet nor leave behind."""
    monkeypatch.setattr(memo, "_process_caches", {})


def deep_network():
    random, g = np.random.default_rng(0), tilert.Graph()
    x = y = g.input("x", (1, 12, 12, 8))
    for _ in range(4):
        y = g.conv2d(y, random.standard_normal((8, 3, 3, 8)) / 8, padding="same")
    g.output(y + x)
    return Network(g, random.standard_normal(x.shape, np.float32))


@pytest.mark.parametrize("isa", [None, HOST], ids=["numpy", "native"])
@pytest.mark.usefixtures("forgetful_scheduler")
def test_these_checks_notice_a_halo_that_is_one_cell_short(isa, monkeypatch):
    def short(window):
        return {
            axis: lambda start, stop, s=slide: (
                s.reach(start, stop)[0] + 1,
                s.reach(start, stop)[1],
            )
            for axis, slide in enumerate(window, 1)
        }

    for module in (windowed, packed, winograd):
        monkeypatch.setattr(module, "window_reaches", short)
    with pytest.raises(AssertionError):
        check_network(deep_network(), Target(2, isa, 300))


@pytest.mark.parametrize("isa", [None, HOST], ids=["numpy", "native"])
def test_these_checks_pass_when_nothing_is_broken(isa):
    check_network(deep_network(), Target(2, isa, 300))


@pytest.mark.parametrize("isa", [None, HOST], ids=["numpy", "native"])
def test_these_checks_notice_a_lifetime_that_is_one_stage_short(isa, monkeypatch):
    allocate = arena.allocate
    monkeypatch.setattr(
        arena, "allocate", lambda tensors: allocate([x._replace(last=x.first) for x in tensors])
    )
    with pytest.raises(AssertionError, match="over its own inputs"):
        check_network(deep_network(), Target(2, isa, 300))


@pytest.mark.parametrize("kernels", [name for name in KERNEL_SETS if name != "numpy"])
@for_random_data
def test_a_sliding_window_keeps_to_its_boxes_and_its_bits(kernels, data):
    size, depth = data.draw(st.integers(1, 7)), data.draw(channels())
    row = Slide(size, data.draw(st.integers(1, min(size, 3))), 1, *data.draw(st.tuples(PADS, PADS)))
    window, width = (data.draw(slides(4)), row), data.draw(st.sampled_from([28, 33, 250]))
    x = data.draw(arrays((data.draw(st.integers(1, 2)), 4, width, depth)))
    filters = data.draw(arrays((depth, window[0].size, size, 1)))
    problems = (
        Problem(windowed.Conv(window, depth), [x, filters]),
        Problem(windowed.Pool("max", window), [x]),
    )
    problem = data.draw(st.sampled_from(problems))
    assume(kernels_of(problem, KERNEL_SETS[kernels]) == {SlidingKernel})
    target = data.draw(targets(KERNEL_SETS[kernels], problem.answer().size))
    check(*graph_of(problem, constant_weights=True), [problem.answer()], target)
