"""One Session serves any sequence of shapes, as if each had a Session of its own."""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from onnx import parser

import tilert
from tests.free_graphs import Sketch, free_graphs, free_shapes, inputs_of
from tests.matching import assert_matches, assert_same_bits
from tilert.graph import size_tensors
from tilert.jit import compiler
from tilert.runtime.constants import ConstantStore
from tilert.session import engine, segments
from tilert.session import plans as session_plans
from tilert.sizes import guards, tracker

sequences = st.lists(free_shapes(), min_size=5, max_size=8)

DECODER = """<ir_version: 10, opset_import: ["" : 21]>
step (int64[1, 1] token, float[1, 2, past, 16] keys)
=> (float[1, 2, 1, 16] y, float[1, 2, ?, 16] all)
<int64[4] heads = {1, 2, 1, 16}, int64[2] table = {50, 32}, int64 one = {1}, int64 two = {2},
 int64 zero = {0}, float quarter = {0.25}, int64 cells = {1600}> {
    numbers = Range(zero, cells, one) reals = Cast<to = 1>(numbers) waves = Sin(reals)
    words = Reshape(waves, table) word = Gather(words, token)
    shape = Shape(keys) seen = Gather(shape, two) next = Add(seen, one)
    position = Range(seen, next, one) angle = Cast<to = 1>(position) turn = Cos(angle)
    turned = Mul(word, turn) query = Reshape(turned, heads) all = Concat<axis = 2>(keys, query)
    flipped = Transpose<perm = [0, 1, 3, 2]>(all) products = MatMul(query, flipped)
    scores = Mul(products, quarter) weights = Softmax(scores) y = MatMul(weights, all)
}"""
POSITIONS = """<ir_version: 10, opset_import: ["" : 21]>
g (float[n, 4] x) => (float[n, 4] y) <int64[2] table = {64, 4}, int64[1] zero = {0}> {
    all = ConstantOfShape<value = float[1] {2}>(table) count = Shape<end = 1>(x)
    some = Slice(all, zero, count) y = Add(x, some)
}"""


def step(past, token=3):
    keys = np.random.default_rng(past).standard_normal((1, 2, past, 16), np.float32)
    return {"token": np.array([[token]]), "keys": keys}


def outcome(run, inputs):
    try:
        return run(inputs)[0]
    except tilert.InputError as error:
        return str(error)


def check_sequence(model, sequence, workers=0, cap=None):
    """The Session's plans are cut for `workers`, and flexible. A fresh one's are neither."""
    session = tilert.Session(model, workers=workers, max_tile_elements=cap)
    for inputs in map(inputs_of, sequence):
        with patch.object(engine, "runs_in_workers", lambda plan: False):
            actual = outcome(session.run, inputs)
        with patch.object(session_plans, "NOTICEABLE_SAVING", 0):
            alone = outcome(tilert.Session(model, workers=0).run, inputs)
        assert type(actual) is type(alone)
        if isinstance(alone, str):
            assert actual == alone
        else:
            assert_same_bits(actual, alone)
            assert_matches(actual, tilert.reference.run(model, inputs)[0], 1e-3)


@pytest.fixture
def traces(monkeypatch):
    """A list to which each trace of a Session adds itself."""
    made, finish = [], segments._SegmentTracer.finish
    monkeypatch.setattr(segments._SegmentTracer, "finish", lambda x: made.append(x) or finish(x))
    return made


