import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.formats.onnx.calls import (
    Call,
    Stored,
    counting,
    floats,
    ints,
    noise,
    run_in_onnx_runtime,
)
from tests.formats.onnx.models import parse
from tests.formats.onnx.suite import in_session
from tests.matching import assert_matches
from tests.problems import arrays
from tests.releases import needs
from tilert import ModelError


def ones(*shape):
    return np.ones(shape, np.float32)


def test_same_padding_counts_the_dilated_window():
    conv = Call("Conv", ones(1, 1, 22), ones(1, 1, 3), auto_pad="SAME_UPPER", dilations=[2])
    assert conv.run().tolist() == [[[2, 2, *[3] * 18, 2, 2]]]


def test_a_same_transposed_convolution_keeps_the_middle():
    conv = Call("ConvTranspose", ones(1, 1, 2, 2), ones(1, 1, 3, 3), auto_pad="SAME_UPPER")
    assert conv.run().tolist() == [[[[4, 4], [4, 4]]]]


def test_an_average_counts_padding_but_not_what_ceil_mode_adds():
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    pool = Call("AveragePool", counting(1, 1, 4, 4), **window, ceil_mode=1, count_include_pad=1)
    assert pool.run()[0, 0, -1].tolist() == [4.5, 7.5, 4]


def test_a_partial_window_averages_the_cells_that_it_has():
    pool = Call("AveragePool", counting(1, 1, 4), kernel_shape=[3], strides=[3], ceil_mode=1)
    assert pool.run().tolist() == [[[2, 4]]]


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4}
    pool = Call("MaxPool", counting(1, 1, 5, 5), **window, ceil_mode=1)
    assert pool.run().tolist() == [[[[1, 3, 5], [11, 13, 15], [21, 23, 25]]]]


def test_a_max_pool_sees_the_zeros_of_an_earlier_pad():
    padded = Call("Pad", -ones(1, 1, 4, 4), Stored(ints(0, 0, 1, 1, 0, 0, 1, 1)))
    pool = Call("MaxPool", padded, kernel_shape=[3, 3], strides=[3, 3])
    assert pool.run().tolist() == [[[[0, 0], [0, 0]]]]


def test_an_lp_pool_does_not_divide():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [0, 0, 1, 1]}
    y = Call("LpPool", counting(1, 1, 3, 3), **window, p=2).run()
    np.testing.assert_allclose(y.ravel(), [6.7823, 6.7082, 10.6301, 9], atol=1e-4)


@pytest.mark.parametrize("cell", range(9))
def test_nan_wins_a_max_pool_wherever_it_stands(cell):
    x = counting(1, 1, 3, 3)
    x.flat[cell] = np.nan
    pool = Call("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, outputs=2)
    y, indices = pool.run("float32", "int64")
    near = np.abs(np.indices((3, 3)).T - divmod(cell, 3)).max(axis=-1).T <= 1
    assert np.isnan(y[0, 0]).tolist() == near.tolist()
    assert (indices[0, 0] == cell).tolist() == near.tolist()


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "shape"),
    [
        ("Conv", [ones(3, 2, 2, 2)], {}, (0, 3, 3, 3)),
        ("ConvTranspose", [ones(2, 3, 3, 3)], {"strides": [2, 2]}, (0, 3, 9, 9)),
        ("MaxPool", [], {"kernel_shape": [2, 2]}, (0, 2, 3, 3)),
        ("AveragePool", [], {"kernel_shape": [2, 2], "ceil_mode": 1}, (0, 2, 3, 3)),
        ("LpPool", [], {"kernel_shape": [2, 2]}, (0, 2, 3, 3)),
        ("GlobalLpPool", [], {}, (0, 2, 1, 1)),
        ("SpaceToDepth", [], {"blocksize": 2}, (0, 8, 2, 2)),
    ],
)
def test_an_empty_batch_gives_an_empty_result(op_type, operands, attributes, shape):
    assert Call(op_type, ones(0, 2, 4, 4), *operands, **attributes).run().shape == shape


@pytest.mark.slow
def test_the_mean_of_a_hundred_million_ones_is_one():
    pool = Call("GlobalAveragePool", np.broadcast_to(np.float32(1), (1, 1, 10_000, 10_000)))
    assert in_session(pool.model(), pool.inputs)[0].item() == 1


def test_unpooling_puts_each_maximum_back():
    x = np.random.default_rng(0).permutation(96).astype(np.float32).reshape(2, 3, 4, 4)
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, indices = Call("MaxPool", x, **window, outputs=2).run("float32", "int64")
    assert Call("MaxUnpool", y, indices, **window).run().tolist() == (x * np.isin(x, y)).tolist()


def test_an_output_shape_beyond_the_filters_reach_holds_the_bias():
    operands = (counting(1, 1, 2), ones(1, 1, 2), floats(10))
    conv = Call("ConvTranspose", *operands, strides=[2], output_shape=[5])
    assert conv.run().tolist() == [[[11, 11, 12, 12, 10]]]


