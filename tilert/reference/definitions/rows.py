"""The definitions of argmax, argmin and running totals."""

from typing import Any

import numpy as np

from tilert.ops.rows import ArgExtreme, Cumulative
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _arg_extreme(op: ArgExtreme, x: Array) -> Any:
    extreme = (np.max if op.largest else np.min)(x, op.axis, keepdims=True)
    found = (x == extreme) | (x != x)
    positions: Array = np.ones_like(x, int).cumsum(op.axis) - 1
    if op.last:
        return np.where(found, positions, -1).max(op.axis, keepdims=True)
    return np.where(found, positions, x.shape[op.axis]).min(op.axis, keepdims=True)


@define.register
def _cumulative(op: Cumulative, x: Array) -> Any:
    combine, total = {
        "sum": (np.add, 0),
        "prod": (np.multiply, 1),
        "logsumexp": (np.logaddexp, -np.inf),
    }[op.reducer]
    cells = np.moveaxis(x, op.axis, 0)
    totals = np.empty_like(cells)
    for index in range(len(cells))[:: -1 if op.reverse else 1]:
        before, total = total, combine(total, cells[index])
        totals[index] = before if op.exclusive else total
    return np.moveaxis(totals, 0, op.axis)
