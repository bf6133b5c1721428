"""Programs of elementwise functions, which both NumPy and native kernels can run.

Values live in numbered slots: first the program's inputs, then the result of each instruction. In
relu(a * b), a and b are slots 0 and 1:

    Instruction("multiply", (0, 1), FLOAT32)    fills slot 2
    Instruction("relu", (2,), FLOAT32)          fills slot 3
"""

from typing import NamedTuple, TypeAlias

from tilert.dtypes import DType


class Instruction(NamedTuple):
    """One application of an elementwise function to the values in `slots`."""

    function: str
    slots: tuple[int, ...]
    dtype: DType
    """The type of the result."""


Program: TypeAlias = tuple[Instruction, ...]
"""Instructions in the order in which they run. The last one gives the program's result."""
