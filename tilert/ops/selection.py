"""Operators that choose cells by their values. All give int64 indices, which Gather can follow."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tilert.dtypes import BOOL, FLOAT32, INT64
from tilert.kernels.numpy import selection
from tilert.kernels.numpy.elementwise import ANYTHING
from tilert.kernels.window import Window
from tilert.ops.base import WHOLE, Op, TensorSpec, common_type, replace_at, require
from tilert.ops.footprint import Follow, Footprint
from tilert.ops.rows import RowOp
from tilert.ops.windowed import padded_size, window_outputs, window_reaches
from tilert.region import Shape, Tile

_SORTING_BYTES = 64
"""The bytes allowed for each cell that is sorted.

They cover its key, the temporary arrays that make the key, a sorted copy and an index.
"""


@dataclass(frozen=True)
class TopK(RowOp):
    """The indices of a row's `count` largest or smallest values, the most extreme first.

    Equal values keep their order, and NaN is larger than any number.
    """

    count: int
    largest: bool = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(self.axis < x.rank, f"it has no axis {self.axis}")
        extent = x.shape[self.axis]
        require(0 <= self.count <= extent, f"it cannot choose {self.count} of {extent} values")
        common_type("fiu", x)
        return TensorSpec(replace_at(x.shape, self.axis, self.count), INT64)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return x.shape[self.axis] / max(1, self.count) + self.count.bit_length()

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        return _SORTING_BYTES * x.size

    def compute(self, out: Tile, x: Tile) -> None:
        chosen, rows = (np.moveaxis(tile.data, self.axis, -1) for tile in (out, x))
        chosen[...] = selection.top_k(rows, self.count, largest=self.largest)


@dataclass(frozen=True)
class _Uncut(Op):
    """An operator that runs as one tile, since any output cell may depend on all of the input."""

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.whole(x.rank),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        return (WHOLE,) * out.rank


@dataclass(frozen=True)
class NonZero(_Uncut):
    """The positions, as (axes, count), of the true cells of a mask that has `count` of them."""

    count: int

    def infer(self, mask: TensorSpec) -> TensorSpec:
        require(mask.dtype == BOOL, "its input must be bool")
        require(0 <= self.count <= mask.size, f"it cannot find {self.count} cells")
        return TensorSpec((mask.rank, self.count), INT64)

    def flops(self, out: TensorSpec, mask: TensorSpec) -> float:
        return mask.size / max(1, out.size)

    def temporaries(self, out: TensorSpec, mask: TensorSpec) -> int:
        return out.nbytes

    def compute(self, out: Tile, mask: Tile) -> None:
        np.stack(np.nonzero(mask.data), out=out.data)


@dataclass(frozen=True)
class Distinct(_Uncut):
    """For each row of a matrix, how many different rows sort before it. NaN equals itself."""

    def infer(self, rows: TensorSpec) -> TensorSpec:
        require(rows.rank == 2, "its input must be a matrix")
        common_type(ANYTHING, rows)
        return TensorSpec(rows.shape[:1], INT64)

    def flops(self, out: TensorSpec, rows: TensorSpec) -> float:
        return rows.shape[1] * out.size.bit_length()

    def temporaries(self, out: TensorSpec, rows: TensorSpec) -> int:
        return _SORTING_BYTES * (rows.size + out.size)

    def compute(self, out: Tile, rows: Tile) -> None:
        out.data[...] = selection.distinct(rows.data)


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Greedy non-maximum suppression: the boxes kept, as (batch, classes, limit), padded with -1.

    Boxes are (batch, boxes, 4), two opposite corners each; scores are (batch, classes, boxes).
    Two scalars follow. A box is dropped if its score is NaN or at most `floor`, or if its
    intersection over union with one that was kept, rounded to float32, is above `overlap`.
    """

    limit: int

    def infer(self, boxes: TensorSpec, scores: TensorSpec, *bounds: TensorSpec) -> TensorSpec:
        fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
        require(fits, "it takes boxes of shape (batch, n, 4) and scores of (batch, classes, n)")
        require([bound.rank for bound in bounds] == [0, 0], "its thresholds must be scalars")
        require(common_type("f", boxes, scores, *bounds) == FLOAT32, "it takes float32")
        require(self.limit >= 0, f"it cannot keep {self.limit} boxes")
        return TensorSpec((*scores.shape[:2], self.limit), INT64)

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        boxes = Footprint([Follow(0), None, None])
        return boxes, Footprint.aligned(3, {2: None}), Footprint(), Footprint()

    def grain(self, out: TensorSpec, *inputs: TensorSpec) -> Shape:
        return (1, 1, WHOLE)

    def flops(self, out: TensorSpec, boxes: TensorSpec, *others: TensorSpec) -> float:
        return 12 * boxes.shape[1]

    def temporaries(self, out: TensorSpec, boxes: TensorSpec, *others: TensorSpec) -> int:
        pairs = selection.BOXES_AT_ONCE * (selection.BOXES_AT_ONCE + self.limit)
        return _SORTING_BYTES * (boxes.shape[1] + pairs)

    def compute(self, out: Tile, boxes: Tile, scores: Tile, overlap: Tile, floor: Tile) -> None:
        for row in np.ndindex(out.data.shape[:2]):
            given = (boxes.data[row[0]], scores.data[row], overlap.data, floor.data)
            selection.suppress_boxes(out.data[row], *given)


@dataclass(frozen=True)
class MaxPoolIndices(Op):
    """Where each window of a channels-last tensor has its first maximum, or its first NaN.

    A window that lies wholly in the padding gives -1.
    """

    window: Window
    steps: Shape
    """For each spatial axis, what moving by one cell adds to the index that is given."""

    def infer(self, x: TensorSpec) -> TensorSpec:
        common_type("fiu", x)
        return TensorSpec((*window_outputs(self.window, x), x.shape[-1]), INT64)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, window_reaches(self.window)),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return prod(slide.size for slide in self.window)

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        return 3 * INT64.itemsize * (padded_size(self.window, out, x) + out.size)

    def compute(self, out: Tile, x: Tile) -> None:
        selection.locate_maxima(out, x, self.window, self.steps)
