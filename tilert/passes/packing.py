"""Puts native operators in place of float32 convolutions, products, pools, resizes and cells.

A native kernel wants its weights packed: in blocks as wide as its register tile. Ordinary reshapes
and transposes do that. On constant weights they fold away, and otherwise they are nodes of the run.
"""

from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np

from tilert.dtypes import FLOAT32
from tilert.graph.core import Graph, Value, constant_like, elementwise
from tilert.jit.isa import Isa
from tilert.kernels.cells import PANEL
from tilert.kernels.native.addresses import FILLER_UNIT
from tilert.kernels.native.register_tiles import ANY_REST, RegisterTile
from tilert.kernels.native.sliding import sliding_tile
from tilert.kernels.native.winograd_transforms import WINOGRAD_VARIANTS
from tilert.kernels.window import Slide, Window
from tilert.lowering import compose
from tilert.lowering.indexing import positions
from tilert.lowering.padding import pad
from tilert.ops.elementwise import Elementwise
from tilert.ops.matmul import MatMul
from tilert.ops.packed import THIN_DEPTH, Contraction, PerChannel, TableResample
from tilert.ops.recurrence import Recurrence
from tilert.ops.resampling import Pad, Resample, SamplerTaps
from tilert.ops.windowed import Conv, Pool
from tilert.ops.winograd import quickest_winograd
from tilert.passes.rewrite import rewrite
from tilert.sizes import is_free, nominal

MAX_TABLE_CELLS = 1 << 19
"""The most entries in a native resize's table of source cells. Images need far fewer than sound."""


def pack(graph: Graph, isa: Isa, *, winograd: bool) -> None:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if isinstance(value.op, Elementwise) or not all(x.spec.size for x in (value, *inputs)):
            return None
        match value.op:
            case Resample() as op if op.sampler.copies or value.dtype == FLOAT32:
                return _resample(op, *inputs)
            case _ if value.dtype != FLOAT32:
                return None
            case Conv() as op:
                if (
                    winograd
                    and (winograd_op := _winograd_conv(op, isa, value, *inputs)) is not None
                ):
                    return winograd_op
                return _conv(op, isa, *inputs)
            case MatMul() if inputs[0].shape[-1] == 1:  # An outer product has nothing to sum.
                return inputs[0] * inputs[1]
            case MatMul():
                return _matmul(isa, *inputs)
            case Pool() as op:
                return _pool(op, isa, value, *inputs)
            case Recurrence() as op if op.suits_native_kernel(*value.input_specs):
                return _recurrence(op, inputs)
        return None

    rewrite(graph, rule)