@pytest.mark.parametrize(
    "attributes",
    [{"group": 0}, {"group": 3}, {"strides": [0]}, {"pads": [9, 9]}, {"output_shape": [1, 2]}],
    ids=str,
)
def test_an_invalid_transposed_convolution_is_refused(attributes):
    with pytest.raises(ModelError, match="convtranspose"):
        Call("ConvTranspose", ones(1, 2, 3), ones(2, 1, 2), **attributes).run()


def each_axis(draw, rank, low, high):
    return [draw(st.integers(low, high)) for _ in range(rank)]


@given(data=st.data())
def test_transposed_convolutions_match_onnx_runtime(data):
    draw, rank = data.draw, data.draw(st.integers(1, 3))
    extents, sizes, strides, dilations = (each_axis(draw, rank, 1, n) for n in (4, 4, 3, 3))
    groups, depth, width = each_axis(draw, 3, 1, 3)
    extras = [draw(st.integers(0, stride - 1)) for stride in strides]
    full = (np.array(extents) - 1) * strides + (np.array(sizes) - 1) * dilations + 1 + extras
    pads = [draw(st.integers(0, (n - 1) // 2)) for n in full.tolist() * 2]
    cropped = (full - pads[:rank]).tolist()
    options = [{"pads": pads}, {"auto_pad": "VALID"}]
    if min(full - np.multiply(extents, strides)) >= 0:  # or the peer's output is too short
        options += [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    if min((np.array(cropped) - 1) // strides + 1 - extents) >= 0:  # or the peer refuses it
        options.append({"output_shape": cropped})
    x = draw(arrays((2, groups * depth, *extents)))
    w, bias = draw(arrays((groups * depth, width, *sizes))), draw(arrays((groups * width,)))
    window = {"strides": strides, "dilations": dilations, "output_padding": extras}
    window |= draw(st.sampled_from(options))
    Call(
        "ConvTranspose", x, Stored(w), Stored(bias), group=groups, **window
    ).assert_as_onnx_runtime()


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@given(data=st.data())
def test_pools_match_onnx_runtime(op_type, data):
    draw, rank = data.draw, data.draw(st.integers(1, 3))
    sizes, strides, dilations = (each_axis(draw, rank, 1, n) for n in (3, 3, 2))
    spans = (np.array(sizes) - 1) * dilations + 1
    x = draw(arrays((2, 2, *(spans + each_axis(draw, rank, 0, 4)))))
    window = {"kernel_shape": sizes, "strides": strides, "ceil_mode": draw(st.integers(0, 1))}
    window["auto_pad"] = draw(st.sampled_from(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if window["auto_pad"] == "NOTSET":
        window["pads"] = [draw(st.integers(0, size - 1)) for size in sizes * 2]
    if window["auto_pad"].startswith("SAME"):
        # There the peer pads as if there were no dilation, and lets padding be negative.
        window["strides"] = np.minimum(strides, sizes).tolist()
    else:
        window["dilations"] = dilations
    name, low, high = {
        "MaxPool": ("storage_order", 0, 1),
        "AveragePool": ("count_include_pad", 0, 1),
        "LpPool": ("p", 1, 3),
    }[op_type]
    types = ["float32", "int64"] if op_type == "MaxPool" else ["float32"]
    window[name] = draw(st.integers(low, high))
    Call(op_type, x, outputs=len(types), **window).assert_as_onnx_runtime(*types)


@pytest.mark.parametrize("opset", [18, 22])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "more"),
    [
        ("MaxPool", {}),
        ("LpPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
    ],
)
def test_a_pool_larger_than_its_input_is_as_in_onnx_runtime(op_type, more, ceil_mode, opset):
    """By the stride, it gives one partial window, an empty result or an error."""
    if more:
        needs(onnxruntime="1.32")

    def pool(stride):
        window = {"kernel_shape": [7, 2], "strides": [stride, 1], "pads": [1, 0, 0, 0]}
        call = Call(op_type, noise(1, 2, 3, 4), opset=opset, ceil_mode=ceil_mode, **window, **more)
        return call.model(), call.inputs

    for stride in 4, 3, 2:
        expected = run_in_onnx_runtime(*pool(stride))[0]
        assert_matches(tilert.reference.run(*pool(stride))[0], expected)
    with pytest.raises(ModelError, match="does not fit"):
        tilert.reference.run(*pool(1))


def test_a_classifier_takes_a_partial_window_but_pads_for_it_and_refuses_to_see_nothing():
    model = parse(
        """(float[1,1,H,W] x) => (float[1,1,1,1] y) {
            p = AveragePool<kernel_shape=[7,7], strides=[3,3]>(x) y = GlobalAveragePool(p)
        }"""
    )
    session, x = tilert.Session(model, workers=0), noise(1, 1, 9, 9)
    for size in 9, 6, 5, 8:
        part = {"x": x[..., :size, :size]}
        assert_matches(session.run(part)[0], run_in_onnx_runtime(model, part)[0])
    mirrored = np.pad(x[..., :6, :6], [(0, 0), (0, 0), (0, 1), (0, 1)], "reflect")
    assert_matches(session.run(x[..., :6, :6], pad=True)[0], session.run(mirrored)[0])
    with pytest.raises(tilert.InputError, match=r'(?s)"p" does not fit.*\(1, 1, 7, 7\)'):
        session.run(x[..., :3, :3])
