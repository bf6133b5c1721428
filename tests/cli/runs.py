"""The command line, models and check that the tests of `tilert run` share."""

from pathlib import Path

import numpy as np

from tests.formats.tflite.files import Operator, Tensor, computed
from tests.matching import assert_matches

RUN = "run model.onnx --kernels numpy"
FIRST, LAST = "(float[1,3,H,W] x) => (float[1,3,H,W] y)", "(float[N,6,8,3] x) => (float[N,6,8,3] y)"


def assert_wrote(expected, path="y.npy"):
    assert_matches(np.load(path), np.asarray(expected, np.float32))


def quantised_copy():
    """Saves a model that gives back its int8 image, whose steps are 1 / 64 from -3."""
    x, y = Tensor(np.zeros((1, 6, 8, 3), np.int8), 1 / 64, -3), computed("int8", 1 / 64, -3)
    Path("model.onnx").write_bytes(Operator("RESHAPE", [x, [1, 6, 8, 3]], None, [y]).alone()[0])
