"""The definitions of Fourier transforms, determinants and bit casts."""

from typing import Any

import numpy as np

from tilert.ops.reinterpret import Reinterpret
from tilert.ops.transforms import Determinant, Fourier
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _fourier(op: Fourier, x: Array) -> Any:
    length, mirrored = op.length, op.inverse and op.one_sided
    signal = np.moveaxis(x @ np.array([1, 1j])[: x.shape[-1]], op.axis, -1)
    signal = signal[..., : length // 2 + 1 if mirrored else length]
    times = np.arange(signal.shape[-1])
    if mirrored:
        # Each frequency stands for its negative too, unless it is its own negative.
        signal = signal * np.where(2 * times % length == 0, 1, 2)
    turn = (2j if op.inverse else -2j) * np.pi / length
    count = length // 2 + 1 if op.one_sided and not op.inverse else length
    sums = [signal @ np.exp(turn * (k * times % length)) for k in range(count)]
    result = np.stack(sums, op.axis) / (length if op.inverse else 1)
    return np.stack([result.real] if mirrored else [result.real, result.imag], -1)


@define.register
def _determinant(op: Determinant, x: Array) -> Any:
    result = np.ones(x.shape[:-2])
    for index in np.ndindex(result.shape):
        matrix = x[index]
        while matrix.size and result[index] != 0:
            # Each turn is one step of Gaussian elimination, by the largest pivot.
            row = np.abs(matrix[:, 0]).argmax()
            pivot, others = matrix[row], np.delete(matrix, row, 0)
            result[index] *= (-1) ** row * pivot[0]
            matrix = (others - np.outer(others[:, 0] / pivot[0], pivot))[:, 1:]
    return result


@define.register
def _reinterpret(op: Reinterpret, x: Array) -> Any:
    return np.frombuffer(x.astype(op.source).tobytes(), op.target).reshape(x.shape)
