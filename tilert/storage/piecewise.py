"""Sources and sinks: arrays that cannot be mapped into memory, and are copied piece by piece."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import copy
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from tilert.dtypes import DType, type_name
from tilert.region import Array, Shape
from tilert.storage.boxes import Box, sizes, whole, with_shape, within
from tilert.storage.guard import unchanged
from tilert.storage.stamps import Stamp

PIECE_BYTES = 8 << 20
"""The memory that a copy may take, unless one stored chunk is larger."""
PIECE_COPIES = 4
"""A codec holds a piece several times over: as it is stored, as it is decoded, and assembled."""

Pieces: TypeAlias = Iterator[tuple[Box, Array]]
"""Parts of an array, each as its box and its cells."""


class Piecewise:
    """What a Source and a Sink share: hooks that see each piece as it is copied."""

    _hooks: tuple[Callable[[Array], object], ...] = ()

    def watched(self, hook: Callable[[Array], object]) -> Self:
        """A twin in which `hook` sees each piece before it is copied, and may raise."""
        twin = copy(self)
        twin._hooks = (*self._hooks, hook)
        return twin

    def _shown(self, piece: Array) -> Array:
        for hook in self._hooks:
            hook(piece)
        return piece


class Source(Piecewise, ABC):
    """An array that is read only on demand. `numpy.asarray` reads it whole."""

    path: Path | None = None
    other_files: tuple[Path, ...] = ()
    """The files that hold some of its cells besides `path`, as for an OME-TIFF."""
    stamps: tuple[tuple[Path, Stamp], ...] = ()
    """The state of its files when it was opened. Reading it fails once they have changed."""
    _checks: tuple[Callable[[Array], object], ...] = ()

    def __init__(self, shape: Shape, dtype: DType, stored_shape: Shape | None = None) -> None:
        """`stored_shape` has the same cells in the same order. Pieces are boxes of it."""
        self.shape, self.dtype = shape, dtype.newbyteorder("=")
        self._stored_shape = shape if stored_shape is None else stored_shape

    def checked(self, check: Callable[[Array], object]) -> Self:
        """As `watched`, for a function that can be pickled, and that workers call too."""
        twin = self.watched(check)
        twin._checks = (*self._checks, check)
        return twin

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path, *self.other_files) if self.path else ()

    @abstractmethod
    def pieces(self) -> Pieces:
        """Every cell once. A piece broadcasts to its box."""

    def pieces_within(self, box: Box) -> Pieces:
        """The cells of one box of `shape`, in pieces that have the full shape of their own box."""
        for stored, piece in self._pieces_over(with_shape(box, self.shape, self._stored_shape)):
            own = with_shape(stored, self._stored_shape, self.shape)
            pairs = zip(own, box, strict=True)
            part = tuple(slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs)
            if all(cut.start < cut.stop for cut in part):
                full: Any = np.broadcast_to(piece, sizes(stored))
                yield part, full.reshape(sizes(own))[*within(part, own), ...]

    def _pieces_over(self, box: Box) -> Pieces:
        """Pieces that cover a box of the stored shape. What is read in order gives them all."""
        return self.pieces()

    def reshape(self, shape: Shape) -> Self:
        twin = copy(self)
        twin.shape = shape
        return twin

    def read_into(self, target: Array) -> None:
        """Fills a dense array of as many elements, and of a type that the values convert to."""
        cells: Any = target.reshape(self._stored_shape)
        with unchanged(self.stamps):
            for box, piece in self.pieces():
                with np.errstate(all="ignore"):
                    np.copyto(cells[*box, ...], self._shown(piece), casting="unsafe")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, self.dtype if dtype is None else dtype)
        self.read_into(array)
        return array

    def __repr__(self) -> str:
        return f"<{type_name(self.dtype)} {self.shape} in {self.path or 'chunks'}>"


class Sink(Piecewise, ABC):
    """A destination that cannot be mapped, so that a finished array is copied to it."""

    @abstractmethod
    def write_from(self, source: Array) -> None:
        """Stores a dense array, which it may not keep."""

    def _pieces(self, cells: Any, dtype: DType, chunk: Shape | None = None) -> Pieces:
        """The boxes of an array, each with its cells as `dtype`. The hooks see every one."""
        for box in boxes(cells.shape, dtype.itemsize, chunk):
            yield box, self._shown(cells[*box, ...]).astype(dtype, copy=False)


def boxes(
    shape: Shape, itemsize: int, chunk: Shape | None = None, nbytes: int = 0
) -> Iterator[Box]:
    """Pieces made of whole chunks, in row-major order. Without chunks, each is one run of cells.

    A piece of several chunks has up to `nbytes`, or by default its share of PIECE_BYTES.
    """
    steps = list(chunk or (1,) * len(shape))
    for axis in reversed(range(len(shape)) if all(shape) else ()):
        fitting = (nbytes or PIECE_BYTES // PIECE_COPIES) // (max(itemsize, 1) * prod(steps))
        steps[axis] = min(steps[axis] * max(fitting, 1), shape[axis])
        if steps[axis] < shape[axis]:
            break
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step or 1)]
        for size, step in zip(shape, steps, strict=True)
    )
    return product(*cuts)


def pieces_of(cells: Array | Source, box: Box | None = None) -> Pieces:
    """Every cell of an array, or of one box of it, once: in small boxes of its present shape."""
    box = box or whole(cells.shape)
    if isinstance(cells, Source):
        return cells.pieces_within(box)
    return ((part, cells_in(cells, part)) for part in boxes_within(box, cells.itemsize))


def cells_in(cells: Array | Source, box: Box) -> Array:
    if not isinstance(cells, Source):
        array: Any = cells
        return np.asarray(array[*box, ...])
    found: Any = np.empty(sizes(box), cells.dtype)
    for part, piece in cells.pieces_within(box):
        found[*within(part, box), ...] = piece
    return np.asarray(found)


def boxes_within(box: Box, itemsize: int, chunk: Shape | None = None) -> Iterator[Box]:
    """As `boxes`, for one box of an array. Each chunk under it is in one piece."""
    starts = [x.start // n * n for x, n in zip(box, chunk or (1,) * len(box), strict=True)]
    shape = tuple(x.stop - start for x, start in zip(box, starts, strict=True))
    for part in boxes(shape, itemsize, chunk):
        axes = zip(part, starts, box, strict=True)
        yield tuple(slice(max(x.start + at, y.start), x.stop + at) for x, at, y in axes)


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
