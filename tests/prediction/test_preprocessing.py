import numpy as np
import pytest
from PIL import Image

from tests.cli.runs import FIRST, LAST, RUN, assert_wrote, quantised_copy


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ("1,3,6,8", lambda x: x.transpose(2, 0, 1)[None]),
        ("N,C,H,W", lambda x: x.transpose(2, 0, 1)[None]),
        ("N,H,W,3", lambda x: x[None]),
        ("3,H,W", lambda x: x.transpose(2, 0, 1)),
        ("6,8,3", lambda x: x),
        ("1,1,6,8", lambda x: np.rint(x @ [0.299, 0.587, 0.114])[None, None]),
        ("6,8", lambda x: np.rint(x @ [0.299, 0.587, 0.114])),
    ],
)
def test_an_image_is_laid_out_as_the_model_wants(tilert, model, pixels, sizes, expected):
    model(f"(float[{sizes}] x) => (float[{sizes}] y)")
    tilert(f"{RUN} photo.png -o y.npy")
    assert_wrote(expected(pixels) / 255)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P"])
def test_any_colour_mode_gives_the_result_of_its_rgb_form(tilert, model, pixels, mode):
    model(LAST)
    image = Image.fromarray(pixels).convert(mode)
    image.save("other.PNG")
    tilert(f"{RUN} other.PNG -o y.npy")
    assert_wrote(np.asarray(image.convert("RGB"))[None] / 255)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mean 100 --std 50", lambda x: (x - 100.0) / 50),
        ("--mean 1,2,3 --std 4,5,6", lambda x: (x - [1.0, 2, 3]) / [4, 5, 6]),
        ("--mean auto --std auto", lambda x: (x - x.mean()) / x.std()),
    ],
)
@pytest.mark.parametrize("source", ["photo.png", "x.npy"])
def test_scaling_is_applied_and_said(tilert, model, pixels, flags, expected, source):
    model(FIRST)
    np.save("x.npy", pixels.transpose(2, 0, 1).astype(">u2"))
    outcome = tilert(f"{RUN} {source} {flags} -o y.npy --max-tile-elements 7")
    assert_wrote(expected(pixels).transpose(2, 0, 1)[None])
    assert ") / " in outcome.err
    assert "computed by NumPy kernels in this process" in outcome.err
    assert not outcome.out


def test_an_array_is_not_scaled_unless_asked(tilert, model, pixels):
    model(LAST)
    np.save("x.npy", np.asfortranarray(pixels.astype(">f8")))
    tilert(f"{RUN} x.npy -o y.npy")
    assert_wrote(pixels[None])


def test_sixteen_bits_need_a_deviation(tilert, model, pixels):
    model(LAST)
    deep = pixels[..., 0].astype(np.uint16) * 257
    Image.fromarray(deep).save("deep.tif")
    assert "pass --std" in tilert(f"{RUN} deep.tif", code=2).err
    tilert(f"{RUN} deep.tif --std 65535 -o y.npy")
    assert_wrote(pixels[None, ..., [0, 0, 0]] / 255)


def test_an_int8_input_gets_the_pixel_less_128_or_the_quantised_value(tilert, pixels):
    quantised_copy()
    tilert(f"{RUN} photo.png -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy")[0], pixels.astype(int) - 128)
    tilert(f"{RUN} photo.png --std 255 --dequantize -o y.npy")
    assert_wrote(np.rint(pixels[None] / 255 * 64) / 64)


def test_an_image_is_stretched_only_when_asked(tilert, model, pixels):
    model("(uint8[1,5,7,3] x) => (uint8[1,5,7,3] y)")
    message = tilert(f"{RUN} photo.png", code=2).err
    assert all(part in message for part in ("8x6", "7x5", "--resize", "--any-size"))
    assert "stretched to 7x5" in tilert(f"{RUN} photo.png --resize -o y.npy").err
    expected = Image.fromarray(pixels).resize((7, 5), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(np.load("y.npy")[0], expected)
    tilert(f"{RUN} photo.png --any-size -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy")[0], pixels)


@pytest.mark.filterwarnings("default")
def test_statistics_for_pixels_of_0_to_1_get_a_warning(tilert, model, pixels):
    model(FIRST)
    assert "multiply both by 255" in tilert(f"{RUN} photo.png --mean .5 --std .23,.22,.22").err
    assert "warning" not in tilert(f"{RUN} photo.png --std 1").err
