"""Epilogues: the elementwise work that a kernel does on its results before it stores them.

A bias and an activation after a convolution are an example. Here a row of a tensor is its cells
along the last axis, which in an image are the channels of one pixel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilert.dtypes import FLOAT32, DType
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.kernel import Kernel
from tilert.jit.values import Mask, Number, Pointer
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions
from tilert.region import Shape


class StreamedInput(NamedTuple):
    """How an operand of elementwise work broadcasts against the output.

    Against an output of shape (4, 8), a bias of shape (8,) is neither `per_row` nor `uniform`, a
    scale of shape (4, 1) is both, and a tensor of shape (4, 8) is only `per_row`.
    """

    dtype: DType
    rank: int
    per_row: bool
    """Whether the operand differs from one row of the output to the next."""
    uniform: bool
    """Whether one value of the operand stands for a whole row."""

    @classmethod
    def of(cls, shape: Shape, dtype: DType, out: Shape) -> "StreamedInput":
        is_scalar = all(size == 1 for size in shape)
        uniform = is_scalar or shape[-1] != out[-1]
        return cls(dtype, len(shape), any(size != 1 for size in shape[:-1]), uniform)

    def row(self, tensor: TensorArgument, index: Sequence[Number]) -> Pointer:
        """The address of the operand's cells for the output's row at `index`."""
        return tensor.at(index[len(index) + 1 - self.rank :]) if self.per_row else tensor.data

    def load(self, row: Pointer, cell: Number, lanes: int, mask: Mask) -> Number:
        """The operand's values for `lanes` cells of a row, from `cell` on."""
        return row.load().splat(lanes) if self.uniform else (row + cell).load(lanes, mask)


class Epilogue(NamedTuple):
    """A program that runs on a kernel's result, and the further operands that it reads.

    Slot 0 of the program is that result. The operands are passed after the kernel's own inputs.
    """

    program: Program = ()
    operands: tuple[StreamedInput, ...] = ()

    def stored_type(self, results: DType = FLOAT32) -> DType:
        """The type that a kernel stores, if its own results have the type `results`."""
        return self.program[-1].dtype if self.program else results


@dataclass(frozen=True)
class WithEpilogue(Kernel):
    """A kernel that can run an epilogue. `Fused` fills that field in."""

    epilogue: Epilogue = field(default=Epilogue(), kw_only=True)


class EpilogueWriter:
    """Emits the code that runs an epilogue on results, and stores them in the output.

    Making one reads the operands' descriptors, so the kernel must have read all its own first.
    """

    def __init__(self, k: IrBuilder, epilogue: Epilogue, out: TensorArgument) -> None:
        self._program = epilogue.program
        self._operands = [(x, k.tensor(x.dtype, x.rank)) for x in epilogue.operands]
        own = StreamedInput(out.data.dtype, len(out.sizes), per_row=True, uniform=False)
        self.row_tensors = [(own, out), *((s, x) for s, x in self._operands if s.per_row)]
        """The output, and the operands that have a row for each of its rows."""

    def rows_at(self, index: Sequence[Number]) -> list[Pointer]:
        """Where each of `row_tensors` has its part of the output's row at `index`."""
        return [stream.row(tensor, index) for stream, tensor in self.row_tensors]

    def for_channels(
        self, channel: Number, masks: Sequence[Mask], lanes: int
    ) -> Callable[[Pointer, Sequence[Pointer]], None]:
        """Returns a function that finishes and stores some channels of one row of the output.

        The channels start at `channel`, and fill one vector for each of `masks`. The function takes
        the address of their results, and that of the row in each of `row_tensors`. Operands that
        are the same for every row are loaded here, once.
        """
        vectors = [(channel + number * lanes, mask) for number, mask in enumerate(masks)]
        fixed = [
            [] if stream.per_row else [stream.load(x.data, at, lanes, mask) for at, mask in vectors]
            for stream, x in self._operands
        ]

        def write(results: Pointer, rows: Sequence[Pointer]) -> None:
            for number, (cell, mask) in enumerate(vectors):
                sources = iter(rows[1:])
                values = [(results + number * lanes).load(lanes)]
                for (stream, _), held in zip(self._operands, fixed, strict=True):
                    values.append(
                        held[number] if held else stream.load(next(sources), cell, lanes, mask)
                    )
                (rows[0] + cell).store(functions.run(self._program, values), mask)

        return write
