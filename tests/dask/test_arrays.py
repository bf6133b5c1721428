"""Lazy arrays, on Dask's synchronous scheduler."""

from math import inf
from unittest.mock import patch

import dask
import dask.array as da
import numpy as np
import onnx.parser
import pytest
import zarr
from dask.graph_manipulation import bind, clone, wait_on
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
import tilert.dask
from bench.workloads import WORKLOADS
from tests.formats.tflite import files
from tests.matching import assert_matches, assert_same_bits
from tests.networks import networks
from tilert.dask import chains, worker
from tilert.dask.layer import ChainLayer


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def computed(arrays):
    return dask.compute(arrays, scheduler="synchronous")[0]


def layers_of(array):
    return [layer for layer in array.dask.layers.values() if isinstance(layer, ChainLayer)]


def unmerged(most=inf):
    """Keeps to the inputs' chunks, however small they are."""
    return patch.multiple(chains, GOOD_OVERLAP=inf, MAX_OVERLAP=most, SHORT_AXIS=4)


def assert_like_a_session(session, inputs, chunks, check=assert_same_bits):
    lazy = tilert.dask.run(session, da.from_array(inputs, chunks))
    actual, expected = computed(lazy), session.run(inputs)
    assert list(actual) == list(expected)
    for name in expected:
        assert (lazy[name].shape, lazy[name].dtype) == (expected[name].shape, expected[name].dtype)
        check(np.asarray(actual[name]), expected[name])
    return lazy


def parsed(signature, body):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    return tilert.Session(model, workers=0)


@pytest.fixture(scope="module")
def unet():
    return tilert.Session(WORKLOADS["unet"](), workers=0)


