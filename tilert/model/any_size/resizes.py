"""The stored output size of a Resize or a transposed convolution."""

from collections.abc import Mapping
from fractions import Fraction
from itertools import combinations

from tilert.graph.core import Value
from tilert.model.any_size.declared import beneath_elementwise
from tilert.model.any_size.retrace import Retrace
from tilert.region import ceil_div

ROUND_DENOMINATOR = 10
"""A scale such as 3/2 or 7/10 was written as a scale. One such as 257/33 is a ratio of sizes."""


def followed_sizes(
    trace: Retrace,
    x: Value,
    sizes: Mapping[int, int],
    is_stored: Mapping[int, bool],
    scales: Mapping[int, Fraction] | None,
) -> dict[int, int]:
    """The size now of each axis for which the file stores one, as such or within its `scales`."""
    twin = trace.twin()
    result = beneath_elementwise(twin.outputs[0]) if twin else x  # the node may quantise it
    if twin is None or result not in trace.declared.resizes:
        for axis in () if scales else sizes:
            if is_stored[axis] and sizes[axis] != x.shape[axis] and trace.is_stale(sizes[axis]):
                trace.refuse(f"its size {sizes[axis]}")
        return {}
    x_was = next(
        (y for y in twin.inputs if y.constant is None and y.rank == x.rank), twin.inputs[0]
    )
    found = {}
    for axis in sizes:
        was, stored = x_was.shape[axis], result.shape[axis]
        if scales and is_stored[axis]:
            has_size = _is_ratio_of_sizes(scales[axis], was, stored)
        elif scales:  # old exporters divide a stored size by the size of `x`
            has_size = sizes[axis] == stored
        else:
            has_size = is_stored[axis]
        if not has_size:
            continue
        size, whose = _follow(trace, x, was, result, axis)
        if not scales and sizes[axis] != stored:  # the aspect ratio is kept, and limits the size
            size, whose = sizes[axis], ""
            if trace.is_freed(x, axis):
                trace.refuse(f"its size {size}")
        found[axis] = size
        if size != stored and whose:
            trace.note(f"its size {stored} on axis {axis} becomes {size}, that of {whose}")
    return found


def _is_ratio_of_sizes(scale: Fraction, was: int, stored: int) -> bool:
    is_round = (
        any(
            abs(scale * n - round(scale * n)) < 1e-5 * scale
            for n in range(1, ROUND_DENOMINATOR + 1)
        )
        or abs(1 / scale - round(1 / scale)) < 1e-5 / scale
    )
    return not is_round and abs(was * scale - stored) < 1e-3


def _is_turned_square(trace: Retrace, x: Value) -> bool:
    """Whether two axes of one declared size have changed places, so that either may be meant."""
    roots = [root for axis in range(x.rank) for root in sorted(trace.lineage.roots(x, axis))]
    for first, second in combinations(roots, 2):
        (was, size), (other_was, other_size) = trace.input_sizes[first], trace.input_sizes[second]
        if first > second and first[0] == second[0] and was == other_was and size != other_size:
            return True
    return False


def _follow(trace: Retrace, x: Value, was: int, result: Value, axis: int) -> tuple[int, str]:
    """The size along `axis`, and whose it is. `result` is the node's in the declared trace."""
    declared, stored = trace.declared, result.shape[axis]
    partners = "the tensor that it is joined with"
    if (size := trace.joined_sizes.get(group := declared.joined.group((result, axis)))) is not None:
        return size, partners

    # A global pool leaves no trace of the axis, but the tensors before it have the same layout.
    is_pooled = was == x.shape[axis] == 1 < stored and (x.rank, axis) in trace.latest
    source = trace.latest[x.rank, axis] if is_pooled else x
    inputs = {trace.input_sizes[root] for root in trace.lineage.roots(source, axis)}
    sizes = {now for before, now in inputs if before == stored}
    if len(sizes) == 1 and not _is_turned_square(trace, source):
        return sizes.pop(), "the model's input"
    if was == stored:
        return x.shape[axis], "its own input"
    if (size := trace.alike_sizes.get(declared.alike.group((result, axis)))) is not None:
        return size, partners
    if group in declared.joined.anchored and len(inputs) == 1:
        # The partner comes later in the file. Should it round another way, the join refuses.
        ((before, now),) = inputs
        return ceil_div(stored * now, before), partners

    if is_pooled:
        may_be_size = trace.is_stale(stored) or any(stored % before == 0 for before, _ in inputs)
    else:
        may_be_size = was != x.shape[axis] or trace.is_freed(x, axis)
    if may_be_size:
        trace.refuse(f"its size {stored} for an axis of {was}")
    return stored, ""
