"""Trained models, on a photo and on seeded noise, beside LiteRT."""

import numpy as np
import pytest

from tests.formats.tflite.files import litert
from tests.matching import assert_matches
from tilert import Session, storage
from tilert.storage.images import stretched


@pytest.fixture(scope="module")
def photo(models):
    return storage.read(models / "photo_burger_224.png")[..., :3]


def views(photo, port, count):
    """Seeded crops of the photo, as the port's type."""
    random = np.random.default_rng(0)
    for top, left, bottom, right in random.integers(0, 60, (count, 4)):
        pixels = stretched(photo[top : 224 - bottom, left : 224 - right], *port.shape[1:3])
        shifted = {"f": pixels / 127.5 - 1, "i": pixels.astype(int) - 128, "u": pixels}
        yield shifted[port.dtype.kind].astype(port.dtype)[None]


def session_of(model):
    return Session(model, workers=0)


def test_mobilenet_sees_the_cheeseburger(models, photo):
    scores = session_of(models / "mobilenet_v1_0.25_224_float.tflite").run(photo / 127.5 - 1)[0]
    assert scores.argmax() == 934
    assert scores.max() == pytest.approx(0.988386, abs=2e-6)


@pytest.mark.parametrize("name", ["mobilenet_v1_0.25_224_float", "deeplabv3_257_float"])
def test_a_float_model_matches_litert(models, photo, name):
    data = (models / f"{name}.tflite").read_bytes()
    model = session_of(data)
    (x,) = views(photo, model.inputs[0], 1)
    assert_matches(model.run(x)[0], *litert(data, [x], "AUTO"))


@pytest.mark.parametrize(
    "name",
    [
        "tiny_resnet8_int8",
        "mobilenet_v1_0.25_224_uint8",
        pytest.param("mobilenet_v2_1.0_224_uint8", marks=pytest.mark.slow),
    ],
)
def test_a_quantised_model_is_as_close_to_litert_as_its_own_other_kernels(models, photo, name):
    data = (models / f"{name}.tflite").read_bytes()
    model, ours, theirs = session_of(data), 0, 0
    for x in views(photo, model.inputs[0], 20):
        expected = litert(data, [x], "AUTO")[0].astype(int)
        ours = max(ours, np.abs(model.run(x)[0] - expected).max())
        theirs = max(theirs, np.abs(litert(data, [x], "BUILTIN_REF")[0] - expected).max())
    assert ours <= theirs


def test_a_hybrid_model_agrees_with_litert_up_to_its_rounding_of_activations(models):
    data = (models / "tiny_kws_float.tflite").read_bytes()
    x = np.random.default_rng(0).normal(0, 3, (20, 49, 10, 1)).astype(np.float32)
    actual, (expected,) = session_of(data).run(x)[0], litert(data, [x], "AUTO")
    assert_matches(actual, expected, tolerance=0.05)
