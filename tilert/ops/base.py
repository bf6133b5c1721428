"""The interface of an operator, and the checks that shape rules share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilert.dtypes import DType, kind, type_name
from tilert.errors import ModelError
from tilert.jit.kernel import Launch
from tilert.ops.footprint import Footprint
from tilert.region import Array, Shape, Tile
from tilert.sizes import largest

WHOLE = 0
"""The grain of an axis that is never cut."""


class TensorSpec(NamedTuple):
    """The shape and element type of a tensor, without its data."""

    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{type_name(self.dtype)} {self.shape}"


class Layout(NamedTuple):
    """Where a tensor's cells lie in a buffer, counted in elements."""

    offset: int
    strides: Shape


@dataclass(frozen=True)
class Op(ABC):
    """An operator with one output. It is an immutable, hashable record of its attributes.

    A subclass must define `infer`, `footprint` and `compute`; the other methods have defaults. It
    names its inputs where these signatures have `*inputs`. Those are TensorSpecs, except in
    `compute`, which gets Tiles. Axes are never negative.
    """

    foldable: ClassVar[bool] = True
    """Whether it may be computed ahead of time, when all its inputs are constants."""
    untrusted: ClassVar[bool] = False
    """Whether its kernel is the user's code, which is kept out of the caller's process."""
    takes_epilogue: ClassVar[bool] = False
    """Whether the elementwise work that follows it should be fused into it (see `Fused`)."""
    sequential: ClassVar[bool] = False
    """Whether each row of the output's first axis is computed from the row before it, for which the
    first input stands at the start. The kernel can then resume at any row, if it is given the row
    before as that input."""

    @abstractmethod
    def infer(self, /, *inputs: Any, **_: Any) -> TensorSpec:
        """The output's spec. Raises ModelError if the inputs break anything that kernels assume."""

    @abstractmethod
    def footprint(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> tuple[Footprint, ...]:
        """For each input, the part of it that a box of the output needs. See `footprint.py`."""

    @abstractmethod
    def compute(self, out: Tile, /, *inputs: Any, **_: Any) -> None:
        """The NumPy kernel: fills `out.data`, which is never empty, and writes nothing else.

        Each input is a Tile of exactly its footprint, and may be empty. Any strides may occur. A
        cell's bits must not depend on the tile that it falls in, except in operators that leave
        their sums to BLAS, which native kernels normally replace.
        """

    def fold(self, out: Tile, /, *inputs: Any, **_: Any) -> None:
        """`compute` for constants, whose bits must not depend on the machine or on the tile."""
        self.compute(out, *inputs)

    def machine_dependence(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> str | None:
        """Why the bits of `compute` may differ between machines, as a clause: "BLAS sums it".

        An operator that gives a reason must define `fold`, or not be foldable.
        """
        return None

    def grain(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> Shape:
        """For each output axis, the number that tile edges are multiples of, or WHOLE."""
        return (1,) * out.rank

    def alignment(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> Shape:
        """The multiples of the grain on which a tile of a job should end, where a step need not."""
        return self.grain(out, *inputs)

    def flops(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> float:
        """The operations for each output element by the definition, which profiles report."""
        return 1

    def effort(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> float:
        """The operations that the kernel really spends on each output element.

        The scheduler estimates the time of a tile from this.
        """
        return self.flops(out, *inputs)

    def temporaries(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> int:
        """An upper bound on the bytes that `compute` allocates, given the specs of its tiles.

        The default allows for three float64 copies of the largest tile.
        """
        widest_copies = 3 * np.dtype(np.float64).itemsize
        return widest_copies * largest(spec.size for spec in (out, *inputs))

    def native(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> Launch | None:
        """The generated kernel for these specs, or None if `compute` must do the work."""
        return None

    def sum_type(self, first: DType) -> DType:
        """The type that an operator which takes an epilogue gives it, by its first input's."""
        return first

    def view(self, x: TensorSpec, layout: Layout) -> Layout | None:
        """The layout of the output within the buffer of the only input, which lies at `layout`.

        A slice, for example, then needs no copy. Returns None if the output is no view of the
        input.
        """
        return None

    def homes(self, out: Layout, /, *inputs: Any, **_: Any) -> tuple[Layout, ...] | None:
        """The layout of each input within the buffer of the output, which lies at `out`.

        The inputs of a concatenation, for example, can then be computed straight into their places.
        Returns None unless the output holds each cell of each input exactly once.
        """
        return None

    def permuted(self, order: Shape) -> "Op | None":
        """The same operator for inputs and an output that are all transposed by `order`.

        A pass uses it to move transposes through this operator until they cancel. Under the order
        (0, 2, 3, 1), Concat(axis=1) becomes Concat(axis=3). Returns None if there is no such
        operator.
        """
        return None

    def describe(self, /, *inputs: Any, **_: Any) -> str:
        """The operator's attributes as a profile shows them, such as "3x3 stride 2x2"."""
        return ""

    def evaluate(self, *inputs: Array) -> Array:
        """Folds the whole output as one tile. The result may be a view of an input."""
        specs = [TensorSpec(array.shape, array.dtype) for array in inputs]
        spec = self.infer(*specs)
        out = np.empty(*spec)
        if out.size:
            box = tuple((0, size) for size in spec.shape)
            reads = zip(inputs, self.footprint(spec, *specs), strict=True)
            tiles = [Tile.of(array, read.region(box, array.shape)) for array, read in reads]
            with np.errstate(all="ignore"):
                self.fold(Tile.of(out), *tiles)
        return out


def require(condition: object, message: str) -> None:
    """Raises ModelError unless `condition` holds. The graph adds the node's name and shapes."""
    if not condition:
        raise ModelError(message)


def common_type(kinds: str, *specs: TensorSpec) -> DType:
    """The one type of all `specs`, which must be of one of `kinds` (see `dtypes.kind`)."""
    dtype = specs[0].dtype
    if any(spec.dtype != dtype for spec in specs):
        names = " and ".join(dict.fromkeys(type_name(spec.dtype) for spec in specs))
        raise ModelError(f"its inputs must have one type, not {names}")
    if kind(dtype) not in kinds:
        raise ModelError(f"it does not take {type_name(dtype)}")
    return dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to by NumPy's rules. Raises ModelError if there is none."""
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ModelError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def collapsed(shape: Shape, axes: Shape) -> Shape:
    """`shape`, with a size of 1 on each of `axes`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def replace_at(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    """A copy of `values` that has `value` at position `axis`."""
    return (*values[:axis], value, *values[axis + 1 :])
