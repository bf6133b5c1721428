import numpy as np
import pytest
from PIL import Image

from tests.cli.runs import FIRST, LAST, RUN, quantised_copy


@pytest.mark.parametrize("signature", [FIRST, LAST])
@pytest.mark.parametrize("scale", [255, 510])
def test_an_image_output_is_scaled_rounded_and_clipped(tilert, model, pixels, signature, scale):
    model(signature)
    tilert(f"{RUN} photo.png --mean 20 -o y.png --out-scale {scale}")
    expected = np.clip((pixels - 20.0) * scale / 255, 0, 255)
    np.testing.assert_array_equal(Image.open("y.png"), expected)


def test_a_quantised_image_output_has_its_real_values(tilert, pixels):
    quantised_copy()
    tilert(f"{RUN} photo.png -o y.bmp --out-scale 64")
    np.testing.assert_array_equal(Image.open("y.bmp"), np.clip(pixels - 125.0, 0, 255))


def test_an_output_that_is_no_image_is_refused(tilert, model):
    model("(float[1,9,9,9] x) => (float[1,9,9,9] y)")
    np.save("x.npy", np.zeros((9, 9, 9)))
    assert "of 1 to 4 channels" in tilert(f"{RUN} x.npy -o y.png", code=2).err
