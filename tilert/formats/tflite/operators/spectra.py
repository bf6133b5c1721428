"""Fourier transforms. A complex tensor is two real ones."""

from tilert.formats.tflite.registry import OpContext, imports
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose
from tilert.ops.base import require
from tilert.ops.transforms import Fourier


@imports("RFFT2D")
def rfft_2d(context: OpContext, x: Value, lengths: Value) -> list[Value]:
    require(x.rank >= 2 and lengths.shape == (2,), "it needs two axes, and a length for each")
    ((height, width),) = context.integers(lengths)
    require(min(height, width) > 0, "its lengths must be positive")
    rows = compose.unsqueeze(compose.sliced(x, {-2: slice(height)}), [-1])
    spectrum = context.graph.add(Fourier(x.rank - 1, width, one_sided=True), rows)
    if (height, spectrum.shape[-3]) != (1, 1):  # A single row is its own transform.
        spectrum = context.graph.add(Fourier(x.rank - 2, height), spectrum)
    return compose.unstack(spectrum, -1)


@imports("COMPLEX_ABS")
def complex_abs(_: OpContext, real: Value, imaginary: Value) -> Value:
    return elementwise("sqrt", real * real + imaginary * imaginary)


@imports("REAL", "IMAG")
def part_of(context: OpContext, real: Value, imaginary: Value) -> Value:
    return real if context.operator.kind == "REAL" else imaginary