@given(networks(max_side=32), st.sampled_from([inf, 1.5]), st.data())
def test_any_network_in_any_chunks_gives_a_sessions_bits(network, overlap, data):
    parts = [data.draw(st.sampled_from(x)) for x in ([2, 1], [2, 3, 1], [2, 1], [1, 1, 2])]
    chunks = [-(-size // count) for size, count in zip(network.input.shape, parts, strict=True)]
    with unmerged(overlap):
        assert_like_a_session(tilert.Session(network.graph, workers=0), network.input, chunks)


@pytest.mark.filterwarnings("ignore:.*cannot be cut finely enough")
@settings(max_examples=settings.default.max_examples // 5)
@given(networks(min_side=10, max_side=24, max_layers=3))
def test_numpy_kernels_and_a_tight_limit_give_the_same_values(network):
    session = tilert.Session(network.graph, workers=0, kernels="numpy")
    with patch("tilert.dask.parcel.TASK_BYTES", network.input.nbytes):
        assert_like_a_session(session, network.input, -1, assert_matches)


def test_an_empty_tensor_with_a_long_axis_needs_no_task():
    session = parsed(
        "(float[2, 5000] x) => (float[0, 5000, 1, 1] y)",
        """zero = Constant<value_ints = [0]>() last = Constant<value_ints = [2, 3]>()
        none = Slice(x, zero, zero, zero) y = Unsqueeze(none, last)""",
    )
    assert_like_a_session(session, noise(2, 5000), 1000)


def test_winograds_blocks_keep_their_bits_across_chunks(unet):
    with unmerged():
        (y,) = assert_like_a_session(unet, noise(1, 3, 320, 96), (1, 3, 110, 50)).values()
    assert (y.npartitions, len(layers_of(y))) == (6, 1)


def test_a_global_mean_is_exact_and_no_task_reads_the_whole_image():
    g = tilert.Graph()
    x = g.input("x", (1, 256, 256, 2))
    g.output(x - g.mean(x, (1, 2), keepdims=True), "y")
    session = tilert.Session(g, workers=0)
    y = assert_like_a_session(session, noise(1, 256, 256, 2), (1, 128, 128, 2))["y"]
    assert [len(layer) for layer in layers_of(y)] == [4, 1, 4]
    assert y.chunksize == (1, 128, 128, 2)


def test_a_batch_is_split_by_rows():
    session = tilert.Session(WORKLOADS["mobilenet_v1"](), workers=0)
    (y,) = tilert.dask.run(session, da.zeros((64, 3, 224, 224), chunks=(8, -1, -1, -1))).values()
    assert (y.chunksize, len(layers_of(y))) == ((8, 1000), 1)
    (y,) = tilert.dask.run(session, da.zeros((4096, 3, 224, 224), chunks=-1)).values()
    assert (y.chunksize, len(layers_of(y))) == ((256, 1000), 1)


def test_a_huge_result_reads_nothing_and_a_slice_only_what_is_under_it():
    read = []

    def chunk(block_id):
        read.append(block_id)
        return np.ones((1, 1, 100, 100), np.float32)

    sizes = ((1,), (1,), (100,) * 1000, (100,) * 1000)
    x = da.map_blocks(chunk, chunks=sizes, meta=np.empty((0,) * 4, np.float32))
    session = parsed(
        "(float[1, 1, h, w] x) => (float[1, 1, h, w] y)",
        "y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
    )
    y = tilert.dask.run(session, x)["y"]
    assert (y.chunks, read) == (sizes, [])
    key = (y.name, 0, 0, 500, 0)
    assert dask.get(y.dask.cull({key}), key).min() == 1
    assert sorted(read) == [(0, 0, row, column) for row in (499, 500, 501) for column in (0, 1)]


def test_a_slice_of_a_huge_unet_computes_one_chunk(unet):
    x = da.ones((1, 3, 100_000, 100_000), np.float32, chunks=(1, 3, 1024, 1024))
    (y,) = tilert.dask.run(unet, x).values()
    assert len(layers_of(y)) == 1
    assert [size % 1024 for size in y.chunksize[2:]] == [0, 0]
    (part,) = dask.optimize(y[0, 0, 50_000:50_010, 50_000:50_010])
    assert len(part.dask) < 50


def test_a_very_deep_network_does_not_drown_in_overlap():
    g, filters = tilert.Graph(), np.ones((32, 3, 3, 32), np.float32)
    x = g.input("x", (1, 8192, 8192, 32))
    for _ in range(60):
        x = g.conv2d(x, filters, padding="same", activation="relu")
    g.output(x, "y")
    lazy = da.zeros((1, 8192, 8192, 32), dtype=np.float32, chunks=(1, 512, 512, 32))
    y = tilert.dask.run(tilert.Session(g), lazy)["y"]
    assert 2 <= len(layers_of(y)) <= 6


def test_outputs_may_be_inputs_constants_scalars_or_empty():
    session = parsed(
        "(float[h, w] x) => (float[h, w] same, int64[2] size, float top, float[0, w] none,"
        " float[h, w] joined)",
        "same = Identity(x) size = Shape(x) top = ReduceMax<keepdims = 0>(x) "
        "zero = Constant<value_ints = [0]>() none = Slice(x, zero, zero) "
        "joined = Concat<axis = 0>(none, x)",
    )
    assert_like_a_session(session, noise(40, 6), (15, 4))
    assert_like_a_session(session, noise(0, 6), 4)


def test_one_cell_of_a_huge_tensor_costs_one_chunk():
    session = parsed(
        "(float[h, w] x) => (float y)",
        "a = Constant<value_ints = [70000, 5]>() b = Constant<value_ints = [70001, 6]>() "
        "t = Tanh(x) cell = Slice(t, a, b) y = Squeeze(cell)",
    )
    ones = da.ones((100_000, 100_000), np.float32, chunks=1000)
    y = computed(tilert.dask.run(session, ones))["y"]
    assert_matches(np.asarray(y), np.asarray(np.tanh(np.float32(1))))


def test_inputs_are_fitted_and_converted_as_a_session_does(tmp_path):
    session = parsed("(int8[1, h, w] x) => (int8[1, h, w] y)", "y = Neg(x)")
    cells = np.arange(24).reshape(4, 6)
    stored = zarr.create_array(tmp_path / "x.zarr", data=cells, chunks=(2, 3))
    for value in (cells, cells.tolist(), stored, tmp_path / "x.zarr"):
        assert computed(tilert.dask.run(session, {"x": value}))["y"].tolist() == [(-cells).tolist()]
    with pytest.raises(tilert.InputError, match="does not fit in int8"):
        computed(tilert.dask.run(session, cells * 100))
    with pytest.raises(tilert.InputError, match="is float64, but the model takes int8"):
        tilert.dask.run(session, da.zeros((4, 6)))
    with pytest.raises(tilert.InputError, match="unknown sizes"):
        tilert.dask.run(session, da.arange(4)[da.arange(4) > 1])


def test_names_are_fixed_for_a_session_and_differ_between_models():
    first, second = (parsed("(float[n] x) => (float[n] y)", f"y = {f}(x)") for f in ("Abs", "Neg"))
    x = da.ones(8, np.float32, chunks=4)
    names = [tilert.dask.run(*call)["y"].name for call in [(first, x)] * 2 + [(first, -x)]]
    assert names[0] == names[1] != names[2]
    assert tilert.dask.run(second, x)["y"].name not in names


def test_threads_share_one_reading_of_the_model():
    session = parsed("(float[n] x) => (float[n] y)", "y = Neg(x)")
    y = tilert.dask.run(session, da.arange(64, dtype=np.float32, chunks=4))["y"]
    with patch.object(worker, "SharedTrace", wraps=worker.SharedTrace) as trace:
        assert y.compute(scheduler="threads", num_workers=4).tolist() == [-n for n in range(64)]
    assert trace.call_count == 1


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[n] x) => (int64[1, m] y)", "y = NonZero(x)", "needs all shapes ahead"),
        ("(float[n] x) => (string y)", 'y = Constant<value_string = "a">()', "strings"),
        ("(string[n] x) => (string[n] y)", "y = Identity(x)", "strings"),
    ],
)
def test_what_has_no_chunks_is_refused(signature, body, message):
    with pytest.raises(tilert.UnsupportedError, match=message):
        tilert.dask.run(parsed(signature, body), da.ones(4, np.float32))


