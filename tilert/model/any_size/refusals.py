"""Stored numbers that may stand for a size, in nodes that have no rule to follow one.

Operators go by their names in either format, in lower case and without underscores.
"""

from collections.abc import Iterator
from math import isclose, prod

import numpy as np

from tilert.dtypes import kind
from tilert.graph.core import Node, Value, ancestors
from tilert.model.any_size.retrace import SMALL_COUNT, Retrace
from tilert.ops.elementwise import Elementwise
from tilert.ops.indexing import Gather, Scatter
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Slice
from tilert.ops.reductions import Reduce
from tilert.ops.windowed import Pool

INDEXING = ("gather", "scatter", "gridsample")
"""The start of the names of operators whose second input says which cells to read or write."""
STRETCHING = ("expand", "broadcastto", "tile")
GIVEN_A_SHAPE = {"affinegrid": 1, "centercroppad": 1, "col2im": 1, "maxunpool": 2}
"""For operators that are told their output's size, the position of the input that holds it."""
NOISE_OF_A_SHAPE = ("randomnormal", "randomuniform", "randomstandardnormal")
WITH_INTEGER_BIAS = ("conv", "fullyconnected", "gemm")
"""Parts of the names of operators whose quantised bias might be mistaken for stored lengths."""
CONTROL_FLOW = ("if", "loop", "scan", "while", "call")
"""Operators that are not checked themselves, since the nodes inside them are."""
LARGEST_COFACTOR = 1024
"""A divisor may be a count of pixels times one of channels, up to this many."""
SMALLEST_AREA = 256
"""Pixel values are scaled by numbers up to this, which a count of pixels must not be taken for."""


class Refusals:
    """Checks the nodes of one trace, in order."""

    def __init__(self) -> None:
        self._counts: dict[Value, set[int]] = {}
        """For what comes from a sum over freed axes: how many terms it had when it was exported."""

    def check(self, trace: Retrace, node: Node, twin: Node) -> None:
        name = node.op.rpartition(":")[2].lower().replace("_", "")
        if name in NOISE_OF_A_SHAPE:
            _check_noise(trace, node, twin)
        if name in CONTROL_FLOW or not node.inputs or not node.outputs:
            return
        _check_broadcast(trace, node, twin)
        self._note_counts(trace, node, twin)
        if "pool" in name:
            _check_windows(trace, node, twin)
        if name.startswith(INDEXING):
            _check_indices(trace, node, twin)
        elif name in STRETCHING:
            _check_stretching(trace, node, twin)
        elif name in GIVEN_A_SHAPE:
            _check_given_shape(trace, node, GIVEN_A_SHAPE[name])
        elif name == "splitv":
            _check_pieces(trace, node, twin)
        elif name in ("mul", "div"):
            self._check_factor(trace, node, twin)
        elif not any(part in name for part in WITH_INTEGER_BIAS):
            _check_lengths(trace, node, twin)

    def pass_on(self, node: Node) -> None:
        """Hands the counts of a node's inputs on to its outputs."""
        if counts := set().union(*(self._counts.get(x, ()) for x in node.inputs)):
            self._counts.update({y: counts | self._counts.get(y, set()) for y in node.outputs})

    def _note_counts(self, trace: Retrace, node: Node, twin: Node) -> None:
        if all(x.shape == was.shape for x, was in zip(node.inputs, twin.inputs, strict=True)):
            return
        now, before = (list(_summed_counts(each)) for each in (node, twin))
        counts = {was for count, was in zip(now, before, strict=False) if count != was}
        for y in node.outputs if counts else ():
            self._counts[y] = {count for count in counts if count > 2 * SMALL_COUNT}

    def _check_factor(self, trace: Retrace, node: Node, twin: Node) -> None:
        """Refuses a stored count of pixels, by which a sum or a Gram matrix is divided."""
        for number, x, was in zip(node.inputs, node.inputs[::-1], twin.inputs[::-1], strict=True):
            if not (trace.is_stored(number) and number.spec.size == 1 and x.constant is None):
                continue
            factor = abs(float(x.graph.read(number)[0].item()))
            changed = [a for a in range(1, x.rank) if x.shape[a] != was.shape[a]]
            suspects = set() if changed else self._counts.get(x, set())
            area = prod(was.shape[a] for a in range(1, x.rank) if x.shape[a] == 1 or a in changed)
            for value in (factor, 1 / factor) if 0 < factor < np.inf else ():
                is_area = area > SMALLEST_AREA and isclose(value, area, rel_tol=1e-6)
                if is_area or any(_comes_from(value, count) for count in suspects):
                    trace.refuse(f"its factor {factor:g}, which looks like a count of cells,")


def _comes_from(value: float, count: int) -> bool:
    """A mean divides by `count`, a variance by one less, and a Gram matrix by a multiple."""
    multiple = count * min(max(round(value / count), 1), LARGEST_COFACTOR)
    forms = multiple, count - 1, count / (count - 1)
    return any(isclose(value, form, rel_tol=3e-7) and value != 1 for form in forms)


def _summed_counts(node: Node) -> Iterator[int]:
    for value in _values(node):
        if isinstance(value.op, Reduce) and value.op.reducer in ("sum", "mean"):
            yield prod(value.inputs[0].shape[axis] for axis in value.op.axes)
        elif isinstance(value.op, MatMul):
            yield value.inputs[0].shape[-1]


