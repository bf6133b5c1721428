"""The elementwise work that a kernel does on its results before it stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tilert.dtypes import FLOAT32, DType
from tilert.kernels.native.kernel import Kernel
from tilert.kernels.program import Program
from tilert.region import Shape

if TYPE_CHECKING:
    from tilert.kernels.native.builder import Builder, Tensor
    from tilert.kernels.native.values import Number, Pointer


class Stream(NamedTuple):
    """How an operand broadcasts against the output."""

    dtype: DType
    rank: int
    moves: bool
    """Whether it differs from one row of the output to the next."""
    spread: bool
    """Whether one value stands for a whole row."""

    @classmethod
    def of(cls, shape: Shape, dtype: DType, out: Shape) -> "Stream":
        is_scalar = all(size == 1 for size in shape)
        spread = is_scalar or shape[-1] != out[-1]
        return cls(dtype, len(shape), any(size != 1 for size in shape[:-1]), spread)

    def row(self, tensor: "Tensor", index: Sequence["Number"]) -> "Pointer":
        """Its part of the output's row at `index`."""
        return tensor.at(index[len(index) + 1 - self.rank :]) if self.moves else tensor.data

    def load(self, row: "Pointer", cell: "Number", lanes: int, mask: "Number | None") -> "Number":
        return row.load().stretched(lanes) if self.spread else (row + cell).load(lanes, mask)


class Epilogue(NamedTuple):
    """Slot 0 of the program is the kernel's own result. The operands follow its own inputs."""

    program: Program = ()
    operands: tuple[Stream, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.program[-1].dtype if self.program else FLOAT32

    def tensors(self, k: "Builder") -> list["Tensor"]:
        return [k.tensor(stream.dtype, stream.rank) for stream in self.operands]


@dataclass(frozen=True)
class WithEpilogue(Kernel):
    epilogue: Epilogue = field(default=Epilogue(), kw_only=True)
