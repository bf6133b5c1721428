"""Writes a result as an 8-bit image, and counts the values that do not fit in one.

The graph gives each pixel as a uint16, whose low byte is the pixel and whose high byte flags a
loss. So the floats never exist whole, and the flags are counted when the file is written.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilert import storage
from tilert.dtypes import UINT8
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Output, copy_out
from tilert.session.destinations import FileDestination
from tilert.storage.piecewise import Sink, boxes

OVERSHOOT = 5
"""A value this many levels beyond 0 to 255 is not counted as clipped. Networks that restore
images overshoot by a little wherever the picture is pure black or white."""
NOTABLE_SHARE = 0.05
"""Clipping this share of an image's values is worth a warning. Less is usual at sharp edges."""

_CLIPPED, _NAN = 1 << 8, 2 << 8


def flagged_pixels(levels: Value) -> Value:
    """clip(round(levels), 0, 255), plus a flag: 7.2 gives 7, 300 gives 255 + 256, and NaN 512."""
    rounded = elementwise("round", levels)
    pixels = compose.clip(rounded, 0, 255)
    fits = elementwise("less_equal", elementwise("abs", rounded - pixels), OVERSHOOT)
    flagged = elementwise("where", fits, pixels, pixels + _CLIPPED)
    is_number = elementwise("equal", levels, levels)
    flagged = elementwise("where", is_number, flagged, constant_like(levels, _NAN))
    return compose.cast(flagged, np.dtype(np.uint16))


@dataclass(frozen=True)
class ImageEntry(FileDestination):
    """An image file, for an output that `flagged_pixels` made."""

    counts: Counter[str] = field(default_factory=Counter, compare=False)

    def slot(self, writer: storage.Writer, spec: TensorSpec) -> Output:
        return _Unflagging(super().slot(writer, TensorSpec(spec.shape, UINT8)), self.counts)

    def losses(self) -> list[str]:
        """Warnings for the user, once the file is written."""
        found, counts = [], self.counts
        if (share := counts["clipped"] / max(counts["all"], 1)) >= NOTABLE_SHARE:
            found.append(
                f"{share:.0%} of the values in {self.path} lay outside 0 to 255 and were clipped. "
                "Pass another --out-scale (1 if the model gives pixel values), or write .npy or "
                ".zarr to keep the values."
            )
        if counts["nan"]:
            found.append(
                f"{counts['nan']:,} of the {counts['all']:,} values in {self.path} were NaN and "
                "became 0. Write .npy or .zarr to keep them."
            )
        return found


class _Unflagging(Sink):
    def __init__(self, image: Output, counts: Counter[str]) -> None:
        self._image, self._counts = image, counts

    def write_from(self, source: Array) -> None:
        cells: Any = source.reshape(-1)
        for box in boxes(cells.shape, cells.itemsize):
            piece = self._shown(cells[box])
            clipped, nan = (int(np.count_nonzero(piece & flag)) for flag in (_CLIPPED, _NAN))
            self._counts.update(all=piece.size, clipped=clipped, nan=nan)
        low_bytes = cells.view(UINT8)[int(sys.byteorder == "big") :: 2]
        copy_out(low_bytes.reshape(source.shape), self._image)
