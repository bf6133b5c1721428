"""The operator that pools over regions of interest, as object detectors do."""

from dataclasses import dataclass
from math import ceil
from typing import Literal

import numpy as np

from tilert.dtypes import FLOAT64
from tilert.errors import InputError
from tilert.kernels.numpy.indexing import checked_indices
from tilert.ops.base import WHOLE, Op, TensorSpec, common_type, require
from tilert.ops.footprint import Follow, Footprint
from tilert.region import Array, Shape, Tile


@dataclass(frozen=True)
class RoiAlign(Op):
    """Cuts boxes into bins, and pools evenly spaced bilinear samples in each.

    Its inputs are channels-last images; the boxes, as rows of (top, left, height, width); and the
    image of each box. A sample more than one cell outside of the image is 0. The maximum is taken
    over the four weighted terms of each sample, not over their sum.
    """

    kind: Literal["average", "max"]
    bins: tuple[int, int]
    """The rows and columns of bins in each box."""
    samples: int = 0
    """The samples along each axis of a bin. 0 stands for the bin's size in cells, rounded up."""

    def infer(self, x: TensorSpec, boxes: TensorSpec, images: TensorSpec) -> TensorSpec:
        require(x.rank == 4 and min(x.shape[1:3]) > 0, "its input must be a batch of images")
        require(images.rank == 1 and boxes.shape == (images.size, 4), "it needs an image per box")
        require(min(self.bins) > 0 and self.samples >= 0, "its bins and samples must be positive")
        common_type("iu", images)
        return TensorSpec((images.size, *self.bins, x.shape[-1]), common_type("f", x, boxes))

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        x = Footprint([None, None, None, Follow(3)])
        return x, Footprint([Follow(0), None]), Footprint([Follow(0)])

    def grain(self, out: TensorSpec, *inputs: TensorSpec) -> Shape:
        return (1, WHOLE, WHOLE, 1)

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return 8 * (self.samples or 2) ** 2

    def temporaries(self, out: TensorSpec, x: TensorSpec, *others: TensorSpec) -> int:
        band = max(self.bins) * max(*x.shape[1:3], *self.bins) * x.shape[-1]
        tables = sum(self.bins) * (self.samples or 2 * max(x.shape[1:3]) + 8)
        return FLOAT64.itemsize * (5 * band + 16 * tables)

    def compute(self, out: Tile, x: Tile, boxes: Tile, images: Tile) -> None:
        if not np.isfinite(boxes.data).all():
            raise InputError("a region of interest has a corner that is not finite")
        chosen = checked_indices(images.data, len(x.data))
        for pooled, box, image in zip(out.data, boxes.data.tolist(), chosen, strict=True):
            rows, row_weights = self._taps(self.bins[0], x.whole[1], *box[0::2])
            columns, weights = self._taps(self.bins[1], x.whole[2], *box[1::2])
            band = x.data[image, :, columns.min() : columns.max() + 1]
            band = self._pool(band, rows, row_weights).swapaxes(0, 1)
            pooled[...] = self._pool(band, columns - columns.min(), weights).swapaxes(0, 1)

    def _taps(self, bins: int, extent: int, start: float, length: float) -> tuple[Array, Array]:
        """The cells that each bin reads along one axis, and their weights, both as (taps, bins)."""
        size = length / bins
        samples = self.samples or ceil(size)
        if samples < 1:
            return np.zeros((1, bins), int), np.zeros((1, bins))
        starts, step = start + size * np.arange(bins), size / samples
        # Of a bin far larger than the image, only the samples on it and next to it can matter.
        count = self.samples or min(samples, 2 * extent + 8)
        skipped = (
            np.clip((-2 - starts) // step - 1, 0, float(samples - count)) if count < samples else 0
        )
        places = starts + step * (skipped + np.arange(count)[:, None] + 0.5)
        weight = (places >= -1) & (places <= extent)
        weight = weight / float(samples if self.kind == "average" else 1)
        below, part = np.divmod(np.clip(places, 0, extent - 1), 1)
        cells = np.concatenate([below, np.minimum(below + 1, extent - 1)]).astype(int)
        return cells, np.concatenate([weight * (1 - part), weight * part])

    def _pool(self, lines: Array, cells: Array, weights: Array) -> Array:
        """Pools the first axis of `lines` into bins, by the taps that `_taps` gives."""
        combine = np.add if self.kind == "average" else np.maximum
        factors = weights.astype(lines.dtype)[..., None, None]
        total: Array = lines[cells[0]] * factors[0]
        for tap in range(1, len(cells)):
            combine(total, lines[cells[tap]] * factors[tap], out=total)
        return total
