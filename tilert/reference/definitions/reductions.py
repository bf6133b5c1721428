"""The definitions of matrix products, reductions and softmax."""

from math import prod
from typing import Any

import numpy as np

from tilert.dtypes import extremes
from tilert.ops.matmul import MatMul
from tilert.ops.reductions import Reduce, Softmax
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _matmul(op: MatMul, a: Array, b: Array) -> Any:
    return np.einsum("...ik,...kj->...ij", a, b, optimize=True)


@define.register
def _reduce(op: Reduce, x: Array) -> Any:
    lowest, highest = extremes(x.dtype)
    match op.reducer:
        case "sum":
            return np.sum(x, op.axes, keepdims=True)
        case "mean":
            return np.sum(x, op.axes, keepdims=True) / prod(x.shape[axis] for axis in op.axes)
        case "prod":
            return np.prod(x, op.axes, keepdims=True)
        case "max":
            return np.max(x, op.axes, keepdims=True, initial=lowest)
        case "min":
            return np.min(x, op.axes, keepdims=True, initial=highest)


@define.register
def _softmax(op: Softmax, x: Array) -> Any:
    powers = np.exp(x - np.max(x, op.axis, keepdims=True))
    return powers / np.sum(powers, op.axis, keepdims=True)
