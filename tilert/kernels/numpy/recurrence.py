"""The NumPy kernel for recurrent layers."""

from collections.abc import Sequence

import numpy as np

from tilert.dtypes import FLOAT64
from tilert.kernels.cells import Cell
from tilert.kernels.instructions import Instruction
from tilert.kernels.numpy.elementwise import evaluate
from tilert.region import Array


def recur(cell: Cell, out: Array, state: Array, inputs: Sequence[Array]) -> None:
    """Fills `out` with the state after each step. All but weights are (time, batch, row)."""
    count = len(inputs) - cell.matrices
    sequences, previous = inputs[:count], state[0]
    matrices = [np.ascontiguousarray(x) for x in inputs[count:]]
    results = [np.empty((out.shape[1], step.width), step.dtype) for step in cell.steps]
    programs = [(Instruction(x.function, tuple(range(len(x.slots))), x.dtype),) for x in cell.steps]
    for time, following in enumerate(out):
        slots = [previous, *(x[time % len(x)] for x in sequences), *matrices, *results]
        for step, program, result in zip(cell.steps, programs, results, strict=True):
            first, *others = (slots[slot] for slot in step.slots)
            if step.function == "slice":
                result[...] = first[:, step.start : step.start + step.width]
            elif step.function != "product":
                evaluate(program, result, first, *others)
            elif step.dtype == FLOAT64:  # A row at a time, so that BLAS sums alike in every tile.
                result[...] = [row.copy() @ others[0] for row in first]
            else:
                result[...] = first @ others[0]
        previous = np.concatenate([slots[slot] for slot in cell.state], -1, out=following)
