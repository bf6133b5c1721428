"""Random numbers: Philox-4x32-10 on four lanes of 32 bits, and the textbook transforms."""

from typing import Any

import numpy as np

from tilert.ops.random import Random
from tilert.reference.define import define
from tilert.region import Array


def _halves(*words: Any) -> Array:
    """The low and the high 32 bits of each word, along the last axis."""
    return np.stack(np.broadcast_arrays(*words), -1).astype("<u8").view("<u4")


def _philox(counters: Array, key: Array) -> Array:
    for _ in range(10):
        products = counters[:, [2, 0]] * np.array([0xCD9E8D57, 0xD2511F53], np.uint64)
        pairs = _halves(*products.T)
        counters = np.ascontiguousarray(pairs[:, [1, 0, 3, 2]] ^ _spread(counters[:, 1::2] ^ key))
        key = key + np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
    return counters


def _spread(pairs: Array) -> Array:
    """Turns each row (a, b) into (a, 0, b, 0)."""
    return _halves(*pairs.T)


@define.register
def _random(op: Random, key: Array) -> Any:
    seed, draw = key.tolist()
    seed = np.uint64((seed if op.seed is None else op.seed) % 2**64)
    cells = np.arange(op.spec.size, dtype=np.uint64)
    bits = _philox(_halves(cells, np.uint64((draw + op.stream) % 2**64)), _halves(seed))
    first, second = (bits.view("<u8").T >> np.uint64(12)) / 2.0**52
    if op.distribution == "uniform":
        steps = 2.0 ** (np.finfo(op.spec.dtype).nmant + 1)
        values = np.floor(first * steps) / steps
    elif op.distribution == "gumbel":
        values = -np.log(-np.log(first + 2.0**-53))
    else:
        values = np.sqrt(-2 * np.log(first + 2.0**-53)) * np.sin(np.pi * (second - 0.5))
    return values.reshape(op.spec.shape)
