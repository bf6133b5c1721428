"""The Session's settings, inputs and outputs."""

import numpy as np
import onnxruntime
import pytest

import tilert
from bench.workloads import WORKLOADS
from tests.matching import assert_matches, assert_same_bits


def model(shape=(1, 3, 4, 5), dtype="float32"):
    g = tilert.Graph()
    x = g.input("x", shape, dtype)
    g.output(g.relu(x, name="inner") + 1, "y")
    return g


@pytest.mark.parametrize("name", ["mobilenet_v1", "mobilenet_v2", "resnet18", "resnet50"])
def test_the_classifiers_match_onnx_runtime(name):
    source = WORKLOADS[name]().SerializeToString()
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    (expected,) = onnxruntime.InferenceSession(source).run(None, {"x": x})
    loaded = tilert.load(source)
    sessions = {
        kernels: [tilert.Session(loaded, workers=n, kernels=kernels) for n in (0, 1, 2, 5)]
        for kernels in ("native", "numpy")
    }
    results = {kernels: [s.run(x)["y"] for s in group] for kernels, group in sessions.items()}
    for result in (*results["native"], *results["numpy"]):
        assert_matches(result, expected)
    for result in results["native"]:
        assert_same_bits(result, results["native"][0])


@pytest.mark.parametrize(
    "settings",
    [
        {"workers": -1},
        {"workers": 1.5},
        {"workers": "2"},
        {"workers": True},
        {"workers": 10**6},
        {"kernels": "gpu"},
        {"max_tile_elements": 0},
        {"unsupported": "skip"},
    ],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(tilert.InputError, match=next(iter(settings))):
        tilert.Session(model(), **settings)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\x08\x09garbage\xff\xff", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"PK\x03\x04", "PyTorch"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(contents, message, tmp_path):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(tilert.ModelError, match=f"model.onnx.*{message}"):
        tilert.Session(path)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": np.ones((1, 3, 4, 5))}, 'no input "z"; it has "x"'),
        ({}, '"x" is missing'),
        ((np.ones(1), np.ones(1)), "1 inputs.*got 2"),
        (np.ones((1, 4, 5, 3)), r"channels-last: pass x.transpose\(0, 3, 1, 2\)"),
        (np.ones((1, 3, 8, 8)), "any_size"),
        (np.ones((1, 3, 4, 5), np.uint8), "is uint8, but the model takes float32"),
        ([[1.0], [2.0, 3.0]], "not an array"),
        (None, "NoneType"),
    ],
)
def test_a_wrong_input_says_what_to_do(inputs, message):
    with pytest.raises(tilert.InputError, match=message):
        tilert.Session(model()).run(inputs)


def test_integers_convert_only_if_they_fit():
    session = tilert.Session(model((2,), "int8"))
    assert session.run([-3, 126])["y"].tolist() == [1, 127]
    with pytest.raises(tilert.InputError, match="-3 to 200"):
        session.run([-3, 200])


@pytest.mark.parametrize("workers", [0, 1])
def test_strides_byte_order_float_width_and_unit_axes_change_nothing(workers):
    x = np.random.default_rng(0).standard_normal((1, 3, 4, 5), np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    reversed_twice, sliced = x[..., ::-1].copy()[..., ::-1], np.repeat(x, 2, -1)[..., ::2]
    forms = [np.asfortranarray(x), x.astype(">f4"), x.astype("f8"), x[0], x.tolist()]
    with tilert.Session(model(), workers=workers) as session:
        for form in (*forms, unaligned, reversed_twice, sliced):
            assert_same_bits(session.run(form)["y"], np.maximum(x, 0) + 1)
        assert (session.run(np.broadcast_to(np.float32(2), x.shape))["y"] == 3).all()


def test_intermediate_tensors_can_be_asked_for():
    session = tilert.Session(model((2,)))
    outputs = session.run([-1.0, 2.0], outputs=["y", "inner", "x"])
    assert [outputs[n].tolist() for n in range(3)] == [[1, 3], [0, 2], [-1, 2]]
    with pytest.raises(tilert.InputError, match=r'"nope".*"y".*"inner"'):
        session.run([-1.0, 2.0], outputs=["nope"])


def test_a_plan_comes_from_arrays_or_shapes():
    session = tilert.Session(model(), any_size=True)
    for inputs in (np.ones((1, 3, 9, 9)), (1, 3, 9, 9), {"x": (1, 3, 9, 9)}, ((3, 9, 9),)):
        assert session.plan(inputs).outputs["y"].shape == (1, 3, 9, 9)


def test_a_closed_session_says_so():
    with tilert.Session(model((1,))) as session:
        assert "x: float32 (1,)" in repr(session)
    with pytest.raises(tilert.InputError, match="closed"):
        session.run([1.0])


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "workers"), [("native", 2), ("numpy", 0)])
def test_a_tensor_of_more_than_two_to_the_31_elements_runs(kernels, workers):
    x = np.ones((2**16 + 1, 2**15), np.int8)
    x[-1, -1] = -5
    with tilert.Session(model(x.shape, "int8"), workers=workers, kernels=kernels) as session:
        y = session.run(x)["y"]
    assert (y[-1, -1], y.sum(dtype=np.int64)) == (1, 2 * x.size - 1)
