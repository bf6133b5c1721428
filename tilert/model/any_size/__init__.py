"""Runs a model at other sizes than those that it was exported for.

An exporter that knows every size folds `x.shape[2]` into a plain number. So the model is traced
once at its declared sizes (`declared.py`), and each node of a trace at other sizes is held against
its twin there (`retrace.py`). A number in the file is then one of three things:

| it is | for example | and is |
|---|---|---|
| a constant | a stride, the width of a border | kept |
| clearly a size | the end of a crop that cut nothing | changed to follow that size |
| perhaps a size | the end of a crop that cut off half | refused, with the node's name |

A number is *stored* if it does not come from the shape of a tensor at run time. An axis is
*freed* if it follows an axis of an input whose size is not the declared one.

Importers pass the numbers of a Reshape, Slice, Pad or Resize through the functions here, which
change nothing unless such a trace is under way. `refusals.py` looks at all other nodes.
"""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.model.any_size import crops, reshapes, resizes
from tilert.model.any_size.declared import DeclaredTrace
from tilert.model.any_size.retrace import Retrace


def stored(numbers: Value | None, count: int) -> list[bool]:
    """Which of the `count` cells of a tensor of numbers are stored. None stands for attributes."""
    if numbers is not None and isinstance(trace := numbers.graph.observer, Retrace):
        return [not computed for computed in trace.computed_cells(numbers, count)]
    return [True] * count


def shape_of(x: Value, axes: Sequence[int], sizes: Value) -> Value:
    """Notes that the constant `sizes` holds those of some axes of `x`, and returns it.

    The rules follow plain numbers through the arithmetic on shapes, so this pins free ones.
    """
    if isinstance(trace := x.graph.observer, Retrace):
        (cells,) = x.graph.read(sizes)
        sizes = x.graph.constant(cells)
        trace.mark_computed(sizes, x, axes)
    return sizes


def reshape(x: Value, sizes: Sequence[int], is_stored: Sequence[bool]) -> Value:
    """As `compose.reshape`. `x` is, or has the shape of, the node's first input."""
    if isinstance(trace := x.graph.observer, Retrace):
        return reshapes.reshape(trace, x, sizes, is_stored)
    return compose.reshape(x, sizes)


def crop(x: Value, axis: int, cut: slice, is_stored: Sequence[bool]) -> slice:
    """The cut to make along an axis of `x`. `is_stored` is for its start and its stop."""
    if isinstance(trace := x.graph.observer, Retrace):
        return crops.crop(trace, x, axis, cut, is_stored)
    return cut


def check_pad(x: Value, widths: Sequence[Sequence[int]], stored_axes: Sequence[int]) -> None:
    """Refuses widths, before and after each axis, that were worked out for the declared size."""
    if isinstance(trace := x.graph.observer, Retrace):
        crops.check_pad(trace, x, widths, stored_axes)


def resize(
    x: Value,
    sizes: Mapping[int, int],
    is_stored: Sequence[bool],
    lower: Callable[[dict[int, int]], Value],
    scales: Mapping[int, Fraction] | None = None,
) -> Value:
    """For a node that is told the sizes of its output, by axis. `lower` makes it for given ones.

    If the file gives `scales`, `sizes` are what those lead to.
    """
    observer = x.graph.observer
    if isinstance(observer, Retrace):
        kept = dict(zip(sizes, is_stored, strict=True))
        return lower({**sizes, **resizes.followed_sizes(observer, x, sizes, kept, scales)})
    result = lower(dict(sizes))
    return observer.mark_resize(result, sizes) if isinstance(observer, DeclaredTrace) else result