@settings(max_examples=settings.default.max_examples // 2)
@given(free_graphs(), sequences, st.sampled_from([0, 3]), st.sampled_from([None, 150]))
def test_each_shape_gets_the_bits_of_a_fresh_session(model, sequence, workers, cap):
    check_sequence(model, sequence, workers, cap)


def test_that_property_fails_once_a_guard_is_dropped(monkeypatch):
    def forgetful(recorded, *comparison):
        callers = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        return guards.record({} if size_tensors.__name__ in callers else recorded, *comparison)

    monkeypatch.setattr(tracker, "record", forgetful)
    search = given(free_graphs([Sketch.clamped]), sequences)(lambda x, y: check_sequence(x, y))
    with pytest.raises(AssertionError):
        settings(phases=[Phase.generate])(search)()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_decoder_is_traced_planned_and_compiled_once(workers, traces, plans, monkeypatch):
    model = parser.parse_model(DECODER)
    with tilert.Session(model, workers=workers) as session:
        session.run(step(5))
        compiled = len(compiler._compiled)
        results = {past: session.run(step(past)) for past in range(2, 70, 3)}
        assert (len(traces), len(plans), len(compiler._compiled)) == (1, 1, compiled)
        plan = session.plan(step(40))
        results |= {past: session.run(step(past)) for past in (0, 1)}
    assert all(call.launch for call in plan.calls())
    assert [port for port, _ in plan.nested] == [1] * bool(workers)
    for past, result in results.items():
        for name, expected in tilert.reference.run(model, step(past)).items():
            assert_matches(result[name], expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_native_gather_names_an_index_out_of_range(workers):
    with tilert.Session(parser.parse_model(DECODER), workers=workers) as session:
        with pytest.raises(tilert.InputError, match=r'"word".*index 50 is out of range .* size 50'):
            session.run(step(5, token=50))
        assert_same_bits(session.run(step(6, -1))[0], session.run(step(6, 49))[0])


def test_a_cache_may_come_from_a_file_and_go_to_one(tmp_path):
    inputs, model = step(9000), parser.parse_model(DECODER)
    np.save(tmp_path / "past.npy", inputs["keys"].astype(">f4"))
    with tilert.Session(model, workers=2) as session:
        session.run(step(5))
        given = inputs | {"keys": tmp_path / "past.npy"}
        assert session.plan(given).nested
        result = session.run(given, into={"all": tmp_path / "present.npy"})
        assert_same_bits(np.array(result["all"]), session.run(inputs)["all"])
    assert_same_bits(np.array(result["all"][:, :, :-1]), inputs["keys"])


def test_a_size_that_the_model_cannot_take_is_refused_inside_a_range():
    session = tilert.Session(parser.parse_model(POSITIONS), workers=0)
    for rows in 10, 63, 64, 0, 1:
        assert session.run(np.ones((rows, 4)))[0].tolist() == [[3] * 4] * rows
    with pytest.raises(tilert.InputError, match=r'cannot take "x" of shape \(65, 4\).*broadcast'):
        session.run(np.ones((65, 4)))


def test_plans_and_profiles_are_those_of_the_shape_at_hand():
    session = tilert.Session(parser.parse_model(DECODER), workers=0)
    small, large = session.plan(step(5)), session.plan(step(500))
    assert (small.outputs["all"].shape, large.outputs["all"].shape) == (
        (1, 2, 6, 16),
        (1, 2, 501, 16),
    )
    assert "1x2x500x16" in repr(large)
    assert all(type(n) is int for call in large.calls() for n in call.label.output)
    assert "501" in str(session.profile(step(500), runs=1))


def mlp():
    g, random = tilert.Graph(), np.random.default_rng(0)
    x = g.input("x", (1, 1, 8, 16))
    g.output(g.softmax(g.conv2d(g.tanh(x), random.standard_normal((64, 1, 1, 16)))), "y")
    return g


def test_a_flexible_plan_ends_at_the_memory_limit():
    session = tilert.Session(mlp(), any_size=True, workers=0, memory_limit="8MiB")
    peaks = [session.plan((1, 1, rows, 16)).peak_bytes for rows in (10, 100, 1000, 10**4, 10**5)]
    assert peaks[0] < peaks[1] < peaks[2]
    assert max(peaks) <= 8 << 20


def test_a_long_or_frequent_shape_gets_a_plan_of_its_own(plans, traces, monkeypatch):
    session, x = (
        tilert.Session(mlp(), any_size=True, workers=0),
        np.ones((1, 1, 2000, 16), np.float32),
    )
    first = session.run(x)[0]
    chained = session.plan((1, 1, 10**6, 16))
    assert any(len(job.calls) > 1 for stage in chained.stages for job in stage)
    assert len(plans) == 2
    monkeypatch.setattr(session_plans, "LEAST_SAVING", 10)
    for _ in range(100):
        assert_same_bits(session.run(x)[0], first)
    assert (len(plans), len(traces)) == (3, 1)


def test_sizes_from_data_and_branches_on_an_input_need_no_new_trace(traces):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[n] x, bool keeps) => (float[?] y) {
        y = If(keeps) <
            then_branch = a () => (float[?] kept) {
                zero = Constant<value_float = 0.0>() some = Greater(x, zero)
                kept = Compress(x, some)
            },
            else_branch = b () => (float[?] steps) {
                top = ReduceMax<keepdims = 0>(x) none = Constant<value_float = 0.0>()
                half = Constant<value_float = 0.5>() steps = Range(none, top, half)
            }>
    }""")
    session = tilert.Session(model, workers=0)
    for count in range(5, 30):
        x = np.arange(-count, count, dtype=np.float32)
        assert session.run((x, np.array(True)))[0].tolist() == x[x > 0].tolist()
        assert (
            session.run((x, np.array(False)))[0].tolist() == np.arange(0, count - 1, 0.5).tolist()
        )
    assert len(traces) == 2


def test_a_segment_that_ends_in_a_count_can_be_planned_again_later(monkeypatch):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[n] x) => (int64[1, ?] y) { y = NonZero(x) }""")
    monkeypatch.setattr(session_plans, "LEAST_SAVING", 10**4)
    session = tilert.Session(model, workers=0)
    for count in 400_000, 300, 300, 5:
        assert session.run(np.ones(count, np.float32))[0].tolist() == [list(range(count))]


