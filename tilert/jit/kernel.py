"""The interface of a generated kernel, and its calling convention.

Every kernel is a function `kernel(int64 *arguments, byte *workspace)`. The arguments are its
parameters, then a descriptor for the output tile and for each input tile:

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
    """A generator of one function. Its fields are all that the code is specialised on.

    Kernels that compare equal are compiled once.
    """

    @abstractmethod
    def emit(self, k: IrBuilder) -> None:
        """Emits the body of the function."""


class Launch(NamedTuple):
    """A kernel, with the parameters and the workspace that one node needs for it."""

    kernel: Kernel
    parameters: tuple[int, ...] = ()
    workspace: int = 0
    """The bytes of scratch memory that the kernel needs in each worker."""
    operand_workspace: int = 0
    """The bytes that each operand of an epilogue adds to `workspace`."""
    may_refuse: bool = False
    """Whether the kernel returns 1 for bad data, such as an index out of range. The NumPy kernel is
    then called on the same tile, and raises the error."""
