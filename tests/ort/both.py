"""Runs one program on `tilert.ort` and on the real ONNX Runtime."""

import numpy as np
import onnxruntime

from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tilert import ort


def onnx_bytes(graph, **keywords):
    return parse(graph, **keywords).SerializeToString()


RELU = onnx_bytes("(float[batch, 2] x) => (float[batch, 2] y) { y = Relu(x) }")
X = np.float32([[-1, 2]])


def assert_same(program):
    """`program` takes either module, and returns a list of arrays."""
    for actual, expected in zip(program(ort), program(onnxruntime), strict=True):
        assert_matches(actual, expected)