def test_pad_and_outputs_are_a_sessions(unet):
    x = noise(3, 45, 70)
    with pytest.raises(tilert.InputError, match="pad=True"):
        tilert.dask.run(unet, x)
    with unmerged():
        padded = tilert.dask.run(unet, da.from_array(x, (3, 24, 40)), pad=True)
    assert_same_bits(computed(padded)["y"], unet.run(x, pad=True)["y"])

    session = parsed("(float[n] x) => (float[n] y)", "t = Neg(x) y = Abs(t)")
    ((name, inner),) = computed(tilert.dask.run(session, [1.0, 2.0], outputs=["t"])).items()
    assert (name, inner.tolist()) == ("t", [-1, -2])


def test_a_quantised_output_has_its_real_values_when_asked():
    x, y = files.Tensor(np.zeros(4, np.int8), 0.5, -3), files.computed("int8", 0.5, -3)
    session = tilert.Session(files.Operator("RESHAPE", [x, [2, 2]], None, [y]).alone()[0])
    steps = da.arange(4, chunks=2)
    for dequantize, expected in (False, [[0, 1], [2, 3]]), (True, [[1.5, 2], [2.5, 3]]):
        (actual,) = computed(tilert.dask.run(session, steps, dequantize=dequantize)).values()
        assert actual.tolist() == expected


def test_a_chunk_of_another_shape_than_declared_is_an_error():
    session = parsed("(float[n] x) => (float[n] y)", "y = Neg(x)")
    x = da.ones(8, np.float32, chunks=4).map_blocks(lambda chunk: chunk[1:], dtype=np.float32)
    with pytest.raises(tilert.InputError, match=r"shape \(3,\), but its Dask array declares"):
        computed(tilert.dask.run(session, x))


@pytest.mark.parametrize(("value", "message"), [("x.zarr", "Path"), ([[1.0], []], "not an array")])
def test_what_is_no_array_is_refused(value, message):
    with pytest.raises(tilert.InputError, match=message):
        tilert.dask.run(parsed("(float[n] x) => (float[n] y)", "y = Neg(x)"), value)


def test_a_task_beyond_the_limit_is_warned_of_and_still_runs():
    g = tilert.Graph()
    g.output(g.softmax(g.input("x", (5000,)), name="scores"), "y")
    x = noise(5000)
    with pytest.warns(RuntimeWarning, match='node "scores".* beyond the limit of 1.0 KiB'):
        lazy = tilert.dask.run(tilert.Session(g, memory_limit=1024), da.from_array(x, 1000))
    assert_same_bits(computed(lazy)["y"], tilert.Session(g, workers=0).run(x)["y"])


def test_inputs_may_be_cut_differently():
    session = parsed(
        "(float[h, w] a, float[w] b) => (float[h, w] y, float[h] z)",
        "y = Mul(a, b) z = MatMul(y, b)",
    )
    a, b = noise(30, 50), noise(50)
    lazy = da.from_array(a, ((7, 0, 23), (1, 49))), da.from_array(b, 13)
    actual, expected = computed(tilert.dask.run(session, lazy)), session.run((a, b))
    for name in "yz":
        assert_same_bits(actual[name], expected[name])


def centred(*shape):
    """A Session of three chains, an input of that shape, and its result."""
    g = tilert.Graph()
    x = g.input("x", (1, 256, 256))
    g.output(x - g.mean(x, (1, 2), keepdims=True), "y")
    session, cells = tilert.Session(g, workers=0), noise(*shape)
    return session, da.from_array(cells, 128), session.run(cells)["y"]


@pytest.mark.parametrize("omits_input", [False, True])
def test_a_clone_shares_only_the_omitted_keys_and_has_the_same_bits(omits_input):
    session, x, expected = centred(256, 256)  # the batch axis that tilert adds is cloned too
    y = tilert.dask.run(session, x)["y"]
    twin = clone(y, omit=x if omits_input else None)
    assert set(twin.dask) & set(y.dask) == (set(x.dask) if omits_input else set())
    assert not any(layer.is_materialized() for layer in layers_of(twin))
    for actual in computed([y, twin, clone(twin), wait_on(twin)]):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("omitted", ["nothing", "input", "input and model"])
def test_every_task_of_a_bound_array_waits_for_the_parent(omitted):
    session, x, expected = centred(1, 256, 256)
    y, parent = tilert.dask.run(session, x)["y"], da.ones(1)
    other = tilert.dask.run(session, noise(1, 256, 256) + 1)["y"]
    omit = {"input": x, "input and model": [x, other]}.get(omitted)
    bound = bind(y, parent, omit=omit, assume_layers=omitted != "input and model")
    for array in bound, clone(bound):
        assert_same_bits(computed(array), expected)
    for key in (key for layer in layers_of(bound) for key in layer):
        assert (parent.name, 0) in bound.dask.cull({key})
