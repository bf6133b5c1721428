"""The NumPy kernel for attention. `kernels/native/attention.py` explains the running softmax."""

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64
from tilert.kernels.instructions import Program
from tilert.kernels.numpy.elementwise import evaluate
from tilert.region import Array, Shape

KEY_BLOCK = 1024
"""The keys whose scores exist at once. With fewer, the calls of NumPy would take most time."""


def sums(
    shape: Shape, program: Program, queries: Array, keys: Array, values: Array, *operands: Array
) -> tuple[Array, Array]:
    """For an output of `shape`, the sums of the weighted values and those of the weights."""
    rows = (*shape[:-1], 1)
    peaks = np.full(rows, -np.inf, FLOAT32)
    weighted, weights = np.zeros(shape, FLOAT64), np.zeros(rows, FLOAT64)
    for first in range(0, keys.shape[-2], KEY_BLOCK):
        block = slice(first, first + KEY_BLOCK)
        products = queries @ keys[..., block, :].swapaxes(-1, -2)
        scores = np.empty((*shape[:-1], products.shape[-1]), FLOAT32)
        parts = (x if x.shape[-1] == 1 else x[..., block] for x in operands)
        if program:
            evaluate(program, scores, products, *parts)
        else:
            scores[...] = products
        old_peaks, peaks = peaks, np.maximum(peaks, scores.max(-1, keepdims=True))
        shifts = np.where(peaks == -np.inf, FLOAT32.type(0), peaks)
        np.exp(np.subtract(scores, shifts, out=scores), out=scores)
        decay = np.exp(old_peaks - shifts)
        weights = weights * decay + scores.sum(-1, keepdims=True)
        weighted *= decay
        weighted += scores @ values[..., block, :]
    return weighted, weights
