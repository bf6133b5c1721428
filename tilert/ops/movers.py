"""Operators that move cells without changing them."""

from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from math import prod
from operator import mul
from typing import Any

import numpy as np

from tilert.jit.kernel import Launch
from tilert.kernels.native.elementwise import ElementwiseKernel
from tilert.kernels.native.movers import (
    NARROW,
    ConcatKernel,
    ReshapeKernel,
    SliceKernel,
    TransposeKernel,
    cell_type,
)
from tilert.kernels.numpy.elementwise import ANYTHING
from tilert.ops.base import (
    WHOLE,
    Layout,
    Op,
    TensorSpec,
    broadcast_shapes,
    common_type,
    replace_at,
    require,
)
from tilert.ops.elementwise import streamed
from tilert.ops.footprint import Follow, Footprint, Reach, blocks, shifted
from tilert.region import Array, Shape, Tile, dense_strides
from tilert.sizes import is_free, lcm, length, nominal

SHORT_LOOP = 16
"""A loop over fewer cells than this spends much of its time starting.

A transpose then loops innermost over its other moving axis, if that is longer.
"""
MAX_NATIVE_PARTS = 16
"""The most inputs of a native concatenation. Each adds a loop nest, which takes time to compile."""


@dataclass(frozen=True)
class Mover(Op):
    """An operator whose output cells are copies of input cells. It takes any type, even text."""

    def flops(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> float:
        return 0


@dataclass(frozen=True)
class Reshape(Mover):
    """Gives the cells another shape, in the same row-major order.

    It can be cut only along the first axis of each run (see `runs`), where a box of the output is
    also a box of the input.
    """

    shape: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        fits = all(size >= 0 for size in self.shape) and prod(self.shape) == x.size
        require(fits, f"{x.size} elements do not fill the shape {self.shape}")
        return x._replace(shape=self.shape)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        follows: list[Follow | None] = [None] * x.rank
        for sources, targets in self.runs(x.shape):
            follows[sources[0]] = Follow(targets[0], blocks(*self._blocks(x, sources, targets)))
        return (Footprint(follows),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        grains = [WHOLE] * out.rank
        for sources, targets in self.runs(x.shape):
            grains[targets[0]] = self._blocks(x, sources, targets)[0]
        return tuple(grains)

    def compute(self, out: Tile, x: Tile) -> None:
        out.data[...] = x.data.reshape(out.data.shape)

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        if not (fine := common_factors(x.shape, self.shape)):
            return None
        targets, sources = _places(fine, self.shape), _places(fine, x.shape)
        grains = self.grain(out, x)
        owners, parameters = [], list[int]()
        for size, (axis, step), (source, stride) in zip(fine, targets, sources, strict=True):
            owners.append((axis, source))
            parameters += 0 if grains[axis] == step else size, step, stride
        kernel = ReshapeKernel(cell_type(x.dtype), (out.rank, x.rank), tuple(owners))
        return Launch(kernel, tuple(parameters))

    def view(self, x: TensorSpec, layout: Layout) -> Layout | None:
        strides = [1] * len(self.shape)
        for sources, targets in self.runs(x.shape):
            step = layout.strides[sources[-1]]
            dense = dense_strides(tuple(x.shape[axis] for axis in sources))
            if any(layout.strides[a] != n * step for a, n in zip(sources, dense, strict=True)):
                return None
            dense = dense_strides(tuple(self.shape[axis] for axis in targets))
            for axis, stride in zip(targets, dense, strict=True):
                strides[axis] = stride * step
        return Layout(layout.offset, tuple(strides))

    def homes(self, out: Layout, x: TensorSpec) -> tuple[Layout] | None:
        layout = Reshape(x.shape).view(self.infer(x), out)
        return layout and (layout,)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)

    def runs(self, source: Shape) -> list[tuple[list[int], list[int]]]:
        """Pairs the shortest runs of input and output axes that hold the same cells.

        From (2, 3, 4) to (6, 2, 2), the pairs are ([0, 1], [0]) and ([2], [1, 2]). Axes of size 1
        are left out.
        """
        return _runs(source, self.shape)

    def _blocks(self, x: TensorSpec, sources: list[int], targets: list[int]) -> tuple[int, int]:
        """The shortest intervals of a run's first output and input axes that hold the same cells.

        From (2, 3) to (6,) their lengths are 3 and 1: three output cells are one input row.
        """
        written = prod(self.shape[axis] for axis in targets[1:])
        read = prod(x.shape[axis] for axis in sources[1:])
        return lcm(written, read) // written, lcm(written, read) // read


def common_factors(*shapes: Shape) -> Shape | None:
    """The coarsest shape from which each of `shapes` arises by merging axes, if there is one.

    For (6, 4) and (2, 12) it is (2, 3, 4). For (2, 3) and (3, 2) there is none.
    """
    ends = sorted([1, *(cells for shape in shapes for cells in accumulate(shape, mul))])
    edges = [cells for cells, _ in groupby(ends)]
    if any(after % before for before, after in pairwise(edges)):
        return None
    return tuple(after // before for before, after in pairwise(edges))


def _places(fine: Shape, shape: Shape) -> list[tuple[int, int]]:
    """For each `fine` axis, the axis of `shape` that holds it, and the cells of a step there."""
    places, axis, step = [], -1, 1
    for size in fine:
        while step == 1:
            step = shape[axis := axis + 1]
        step //= size
        places.append((axis, step))
    return places


def _runs(source: Shape, target: Shape) -> list[tuple[list[int], list[int]]]:
    pending = (axis for axis, size in enumerate(target) if size > 1)
    runs, sources, targets, read, written = [], [], [], 1, 1
    for axis in (axis for axis, size in enumerate(source) if size > 1 and 0 not in source):
        sources.append(axis)
        read *= source[axis]
        while written < read:
            targets.append(next(pending))
            written *= target[targets[-1]]
        if written == read:
            runs.append((sources, targets))
            sources, targets = [], []
    return runs


@dataclass(frozen=True)
class Transpose(Mover):
    """Reorders axes: the output's axis i is the input's axis `order[i]`."""

    order: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        valid = sorted(self.order) == list(range(x.rank))
        require(valid, f"{self.order} is not an order of {x.rank} axes")
        return x._replace(shape=tuple(x.shape[axis] for axis in self.order))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint(Follow(self.order.index(axis)) for axis in range(x.rank)),)

    def compute(self, out: Tile, x: Tile) -> None:
        out.data[...] = x.data.transpose(self.order)

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        if x.rank == 0:
            return None
        last, is_long = x.rank - 1, nominal(out.shape[-1]) >= min(nominal(x.shape[-1]), SHORT_LOOP)
        inner = last if is_long else self.order.index(last)
        other = out.shape[self.order.index(last) if inner == last else last]
        is_narrow = self.order[-1] != last and not is_free(other) and other in NARROW
        narrow = int(other) if is_narrow else 0
        return Launch(TransposeKernel(cell_type(x.dtype), self.order, inner, narrow))

    def view(self, x: TensorSpec, layout: Layout) -> Layout:
        return Layout(layout.offset, tuple(layout.strides[axis] for axis in self.order))

    def homes(self, out: Layout, x: TensorSpec) -> tuple[Layout]:
        strides = tuple(out.strides[self.order.index(axis)] for axis in range(x.rank))
        return (Layout(out.offset, strides),)

    def evaluate(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)


@dataclass(frozen=True)
class Slice(Mover):
    """Takes the cells that a range names on each axis."""

    ranges: tuple[range, ...]

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(len(self.ranges) == x.rank, f"it needs a range for each of {x.rank} axes")
        for cells, size in zip(self.ranges, x.shape, strict=True):
            inside = not cells or (0 <= cells[0] < size and 0 <= cells[-1] < size)
            require(inside, f"{cells} does not lie within {size} cells")
        return x._replace(shape=tuple(map(length, self.ranges)))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, dict(enumerate(map(self._reach, self.ranges)))),)

    def compute(self, out: Tile, x: Tile) -> None:
        out.data[...] = x.data[tuple(slice(None, None, cells.step) for cells in self.ranges)]

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch | None:
        steps = tuple(cells.step if length(cells) > 1 else 1 for cells in self.ranges)
        return Launch(SliceKernel(cell_type(x.dtype), x.rank), steps) if steps else None

    def view(self, x: TensorSpec, layout: Layout) -> Layout:
        axes = list(zip(self.ranges, layout.strides, strict=True))
        offset = layout.offset + sum(cells[0] * stride for cells, stride in axes if cells)
        return Layout(offset, tuple(c.step * stride if length(c) > 1 else 1 for c, stride in axes))

    def permuted(self, order: Shape) -> Op:
        return Slice(tuple(self.ranges[axis] for axis in order))

    @staticmethod
    def _reach(cells: range) -> Reach:
        first, step = cells.start, cells.step if length(cells) > 1 else 1
        if step > 0:
            return lambda start, stop: (first + start * step, first + (stop - 1) * step + 1)
        return lambda start, stop: (first + (stop - 1) * step, first + start * step + 1)


