"""Random numbers in NumPy, with the bits of the native kernel."""

import numpy as np

from tilert.kernels.array_numbers import ArrayNumber, cells_of
from tilert.kernels.philox import WORD, Distribution, philox, sample
from tilert.region import Shape, Tile

TEMPORARY_WORDS = 12
"""The most arrays of 64-bit cells, each as large as the tile, that exist at one time."""


def fill(out: Tile, shape: Shape, distribution: Distribution, seed: int, draw: int) -> None:
    """Fills a tile of a tensor of `shape`. Only the low 64 bits of `seed` and `draw` count."""
    numbers = np.zeros((), np.int64)
    for axis, size in enumerate(shape):
        numbers = np.add.outer(numbers * size, np.arange(*out.bounds(axis), dtype=np.int64))
    key, high = (ArrayNumber(np.array([word % 2**64], WORD)) for word in (seed, draw))
    bits = philox(key, ArrayNumber(numbers.view(WORD)), high)
    out.data[...] = cells_of(sample(distribution, np.finfo(out.data.dtype).nmant + 1, bits))
