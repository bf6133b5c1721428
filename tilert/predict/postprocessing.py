"""Turns a model's output into an 8-bit image, and counts the values that do not fit in one.

The graph gives each pixel as a uint16, whose low byte is the pixel and whose high byte flags a
clipped value or a NaN. So the floats never exist whole, and the flags are counted when the file
is written.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tilert import storage
from tilert.dtypes import UINT8, kind
from tilert.errors import InputError
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.ops.base import TensorSpec
from tilert.predict.layout import plausible_layouts
from tilert.predict.losses import warn_of_loss
from tilert.region import Array
from tilert.runtime.copies import copy_out
from tilert.runtime.ports import Output
from tilert.session.destinations import FileDestination
from tilert.storage.piecewise import Sink

OVERSHOOT = 5
"""A value this many levels beyond 0 to 255 is not counted as clipped. Networks that restore
images overshoot by a little wherever the picture is pure black or white."""
NOTABLE_SHARE = 0.05
"""Clipping this share of an image's values is worth a warning. Less is usual at sharp edges."""

_CLIPPED, _NAN = 1 << 8, 2 << 8


def as_image(y: Value, name: str, *, may_be_stack: bool) -> Value:
    """The tensor called `name` as (height, width, channels), or as (height, width) if it is grey.

    With `may_be_stack`, a tensor that is no single picture keeps its shape, and is no error.
    """
    layouts = plausible_layouts(y.shape, y.shape) if kind(y.dtype) != "t" else []
    if not layouts:
        if may_be_stack and kind(y.dtype) != "t":
            return y
        raise InputError(
            f'"{name}" is {y.spec}, but an image is one picture of at most 4 channels. '
            "Write it to a .npy file."
        )
    sizes = {"c": 1} | dict(zip(layouts[0], y.shape, strict=True))
    order = "hw" if sizes["c"] == 1 else "chw" if "ch" in layouts[0] else "hwc"
    y = compose.reshape(y, [sizes[axis] for axis in order])
    return compose.move_axis(y, 0, -1) if order == "chw" else y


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
class ImageDestination(FileDestination):
    """An image file, for an output that `flagged_pixels` made."""

    counts: Counter[str] = field(default_factory=Counter, compare=False)

    def slot(self, writer: storage.Writer, spec: TensorSpec) -> Output:
        return _Unflagging(super().slot(writer, TensorSpec(spec.shape, UINT8)), self.counts)

    def warn_of_losses(self) -> None:
        """Warns of clipped values and NaN. They are known only once the file is written."""
        counts = self.counts
        if (share := counts["clipped"] / max(counts["all"], 1)) >= NOTABLE_SHARE:
            warn_of_loss(
                f"{share:.0%} of the values in {self.path} lay outside 0 to 255 and were clipped. "
                "Pass another --out-scale (1 if the model gives pixel values), or write .npy or "
                ".zarr to keep the values."
            )
        if counts["nan"]:
            warn_of_loss(
                f"{counts['nan']:,} of the {counts['all']:,} values in {self.path} were NaN and "
                "became 0. Write .npy or .zarr to keep them."
            )


class _Unflagging(Sink):
    """Adds up the flags in `counts`, and passes the bare pixels on to the image."""

    def __init__(self, image: Output, counts: Counter[str]) -> None:
        self._image, self._counts = image, counts

    def write_from(self, source: Array) -> None:
        for _, piece in self._pieces(cells := source.reshape(-1), source.dtype):
            clipped, nan = (int(np.count_nonzero(piece & flag)) for flag in (_CLIPPED, _NAN))
            self._counts.update(all=piece.size, clipped=clipped, nan=nan)
        low_bytes = cells.view(UINT8)[int(sys.byteorder == "big") :: 2]
        copy_out(low_bytes.reshape(source.shape), self._image)
