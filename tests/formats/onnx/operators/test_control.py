"""If, Loop and Scan, and the sequences and optionals that go through them."""

import numpy as np
import onnxruntime
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.running import run_everywhere
from tilert.ops.base import TensorSpec

X = np.float32([[1, -2, 3], [4, 5, -6]])
NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "yes": np.bool_(True)}

DOUBLING = """(float[2, 3] x, int64 n, bool start) => (float[2, 3] y, float[?, 2, 3] all) {
    y, all = Loop(TRIPS, start, x) <body = b(int64 i, bool go, float[2, 3] v)
        => (bool on, float[2, 3] next, float[2, 3] item) {
        next = STEP
        item = Add(v, x)
        top = ReduceMax<keepdims = 0>(next)
        bound = Constant<value = float {100}>()
        on = Less(top, bound)
    }>
}"""


def doubling(trips="n", step="Add(v, v)"):
    return parse(DOUBLING.replace("TRIPS", trips).replace("STEP", step))


def assert_like_onnx_runtime(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    for actual, wanted in zip(run_everywhere(model, inputs), expected, strict=True):
        assert_matches(actual, wanted)


def test_a_session_takes_the_branch_that_each_input_calls_for():
    model = parse(
        """(float[2, 3] x) => (float[?, ?] y) {
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, nought)
        y = If(positive) <then_branch = a() => (float[2, 3] z) { z = Relu(x) },
                          else_branch = b() => (float[3, 2] z) { z = Transpose(x) }>
    }""",
        nought=np.float32(0),
    )
    with tilert.Session(model, workers=0) as session:
        for x, expected in ((X, X.clip(0)), (-X, -X.T), (2 * X, 2 * X.clip(0))):
            assert_matches(session.run(x)[0], expected)


@pytest.mark.parametrize(
    ("trips", "n", "start"),
    [("n", 2, True), ("n", 2**62, True), ('""', 0, True), ("n", 0, True), ("n", 3, False)],
)
def test_a_loop_ends_with_its_count_or_its_condition(trips, n, start):
    assert_like_onnx_runtime(doubling(trips), x=X, n=np.array(n), start=np.array(start))


def test_the_body_can_end_a_loop_that_has_no_condition_of_its_own():
    model = parse(DOUBLING.replace("TRIPS, start", 'n, ""').replace("STEP", "Add(v, v)"))
    inputs = {"x": X, "n": np.array(50), "start": np.array(True)}
    assert len(tilert.reference.run(model, inputs)["all"]) == 5
    assert_like_onnx_runtime(model, **inputs)


def test_no_step_of_a_loop_is_computed_twice():
    calls = []
    double = tilert.custom_op(lambda v: calls.append(v) or v + v)
    model = tilert.load(doubling(step="my.Double(v)"), custom_ops={"my::Double": double})
    assert len(tilert.reference.run(model, (X, 50, True))["all"]) == len(calls) == 5


def counting(trips, condition):
    return parse(
        f"""(float[2, 3] x) => (float[2, 3] y) {{
            y = Loop(trips, {condition}, x) <body = b(int64 i, bool go, float[2, 3] v)
                => (bool on, float[2, 3] next) {{ on = Identity(go) next = Add(v, x) }}>
        }}""",
        trips=np.int64(trips),
        **NUMBERS,
    )


@pytest.mark.parametrize("condition", ["yes", '""'])
def test_a_loop_with_constant_bounds_reads_nothing(condition):
    graph = tilert.load(counting(3, condition)).trace([TensorSpec(X.shape, X.dtype)], None)
    assert [node.op for node in graph.nodes].count("Add") == 3


@pytest.mark.parametrize("condition", ["yes", '""'])
def test_a_timeout_ends_an_endless_loop(condition):
    with tilert.Session(counting(2**62, condition), workers=0) as session:
        for _ in ("traced", "cached"):
            with pytest.raises(tilert.RunTimeout):
                session.run(X, timeout=0.2)


def scanning(settings):
    return parse(f"""(float[2] first, float[2, n] x) => (float[2] last, float[?, ?] all) {{
        last, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [-1], {settings}
            body = b(float[2] s, float[2] item) => (float[2] next, float[2] out) {{
                next = Sub(item, s)
                out = Mul(next, item)
            }}>
    }}""")


@pytest.mark.parametrize(
    "settings",
    ["", "scan_input_directions = [1],", "scan_output_axes = [1], scan_output_directions = [1],"],
)
def test_a_scan_follows_its_axes_and_directions(settings):
    assert_like_onnx_runtime(scanning(settings), first=X[:, 0].copy(), x=X)


def test_a_scan_of_nothing_keeps_its_state():
    last, gathered = run_everywhere(scanning("scan_output_axes = [1],"), (X[:, 0], X[:, :0]))
    assert (last.tolist(), gathered.shape) == ([1, 4], (2, 0))


def with_sequence(nodes, result="float[?, ?]"):
    text = f"(float[2, 3] x) => ({result} y) {{ s = SplitToSequence<axis = 1>(x) {nodes} }}"
    return parse(text, **NUMBERS, sizes=np.int64([2, 0, 1]))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SequenceAt(s, two)",
        "t = SequenceErase(s) y = ConcatFromSequence<axis = 0>(t)",
        "t = SequenceErase(s, zero) "
        "u = SequenceInsert(t, x, one) y = ConcatFromSequence<axis = 1>(u)",
        "t = SplitToSequence<axis = -1>(x, two) y = SequenceAt(t, one)",
        "t = SplitToSequence<axis = 1>(x, sizes) y = SequenceAt(t, one)",
        "t = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(t)",
        "t = SequenceConstruct(x, x) o = Optional(t) "
        "u = OptionalGetElement(o) y = SequenceAt(u, one)",
        """t = SequenceMap(s, x) <body = b(float[2, 1] p, float[2, 3] q) => (float[2, 3] r) {
            r = Mul(p, q) }>
        y = ConcatFromSequence<axis = 0>(t)""",
        """n = SequenceLength(s)
        e = SequenceEmpty()
        t = Loop(n, yes, e) <body = b(int64 i, bool go, seq(float[2, 1]) old)
            => (bool on, seq(float[2, 1]) new) {
            on = Identity(go)
            item = SequenceAt(s, i)
            new = SequenceInsert(old, item, zero)
        }>
        y = ConcatFromSequence<axis = 1>(t)""",
    ],
)
def test_sequences_work_inside_a_graph(nodes):
    assert_like_onnx_runtime(with_sequence(nodes), x=X)


@pytest.mark.parametrize(("optional", "full"), [("(x)", True), ("<type = float[2]>()", False)])
def test_an_optional_knows_whether_it_is_empty(optional, full):
    model = with_sequence(f"o = Optional{optional} y = OptionalHasElement(o)", "bool")
    assert run_everywhere(model, X)[0] == full


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(s)", "takes tensors"),
        ("y = SequenceAt(x, one)", "must be a sequence"),
        ("t = SequenceConstruct(x) y = SequenceAt(t, one)", "no position 1"),
        ("t = SequenceInsert(s, one) y = SequenceAt(t, one)", "must all be float32"),
        ("o = Optional<type = float[2]>() y = OptionalGetElement(o)", "is empty"),
        ("y = If(x) <then_branch = a() => (x) {}, else_branch = b() => (x) {}>", "single bool"),
        ("y = If(yes) <then_branch = a() => (x) {}, else_branch = b() => (x, x) {}>", "2 outputs"),
        ("y = If(yes) <then_branch = a() => (x) {}, else_branch = b() => (z) {}>", 'needs "z"'),
    ],
)
def test_misuse_is_a_model_error(nodes, message):
    with pytest.raises(tilert.ModelError, match=message):
        tilert.load(with_sequence(nodes))
