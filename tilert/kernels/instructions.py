"""A run of elementwise functions, which both kernel sets compute in one go."""

from typing import NamedTuple, TypeAlias

from tilert.dtypes import DType


class Instruction(NamedTuple):
    """One function call. Slots number the program's inputs first, then each step's result."""

    function: str
    slots: tuple[int, ...]
    dtype: DType
    """The type of the result."""


Program: TypeAlias = tuple[Instruction, ...]
"""Its result is that of its last step."""
