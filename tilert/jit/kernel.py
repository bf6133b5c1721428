"""What a generated kernel is to the rest of tilert. Nothing here needs llvmlite.

Every kernel is a function `kernel(int64 *arguments, byte *workspace)`. The arguments are its
parameters, then a descriptor for the output and for each input:

    address of the tile, origin per axis, size per axis, stride per axis (in elements)

The last stride is always 1, and an axis of size 1 in the whole tensor has stride 0, so that it
broadcasts. Sizes are read at run time: one kernel serves every layer of its kind.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from tilert.jit.ir_builder import IrBuilder


@dataclass(frozen=True)
class Kernel(ABC):
    """All that a piece of machine code is specialised on. Equal kernels are compiled once."""

    @abstractmethod
    def emit(self, k: IrBuilder) -> None: ...


class Launch(NamedTuple):
    """A kernel, with what one node passes to it."""

    kernel: Kernel
    parameters: tuple[int, ...] = ()
    workspace: int = 0
    """The bytes of private memory that it needs."""
    operand_workspace: int = 0
    """The further bytes for each operand of an epilogue."""
