"""The cell of a recurrent layer as a program, which both NumPy and native kernels can run.

Each slot holds a row of numbers for each sequence of the batch. Slot 0 is the state, then come the
operator's other inputs, and then the result of each step. For tanh(state @ weights + x), with x and
the weights in slots 1 and 2, and 8 units:

    CellStep("product", (0, 2), FLOAT32, 8)    fills slot 3
    CellStep("add", (3, 1), FLOAT32, 8)        fills slot 4
    CellStep("tanh", (4,), FLOAT32, 8)         fills slot 5, which is the next state
"""

from typing import NamedTuple

from tilert.dtypes import DType

PANEL = 64
"""The columns in a panel of packed weights, which are (panels, rows, columns of a panel)."""


class CellStep(NamedTuple):
    """An elementwise function, a "product" of a row and weights, or a "slice" of a row."""

    function: str
    slots: tuple[int, ...]
    dtype: DType
    width: int
    """The cells in a row of the result. A row of 1 cell broadcasts."""
    start: int = 0
    """Where a slice begins."""


class Cell(NamedTuple):
    """One step in time."""

    steps: tuple[CellStep, ...]
    state: tuple[int, ...]
    """The slots that, side by side, are the next state."""
    matrices: int
    """How many of the inputs are weights. They come last."""
