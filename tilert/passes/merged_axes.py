"""Keeps long axes apart where a model merges them, as it does to turn pixels into tokens.

A tensor of (height * width, channels) can be cut only into whole rows of the image, which grow with
the input. Most operators do not mind whether they see one axis or two, so each value is held with
its merged axes split, and they are merged only for an operator that works along them:

    (H, W, C) -> reshape (H * W, C) -> layer norm -> product -> reshape (H, W, D)
    becomes    (H, W, C) -> layer norm -> product

Windows, which are (H / 8 * W / 8, 64, C), stay apart in the same way.
"""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from tilert.graph.core import Graph, Value
from tilert.kernels.native.attention_lanes import QUERY_GROUP
from tilert.lowering import compose
from tilert.ops.attention import Attention
from tilert.ops.base import Op
from tilert.ops.elementwise import Elementwise
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Concat, Expand, Reshape, Slice, Transpose, common_factors
from tilert.ops.reductions import Reduce
from tilert.ops.resampling import Pad, Resample
from tilert.ops.rows import RowOp
from tilert.passes.products import LONG_PRODUCT, blocked_product
from tilert.passes.rewrite import rebuilt, reshaped
from tilert.region import Shape
from tilert.sizes import cell_range, is_free

LONG_AXIS = 4096
"""A merged axis of fewer cells stays merged."""
MIN_FACTOR = 16
"""A shorter axis merges into the one before it. It makes that one's grain only a little coarser."""

Splits: TypeAlias = tuple[Shape, ...]
"""For each axis of a value, the sizes of the axes that it is held as."""


def keep_axes_apart(graph: Graph) -> None:
    values = graph.computed()
    if not any(isinstance(x.op, Reshape) and _merges(x) for x in values):
        return
    held = _HeldValues()
    for value in values:
        graph.current = value.nodes
        held.add(value)
    for name, value in graph.outputs.items():
        graph.current = value.nodes
        graph.outputs[name] = held.split(value, _plain(value.shape))
    graph.current = ()


class _HeldValues:
    """Builds the new graph, and knows how it holds each old value."""

    def __init__(self) -> None:
        self._new: dict[Value, Value] = {}
        self._factors: dict[Value, Splits] = {}
        """Only for the values that are held with an axis split."""

    def add(self, value: Value) -> None:
        op, factors = value.op, _plain(value.shape)
        assert op is not None
        if isinstance(op, Reshape):
            source = self._new.get(value.inputs[0], value.inputs[0])
            factors = _after_reshape(source.shape, value.shape)
            new = reshaped(source, _flat(factors))
        elif not value.spec.size or not any(x in self._factors for x in value.inputs):
            new = rebuilt(value, [self.split(x, _plain(x.shape)) for x in value.inputs])
        elif isinstance(op, MatMul):
            new, factors = self._product(value)
        elif isinstance(op, Attention):
            new, factors = self._attention(op, value)
        elif isinstance(op, Transpose | Reduce):
            new, factors = self._along_any_axes(op, value.inputs[0])
        else:
            new, factors = self._along_other_axes(op, value)
        self._new[value] = new
        if factors != _plain(value.shape):
            self._factors[value] = factors

    def split(self, value: Value, factors: Splits) -> Value:
        return reshaped(self._new.get(value, value), _flat(factors))

    def _held(self, value: Value) -> Splits:
        return self._factors.get(value) or _plain(value.shape)

    def _along_any_axes(self, op: Transpose | Reduce, x: Value) -> tuple[Value, Splits]:
        factors = self._held(x)
        source, owners = self.split(x, factors), _owners(factors)
        named = op.order if isinstance(op, Transpose) else op.axes
        axes = [axis for old in named for axis, owner in enumerate(owners) if owner == old]
        if isinstance(op, Transpose):
            return compose.transpose(source, axes), tuple(factors[axis] for axis in op.order)
        reduced = tuple((1,) if axis in op.axes else sizes for axis, sizes in enumerate(factors))
        return reshaped(compose.reduce(source, op.reducer, axes), _flat(reduced)), reduced

    def _along_other_axes(self, op: Op, value: Value) -> tuple[Value, Splits]:
        """Keeps those axes split on which the operator treats all positions alike."""
        shared = _shared(value.shape, [self._held(x) for x in value.inputs if x.rank <= value.rank])
        factors = tuple(
            sizes if len(sizes) > 1 and _is_untouched(value, axis) else (value.shape[axis],)
            for axis, sizes in enumerate(shared)
        )
        if factors == _plain(value.shape):
            inputs = [self.split(x, _plain(x.shape)) for x in value.inputs]
            return rebuilt(value, inputs), _plain(value.shape)
        inputs = [self.split(x, _like(x.shape, factors)) for x in value.inputs]
        return value.graph.add(_on_split_axes(op, factors), *inputs), factors

    def _attention(self, op: Attention, value: Value) -> tuple[Value, Splits]:
        """Split queries become leading axes, if the last part still fills the kernel's groups."""
        batch = _shared(value.shape[:-2], [self._held(x)[:-2] for x in value.inputs])
        rows = self._held(value.inputs[0])[-2]
        rows = rows if rows[-1] >= QUERY_GROUP else value.shape[-2:-1]
        inputs = []
        for number, x in enumerate(value.inputs):
            has_queries = number not in (1, 2) and x.shape[-2] > 1
            own = rows if has_queries else (*[1] * (len(rows) - 1), x.shape[-2])
            inputs.append(self.split(x, (*_like(x.shape[:-2], batch), own, x.shape[-1:])))
        return value.graph.add(op, *inputs), (*batch, rows, value.shape[-1:])

    def _product(self, value: Value) -> tuple[Value, Splits]:
        """Split terms of a long sum, or else rows, or else columns, become leading axes."""
        (a, b), graph = value.inputs, value.graph
        (*a_batch, rows, a_terms), (*b_batch, b_terms, columns) = self._held(a), self._held(b)
        batch = _shared(value.shape[:-2], [tuple(a_batch), tuple(b_batch)])
        terms = max(a_terms, b_terms, key=len) if a.shape[-1] > LONG_PRODUCT else a.shape[-1:]
        if len(terms) > 1:
            rows, columns = value.shape[-2:-1], value.shape[-1:]
        elif len(rows) > 1:
            columns = value.shape[-1:]
        left = self.split(a, (*_like(a.shape[:-2], batch), rows, terms))
        right = self.split(b, (*_like(b.shape[:-2], batch), terms, columns))
        if len(terms) > 1:
            product = blocked_product(
                compose.move_axis(left, -1 - len(terms), -2), right, len(terms)
            )
        elif len(columns) > 1:  # (a @ b) is the transpose of (b.T @ a.T), whose rows are split.
            left = compose.unsqueeze(compose.move_axis(left, -1, -2), range(-1 - len(columns), -2))
            swapped = graph.add(MatMul(), compose.move_axis(right, -1 - len(columns), -1), left)
            product = compose.move_axis(swapped, -1, -1 - len(columns))
        else:
            product = graph.add(MatMul(), left, compose.unsqueeze(right, range(-1 - len(rows), -2)))
        return product, (*batch, rows, columns)


