"""Operators that make indices, and that read and write by them."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilert.dtypes import FLOAT64, INT64, kind
from tilert.jit.kernel import Launch
from tilert.kernels.native.functions import TYPES
from tilert.kernels.native.indexing import GatherKernel, RangeKernel
from tilert.kernels.native.movers import cell_type
from tilert.kernels.numpy import indexing
from tilert.kernels.numpy.elementwise import ANYTHING
from tilert.kernels.numpy.indexing import Combiner
from tilert.ops.base import (
    Op,
    TensorSpec,
    broadcast_shapes,
    collapsed,
    common_type,
    replace_at,
    require,
)
from tilert.ops.footprint import Follow, Footprint
from tilert.ops.movers import Mover
from tilert.region import Shape, Tile


@dataclass(frozen=True)
class Range(Op):
    """The sequence `start + i * step` for each i below `size`, computed in 64 bits."""

    size: int

    def infer(self, start: TensorSpec, step: TensorSpec) -> TensorSpec:
        require(start.rank == step.rank == 0, "its start and step must be scalars")
        require(self.size >= 0, f"it cannot have {self.size} elements")
        return TensorSpec((self.size,), common_type("fiu", start, step))

    def footprint(self, out: TensorSpec, *scalars: TensorSpec) -> tuple[Footprint, ...]:
        return Footprint(), Footprint()

    def compute(self, out: Tile, start: Tile, step: Tile) -> None:
        wide = FLOAT64 if kind(out.data.dtype) == "f" else INT64
        positions = np.arange(*out.bounds(0), dtype=wide)
        out.data[...] = start.data.astype(wide) + positions * step.data.astype(wide)

    def native(self, out: TensorSpec, *scalars: TensorSpec) -> Launch | None:
        return Launch(RangeKernel(out.dtype)) if out.dtype in TYPES else None


class Band(NamedTuple):
    """A promise that the indices for `axis` keep near a line, and that none is negative.

    At position n of their axis `along`, they lie from slope * n + low to slope * n + high.
    """

    axis: int
    along: int
    slope: float
    low: float
    high: float

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """The indices that may occur at these positions, with a cell to spare for rounding."""
        first, last = (start, stop - 1) if self.slope > 0 else (stop - 1, start)
        low, high = self.slope * first + self.low, self.slope * last + self.high
        return np.floor(low).astype(INT64), np.ceil(high).astype(INT64) + 1

    def inverse(self) -> "Band":
        """The positions at which an index may occur."""
        low, high = sorted([-self.low / self.slope, -self.high / self.slope])
        return Band(self.along, self.axis, 1 / self.slope, low, high)

    def permuted(self, order: Shape) -> "Band":
        return self._replace(axis=order.index(self.axis), along=order.index(self.along))


@dataclass(frozen=True)
class Gather(Mover):
    """Reads its first input by index. One further input holds the indices for each of `axes`.

    All inputs have one rank. The indices broadcast against each other, and against the data's other
    axes. Negative ones count from the end. With axes (0,), data of shape (10, 4) and indices of
    shape (3, 1), the output is three rows of the data.
    """

    axes: Shape
    bands: tuple[Band, ...] = ()
    """An indexed axis that has no band is read whole."""

    def infer(self, x: TensorSpec, *indices: TensorSpec) -> TensorSpec:
        _check_indices(self.axes, x, indices)
        others = collapsed(x.shape, self.axes)
        return x._replace(shape=broadcast_shapes(others, *(index.shape for index in indices)))

    def footprint(
        self, out: TensorSpec, x: TensorSpec, *indices: TensorSpec
    ) -> tuple[Footprint, ...]:
        data, *rest = (Footprint.broadcast(spec.shape, out.shape) for spec in (x, *indices))
        indexed: dict[int, Follow | None] = dict.fromkeys(self.axes)
        indexed |= {band.axis: Follow(band.along, band.reach) for band in self.bands}
        return Footprint(indexed.get(axis, follow) for axis, follow in enumerate(data)), *rest

    def temporaries(self, out: TensorSpec, x: TensorSpec, *indices: TensorSpec) -> int:
        entries = sum(out.shape) + 5 * sum(index.size for index in indices)
        return out.nbytes + entries * INT64.itemsize

    def compute(self, out: Tile, x: Tile, *indices: Tile) -> None:
        cells = dict(zip(self.axes, (index.data for index in indices), strict=True))
        for band in self.bands:
            cells[band.axis] = cells[band.axis].astype(INT64) - x.origin[band.axis]
        indexing.gather(out.data, x.data, self.axes, list(cells.values()))

    def native(self, out: TensorSpec, x: TensorSpec, *indices: TensorSpec) -> Launch | None:
        if not TYPES.issuperset(types := tuple(index.dtype for index in indices)):
            return None
        by_rows = x.rank - 1 not in self.axes and all(index.shape[-1] == 1 for index in indices)
        kernel = GatherKernel(cell_type(x.dtype), x.rank, self.axes, types, by_rows)
        return Launch(kernel, tuple(x.shape[axis] for axis in self.axes), may_refuse=True)

    def permuted(self, order: Shape) -> Op:
        return Gather(
            tuple(map(order.index, self.axes)), tuple(x.permuted(order) for x in self.bands)
        )


@dataclass(frozen=True)
class Scatter(Op):
    """Copies its first input, and writes or combines the updates of its second into the copy.

    An update keeps its own position except on `axes`, for each of which one further input gives the
    index. All inputs have one rank, and the indices broadcast to the updates' shape. Updates apply
    in row-major order, so the last of several for one cell wins. A mean counts the old value too.
    """

    axes: Shape
    combiner: Combiner = "replace"
    bands: tuple[Band, ...] = ()
    """Along an indexed axis that no band follows, every tile reads all updates."""

    def infer(self, x: TensorSpec, updates: TensorSpec, *indices: TensorSpec) -> TensorSpec:
        _check_indices(self.axes, x, indices)
        shape = broadcast_shapes(updates.shape, *(index.shape for index in indices))
        require(shape == updates.shape, "its indices do not match its updates")
        others = (axis for axis in range(x.rank) if axis not in self.axes)
        fits = updates.rank == x.rank and all(shape[axis] <= x.shape[axis] for axis in others)
        require(fits, "its updates do not fit in its data")
        common_type({"replace": ANYTHING, "mean": "fiu"}.get(self.combiner, "fiub"), x, updates)
        return x

    def footprint(
        self, out: TensorSpec, x: TensorSpec, updates: TensorSpec, *indices: TensorSpec
    ) -> tuple[Footprint, ...]:
        follows: list[Follow | None] = [
            None if a in self.axes else Follow(a) for a in range(x.rank)
        ]
        for band in self.bands:
            follows[band.along] = Follow(band.axis, band.inverse().reach)

        def reading(spec: TensorSpec) -> Footprint:
            axes = zip(follows, spec.shape, updates.shape, strict=True)
            return Footprint(follow if size == full else None for follow, size, full in axes)

        return Footprint.aligned(x.rank), *map(reading, (updates, *indices))

    def temporaries(
        self, out: TensorSpec, x: TensorSpec, updates: TensorSpec, *indices: TensorSpec
    ) -> int:
        if self.combiner != "mean":
            axis, count = indexing.scatter_batch(updates.shape, self.axes)
            updates = updates._replace(shape=replace_at(updates.shape, axis, count))
        places = prod(
            size
            for axis, size in enumerate(updates.shape)
            if axis in self.axes or any(index.shape[axis] != 1 for index in indices)
        )
        averaging = 5 * (out.size + updates.size) if self.combiner == "mean" else 0
        return updates.nbytes + ((3 * x.rank + 2) * places + averaging) * INT64.itemsize

    def compute(self, out: Tile, x: Tile, updates: Tile, *indices: Tile) -> None:
        out.data[...] = x.data
        indexing.scatter(out, updates.data, self.axes, [i.data for i in indices], self.combiner)

    def permuted(self, order: Shape) -> Op | None:
        axes = tuple(map(order.index, self.axes))
        same_turns = [axis for axis in order if axis in self.axes] == sorted(self.axes)
        bands = tuple(band.permuted(order) for band in self.bands)
        return replace(self, axes=axes, bands=bands) if same_turns else None


def _check_indices(axes: Shape, x: TensorSpec, indices: tuple[TensorSpec, ...]) -> None:
    valid = 0 < len(set(axes)) == len(axes) == len(indices) and max(axes) < x.rank
    require(valid, f"it cannot index axes {axes} with {len(indices)} tensors")
    for index in indices:
        require(kind(index.dtype) in "iu", "its indices must be integers")
        require(index.rank == x.rank, f"its indices must have {x.rank} axes, not {index.rank}")
