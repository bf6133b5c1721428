"""The interface of an operator."""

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

WHOLE = 0
"""The grain of an axis that is never cut."""


class TensorSpec(NamedTuple):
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

    Subclasses name their inputs where these signatures have `*inputs`. Axes are never negative.
    """

    foldable: ClassVar[bool] = True
    """Whether it may be computed ahead of time, when all its inputs are constants."""
    untrusted: ClassVar[bool] = False
    """Whether its kernel is the user's code, which is kept out of the caller's process."""
    takes_epilogue: ClassVar[bool] = False
    """Whether elementwise work on its output is worth doing in the same tile."""

    @abstractmethod
    def infer(self, /, *inputs: Any, **_: Any) -> TensorSpec:
        """The output's spec, from the inputs'. Raises ModelError for all that kernels assume."""

    @abstractmethod
    def footprint(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> tuple[Footprint, ...]:
        """For each input, the part of it that a box of the output needs."""

    @abstractmethod
    def compute(self, out: Tile, /, *inputs: Any, **_: Any) -> None:
        """The NumPy kernel: fills `out.data`, which is never empty, and writes nothing else.

        Each input is a Tile of exactly its footprint, and may be empty. Any strides may occur.
        A cell's bits must not depend on the tile that it falls in, unless `native` takes over.
        """

    def grain(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> Shape:
        """For each output axis, the number that tile edges are multiples of, or WHOLE."""
        return (1,) * out.rank

    def flops(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> float:
        """Arithmetic operations for each output element, by the definition."""
        return 1

    def effort(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> float:
        """The operations that its kernel really spends on each output element."""
        return self.flops(out, *inputs)

    def temporaries(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> int:
        """At least the bytes that `compute` allocates, given the specs of its tiles."""
        widest_copies = 3 * np.dtype(np.float64).itemsize
        return widest_copies * max(spec.size for spec in (out, *inputs))

    def native(self, out: TensorSpec, /, *inputs: Any, **_: Any) -> Launch | None:
        """The generated kernel for these specs, if there is one."""
        return None

    def view(self, x: TensorSpec, layout: Layout) -> Layout | None:
        """Where the output already lies, if it is only another way to look at the sole input."""
        return None

    def homes(self, out: Layout, /, *inputs: Any, **_: Any) -> tuple[Layout, ...] | None:
        """Where each input ends up, if the output holds each of their cells exactly once."""
        return None

    def permuted(self, order: Shape) -> "Op | None":
        """The operator that does this one's work on tensors whose axis i is this one's order[i].

        For operators whose inputs and output share their axes. Transposes then move through it.
        """
        return None

    def describe(self, /, *inputs: Any, **_: Any) -> str:
        """The attributes that a profile shows."""
        return ""

    def evaluate(self, *inputs: Array) -> Array:
        """The whole output, as one tile. It may be a view of an input."""
        specs = [TensorSpec(array.shape, array.dtype) for array in inputs]
        spec = self.infer(*specs)
        out = np.empty(*spec)
        if out.size:
            box = tuple((0, size) for size in spec.shape)
            reads = zip(inputs, self.footprint(spec, *specs), strict=True)
            tiles = [Tile.of(array, read.region(box, array.shape)) for array, read in reads]
            with np.errstate(all="ignore"):
                self.compute(Tile.of(out), *tiles)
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
    return (*values[:axis], value, *values[axis + 1 :])
