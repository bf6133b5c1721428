"""`tilert.predict`: its sources, its axes, and the steps around the model."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import soundfile
import tifffile
import xarray
import zarr
from rasterio.transform import Affine

from tests.matching import assert_matches, assert_same_bits
from tests.prediction.judging import RANDOM, assert_labels, convolutions, judged, network, noise
from tests.serving import serving
from tilert import InputError, predict

COPY = network("(float[1,C,H,W] x) => (float[1,C,H,W] y)", "y = Identity(x)")
PLACE = Affine(10, 0, 500_000, 0, -10, 4_100_000)


def predicted(*arguments, **options):
    return predict(*arguments, **{"workers": 0, "kernels": "numpy"} | options)[0]


def geotiff(cells, **profile):
    count, height, width = cells.shape
    profile |= {"crs": "EPSG:32633", "transform": PLACE, "dtype": cells.dtype}
    with rasterio.open("x.tif", "w", "GTiff", width, height, count, **profile) as file:
        file.write(cells)
    return "x.tif"


MIXES_ITS_BATCH = network(
    "(float[1,1,H,W] x) => (float[1,1,H,W] y)", "m = ReduceMean(x) y = Sub(x, m)"
)
STORES_ITS_BATCH = network(
    "(float[1,1,6,8] x) => (float[1,1,6,8] y)",
    "s = Constant<value_ints=[1,1,8,6]>() r = Reshape(x, s) y = Transpose<perm=[0,1,3,2]>(r)",
)
READS_ITS_DATA = network(
    "(float[1,1,H,W] x) => (float[1,1,H,W] y)",
    "n = NonZero(x) s = Size(n) f = Cast<to=1>(s) y = Div(x, f)",
)


@pytest.mark.parametrize(
    "model",
    [convolutions(), MIXES_ITS_BATCH, STORES_ITS_BATCH, READS_ITS_DATA],
    ids=["as a batch", "mixes its batch", "stores its batch", "reads its data"],
)
@pytest.mark.parametrize("kernels", ["numpy", "native"])
def test_a_model_runs_once_for_each_index_of_the_axes_that_it_lacks(model, kernels):
    stack = noise(6, 2, 8, 3)
    y = predicted(model, stack, axes="ytxz", kernels=kernels)
    expected = [[judged(model, stack[:, t, :, z][None, None])[0] for z in range(3)] for t in (0, 1)]
    assert_matches(y, np.array(expected))


def test_a_model_without_a_batch_runs_on_each_plane_too():
    model, stack = network("(float[H,W] x) => (float[H,W] y)", "y = Softmax(x)"), noise(3, 6, 8)
    assert_matches(predicted(model, stack, axes="zyx"), np.array([judged(model, x) for x in stack]))


def test_a_data_array_names_its_own_axes():
    model, cells = convolutions(given=5), noise(6, 8, 5)
    y = predicted(model, xarray.DataArray(cells, dims=("y", "x", "band")))
    assert_matches(y, judged(model, np.moveaxis(cells, -1, 0)[None]))


def test_model_axes_settle_what_the_sizes_do_not_tell():
    model = network("(float[1,A,B,C] x) => (float[1,A,B,C] y)", "y = Softmax(x)")
    cells = noise(5, 6, 8)
    y = predicted(model, cells, axes="cyx", model_axes="byxc")
    assert_matches(y, judged(model, np.moveaxis(cells, 0, -1)[None]))


def test_renamed_axes_of_a_volume_keep_its_affine():
    affine = np.diag([1.0, 2, 3, 1])
    nibabel.save(nibabel.Nifti1Image(voxels := noise(5, 6, 8), affine), "x.nii")
    model = convolutions(made=1)
    predicted(model, "x.nii", "y.nii", axes="zyx", window={"z": slice(2, 4)})
    result = nibabel.load("y.nii")
    planes = [judged(model, plane[None, None])[0, 0] for plane in voxels[2:4]]
    assert_matches(np.asarray(result.dataobj), np.array(planes))
    np.testing.assert_array_equal(result.affine @ [0, 0, 0, 1], affine @ [2, 0, 0, 1])


@pytest.mark.parametrize(
    ("axes", "shape", "advice"),
    [
        ("ZCYX", (3, 2, 6, 8), r"axes zcyx .* axes bcyx .*--channels 0"),
        ("QYX", (3, 6, 8), r"axes \?yx .* axes bcyx .*--axes zyx"),
    ],
)
def test_axes_that_do_not_fit_are_named_with_the_flag_that_settles_it(axes, shape, advice):
    tifffile.imwrite("x.tif", noise(*shape), photometric="minisblack", metadata={"axes": axes})
    with pytest.raises(InputError, match=advice):
        predicted(convolutions(), "x.tif")


def test_each_channel_of_a_recording_can_run_by_itself():
    soundfile.write("x.flac", noise(500, 2) / 8, 8000, "PCM_24")
    model = convolutions(made=1, sizes="1,{},T", rank=1)
    with pytest.raises(InputError, match="--axes tb"):
        predicted(model, "x.flac", "y.flac")
    predicted(model, "x.flac", "y.flac", axes="tb")
    expected = [judged(model, x[None, None]).ravel() for x in soundfile.read("x.flac")[0].T]
    np.testing.assert_allclose(soundfile.read("y.flac")[0].T, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("axes", x) for x in ("zzyx", "hw", 3)),
        *(("channels", x) for x in ([-1], [], [0.5])),
        *(("percentiles", x) for x in ((99, 1), 5, (0, 101))),
        *(("post", x) for x in ("relu", "threshold", ["argmax", "sigmoid"])),
        *(("window", x) for x in ({"c": slice(1)}, {"y": slice(0, 4, 2)}, {"y": 3}, "y=1")),
        *(("patch", x) for x in (0, "auto")),
        ("dtype", "complex64"),
        ("dtype", "1 1,"),
        ("overlap", 1),
        ("out_scale", np.inf),
    ],
)
def test_a_wrong_option_is_named(option, value):
    with pytest.raises(InputError, match=f"^--{option.replace('_', '-')} takes"):
        predicted(COPY, noise(1, 1, 6, 8), **{option: value})


def test_steps_run_in_order_and_labels_take_the_narrowest_type():
    x = noise(1, 300, 6, 8)
    labels = predicted(COPY, x, post=["softmax", "argmax"], model_axes="bcyx", out_scale=9)
    assert labels.dtype == np.uint16
    assert_labels(labels[0], x[0])
    mask = predicted(COPY, x, post=["sigmoid", "threshold:0.5"])
    np.testing.assert_array_equal(mask, (x > 0).astype(np.uint8), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "uint32"])
@pytest.mark.parametrize("destination", ["y.npy", "y.tif"])
def test_real_values_are_scaled_to_the_largest_of_their_type(dtype, destination):
    x, limits = RANDOM.random((1, 1, 20, 20), np.float32), np.iinfo(dtype)
    x[0, 0, 0, :2] = -2, 2
    exact = np.float32 if limits.bits < 32 else np.float64
    expected = np.clip(np.rint(x.astype(exact) * limits.max), limits.min, limits.max).astype(dtype)
    y = predicted(COPY, x, destination, dtype=dtype)
    np.testing.assert_array_equal(np.squeeze(y), expected.squeeze(), strict=True)


def test_nodata_counts_in_no_statistic():
    cells = noise(2, 20, 30) + 5
    cells[:, :9] = -3.4e38
    valid, source = cells[:, 9:], geotiff(cells, nodata=float(cells[0, 0, 0]))
    y = predicted(COPY, source, channels=[0, 1], mean="auto", std="auto")
    assert_matches(y[0, :, 9:], (valid - valid.mean()) / valid.std())
    low, high = np.percentile(valid, [10, 90], (1, 2), keepdims=True).astype(np.float32)
    y = predicted(COPY, source, channels=[0, 1], percentiles=(10, 90))
    assert_matches(y[0, :, 9:], (valid - low) / (high - low))


def test_the_model_sees_the_mean_where_nan_is_nodata():
    model, cells = convolutions(), noise(1, 20, 30) + 5
    cells[0, 4:7, 9] = np.nan
    predicted(model, geotiff(cells, nodata=np.nan), "y.tif", mean=5, std=2, dtype="float32")
    expected = judged(model, np.nan_to_num((cells - 5) / 2)[None])[0]
    with rasterio.open("y.tif") as file:
        assert_matches(file.read(), np.where(np.isnan(cells), np.float32("nan"), expected))
        np.testing.assert_array_equal(file.dataset_mask() == 0, np.isnan(cells[0]))


def test_a_border_that_the_model_loses_moves_the_result():
    predicted(convolutions(pad=0), geotiff(noise(1, 20, 30)), "y.tif", std=1, dtype="float32")
    with rasterio.open("y.tif") as file:
        assert (file.shape, file.transform) == ((16, 26), PLACE * Affine.translation(2, 2))


@pytest.mark.parametrize(
    "settings", [{}, {"mean": "auto"}, {"patch": 16}, {"percentiles": (1, 99)}], ids=str
)
def test_a_window_is_that_part_of_the_whole_result_to_the_bit(settings):
    model, stack = convolutions(), noise(3, 45, 70)
    settings = settings | {"axes": "zyx", "kernels": "native"}
    whole = predicted(model, stack, **settings)
    window = {"z": slice(1, 2), "y": slice(7, 22), "x": slice(-9, None)}
    assert_same_bits(predicted(model, stack, window=window, **settings), whole[1:2, :, 7:22, -9:])


def test_a_window_fetches_only_the_chunks_under_it(tmp_path):
    cells = zarr.create_array("x.zarr", data=noise(1, 1, 256, 256), chunks=(1, 1, 32, 32))
    window = {"y": slice(64, 90), "x": slice(100, 120)}
    with serving(tmp_path) as server:
        y = predicted(convolutions(), f"{server.url}/x.zarr", window=window)
    assert {x.path for x in server.log if "/c/" in x.path} == {
        "x.zarr/c/0/0/1/3",
        "x.zarr/c/0/0/2/3",
    }
    assert_matches(y, judged(convolutions(), cells[:])[..., 64:90, 100:120])


def test_an_unreachable_url_is_named_and_the_old_result_stays(tmp_path):
    Path("y.npy").write_bytes(b"old")
    with serving(tmp_path) as server, pytest.raises(InputError, match=f"{server.url}/x.tif"):
        predicted(COPY, f"{server.url}/x.tif", "y.npy")
    assert Path("y.npy").read_bytes() == b"old"


def test_a_picture_is_not_written_over_its_source(pixels):
    with pytest.raises(InputError, match="is an input"):
        predicted(COPY, "photo.png", "photo.png")


def test_a_dict_names_the_outputs_that_are_wanted():
    x = noise(1, 1, 6, 8)
    results = predict(convolutions(), x, {"r": "r.npy", "y": None}, workers=0)
    assert (list(results), np.load("r.npy").shape) == (["r", "y"], (1, 8, 6, 8))
    assert_matches(results["y"], judged(convolutions(), x))


def test_a_result_may_not_replace_the_image_of_which_its_source_is_a_level():
    cells = predicted(COPY, noise(1, 1, 6, 8), "x.ome.zarr")[:]
    with pytest.raises(InputError, match="input"):
        predicted(convolutions(made=1), "x.ome.zarr/0", "x.ome.zarr")
    assert_same_bits(zarr.open_array("x.ome.zarr/0")[:], cells)
