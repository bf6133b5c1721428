"""Reads a source piece by piece: for its percentiles, and for what preprocessing would lose."""

import warnings
from collections.abc import Iterator, Sequence
from math import sqrt
from typing import Any

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, UINT8, finite_range, kind, working_type
from tilert.errors import InputError
from tilert.prediction.options import Options
from tilert.prediction.percentiles import percentiles
from tilert.prediction.preprocessing import LUMA, Preprocessing
from tilert.prediction.sources import Opened
from tilert.region import Array
from tilert.runtime.ports import Input
from tilert.storage.boxes import Box
from tilert.storage.piecewise import Pieces, cells_in, pieces_of


class DataLossWarning(RuntimeWarning):
    """Values of a file are dropped, clipped or not finite. The run goes on."""


def warn_of_loss(message: str) -> None:
    warnings.warn(message, DataLossWarning, 2)


def warn_of_transparency(
    source: Opened, cells: Input, steps: Preprocessing, options: Options, mask: Input | None
) -> None:
    """Warns if the source hides pixels of the window, and the result will not."""
    window = {} if options.resize else {axis: slice(*ends) for axis, *ends in options.window}

    def seen(array: Input, axes: str, **cuts: slice) -> Iterator[Array]:
        sizes = zip(axes, array.shape, strict=True)
        box = tuple(slice(*(window | cuts).get(x, slice(None)).indices(n)[:2]) for x, n in sizes)
        return (piece for _, piece in pieces_of(array, box))

    opaque = finite_range(steps.dtype)[1] if kind(steps.dtype) in "iu" else 1
    alphas = (
        seen(cells, steps.arrangement.axes, c=slice(-1, None))
        if steps.has_alpha and not options.keep_alpha
        else ()
    )
    if not all((alpha >= opaque).all() for alpha in alphas):
        dropped = "its last channel is taken for alpha and dropped, though it is not all opaque"
        advice = "pass --keep-alpha to carry it over, or "
    elif mask is not None and not all(piece.all() for piece in seen(mask, "yx")):
        dropped, advice = "its transparency mask is dropped, though it hides some pixels", ""
    else:
        return
    warn_of_loss(
        f"{source}: {dropped}. The model sees the values that are stored under transparent pixels; "
        f"{advice}flatten the image onto a background first if those are not meant to be seen."
    )


def channel_percentiles(
    source: Opened, cells: Input, mask: Input | None, steps: Preprocessing, wanted: Sequence[float]
) -> Array:
    """The extra PERCENTILES, of the channels that the model gets. Missing cells do not count."""
    axes = steps.arrangement.axes
    had = cells.shape[axes.index("c")] if "c" in axes else 1
    is_greyed = steps.colours == 1 and had >= 3
    is_repeated = had < 3 and steps.colours not in (0, had)
    fed = steps.channels or ([0] * steps.colours if is_repeated else range(steps.colours or had))
    own = sorted(set(fed))
    dtype = UINT8 if kind(steps.dtype) == "b" else FLOAT32 if is_greyed else steps.dtype
    dtype = dtype if dtype.isbuiltin == 1 else working_type(dtype)

    def counted(plane: Any, box: Box) -> Any:
        """The values of the cells that are not missing."""
        plane = plane.astype(dtype, copy=False)
        keep: Any = np.isfinite(plane) if kind(dtype) == "f" else np.ones(plane.shape, bool)
        if steps.nodata is not None:
            keep &= plane != float(steps.nodata)
        if mask is not None:
            shown = cells_in(mask, tuple(box[axes.index(x)] for x in "yx")).astype(bool)
            shown = shown.T if axes.index("x") < axes.index("y") else shown
            keep &= shown.reshape(
                [n if x in "yx" else 1 for x, n in zip(axes, plane.shape, strict=True)]
            )
        return plane[keep]

    def pieces_over(first: int, stop: int) -> Pieces:
        """Those of a range of channels."""
        sizes = zip(axes, cells.shape, strict=True)
        return pieces_of(
            cells, tuple(slice(first, stop) if x == "c" else slice(0, n) for x, n in sizes)
        )

    def values(numbers: Sequence[int]) -> Iterator[tuple[int, Array]]:
        if "c" not in axes:
            yield from ((0, counted(piece, box)) for box, piece in pieces_of(cells))
            return
        axis, channels = axes.index("c"), [own[n] for n in numbers]
        for box, piece in pieces_over(min(channels, default=0), max(channels, default=0) + 1):
            for number, channel in zip(numbers, channels, strict=True):
                if box[axis].start <= channel < box[axis].stop:
                    yield number, counted(piece.take([channel - box[axis].start], axis), box)

    def grey_values(_: Sequence[int]) -> Iterator[tuple[int, Array]]:
        """As `Preprocessing` makes them. A file may keep each colour in pieces of its own."""
        axis = axes.index("c")
        for box, piece in pieces_over(0, 3):
            if box[axis].start == 0:
                if piece.shape[axis] < 3:
                    piece = cells_in(cells, (*box[:axis], slice(0, 3), *box[axis + 1 :]))
                planes = np.split(piece.astype(FLOAT32), 3, axis)
                grey: Any = sum(plane * share for plane, share in zip(planes, LUMA, strict=True))
                yield 0, counted(grey if kind(steps.dtype) == "f" else grey.round(), box)

    found = percentiles(grey_values if is_greyed else values, len(own), dtype, wanted)
    low, high = found[:, [own.index(x) for x in fed]]
    if np.isnan(low).any():
        raise InputError(f"{source} has a channel with no valid cell, and so no percentiles")
    return np.array(
        [low, np.where(high > low, high - low, 1)], FLOAT64 if steps.dtype == FLOAT64 else FLOAT32
    )


def check_statistics(source: Opened, cells: Input, steps: Preprocessing) -> bool:
    """For floats that are scaled by their own statistics: whether some are NaN or infinite.

    It warns of those, and refuses values whose squares would make the deviation infinite.
    """
    gaps, total, largest, axis = 0, 0, 0.0, steps.channel_axis
    fed = set(steps.channels or (range(cells.shape[axis] - 1) if steps.has_alpha else ()))
    for box, piece in pieces_of(cells):
        if fed:
            piece = piece.compress([n in fed for n in range(box[axis].start, box[axis].stop)], axis)
        piece = piece if steps.nodata is None else piece[piece != float(steps.nodata)]
        sizes = np.abs(piece.astype(working_type(cells.dtype.newbyteorder("=")), copy=False))
        is_finite = np.isfinite(sizes)
        gaps, total = gaps + sizes.size - int(np.count_nonzero(is_finite)), total + sizes.size
        largest = max(largest, float(np.max(sizes, initial=0, where=is_finite)))
    _, most = finite_range(FLOAT64 if steps.dtype == FLOAT64 else FLOAT32)
    _, std = steps.statistics or (None, None)
    if std == "auto" and largest > sqrt(most) / 2:
        raise InputError(
            f"{source} holds a value of magnitude {largest:.3g}, too large for --std auto. If that "
            "marks missing data, replace it with NaN, or give --mean and --std as numbers."
        )
    if gaps:
        warn_of_loss(
            f"{gaps:,} of the {total:,} values in {source} are NaN or infinite. The statistics for "
            '"auto" are those of the others. The model still gets these values, and they spread '
            "to every result that depends on them."
        )
    return bool(gaps)
