"""Uses sources and sinks as workers do: through pickled copies of their portable arrays."""

import pickle

import numpy as np

from tilert import storage
from tilert.storage.chunked import chunks_under
from tilert.storage.format import MASK


def portable(holder):
    """A copy of the array in a source or a sink."""
    [array] = [x for x in vars(holder).values() if getattr(x, "is_portable", False)]
    sent = pickle.dumps(array)
    assert len(sent) < 2000
    return pickle.loads(sent)


def chunk_boxes(array):
    whole = tuple(slice(0, size) for size in array.shape)
    return [box for _, box in chunks_under(whole, array.chunks, array.shape)]


def fill(sink, cells):
    """Two workers take turns, from the last chunk to the first."""
    copies = portable(sink), portable(sink)
    for number, box in enumerate(reversed(chunk_boxes(copies[0]))):
        copies[number % 2][box] = cells[box]


def save(path, cells, metadata=None, mask=None):
    with storage.Writer() as writer:
        fill(writer.slot(path, "y", cells.shape, cells.dtype, metadata), cells)
        if mask is not None:
            fill(writer.slot(path, MASK, mask.shape, np.dtype(np.uint8), metadata), mask)
        writer.publish()
    return path


def noise(*shape, dtype="u1"):
    return np.random.default_rng(0).integers(1, 250, shape).astype(dtype)