def _conv(op: Conv, isa: Isa, x: Value, filters: Value) -> Value:
    channels, depth = filters.shape[0], filters.shape[-1]
    if depth == 1 and op.groups == channels > 1:
        native = _per_channel(op.window, "sum", isa, x)
        return x.graph.add(native, x, _packed_filters(filters, 1, native.tile))
    tile = RegisterTile.best(isa, int(channels // op.groups))
    window = () if all(slide == Slide() for slide in op.window) else op.window
    packed = _packed_filters(filters, op.groups, tile)
    *outer, row = op.window
    if (
        op.groups == row.dilation == 1 < row.size
        and depth <= THIN_DEPTH
        and row.size * depth <= FILLER_UNIT
    ):
        # So few channels make the inner loop too short. In a dense copy of the input with its
        # padding written out, a row of the window lies end to end, and can be one loop.
        widths = (*[(0, 0)] * (x.rank - 2), (row.before, row.after), (0, 0))
        x = x.graph.add(Pad(widths), x, constant_like(x, 0))
        window = (*outer, row._replace(before=0, after=0))
        return x.graph.add(Contraction(tile, window, channels, merged=True), x, packed)
    return x.graph.add(Contraction(tile, window, channels, op.groups), x, packed)


def _winograd_conv(op: Conv, isa: Isa, out: Value, x: Value, filters: Value) -> Value | None:
    if op.groups > 1 or filters.constant is None:
        return None
    depth = filters.shape[-1]
    winograd_op = quickest_winograd(op.window, depth, op.tuned_for or out.shape, isa)
    if winograd_op is None:
        return None
    tile = winograd_op.tile
    if winograd_op.untransformed:
        return x.graph.add(
            winograd_op, x, _packed_filters(compose.move_axis(filters, -1, 1), 1, tile)
        )
    transform = np.kron(*[WINOGRAD_VARIANTS[winograd_op.side].filter_matrix()] * 2)
    taps = compose.reshape(_packed_filters(filters, 1, tile), (-1, 9, depth * tile.width))
    cells = compose.matmul(x.graph.constant(transform, FLOAT32), taps)
    return x.graph.add(winograd_op, x, compose.reshape(cells, (taps.shape[0], -1, tile.width)))


def _resample(op: Resample, x: Value) -> Value | None:
    """None if the table would be too long. NumPy's kernel makes each tile's part of it itself."""
    if op.sampler.size * op.sampler.width > MAX_TABLE_CELLS:
        return None
    tables = [x.graph.add(SamplerTaps(op.sampler))]
    if not op.sampler.copies:
        tables.append(x.graph.add(SamplerTaps(op.sampler, weights=True)))
    return x.graph.add(TableResample(op), x, *tables)


def _matmul(isa: Isa, a: Value, b: Value) -> Value:
    """Leading axes of `a` over which `b` does not vary count as further rows, not as a batch."""
    rank, tile = max(a.rank, b.rank), RegisterTile.best(isa, nominal(b.shape[-1]))
    tile = tile._replace(rest=ANY_REST) if is_free(b.shape[-1]) else tile
    leading = (1,) * (rank - b.rank) + b.shape[:-2]
    batch = max((axis + 1 for axis, size in enumerate(leading) if size > 1), default=0)
    packed = _packed_columns(compose.reshape(b, (*leading[:batch], *b.shape[-2:])), tile.width)
    return a.graph.add(Contraction(tile, (), b.shape[-1]), compose.with_rank(a, rank), packed)


def _recurrence(op: Recurrence, inputs: list[Value]) -> Value:
    count = len(inputs) - op.cell.matrices
    panels = (_packed_columns(matrix, PANEL) for matrix in inputs[count:])
    return inputs[0].graph.add(replace(op, packed=True), *inputs[:count], *panels)


def _pool(op: Pool, isa: Isa, out: Value, x: Value) -> Value:
    """The kernel only sums or takes maxima. The division of a mean follows as its epilogue."""
    native = _per_channel(op.window, "max" if op.kind == "max" else "sum", isa, x)
    result = x.graph.add(native, x * x if op.kind == "l2" else x)
    if op.kind in ("average", "l2"):
        result /= reduce(mul, (_counts(op, a, out.shape[a], x) for a in range(1, x.rank - 1)))
    return elementwise("sqrt", result) if op.kind == "l2" else result


def _counts(op: Pool, axis: int, size: int, x: Value) -> Value:
    """How many taps a mean counts along one axis: those on the input or on counted padding."""
    slide, extent = op.window[axis - 1], x.shape[axis]
    before, after = op.counted[axis - 1] if op.counted else (0, 0)
    if slide.before <= before and slide.after <= after:
        return constant_like(x, slide.size)
    first = positions(x.graph, (size, *x.shape[axis + 1 :]), 0) * slide.stride - slide.before

    def taps_below(edge: int) -> Value:
        cells = edge - first
        if slide.dilation > 1:
            cells = -elementwise("floor_divide", -cells, slide.dilation)
        return compose.clip(cells, 0, slide.size)

    return compose.cast(taps_below(extent + after) - taps_below(-before), FLOAT32)


def _per_channel(window: Window, combiner: str, isa: Isa, x: Value) -> PerChannel:
    width, channels = x.shape[-2], int(x.shape[-1])
    if tile := sliding_tile(isa, window[-1], nominal(window[-1].outputs(width)), channels):
        return PerChannel(tile, window, combiner, slides=True)
    return PerChannel(RegisterTile.best(isa, channels), window, combiner)


def _packed_filters(filters: Value, groups: int, tile: RegisterTile) -> Value:
    """Filters as (blocks of all groups, taps times input channels, output channels of a block)."""
    rows = compose.reshape(filters, (groups, filters.shape[0] // groups, -1))
    packed = _packed_columns(compose.transpose(rows, (0, 2, 1)), tile.width)
    return compose.reshape(packed, (-1, *packed.shape[2:]))


def _packed_columns(matrix: Value, width: int) -> Value:
    """From (..., rows, columns) to (..., blocks, rows, columns of a block), padded with zeros."""
    *leading, columns = matrix.shape
    padded = pad(matrix, [*[(0, 0)] * len(leading), (0, -columns % width)])
    return compose.move_axis(compose.reshape(padded, (*leading, -1, width)), -2, -3)
