"""NumPy-like functions on Values, for importers, the builder and passes.

Axes may be negative here. A function that would change nothing returns its input.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

from tilert.dtypes import DType, is_half, working_type, zero_of
from tilert.graph.core import Graph, Value, constant_like, elementwise
from tilert.kernels.window import Window
from tilert.ops.base import Op, broadcast_shapes, common_type, replace_at, require
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Concat, Expand, Reshape, Slice, Transpose
from tilert.ops.reductions import Reduce, Reducer, Softmax
from tilert.ops.windowed import Conv, Pool, PoolKind
from tilert.region import Shape
from tilert.sizes import as_size, cell_range, sliced_range


def axis_of(axis: int, rank: int) -> int:
    """Checks an axis that may count from the end, and returns it counted from the start."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} axes")
    return int(axis) % rank


def axes_of(axes: Sequence[int], rank: int) -> Shape:
    """As `axis_of`, for several distinct axes, which keep their order."""
    found = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), f"{list(axes)} names an axis twice")
    return found


def cast(x: Value, dtype: DType) -> Value:
    """Changes the type. A run does not round computed cells to a 16-bit float for this."""
    return x if x.dtype == dtype else elementwise("cast", x, to=dtype)


def convert(x: Value, dtype: DType) -> Value:
    """A cast that the model asks for. It rounds to a 16-bit float, even from that same type."""
    return elementwise("convert", x, to=dtype) if is_half(dtype) else cast(x, dtype)