def _shared(shape: Shape, inputs: Sequence[Splits]) -> Splits:
    """For inputs that broadcast to `shape`, the first split of each axis among them."""
    found = list(_plain(shape))
    for factors in reversed(inputs):
        for axis, sizes in enumerate(factors, len(shape) - len(factors)):
            found[axis] = sizes if len(sizes) > 1 else found[axis]
    return tuple(found)


def _merges(value: Value) -> bool:
    return _after_reshape(value.inputs[0].shape, value.shape) != _plain(value.shape)


def _after_reshape(source: Shape, target: Shape) -> Splits:
    """How to hold a reshape's result, so that it merges no two long axes of its input."""
    if not any(_reaches(size, LONG_AXIS) for size in target) or 0 in target:
        return _plain(target)
    if (finest := common_factors(source, target)) is None:
        return _plain(target)
    pending, factors = list(finest), []
    for size in target:
        sizes = [pending.pop(0) if size > 1 else 1]
        while prod(sizes) < size:
            factor = pending.pop(0)
            is_apart = _reaches(size, LONG_AXIS) and _reaches(factor, MIN_FACTOR)
            sizes[-1:] = [sizes[-1], factor] if is_apart else [sizes[-1] * factor]
        factors.append(tuple(sizes))
    return tuple(factors)


def _reaches(size: int, bound: int) -> bool:
    """A free size counts as long, or else each axis would cost a new trace as it grew."""
    return is_free(size) or size >= bound


def _is_untouched(value: Value, axis: int) -> bool:
    """Whether an operator treats all positions on an axis alike, and each by itself."""
    match value.op:
        case Elementwise() | Expand():
            return True
        case Slice(ranges):
            return ranges[axis] == cell_range(0, value.inputs[0].shape[axis])
        case Pad(widths):
            return not any(widths[axis])
        case Concat() | RowOp() | Resample() as op:
            return axis != op.axis
    return False


def _on_split_axes(op: Op, factors: Splits) -> Op:
    """The operator for tensors whose untouched axes are split."""
    owners = _owners(factors)
    if isinstance(op, Expand):
        return Expand(_flat(factors))
    if isinstance(op, Slice):
        ranges = zip(owners, _flat(factors), strict=True)
        return Slice(
            tuple(cell_range(0, n) if len(factors[a]) > 1 else op.ranges[a] for a, n in ranges)
        )
    permuted = op.permuted(owners)
    assert permuted is not None
    return permuted


def _plain(shape: Shape) -> Splits:
    return tuple([(size,) for size in shape])


def _flat(factors: Splits) -> Shape:
    return tuple([size for sizes in factors for size in sizes])


def _owners(factors: Splits) -> Shape:
    """For each split axis, the axis that it is a part of."""
    return tuple(axis for axis, sizes in enumerate(factors) for _ in sizes)


def _like(shape: Shape, factors: Splits) -> Splits:
    """Splits an input's axes as the output's last ones are. One that broadcasts becomes several."""
    pairs = zip(shape, factors[len(factors) - len(shape) :], strict=True)
    return tuple(
        (size,) if len(sizes) == 1 else sizes if size > 1 else (1,) * len(sizes)
        for size, sizes in pairs
    )