def _check_broadcast(trace: Retrace, node: Node, twin: Node) -> None:
    """A stored tensor, such as a position embedding, fits an axis of size 1 only by accident."""
    y, y_was = node.outputs[0], twin.outputs[0]
    for x, was in (
        zip(node.inputs, twin.inputs, strict=True) if isinstance(y.op, Elementwise) else ()
    ):
        for size, before, out, out_before in zip(
            *(value.shape[::-1] for value in (x, was, y, y_was)), strict=False
        ):
            is_stretched = size == 1 < before == out == out_before
            if is_stretched and any(trace.is_stored(other) and other.rank for other in node.inputs):
                trace.refuse(f"a tensor with an axis of {before}")


def _check_windows(trace: Retrace, node: Node, twin: Node) -> None:
    """Global and adaptive pools are exported as a few large windows that tile the axis."""
    for now, before in zip(_values(node), _values(twin), strict=False):
        if isinstance(before.op, Pool) and isinstance(now.op, Pool):
            for axis, slide in enumerate(before.op.window, 1):
                extent, windows = before.inputs[0].shape[axis], before.shape[axis]
                is_global = windows == 1 < slide.size == extent
                is_adaptive = 2 < slide.size == slide.stride >= windows
                tiles = slide.size * windows == extent and not slide.before
                if tiles and (is_global or is_adaptive) and now.inputs[0].shape[axis] != extent:
                    trace.refuse(f"its window of {slide.size} on an axis of {extent}")


def _check_indices(trace: Retrace, node: Node, twin: Node) -> None:
    """One index at either end of an axis is a constant. Others may come from its size."""
    x, indices = node.inputs[0], node.inputs[min(1, len(node.inputs) - 1)]
    y, was = node.outputs[0], twin.inputs[0]
    for axis in range(x.rank if x.rank == y.rank else 0):  # a stored grid, moved by computed data
        is_stale = x.shape[axis] != was.shape[axis] == y.shape[axis] > SMALL_COUNT
        if (
            is_stale
            and y.shape[axis] == twin.outputs[0].shape[axis]
            and not trace.is_freed(y, axis)
        ):
            trace.refuse(f"the size {y.shape[axis]} of what it reads")
    if not trace.is_stored(indices) or x is indices:
        return
    is_single = indices.spec.size == 1 and kind(indices.dtype) in "iu"
    index = int(x.graph.read(indices)[0].item()) if is_single else None
    if index in (0, -1, -2) or (index == 1 and 2 not in was.shape):
        return
    for value in _values(node):
        if isinstance(value.op, Gather | Scatter):
            axes = list(value.op.axes)
        elif isinstance(value.op, Slice):
            whole = map(range, value.inputs[0].shape)
            axes = [
                a
                for a, pair in enumerate(zip(value.op.ranges, whole, strict=True))
                if pair[0] != pair[1]
            ]
        else:
            continue
        if any(trace.is_freed(value.inputs[0], axis) for axis in axes):
            trace.refuse("where it reads or writes")


def _check_stretching(trace: Retrace, node: Node, twin: Node) -> None:
    x, y, was = node.inputs[0], node.outputs[0], twin.outputs[0]
    sizes = (1,) * (y.rank - x.rank) + x.shape
    is_computed = trace.computed_cells(node.inputs[-1], y.rank)
    for axis, size in enumerate(y.shape):
        is_kept = sizes[axis] == 1 < size == was.shape[axis] and not is_computed[axis]
        if is_kept and size in trace.stale[y.rank, axis]:
            trace.refuse(f"its size {size}")


def _check_noise(trace: Retrace, node: Node, twin: Node) -> None:
    """An exporter that knows every size stores the shape of noise that is like some tensor."""
    y, was = node.outputs[0], twin.outputs[0]
    for axis, size in enumerate(y.shape):
        changed = {
            old for (_, a), (old, new) in trace.input_sizes.items() if a == axis and old != new
        }
        if size == was.shape[axis] > SMALL_COUNT and size in changed | trace.stale[y.rank, axis]:
            trace.refuse(f"its size {size}")


def _check_given_shape(trace: Retrace, node: Node, position: int) -> None:
    x = node.inputs[0]
    for sizes in filter(trace.is_stored, node.inputs[position : position + 1]):
        numbers = x.graph.read(sizes)[0].reshape(-1).tolist()
        if any(trace.is_freed(x, a) for a in range(1, x.rank)) or any(map(trace.is_stale, numbers)):
            trace.refuse(f"its size {numbers}")


def _check_pieces(trace: Retrace, node: Node, twin: Node) -> None:
    """One piece may take whatever the others leave, but those may have been a half."""
    x, was = node.inputs[0], twin.inputs[0]
    for y, piece in zip(node.outputs, twin.outputs, strict=True):
        for size, before, extent, now in zip(y.shape, piece.shape, was.shape, x.shape, strict=True):
            is_kept = now != extent > size == before > 1
            if is_kept and trace.is_stored(node.inputs[1]) and 4 * size >= extent:
                trace.refuse(f"its piece of {size} from an axis of {extent}")


def _check_lengths(trace: Retrace, node: Node, twin: Node) -> None:
    """Refuses a stored integer that was an input's size, as the K of a TopK that sorts is."""
    pairs = zip(node.inputs, twin.inputs, strict=True)
    stale = {was for x, y in pairs for n, was in zip(x.shape, y.shape, strict=True) if n != was}
    for x in filter(trace.is_stored, node.inputs) if stale else ():
        if kind(x.dtype) == "i" and x.dtype.itemsize >= 4 and x.rank <= 1:
            for number in stale.intersection(x.graph.read(x)[0].reshape(-1).tolist()):
                if number > SMALL_COUNT:
                    trace.refuse(f"its length {number}")


def _values(node: Node) -> list[Value]:
    """The computed values that the node was lowered to, in order."""
    given = set(node.inputs)
    return [x for x in ancestors(node.outputs, given) if x not in given and x.constant is None]