@dataclass(frozen=True)
class Concat(Mover):
    """Joins its inputs, in order, along `axis`."""

    axis: int

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        first, *others = (replace_at(x.shape, self.axis, None) for x in inputs)
        agree = all(x == first for x in others) and all(self.axis < x.rank for x in inputs)
        require(agree, f"its inputs may differ along axis {self.axis} only")
        total = sum(x.shape[self.axis] for x in inputs)
        shape = replace_at(inputs[0].shape, self.axis, total)
        return TensorSpec(shape, common_type(ANYTHING, *inputs))

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        starts = self._starts(inputs)
        return tuple(Footprint.aligned(out.rank, {self.axis: shifted(-n, -n)}) for n in starts)

    def compute(self, out: Tile, *inputs: Tile) -> None:
        np.concatenate([x.data for x in inputs], self.axis, out=out.data)

    def native(self, out: TensorSpec, *inputs: TensorSpec) -> Launch | None:
        kernel = ConcatKernel(cell_type(out.dtype), out.rank, self.axis, len(inputs))
        return Launch(kernel) if len(inputs) <= MAX_NATIVE_PARTS else None

    def homes(self, out: Layout, *inputs: TensorSpec) -> tuple[Layout, ...]:
        step = out.strides[self.axis]
        return tuple(out._replace(offset=out.offset + n * step) for n in self._starts(inputs))

    def evaluate(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def permuted(self, order: Shape) -> Op:
        return Concat(order.index(self.axis))

    def _starts(self, inputs: tuple[TensorSpec, ...]) -> list[int]:
        """Where each input begins along the output's `axis`."""
        return list(accumulate((x.shape[self.axis] for x in inputs[:-1]), initial=0))


@dataclass(frozen=True)
class Expand(Mover):
    """Broadcasts its input to `shape`, by NumPy's rules."""

    shape: Shape

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(all(size >= 0 for size in self.shape), f"{self.shape} is not a shape")
        fits = broadcast_shapes(x.shape, self.shape) == self.shape
        require(fits, f"{x.shape} does not stretch to {self.shape}")
        return x._replace(shape=self.shape)

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.broadcast(x.shape, out.shape),)

    def compute(self, out: Tile, x: Tile) -> None:
        out.data[...] = x.data

    def native(self, out: TensorSpec, x: TensorSpec) -> Launch:
        cells = x._replace(dtype=cell_type(x.dtype))
        return Launch(ElementwiseKernel((), cells.dtype, out.rank, streamed(out, cells)))

    def permuted(self, order: Shape) -> Op:
        return Expand(tuple(self.shape[axis] for axis in order))
