"""What `tilert run` says when preparing an input or writing an image loses something."""

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from tests.matching import assert_matches
from tilert.storage import piecewise

RUN = "run model.onnx --kernels numpy"
GREY = "(float[1,1,H,W] x) => (float[1,1,H,W] y)"
RGB = "(float[1,3,H,W] x) => (float[1,3,H,W] y)"
HEIGHTS = np.random.default_rng(0).normal(300, 20, (40, 50)).astype(np.float32)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 1024)


@pytest.mark.parametrize(
    "arguments",
    ["x.npy --kernels auto", "x.tif --max-tile-elements 500", "x.zarr", "wide.npy"],
)
def test_auto_statistics_are_those_of_the_finite_cells(tilert, model, arguments):
    model(GREY)
    x = HEIGHTS.copy()
    x[0, 0], x[20, 7], x[-1, -1] = np.nan, np.inf, -np.inf
    np.save("x.npy", x)
    np.save("wide.npy", x.astype(">f8"))
    tifffile.imwrite("x.tif", x, tile=(16, 16))
    zarr.save("x.zarr", x)
    said = tilert(f"{RUN} {arguments} --mean auto --std auto -o y.npy").err
    finite = x[np.isfinite(x)].astype(np.float64)
    assert_matches(np.load("y.npy")[0, 0], ((x - finite.mean()) / finite.std()).astype(np.float32))
    assert "warning: 3 of the 2,000 values" in said


def test_finite_floats_get_no_warning_unless_their_deviation_would_overflow(tilert, model):
    model(GREY)
    np.save("x.npy", HEIGHTS)
    assert "NaN" not in tilert(f"{RUN} x.npy --mean auto --std auto").err
    np.save("x.npy", np.where(HEIGHTS > 340, np.finfo(np.float32).min, HEIGHTS))
    assert "too large for --std auto" in tilert(f"{RUN} x.npy --std auto", code=2).err


def with_alpha(name, dtype=np.uint8, **layout):
    def save(pixels, shown):
        opaque = 1 if dtype == np.float32 else np.iinfo(dtype).max
        bands = np.dstack([pixels, shown * opaque]).astype(dtype)
        if name.endswith(".png"):
            Image.fromarray(bands).save(name)
        else:
            bands = np.moveaxis(bands, -1, 0) if "planarconfig" in layout else bands
            tifffile.imwrite(name, bands, photometric="rgb", **layout)
        return name

    return save


def with_key(mode):
    def save(pixels, shown):
        image = Image.fromarray(pixels).convert(mode, palette=Image.Palette.ADAPTIVE)
        unused = next(n for n in range(256) if n not in np.asarray(image))
        absent = (unused,) * 3 if mode == "RGB" else unused
        image.save("x.png", transparency=absent if shown.all() else image.getpixel((7, 5)))
        return "x.png"

    return save


def with_mask(pixels, shown):
    with tifffile.TiffWriter("x.tif") as file:
        file.write(pixels, tile=(16, 16), metadata=None)
        file.write(shown, photometric="mask", subfiletype=4, tile=(16, 16), metadata=None)
    return "x.tif"


TRANSPARENT = {
    "alpha": with_alpha("x.png"),
    "mapped alpha": with_alpha("x.tif", np.uint16, byteorder=">"),
    "alpha in strips": with_alpha("x.tif", np.float32, compression="zlib", rowsperstrip=2),
    "alpha plane": with_alpha("x.tif", compression="zlib", planarconfig="separate"),
    "palette": with_key("P"),
    "grey key": with_key("L"),
    "colour key": with_key("RGB"),
    "mask": with_mask,
}


@pytest.mark.parametrize("save", TRANSPARENT.values(), ids=TRANSPARENT)
@pytest.mark.parametrize("hides", [False, True])
def test_dropping_transparency_warns_if_it_hides_a_pixel(tilert, model, pixels, save, hides):
    model(RGB)
    shown = np.ones(pixels.shape[:2], bool)
    shown[-1, -1] = not hides
    said = tilert(f"{RUN} {save(pixels, shown)} --std 1").err
    assert ("warning" in said) == ("dropped" in said) == hides


def test_alpha_that_the_model_takes_gets_no_warning(tilert, model, pixels):
    model("(float[1,4,H,W] x) => (float[1,4,H,W] y)")
    name = TRANSPARENT["alpha"](pixels, pixels[..., 0] > 99)
    assert "warning" not in tilert(f"{RUN} {name}").err


@pytest.mark.parametrize("output", ["y.png", "y.tif --kernels auto"])
def test_clipping_much_of_an_image_and_nan_are_counted(tilert, model, output):
    model(GREY)
    x = np.full((40, 50), 0.2, np.float32)
    x[:4], x[4:12], x[12:14], x[-1, :3] = -0.5, 1.5, np.inf, np.nan
    np.save("x.npy", x)
    said = tilert(f"{RUN} x.npy -o {output}").err
    assert "warning: 35% of the values" in said
    assert "--out-scale" in said
    assert "warning: 3 of the 2,000 values" in said
    expected = np.rint(np.nan_to_num(x).clip(0, 1) * 255).astype(np.uint8)
    np.testing.assert_array_equal(Image.open(output.split()[0]), expected, strict=True)


def test_a_saturated_mask_and_a_little_overshoot_get_no_warning(tilert, model):
    model(GREY)
    x = np.resize(np.float32([0, 1, 1.01, -0.01]), (40, 50))
    x[0] = 9
    np.save("x.npy", x)
    assert "warning" not in tilert(f"{RUN} x.npy -o y.png").err


def test_a_loss_is_reported_each_time_that_it_happens(tilert, model):
    model("(float[N] a, float[N] b) => (float[N] y)", "y = Add(a, b)")
    np.save("x.npy", [1, 2, np.nan])
    said = tilert(f"{RUN} x.npy x.npy --mean auto").err
    assert said.count("warning: 1 of the 3 values in x.npy") == 2
