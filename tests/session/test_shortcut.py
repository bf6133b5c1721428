"""A run that takes a shortcut gives what a fresh Session gives."""

import numpy as np
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
from tests.matching import assert_same_bits
from tilert.session.segments import SegmentCache

STREAM = """(float[1, N] x, int64 rate, int64[1] stop) => (float[1, M] y, float[1, N] z) {
    sixteen = Constant<value_int = 16>()
    pads = Constant<value_ints = [0, 0, 0, 2]>()
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    scale = Cast<to = 1>(rate)
    threshold = Cast<to = 1>(sixteen)
    is_fast = Equal(scale, threshold)
    z = If<
        then_branch = a () => (float[1, N] p) { p = Mul(x, scale) },
        else_branch = b () => (float[1, N] q) { q = Sub(x, scale) }
    >(is_fast)
    padded = Pad<mode = "reflect">(z, pads)
    y = Slice(padded, zero, stop, one)
}"""
BY_DATA = "(float[100] x) => (int64[1, M] y) { y = NonZero(x) }"


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')


def feeds(length=8, rate=16, stop=9, seed=0):
    x = np.random.default_rng(seed).random((1, length), np.float32)
    return {"x": x, "rate": np.array(rate), "stop": np.array([stop])}


@pytest.fixture
def lookups(monkeypatch):
    made, run = [], SegmentCache.run
    monkeypatch.setattr(SegmentCache, "run", lambda *x: made.append(1) or run(*x))
    return made


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_stops_looking_up_and_needs_no_numpy_call(lookups, workers):
    with tilert.Session(parsed(STREAM), workers=workers) as session:
        results = [session.run(feeds(seed=n)) for n in range(6)]
        assert not session._segments().shortcut.program.executable.uses_numpy
    assert len(lookups) == 2
    for n, result in enumerate(results):
        assert_same_bits(result["z"], feeds(seed=n)["x"] * np.float32(16))


CALLS = st.tuples(
    st.sampled_from([8, 9]),
    st.sampled_from([16, 8, 7]),
    st.sampled_from([9, 4]),
    st.sampled_from([None, ["z"]]),
    st.integers(1, 4),
)


@settings(max_examples=settings.default.max_examples // 5)
@given(st.lists(CALLS, min_size=2, max_size=4))
def test_any_change_is_noticed(calls):
    model = parsed(STREAM)
    session = tilert.Session(model, workers=0)
    for length, rate, stop, outputs, repeats in calls:
        for seed in range(repeats):
            inputs = feeds(length, rate, stop, seed)
            actual = session.run(inputs, outputs=outputs)
            expected = tilert.reference.run(model, inputs, outputs=outputs)
            assert list(actual) == list(expected)
            for name in expected:
                assert_same_bits(actual[name], expected[name])


def test_an_input_that_is_changed_in_place_is_noticed():
    session, inputs = tilert.Session(parsed(STREAM), workers=0), feeds()
    for _ in range(3):
        session.run(inputs)
    inputs["rate"][...] = 8
    assert_same_bits(session.run(inputs)["z"], inputs["x"] - np.float32(8))


def test_a_shape_that_follows_from_a_large_input_is_always_worked_out(lookups):
    session = tilert.Session(parsed(BY_DATA), workers=0)
    for count in 3, 3, 3, 5:
        assert session.run(np.float32(np.arange(100) < count))[0].tolist() == [[*range(count)]]
    assert len(lookups) == 4


def test_other_kinds_of_run_go_the_long_way(lookups):
    with tilert.Session(parsed(STREAM), workers=0) as session:
        for _ in range(3):
            expected = session.run(feeds())["z"]
        into, reports = np.zeros_like(expected), []
        session.run(feeds(), into={"z": into})
        session.run(feeds(), progress=lambda *x: reports.append(x))
        assert_same_bits(into, expected)
        assert reports
    with pytest.raises(tilert.InputError, match="closed"):
        session.run(feeds())
