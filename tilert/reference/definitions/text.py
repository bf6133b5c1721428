"""The definitions of the operators on strings and on heaps of bytes."""

from itertools import pairwise

import numpy as np

from tilert.dtypes import TEXT, UINT8
from tilert.kernels.strings import to_bytes
from tilert.ops.text import LineUp, ReduceJoin, SameBytes
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _reduce_join(op: ReduceJoin, x: Array) -> Array:
    out = np.empty([1 if axis in op.axes else size for axis, size in enumerate(x.shape)], TEXT)
    slowest_first = op.axes[::-1]
    for cell in np.ndindex(out.shape):
        strings = []
        for steps in np.ndindex(*(x.shape[axis] for axis in slowest_first)):
            moved = dict(zip(slowest_first, steps, strict=True))
            strings.append(x[tuple(moved.get(axis, at) for axis, at in enumerate(cell))])
        if all(isinstance(string, str) for string in (op.separator, *strings)):
            out[cell] = op.separator.join(strings)
        else:
            out[cell] = to_bytes(op.separator).join(map(to_bytes, strings))
    return out


@define.register
def _line_up(op: LineUp, heap: Array, starts: Array, ends: Array) -> Array:
    lengths = (end - begin - len(op.separator) for begin, end in pairwise([0, *ends]))
    strings = (bytes(heap[at : at + n]) for at, n in zip(starts, lengths, strict=True))
    lined = b"".join(string + op.separator for string in strings)
    return np.array(list(lined.ljust(op.size, b"\0")[: op.size]), UINT8)


@define.register
def _same_bytes(op: SameBytes, heap: Array, starts: Array, others: Array, lengths: Array) -> Array:
    cells = np.broadcast(starts, others, lengths)
    same = [bytes(heap[a : a + n]) == bytes(heap[b : b + n]) for a, b, n in cells]
    return np.reshape(same, cells.shape)
