"""The elementwise work that a kernel does on its results before it stores them."""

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
    """How an operand broadcasts against the output."""

    dtype: DType
    rank: int
    per_row: bool
    """Whether it differs from one row of the output to the next."""
    uniform: bool
    """Whether one value stands for a whole row."""

    @classmethod
    def of(cls, shape: Shape, dtype: DType, out: Shape) -> "StreamedInput":
        is_scalar = all(size == 1 for size in shape)
        uniform = is_scalar or shape[-1] != out[-1]
        return cls(dtype, len(shape), any(size != 1 for size in shape[:-1]), uniform)

    def row(self, tensor: TensorArgument, index: Sequence[Number]) -> Pointer:
        """Its part of the output's row at `index`."""
        return tensor.at(index[len(index) + 1 - self.rank :]) if self.per_row else tensor.data

    def load(self, row: Pointer, cell: Number, lanes: int, mask: Mask) -> Number:
        return row.load().splat(lanes) if self.uniform else (row + cell).load(lanes, mask)


class Epilogue(NamedTuple):
    """Slot 0 of the program is the kernel's own result. The operands follow its own inputs."""

    program: Program = ()
    operands: tuple[StreamedInput, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.program[-1].dtype if self.program else FLOAT32


@dataclass(frozen=True)
class WithEpilogue(Kernel):
    epilogue: Epilogue = field(default=Epilogue(), kw_only=True)


class EpilogueWriter:
    """Runs an epilogue on rows of results. It reads the operands, which are the last arguments."""

    def __init__(self, k: IrBuilder, epilogue: Epilogue, out: TensorArgument) -> None:
        self._program = epilogue.program
        self._operands = [(x, k.tensor(x.dtype, x.rank)) for x in epilogue.operands]
        own = StreamedInput(epilogue.dtype, len(out.sizes), per_row=True, uniform=False)
        self.row_tensors = [(own, out), *((s, x) for s, x in self._operands if s.per_row)]
        """The output, and the operands that have a row for each of its rows."""

    def rows_at(self, index: Sequence[Number]) -> list[Pointer]:
        """Where each of `row_tensors` has its part of the output's row at `index`."""
        return [stream.row(tensor, index) for stream, tensor in self.row_tensors]

    def for_channels(
        self, channel: Number, masks: Sequence[Mask], lanes: int
    ) -> Callable[[Pointer, Sequence[Pointer]], None]:
        """x"""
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
