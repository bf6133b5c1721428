import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.formats.onnx.calls import Call, Stored, counting, floats, ints
from tests.problems import arrays
from tilert import InputError, ModelError, UnsupportedError

COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
flags = st.integers(0, 1)


@st.composite
def images(draw):
    return draw(arrays((1, 2, draw(st.integers(4, 9)), draw(st.integers(4, 9)))))


def scales(*choices):
    factors = st.sampled_from(choices)
    return st.builds(floats, st.just(1), st.just(1), factors, factors).map(Stored)


@pytest.mark.parametrize("coordinates", COORDINATES)
@given(x=images(), factors=scales(0.25, 0.5, 2, 4, 8), rounding=st.sampled_from(ROUNDINGS))
def test_nearest_neighbours_match_onnx_runtime(coordinates, x, factors, rounding):
    method = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    Call("Resize", x, None, factors, **method).assert_as_onnx_runtime()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@given(data=st.data(), x=images(), coordinates=st.sampled_from(COORDINATES), antialias=flags)
def test_interpolation_matches_onnx_runtime(mode, data, x, coordinates, antialias):
    method = {"mode": mode, "coordinate_transformation_mode": coordinates, "antialias": antialias}
    if mode == "cubic" or antialias:
        method["exclude_outside"] = data.draw(flags)
        method["cubic_coeff_a"] = data.draw(st.sampled_from([-0.5, -0.75]))
    if data.draw(st.booleans()):
        operands = [data.draw(scales(0.3, 0.7, 1.5, 2, 2.6))]
    else:
        operands = [None, Stored(ints(*(data.draw(st.integers(2, 20)) for _ in range(2))))]
        policies = st.sampled_from(["stretch", "not_larger", "not_smaller"])
        method |= {"axes": [3, 2], "keep_aspect_ratio_policy": data.draw(policies)}
    Call("Resize", x, None, *operands, **method).assert_as_onnx_runtime()


@given(
    x=images(), edges=st.lists(st.sampled_from([-0.37, 0.11, 0.58, 1.29]), min_size=4, max_size=4)
)
def test_crops_match_onnx_runtime(x, edges):
    roi = floats(0, 0, *edges[:2], 1, 1, *edges[2:])
    method = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    operands = (Stored(roi), None, Stored(ints(1, 2, 3, 11)))
    Call("Resize", x, *operands, **method, extrapolation_value=7.0).assert_as_onnx_runtime()


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@given(x=images(), factors=scales(0.5, 0.7, 1, 1.5, 3))
def test_the_first_resize_matches_onnx_runtime(mode, x, factors):
    Call("Resize", x, factors, mode=mode, opset=10).assert_as_onnx_runtime()


def test_a_scale_means_the_fraction_that_it_was_rounded_from():
    method = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert Call("Resize", counting(10), None, floats(0.7), **method).run().shape == (7,)
    y = Call("Resize", counting(10), None, floats(0.6), **method).run()
    assert y.tolist() == [1, 2, 4, 6, 7, 9]


def test_interpolated_integers_round_and_saturate():
    x = np.array([0, 0, 255, 255], np.uint8)
    y = Call("Resize", x, None, floats(2), mode="cubic").run()
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize("factors", [(0,), (-1,), (np.nan,), (2, 2), ()], ids=str)
def test_invalid_scales_are_refused(factors):
    with pytest.raises(ModelError, match="resize"):
        Call("Resize", counting(4), None, Stored(floats(*factors))).run()


def test_under_any_size_a_stored_size_suits_only_the_stored_input():
    model = Call("Resize", counting(2), None, None, Stored(ints(4))).model()
    loaded = tilert.load(model, any_size=True)
    assert tilert.reference.run(loaded, counting(2))[0].tolist() == [1, 1, 2, 2]
    with pytest.raises(InputError, match="resize"):
        tilert.reference.run(loaded, counting(3))


@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_samples_match_onnx_runtime(outside, mode, aligned):
    random = np.random.default_rng(0)
    x, grid = (random.normal(0, 2, s).astype("f4") for s in [(2, 3, 4, 5), (2, 6, 7, 2)])
    method = {"mode": mode, "padding_mode": outside, "align_corners": aligned}
    Call("GridSample", x, grid, **method).assert_as_onnx_runtime()


def test_a_nan_in_a_grid_spoils_only_its_own_pixel():
    y = Call("GridSample", counting(1, 1, 3), floats(np.nan, 0).reshape(1, 2, 1)).run()
    np.testing.assert_array_equal(y, [[[np.nan, 2]]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_regions_match_onnx_runtime(mode, samples, coordinates):
    x = np.random.default_rng(0).standard_normal((2, 3, 8, 9), np.float32)
    rois = np.float32([[1, 2, 13, 9], [-7, -5, 30, 27], [4, 4, 4.5, 4.5]])
    method = {
        "mode": mode,
        "sampling_ratio": samples,
        "coordinate_transformation_mode": coordinates,
    }
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    Call("RoiAlign", x, rois, ints(1, 0, 1), **method, **bins, opset=16).assert_as_onnx_runtime()


def test_a_huge_sampling_ratio_is_refused():
    operands = counting(1, 1, 4, 4), np.float32([[0, 0, 3, 3]]), ints(0)
    with pytest.raises(UnsupportedError, match="4,096 samples"):
        Call("RoiAlign", *operands, sampling_ratio=2**32, opset=16).run()


@pytest.mark.parametrize(("mode", "expected"), [("avg", 25 / 2**48), ("max", 1)])
def test_a_huge_region_costs_no_more_than_its_image(mode, expected):
    """Of its 2**48 samples, 5 by 5 lie on the image."""
    x, rois = np.ones((1, 1, 4, 4)), np.float64([[-1, -1, 1, 1]]) * 2**23 + 0.5
    call = Call("RoiAlign", x, rois, ints(0), mode=mode, opset=16)
    assert call.run().item() == expected


def test_a_deformable_convolution_matches_onnx_runtime():
    shapes = [(2, 6, 7, 6), (4, 3, 2, 3), (2, 36, 4, 3), (4,), (2, 18, 4, 3)]
    operands = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    Call("DeformConv", *operands, group=2, offset_group=3, **window).assert_as_onnx_runtime()


def test_a_narrow_image_does_not_coarsen_its_grid():
    x = (np.arange(8192) % 7).astype(np.float16).reshape(1, 1, -1)
    grid = floats((2 * 8001 + 1) / 8192 - 1).reshape(1, 1, 1)
    assert Call("GridSample", x, grid, mode="nearest").run().item() == 8001 % 7


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_resizing_an_empty_tensor_gives_an_empty_one(shape):
    y = Call("Resize", counting(*shape), None, floats(2, 2), mode="linear").run()
    assert y.shape == (2 * shape[0], 2 * shape[1])


def test_a_grid_with_too_many_corners_to_blend_is_refused():
    ones = (1,) * 20
    with pytest.raises(UnsupportedError, match="250,000 nodes"):
        Call("GridSample", counting(1, 1, *ones), counting(1, *ones, 20)).run()
