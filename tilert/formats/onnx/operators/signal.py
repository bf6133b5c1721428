"""Spectra. The window functions come from the standard's own definitions."""

from typing import Any

from tilert.dtypes import FLOAT64
from tilert.formats.onnx.registry import Context, imports
from tilert.formats.onnx.tensors import dtype_of
from tilert.graph.core import Value, elementwise
from tilert.lowering import compose, indexing
from tilert.lowering.functions import where, widened
from tilert.ops.base import common_type, require
from tilert.ops.transforms import Fourier

MEL_KNEE = 700
"""In hertz. Mels are proportional to log(1 + frequency / MEL_KNEE)."""


@imports("DFT")
def fourier(
    context: Context,
    x: Value,
    length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    size, chosen = _scalars(context, length, axis_input)
    usual = -2 if context.opset >= 20 else 1
    along = compose.axis_of(
        next(item for item in (chosen, axis, usual) if item is not None), x.rank
    )
    if size is None:
        size = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    return context.graph.add(Fourier(along, size, bool(inverse), bool(onesided)), x)


@imports("STFT")
def short_time_fourier(
    context: Context,
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    require(signal.rank in (2, 3), "its signal must have shape (batch, length, 1 or 2)")
    x = widened(compose.unsqueeze(signal, [2]) if signal.rank == 2 else signal)
    graph, (step, size) = context.graph, _scalars(context, frame_step, frame_length)
    if size is None:
        size = x.shape[1] if window is None else window.spec.size
    require(0 < size <= x.shape[1], f"frames of {size} do not fit in a signal of {x.shape[1]}")
    require(step > 0, f"its step must be positive, not {step}")
    shape = ((x.shape[1] - size) // step + 1, size)
    times = indexing.positions(graph, shape, 0) * step + indexing.positions(graph, shape, 1)
    frames = indexing.gather(x, times, 1)
    if window is not None:
        common_type("f", signal.spec, window.spec)
        require(window.shape == (size,), f"its window must have shape ({size},)")
        frames = frames * compose.unsqueeze(widened(window), [1])
    spectra = graph.add(Fourier(2, size, one_sided=bool(onesided)), frames)
    return compose.cast(spectra, signal.dtype)


@imports("MelWeightMatrix")
def mel_weights(
    context: Context,
    band_count: Value,
    dft_length: Value,
    sample_rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """A triangle for each band, from the centre before its own to the one after."""
    graph, (bands, length) = context.graph, _scalars(context, band_count, dft_length)
    require(min(bands, length) >= 0, "its sizes may not be negative")
    rate, low, high = (
        compose.cast(compose.reshape(x, ()), FLOAT64) for x in (sample_rate, lowest, highest)
    )
    low, high = (elementwise("log1p", hertz / MEL_KNEE) for hertz in (low, high))
    mels = indexing.arange(graph, bands + 2, FLOAT64) * ((high - low) / (bands + 2)) + low
    centres = elementwise("floor", elementwise("expm1", mels) * MEL_KNEE * (length + 1) / rate)
    before, centre, after = (compose.sliced(centres, {0: slice(n, n + bands)}) for n in range(3))
    bins = indexing.positions(graph, (length // 2 + 1, bands), 0, FLOAT64)
    rising, falling = (bins - before) / (centre - before), (after - bins) / (after - centre)
    slopes = elementwise("relu", where(bins < centre, rising, falling))
    weights = where(elementwise("equal", bins, centre), 1, slopes)
    return compose.cast(weights, dtype_of(output_datatype))


def _scalars(context: Context, *values: Value | None) -> list[Any]:
    """The integer in each, read in one go, or None for an input that is left out."""
    for value in (value for value in values if value is not None):
        common_type("iu", value.spec)
        require(value.spec.size == 1, "its sizes and axes must be single numbers")
    return [numbers[0] if numbers else None for numbers in context.contents(*values)]