def clip(x: Value, low: Any = None, high: Any = None) -> Value:
    """Clips to bounds that are numbers, Values or None. NaN spreads; `high` wins over `low`."""
    if low is None:
        return x if high is None else elementwise("minimum", x, high)
    return elementwise("maximum", x, low) if high is None else elementwise("clip", x, low, high)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Reshapes `x`, where one size may be -1.

    Undoing a reshape gives back that reshape's input, which keeps its layout.
    """
    sizes = tuple(map(as_size, shape))
    if sizes.count(-1) == 1 and (others := -prod(sizes)) > 0 and x.spec.size % others == 0:
        sizes = replace_at(sizes, sizes.index(-1), x.spec.size // others)
    if isinstance(x.op, Reshape) and sizes == x.inputs[0].shape:
        return x.inputs[0]
    return x if sizes == x.shape else x.graph.add(Reshape(sizes), x)


def with_rank(x: Value, rank: int) -> Value:
    """Adds leading axes of size 1 up to `rank`, as broadcasting does."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    dropped = axes_of(axes, x.rank)
    require(all(x.shape[axis] == 1 for axis in dropped), f"axes {list(axes)} are not all of size 1")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def squeeze_ones(x: Value, axes: Sequence[int]) -> Value:
    """As `squeeze`, but an axis may be named twice, and no axes stand for all of size 1."""
    named = sorted({axis_of(axis, x.rank) for axis in axes})
    return squeeze(x, named or [axis for axis, size in enumerate(x.shape) if size == 1])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    """Inserts axes of size 1. `axes` are their positions in the result."""
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = axes_of(axes, rank)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def transpose(x: Value, order: Sequence[int] | None = None) -> Value:
    """Permutes the axes of `x`. Without an `order`, it reverses them."""
    axes = tuple(reversed(range(x.rank))) if order is None else axes_of(order, x.rank)
    return x if axes == tuple(range(x.rank)) else x.graph.add(Transpose(axes), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def expand(x: Value, shape: Sequence[int]) -> Value:
    sizes = tuple(map(as_size, shape))
    return x if sizes == x.shape else x.graph.add(Expand(sizes), x)


def stretches(x: Value, shape: Shape) -> bool:
    """Whether broadcasting `x` against `shape` gives `shape`. Raises ModelError if they clash."""
    return broadcast_shapes(x.shape, shape) == shape


def full(graph: Graph, shape: Sequence[int], fill: Any, dtype: DType) -> Value:
    """Returns a tensor with `fill` in every cell. Only the one value is stored."""
    return expand(graph.constant(fill, dtype), shape)


def zeros(like: Value, shape: Sequence[int]) -> Value:
    """Returns a tensor of zeros, or of empty strings, with the type of `like`."""
    return expand(constant_like(like, zero_of(like.dtype)), shape)


def sliced(x: Value, cuts: dict[int, slice]) -> Value:
    """Slices the given axes by Python's rules."""
    whole = tuple([cell_range(0, size) for size in x.shape])
    ranges = whole
    for axis, cut in zip(axes_of(list(cuts), x.rank), cuts.values(), strict=True):
        require(cut.step != 0, "a slice's step may not be 0")
        ranges = replace_at(ranges, axis, sliced_range(x.shape[axis], cut))
    return x if ranges == whole else x.graph.add(Slice(ranges), x)


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    """Cuts `axis` into pieces of `sizes` cells. One may be -1, for whatever the others leave."""
    extent, given = x.shape[axis_of(axis, x.rank)], list(map(as_size, sizes))
    require(given, "it needs at least one piece")
    require(given.count(-1) <= 1, f"only one of the sizes {given} may be -1")
    require(all(size >= -1 for size in given), f"the sizes {given} may not be below -1")
    sizes = [extent - sum(given) - 1 if size == -1 else size for size in given]
    fits = all(size >= 0 for size in sizes) and sum(sizes) == extent
    require(fits, f"sizes {given} do not add up to {extent}")
    edges = pairwise(accumulate(sizes, initial=0))
    return [sliced(x, {axis: slice(start, stop)}) for start, stop in edges]


def split_evenly(x: Value, pieces: int, axis: int) -> list[Value]:
    extent = x.shape[axis_of(axis, x.rank)]
    require(pieces > 0 and extent % pieces == 0, f"{extent} does not divide into {pieces} pieces")
    return split(x, [extent // pieces] * pieces, axis)


def concat(values: Sequence[Value], axis: int) -> Value:
    require(len(values), "it needs at least one input")
    op = Concat(axis_of(axis, values[0].rank))
    return values[0].graph.add(op, *values) if len(values) > 1 else values[0]


def stack(values: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(x, [axis]) for x in values], axis)


def unstack(x: Value, axis: int) -> list[Value]:
    extent = x.shape[axis_of(axis, x.rank)]
    return [squeeze(sliced(x, {axis: slice(n, n + 1)}), [axis]) for n in range(extent)]


def reduce(x: Value, reducer: Reducer, axes: Sequence[int] | None, *, keep: bool = True) -> Value:
    """Reduces over `axes`, or over all if that is None. `keep` leaves them, with size 1."""
    found = tuple(range(x.rank) if axes is None else sorted(axes_of(axes, x.rank)))
    result = x.graph.add(Reduce(reducer, found), x) if found else x
    return result if keep else squeeze(result, found)


def softmax(x: Value, axis: int) -> Value:
    return x.graph.add(Softmax(axis_of(axis, x.rank)), x)


def matmul(a: Value, b: Value) -> Value:
    """Multiplies as NumPy's does: a vector is a row on the left, and a column on the right."""
    require(min(a.rank, b.rank) > 0, "it does not take scalars")
    rows = unsqueeze(a, [0]) if a.rank == 1 else a
    columns = unsqueeze(b, [1]) if b.rank == 1 else b
    product = _add_accumulating(MatMul(), rows, columns)
    return squeeze(product, [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


def conv(x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    """Convolves a channels-last `x`.

    `filters` is (output channels, *taps, input channels of a group).
    """
    return _add_accumulating(Conv(window, groups), x, filters)


def depthwise(x: Value, filters: Value, window: Window) -> Value:
    """Convolves each channel of a channels-last `x` by itself.

    `filters` is (1, *taps, output channels), a whole number of them for each input channel.
    """
    require(filters.shape[:1] == (1,), "a depthwise filter's first axis must have size 1")
    require(x.rank > 0, "it does not take scalars")
    order = (filters.rank - 1, *range(1, filters.rank - 1), 0)
    return conv(x, transpose(filters, order), window, groups=x.shape[-1])


def pool(
    x: Value, kind: PoolKind, window: Window, counted: tuple[tuple[int, int], ...] = ()
) -> Value:
    """Pools a channels-last `x`.

    `counted` has, for each axis, the cells of padding before and after that an average counts.
    """
    return _add_accumulating(Pool(kind, window, counted), x)


def _add_accumulating(op: Op, *inputs: Value) -> Value:
    """Adds an operator that accumulates. Narrow floats are accumulated in float32."""
    dtype = common_type("fiu", *(x.spec for x in inputs))
    graph, wide = inputs[0].graph, working_type(dtype)
    result = graph.add(op, *(cast(x, wide) for x in inputs))
    for node in graph.current:
        if not node.detail:
            node.detail, node.main = op.describe(*result.input_specs), result
    return cast(result, dtype)
