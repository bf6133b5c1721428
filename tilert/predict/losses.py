"""Warns of lost data, and scans inputs piece by piece for what preprocessing would lose."""

import warnings
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np

from tilert import storage
from tilert.dtypes import FLOAT32, FLOAT64, finite_range, kind, working_type
from tilert.errors import InputError
from tilert.predict.preprocessing import Preprocessing
from tilert.runtime.ports import Input
from tilert.storage.piecewise import pieces_of


class DataLossWarning(RuntimeWarning):
    """Values of a file are dropped, clipped or not finite. The run goes on."""


def warn_of_loss(message: str) -> None:
    warnings.warn(message, DataLossWarning, 2)


def warn_of_transparency(path: Path, cells: Input, preprocessing: Preprocessing | None) -> None:
    """Warns if the file hides pixels and the model will not know. `cells` are the file's own."""
    if preprocessing and preprocessing.drops_alpha and _has_transparency(cells):
        dropped = "its last channel is taken for alpha and dropped, though it is not all opaque"
    elif (
        storage.is_image(path)
        and (mask := storage.describe(path).mask) is not None
        and not np.all(mask)
    ):
        dropped = "its transparency mask is dropped, though it hides some pixels"
    else:
        return
    warn_of_loss(
        f"{path}: {dropped}. The model sees the values that are stored under transparent pixels; "
        "flatten the image onto a background first if those are not meant to be seen."
    )


def check_statistics(path: Path, cells: Input, preprocessing: Preprocessing) -> bool:
    """For floats that are scaled by their own statistics: whether some are NaN or infinite.

    It warns of those, and refuses values whose squares would make the deviation infinite.
    """
    gaps, total, largest = 0, 0, 0.0
    for box, piece in pieces_of(cells):
        values: Any = np.broadcast_to(piece, [cut.stop - cut.start for cut in box])
        if preprocessing.drops_alpha and box[-1].stop == cells.shape[-1]:
            values = values[..., :-1]
        sizes = np.abs(values.astype(working_type(cells.dtype.newbyteorder("=")), copy=False))
        is_finite = np.isfinite(sizes)
        gaps, total = gaps + sizes.size - int(np.count_nonzero(is_finite)), total + sizes.size
        largest = max(largest, float(np.max(sizes, initial=0, where=is_finite)))
    _, most = finite_range(FLOAT64 if preprocessing.dtype == FLOAT64 else FLOAT32)
    _, std = preprocessing.statistics or (None, None)
    if std == "auto" and largest > sqrt(most) / 2:
        raise InputError(
            f"{path} holds a value of magnitude {largest:.3g}, too large for --std auto. If that "
            "marks missing data, replace it with NaN, or give --mean and --std as numbers."
        )
    if gaps:
        warn_of_loss(
            f"{gaps:,} of the {total:,} values in {path} are NaN or infinite. The statistics for "
            '"auto" are those of the others. The model still gets these values, and they spread '
            "to every result that depends on them."
        )
    return bool(gaps)


def _has_transparency(picture: Input) -> bool:
    """Whether some pixel's last channel is below opaque: 1 for floats, else the type's maximum."""
    dtype = picture.dtype.newbyteorder("=")
    opaque = finite_range(dtype)[1] if kind(dtype) in "iu" else 1
    alphas = (x[..., -1] for box, x in pieces_of(picture) if box[-1].stop == picture.shape[-1])
    return not all((alpha >= opaque).all() for alpha in alphas)
