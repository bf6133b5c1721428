"""Padding, resizing and shuffling, an output position at a time."""

from fractions import Fraction
from math import ceil, floor, prod
from typing import Any

import numpy as np

from tilert.kernels.sampling import Extension, Interpolation, Nearest
from tilert.ops.resampling import DepthToSpace, Pad, Resample, SamplerTaps, SpaceToDepth
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _pad(op: Pad, x: Array, fill: Array) -> Array:
    axes = list(zip(x.shape, op.widths, strict=True))
    result = np.full([size + sum(sides) for size, sides in axes], fill.reshape(()), x.dtype)
    inside: Any = (*(slice(before, before + size) for size, (before, _) in axes), ...)
    result[inside] = x
    return result


@define.register
def _resample(op: Resample, x: Array) -> Array:
    sampler = op.sampler
    if isinstance(sampler, Extension):
        widths = (sampler.before, sampler.size - sampler.extent - sampler.before)
        return x.take(np.pad(np.arange(sampler.extent), widths, sampler.border), op.axis)
    assert isinstance(sampler, Nearest | Interpolation)
    slope, offset, divisor = map(Fraction, sampler.line)
    coordinates = [(slope * position + offset) / divisor for position in range(sampler.size)]
    if isinstance(sampler, Nearest):
        return x.take([_rounded(c, sampler.rounding) for c in coordinates], op.axis, mode="clip")
    lines = np.moveaxis(x, op.axis, 0)
    return np.stack([_interpolated(lines, c, sampler) for c in coordinates], op.axis)


@define.register
def _sampler_taps(op: SamplerTaps) -> Array:
    """The sampler's own table. `_resample` is what that is checked against."""
    cells, weights = op.sampler.taps(np.arange(op.sampler.size))
    return cells if weights is None or not op.weights else weights.astype(np.float32)


def _rounded(coordinate: Fraction, rounding: str) -> int:
    below, above = floor(coordinate), ceil(coordinate)
    if rounding.startswith("round") and coordinate - below != above - coordinate:
        return round(coordinate)
    return below if rounding.endswith("floor") else above


def _interpolated(lines: Array, coordinate: Fraction, sampler: Interpolation) -> Any:
    a, last = sampler.cubic, len(lines) - 1
    radius = Fraction(sampler.stretch) * (1 if a is None else 2)
    total, weights = np.zeros(lines.shape[1:]), 0.0
    for cell in range(floor(coordinate - radius) + 1, floor(coordinate + radius) + 1):
        d = float(abs(cell - coordinate)) / sampler.stretch
        if a is None:
            weight = 1 - d
        elif d <= 1:
            weight = (a + 2) * d**3 - (a + 3) * d**2 + 1
        else:
            weight = a * d**3 - 5 * a * d**2 + 8 * a * d - 4 * a
        if 0 <= cell <= last or not sampler.inside_only:
            total += weight * lines[min(max(cell, 0), last)]
            weights += weight
    return total / weights


def _places(op: DepthToSpace | SpaceToDepth, channels: int) -> list[tuple[Any, Any]]:
    """For each place in a block, its cells in the wide tensor and in the deep one."""
    count, found = prod(op.block), []
    for number, place in enumerate(np.ndindex(*op.block)):
        wide = (slice(start, None, step) for start, step in zip(place, op.block, strict=True))
        dcr = slice(number * channels, (number + 1) * channels)
        deep = dcr if op.order == "DCR" else slice(number, None, count)
        found.append(((slice(None), *wide), (..., deep)))
    return found


@define.register
def _depth_to_space(op: DepthToSpace, x: Array) -> Array:
    channels = x.shape[-1] // prod(op.block)
    result = np.empty((len(x), *np.multiply(x.shape[1:-1], op.block), channels), x.dtype)
    for wide, deep in _places(op, channels):
        result[wide] = x[deep]
    return result


@define.register
def _space_to_depth(op: SpaceToDepth, x: Array) -> Array:
    pixels = np.floor_divide(x.shape[1:-1], op.block)
    result = np.empty((len(x), *pixels, x.shape[-1] * prod(op.block)), x.dtype)
    for wide, deep in _places(op, x.shape[-1]):
        result[deep] = x[wide]
    return result