def test_a_numpy_node_of_a_fixed_shape_shares_a_plan_with_free_ones():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (double[n] x, double[3] w) => (double[n] y, double[5] z) <int64[2] widths = {1, 1}> {
        y = Tan(x) z = Pad<mode = "reflect">(w, widths)
    }""")
    _, z = tilert.Session(model, kernels="numpy").run((np.ones(7), np.arange(3.0))).values()
    assert z.tolist() == [1, 0, 1, 2, 1]


def test_an_assignment_to_a_slice_stays_local_and_free(traces):
    model = find(free_graphs([Sketch.assigned]), lambda _: True)
    session = tilert.Session(model, workers=0)
    for sizes in (2, 5, 9, 1), (3, 700, 300, 1):
        plan = session.plan(inputs_of(sizes))
        assert all(call.launch for call in plan.calls())
    assert len(traces) == 1


def test_weights_are_packed_once_for_all_shapes(monkeypatch):
    g, random = tilert.Graph(), np.random.default_rng(0)
    x = g.input("x", (1, 224, 224, 32))
    x = g.max_pool2d(x, 2, stride=16)
    g.output(g.conv2d(x, random.standard_normal((64, 3, 3, 32)), padding="same"), "y")
    made, make = [], ConstantStore._make
    monkeypatch.setattr(ConstantStore, "_make", lambda *both: made.append(1) or make(*both))
    session = tilert.Session(g, any_size=True, workers=0)
    for batch, side in (1, 224), (1, 32), (2, 48), (1, 400), (3, 96):
        session.run(np.ones((batch, side, side, 32), np.float32))
    assert made == [1]


def usage_after_200_and_1000_shapes():
    session_plans.COUNTED_SHAPES = 100
    with tilert.Session(parser.parse_model(DECODER), workers=2) as session:
        process, usage = psutil.Process(), []
        for sizes in range(1000, 800, -1), range(800, 2, -1):
            for past in sizes:
                session.run(step(past))
            usage.append((process.num_fds(), process.memory_info().rss))
    return usage


def test_many_shapes_leave_memory_and_descriptors_flat():
    # Resident memory is read in a new process. In this one, earlier tests have left a heap in huge
    # pages, where touching one byte can add 2 MiB.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        early, late = process.submit(usage_after_200_and_1000_shapes).result()
    assert late[0] == early[0]
    assert late[1] - early[1] < 2 << 20


def test_debugging_names_the_guard_that_failed(capfd):
    session = tilert.Session(parser.parse_model(POSITIONS), workers=0)
    session.run(np.ones((10, 4)))
    with patch.dict(os.environ, TILERT_DEBUG="1"):
        session.run(np.ones((64, 4)))
    assert "New trace: x.shape[0] is 64, but lowering/compose.py:" in capfd.readouterr().err


@pytest.mark.parametrize("width", [48, 3000])
def test_the_range_of_a_dynamic_quantisation_needs_no_new_trace(width, traces):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
    g (float[n, {width}] x) => (uint8[n, {width}] y) {{
        y, scale, zero = DynamicQuantizeLinear(x)
    }}""")
    session = tilert.Session(model, workers=0)
    for rows in 8, 2, 16, 200, 1500:
        x = np.random.default_rng(rows).standard_normal((rows, width), np.float32)
        assert_same_bits(session.run(x)[0], tilert.reference.run(model, x)[0])
    assert len(traces) == 1
