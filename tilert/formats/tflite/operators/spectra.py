"""Fourier transforms, as matrix products. A complex tensor is two real ones."""

from functools import lru_cache

import numpy as np

from tilert.dtypes import FLOAT32
from tilert.errors import UnsupportedError
from tilert.formats.tflite.registry import OpContext, imports
from tilert.graph.constant import Constant, weight
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, padding
from tilert.ops.base import TensorSpec, require
from tilert.region import Array

MAX_LENGTH = 4096
"""The matrices grow with the square of the length: 64 MiB at this one."""


@imports("RFFT2D")
def rfft_2d(context: OpContext, x: Value, lengths: Value) -> tuple[Value, Value]:
    require(x.rank >= 2 and lengths.shape == (2,), "it needs two axes, and a length for each")
    ((height, width),) = context.integers(lengths)
    require(min(height, width) > 0, "its lengths must be positive")
    if max(height, width) > MAX_LENGTH:
        raise UnsupportedError(f"tilert transforms at most {MAX_LENGTH} samples at a time")
    ends = [(0, height - x.shape[-2]), (0, width - x.shape[-1])]
    x = padding.pad(x, [(0, 0)] * (x.rank - 2) + ends)
    real, imaginary = (
        compose.matmul(x, context.graph.constant(part)) for part in _waves(width, width // 2 + 1)
    )
    if height == 1:
        return real, imaginary
    cosines, sines = map(context.graph.constant, _waves(height, height))
    return (
        compose.matmul(cosines, real) - compose.matmul(sines, imaginary),
        compose.matmul(cosines, imaginary) + compose.matmul(sines, real),
    )


@lru_cache(maxsize=16)
def _waves(length: int, frequencies: int) -> tuple[Constant, Constant]:
    """The real and imaginary parts of the transform's matrix, with a column for each frequency."""

    def angles() -> Array:
        turns: Array = np.outer(np.arange(length), np.arange(frequencies)) % length / length
        return -2 * np.pi * turns

    spec = TensorSpec((length, frequencies), FLOAT32)
    return (
        weight(spec, lambda: np.cos(angles()).astype(FLOAT32)),
        weight(spec, lambda: np.sin(angles()).astype(FLOAT32)),
    )


@imports("COMPLEX_ABS")
def complex_abs(_: OpContext, real: Value, imaginary: Value) -> Value:
    return elementwise("sqrt", real * real + imaginary * imaginary)


@imports("REAL", "IMAG")
def part_of(context: OpContext, real: Value, imaginary: Value) -> Value:
    return real if context.operator.kind == "REAL" else imaginary
