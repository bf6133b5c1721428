"""Loops that a run repeats: their results, and how many plans they take."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import noise, run_in_onnx_runtime
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.running import run_everywhere
from tilert.cli.differences import explain
from tilert.formats import limits
from tilert.graph.core import Graph, NeedsData
from tilert.ops.base import TensorSpec
from tilert.pool.pool import POOL

NUMBERS = {
    "yes": np.bool_(True),
    "nought": np.float32(0),
    **{name: np.int64([n]) for n, name in enumerate(["zero", "one", "two", "three"])},
}
ROW = "row = Gather(x, i)"
WINDOW = """at = Mul(i, three) end = Add(at, three) rows = Slice(x, at, end, zero)
    row = ReduceSum(rows, zero)"""
BRANCH = """r = Gather(x, i) s = ReduceSum<keepdims = 0>(r) up = Greater(s, nought)
    row = If(up) <then_branch = a() => (float[?] u) { u = Relu(r) },
                  else_branch = c() => (float[?] v) { v = Neg(r) }>"""
NESTED = """r = Gather(x, i)
    row = Loop(i, yes, r) <body = c(int64 j, bool more, float[?] u) => (bool again, float[?] v) {
        again = Identity(more) other = Gather(x, j) t = Add(u, other) v = Tanh(t) }>"""


def recurrence(row=ROW, width=4, trips="Shape<end = 1>(x)", inputs=""):
    """next = tanh(h @ w + row) for each of `trips` steps."""
    return parse(
        f"""(float[t, {width}] x {inputs}) => (float[1, {width}] last, float[?, 1, {width}] all) {{
        counts = {trips}
        count = Squeeze(counts)
        last, all = Loop(count, yes, first) <body = b(int64 i, bool go, float[1, {width}] h)
            => (bool on, float[1, {width}] next, float[1, {width}] item) {{
            on = Identity(go)
            {row}
            product = MatMul(h, w)
            sum = Add(product, row)
            next = Tanh(sum)
            item = Identity(next)
        }}>
    }}""",
        first=np.zeros((1, width), np.float32),
        w=noise(width, width) / np.float32(2 * width**0.5),
        **NUMBERS,
    )


def counted(row=ROW, width=4):
    """The same with the number of steps as an input, which makes even a short loop repeated."""
    return recurrence(row, width, "Identity(n)", ", int64 n")


def assert_as_onnx_runtime(session, model, **inputs):
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    expected = run_in_onnx_runtime(model, inputs)
    for actual, wanted in zip(session.run(inputs).values(), expected, strict=True):
        assert_matches(actual, wanted)


def test_a_loop_of_many_steps_takes_three_plans_and_then_none(plans, monkeypatch):
    monkeypatch.setattr(limits, "ITERATIONS", 1000)
    model = recurrence()
    with tilert.Session(model, workers=0) as session:
        assert_as_onnx_runtime(session, model, x=noise(limits.ITERATIONS + 1, 4))
        assert len(plans) == 3
        assert not session.plan((600, 4)).complete
        session.run(noise(600, 4))
        assert len(plans) == 6
        assert_as_onnx_runtime(session, model, x=noise(600, 4, seed=1))
        assert len(plans) == 6


def test_a_short_loop_is_one_plan():
    with tilert.Session(recurrence(), workers=0) as session:
        assert session.plan((5, 4)).complete


@pytest.mark.parametrize(("row", "most"), [(ROW, 1), (WINDOW, 4), (BRANCH, 3), (NESTED, 3)])
def test_the_plans_of_a_body_serve_any_number_of_steps(row, most, plans):
    model, x, many = counted(row), noise(100, 4), 20 if row is NESTED else 70
    with tilert.Session(model, workers=0) as session:
        for steps in many, many - 4, 1, 0:
            assert_as_onnx_runtime(session, model, x=x, n=steps)
        assert len(plans) <= 1 + most + 4  # before the loop, its body, and after each count
        assert max(len(plan.stages) for plan in plans) < 10
        plans.clear()
        assert_as_onnx_runtime(session, model, x=x, n=many)
        assert not plans
    run_everywhere(model, (x, 5))


def test_a_known_number_of_slices_by_the_counter_takes_few_plans(plans):
    model = recurrence(WINDOW)
    with tilert.Session(model, workers=0) as session:
        assert_as_onnx_runtime(session, model, x=noise(400, 4))
    assert len(plans) <= 6


@pytest.mark.parametrize(("start", "end"), [(-3, -1), (-9, 2), (2, 2**63 - 1), (4, 1), (7, 9)])
def test_a_moving_slice_keeps_inside_its_tensor(start, end):
    row = f"""flat = Mul(i, zero)
        a = Constant<value = int64[2] {{{start}, 0}}>() starts = Add(a, flat)
        ends = Constant<value = int64[2] {{{end}, 4}}>()
        rows = Slice(x, starts, ends) row = ReduceSum(rows, zero)"""
    with tilert.Session(model := counted(row), workers=0) as session:
        assert_as_onnx_runtime(session, model, x=noise(6, 4), n=4)


@pytest.mark.parametrize(
    ("axes", "directions"), [((0, 0), (0, 0)), ((-1, 1), (1, 0)), ((1, -1), (0, 1))]
)
def test_a_long_scan_follows_its_axes_and_directions(axes, directions, plans):
    model = parse(f"""(float[2, 3] first, float[?, ?, ?] x) => (float[?, ?] y, float[?, ?, ?] z) {{
        y, z = Scan(first, x) <num_scan_inputs = 1,
            scan_input_axes = [{axes[0]}], scan_input_directions = [{directions[0]}],
            scan_output_axes = [{axes[1]}], scan_output_directions = [{directions[1]}],
            body = b(float[2, 3] s, float[2, 3] item) => (float[2, 3] next, float[2, 3] out) {{
                sum = Sub(item, s) next = Tanh(sum) out = Mul(next, first)
            }}>
    }}""")
    x = np.ascontiguousarray(np.moveaxis(noise(700, 2, 3), 0, axes[0]))
    with tilert.Session(model, workers=0) as session:
        assert_as_onnx_runtime(session, model, first=noise(2, 3), x=x)
    assert len(plans) == 3


def growing(condition, item="ReduceMax(next)"):
    """Doubles the last cell and appends it, for `n` steps."""
    return parse(
        f"""(float[1] x, int64 n) => (float[?] y, float[?, ?] all) {{
        y, all = Loop(n, yes, x) <body = b(int64 i, bool go, float[?] v)
            => (bool on, float[?] next, float[?] item) {{
            top = ReduceMax(v) more = Add(top, top) next = Concat<axis = 0>(v, more)
            on = {condition} item = {item}
        }}>
    }}""",
        bound=np.float32(100),
        **NUMBERS,
    )


def test_a_state_may_grow_until_the_data_ends_the_loop():
    y, _ = run_everywhere(growing("Less(more, bound)"), ([1.0], 50))
    assert y.tolist() == [2**n for n in range(8)]


def test_a_growing_state_is_unrolled_if_the_steps_are_known(plans):
    with tilert.Session(model := growing("Identity(go)"), workers=0) as session:
        assert_as_onnx_runtime(session, model, x=noise(1), n=12)
    assert len(plans) == 2


def test_a_loop_over_stacked_layers_is_unrolled(monkeypatch):
    monkeypatch.setattr("tilert.formats.loops.SHORT_LOOP_NODES", 4)
    text = """(float[1, 80] x) => (float[1, 80] y) {
        y = Scan(x, layers) <num_scan_inputs = 1,
            body = b(float[1, 80] h, float[80, 80] w) => (float[1, 80] z) { z = MatMul(h, w) }>
    }"""
    with tilert.Session(parse(text, layers=noise(5, 80, 80)), workers=0) as session:
        assert session.plan().complete


def test_items_of_different_shapes_are_refused_alike_in_every_run():
    with tilert.Session(growing("Less(more, bound)", "Identity(next)"), workers=0) as session:
        for _ in range(2):
            with pytest.raises(tilert.ModelError, match=r'\(Loop .*"item" is .* at step 1'):
                session.run(([1.0], 50))


def test_strings_are_carried_and_gathered():
    model = parse("""(string[2] x, string[2] y, int64 n)
        => (string[2] a, string[2] b, string[?, 2] all) {
        a, b, all = Loop(n, "", x, y) <body = s(int64 i, bool go, string[2] p, string[2] q)
            => (bool on, string[2] r, string[2] t, string[2] item) {
            on = Identity(go) r = Identity(q) t = Identity(p) item = Identity(p) }>
    }""")
    *_, gathered = run_everywhere(model, (["a", "b"], ["cc", ""], 19))
    assert gathered.tolist() == [["a", "b"], ["cc", ""]] * 9 + [["a", "b"]]


def test_what_follows_a_loop_may_read_data_and_loop_again(plans):
    body = """<body = b(int64 i, bool go, float[?] v) => (bool on, float[?] next) {
        on = Identity(go) next = Sub(v, half) }>"""
    model = parse(
        f"""(float[6] x, int64 n) => (float[?] y, float[6] z) {{
        half = Sigmoid(x)
        a = Loop(n, yes, x) {body}
        positive = Greater(a, nought)
        y = Compress(a, positive)
        z = Loop(n, yes, a) {body}
    }}""",
        **NUMBERS,
    )
    with tilert.Session(model, workers=0) as session:
        for steps in 1, 3, 0, 1, 3:
            assert_as_onnx_runtime(session, model, x=np.arange(6, dtype="f"), n=steps)


@pytest.mark.parametrize(("rows", "width", "workers"), [(9, 4, 0), (9, 2048, 2), (8192, 2048, 0)])
def test_a_step_goes_to_workers_only_if_they_gain_more_than_its_copies_cost(
    rows, width, workers, plans
):
    model = counted(width=width)
    with tilert.Session(model, workers=2) as session:
        x = np.zeros((rows, width), np.float32)
        x[:5] = noise(5, width)
        assert_as_onnx_runtime(session, model, x=x, n=5)
    assert plans[-2].workers == workers


def test_files_go_through_a_loop_within_the_limit(tmp_path):
    model, x = counted(width=256), noise(1100, 256)
    np.save(tmp_path / "x.npy", x.astype(np.float64))
    inputs, into = (tmp_path / "x.npy", len(x)), {"all": tmp_path / "all.npy"}
    with tilert.Session(model, workers=0, memory_limit="2MiB") as session:
        session.run((x, 1))
        tracemalloc.start()
        try:
            session.run(inputs, into=into)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    _, expected = run_in_onnx_runtime(model, {"x": x, "n": np.array(len(x))})
    assert_matches(np.load(into["all"]), expected)
    assert peak < x.nbytes


def test_progress_and_profiles_cover_the_steps():
    inputs, reports = (noise(9, 4), 9), []
    with tilert.Session(counted(), workers=0) as session:
        session.run(inputs, progress=lambda done, total: reports.append((done, total)))
        assert "MatMul" in str(session.profile(inputs, runs=1))
    assert len(reports) > 9
    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1]


def test_threads_share_a_loop():
    model, x = counted(BRANCH), noise(60, 4)
    with tilert.Session(model, workers=0) as session, ThreadPoolExecutor(3) as threads:
        runs = [
            threads.submit(assert_as_onnx_runtime, session, model, x=x, n=n) for n in [60, 9] * 3
        ]
        for run in runs:
            run.result()


def test_a_loop_finishes_in_the_same_workers_if_its_session_is_closed():
    same = tilert.custom_op(lambda row: row)
    model = counted("r = Gather(x, i) row = my.Same(r)")
    session, seen = tilert.Session(model, workers=1, custom_ops={"my::Same": same}), set()

    def close_once(*_):
        if POOL.pids and not seen:
            session.close()
        seen.update(POOL.pids)

    assert len(session.run((noise(9, 4), 9), progress=close_once)["all"]) == 9
    assert len(seen) <= 3


def test_a_cached_loop_does_not_keep_the_trace_that_made_it(monkeypatch):
    graphs, start = [], Graph.__init__

    def recording(graph, *hooks):
        start(graph, *hooks)
        graphs.append(weakref.ref(graph))

    with tilert.Session(counted(), workers=0) as session:
        monkeypatch.setattr(Graph, "__init__", recording)
        session.run((noise(9, 4), 9))
        gc.collect()
        assert not any(graph() for graph in graphs)


def test_a_trace_without_a_run_ends_at_a_loop_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "ITERATIONS", 10)
    with pytest.raises(NeedsData, match="over 10 steps"):
        tilert.load(recurrence()).trace([TensorSpec((11, 4), np.dtype("float32"))])


def test_a_difference_can_be_looked_for_beyond_a_loop():
    model = tilert.load(counted())
    with tilert.Session(model, workers=0) as session:
        _, words = explain(model, session, {"x": noise(9, 4), "n": np.array(9)}, 1e-4)
    assert words == "Each tensor matches if computed alone."
