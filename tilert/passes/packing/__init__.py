"""Puts native operators in place of convolutions, products, pools, resizes and recurrent cells."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import mul

from tilert.dtypes import FLOAT32, INT32
from tilert.graph.core import Graph, Value, constant_like, elementwise
from tilert.graph.patterns import function_of
from tilert.jit.isa import Isa
from tilert.kernels.cells import PANEL
from tilert.kernels.native.register_tiles import RegisterTile
from tilert.kernels.native.sliding import sliding_tile
from tilert.kernels.native.winograd_transforms import WINOGRAD_VARIANTS
from tilert.kernels.window import Window
from tilert.lowering import compose
from tilert.lowering.indexing import positions
from tilert.lowering.quantisation import saturated
from tilert.ops.elementwise import Elementwise
from tilert.ops.integer import BYTES, FLOAT32_TERMS, IntegerProduct
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Concat
from tilert.ops.packed import (
    PerChannel,
    TableResample,
)
from tilert.ops.recurrence import Recurrence
from tilert.ops.resampling import Resample, SamplerTaps
from tilert.ops.windowed import Conv, Pool
from tilert.ops.winograd import WinogradFilters, can_read_parts, quickest_winograd
from tilert.passes.packing.compact import compact_product
from tilert.passes.packing.contractions import Operands, convolution, matrix_product
from tilert.passes.packing.integers import integer_operands, steps
from tilert.passes.packing.layouts import packed_columns, packed_filters
from tilert.passes.rewrite import rewrite, users
from tilert.passes.stored_forms import StoredForms
from tilert.sizes import nominal

MAX_TABLE_CELLS = 1 << 19
"""The most entries in a native resize's table of source cells. Images need far fewer than sound."""


def pack(graph: Graph, isa: Isa, *, winograd: bool) -> None:
    forms, readers = StoredForms(), users(graph)

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if function_of(value) == "cast" and isinstance(value.inputs[0].op, IntegerProduct):
            # The sums of a depthwise convolution are float32 already.
            is_round_trip = function_of(inputs[0]) == "cast" and value.dtype == FLOAT32
            return inputs[0].inputs[0] if is_round_trip else None
        if isinstance(value.op, Elementwise) or not all(x.spec.size for x in (value, *inputs)):
            return None
        match value.op:
            case Resample() as op if op.sampler.copies or value.dtype == FLOAT32:
                return _resample(op, *inputs)
            case IntegerProduct() as op:
                return _integer_product(op, isa, *inputs)
            case Pool("max") as op if value.dtype in BYTES:
                largest = _pool(op, isa, value, compose.cast(inputs[0], FLOAT32))
                return saturated(largest, value.dtype)
            case _ if value.dtype != FLOAT32:
                return None
            case Conv() as op if _is_depthwise(op, inputs[1]):
                return _depthwise(op, isa, *inputs)
            case Conv() as op:
                parts = _parts(inputs[0]) if len(readers[value.inputs[0]]) == 1 else inputs[:1]
                quicker = _winograd_conv(op, isa, value, parts, inputs[1]) if winograd else None
                if quicker is not None:
                    return quicker
                return convolution(op, isa, Operands(inputs[0], inputs[1]))
            case MatMul() if inputs[0].shape[-1] == 1:  # An outer product has nothing to sum.
                return inputs[0] * inputs[1]
            case MatMul():
                if (compact := compact_product(isa, inputs[0], forms.of(inputs[1]))) is not None:
                    return compact
                return matrix_product(isa, Operands(inputs[0], inputs[1]))
            case Pool() as op:
                return _pool(op, isa, value, *inputs)
            case Recurrence() as op if op.suits_native_kernel(*value.input_specs):
                return _recurrence(op, inputs)
        return None

    rewrite(graph, rule)


def _integer_product(op: IntegerProduct, isa: Isa, *inputs: Value) -> Value:
    """A dot product has no use in a depthwise convolution, and float32 holds such short sums."""
    (x, w, x_zero, w_zero), plain = inputs, op.plain
    if isinstance(plain, MatMul):
        return matrix_product(isa, integer_operands(isa, *inputs))
    if not _is_depthwise(plain, w) or op.terms(w.spec) > FLOAT32_TERMS:
        return convolution(plain, isa, integer_operands(isa, *inputs))
    return compose.cast(_depthwise(plain, isa, steps(x, x_zero), steps(w, w_zero)), INT32)


def _is_depthwise(op: Conv, filters: Value) -> bool:
    return filters.shape[-1] == 1 and op.groups == filters.shape[0] > 1


def _depthwise(op: Conv, isa: Isa, x: Value, filters: Value) -> Value:
    native = _per_channel(op.window, "sum", isa, x)
    return x.graph.add(native, x, packed_filters(filters, 1, native.tile.width))


def _parts(x: Value) -> Sequence[Value]:
    """The tensors that Winograd's kernel reads for `x`. In a chain, a concatenation is a copy."""
    joins = isinstance(x.op, Concat) and x.op.axis == x.rank - 1
    return x.inputs if joins and can_read_parts([part.shape[-1] for part in x.inputs]) else [x]


def _winograd_conv(
    op: Conv, isa: Isa, out: Value, parts: Sequence[Value], filters: Value
) -> Value | None:
    if op.groups > 1 or filters.constant is None:
        return None
    depth = filters.shape[-1]
    winograd_op = quickest_winograd(op.window, depth, op.tuned_for or out.shape, isa)
    if winograd_op is None:
        return None
    width, side = winograd_op.tile.width, winograd_op.side
    divided = filters * (1 / WINOGRAD_VARIANTS[side].divisor ** 2)
    if winograd_op.untransformed:
        packed = packed_filters(compose.move_axis(divided, -1, 1), 1, width)
    else:
        taps = compose.reshape(packed_filters(divided, 1, width), (-1, 9, depth * width))
        cells = out.graph.add(WinogradFilters(side), taps)
        packed = compose.reshape(cells, (taps.shape[0], -1, width))
    return out.graph.add(winograd_op, *parts, packed)


def _resample(op: Resample, x: Value) -> Value | None:
    """None if the table would be too long. NumPy's kernel makes each tile's part of it itself."""
    if op.sampler.size * op.sampler.width > MAX_TABLE_CELLS:
        return None
    tables = [x.graph.add(SamplerTaps(op.sampler))]
    if not op.sampler.copies:
        tables.append(x.graph.add(SamplerTaps(op.sampler, weights=True)))
    return x.graph.add(TableResample(op), x, *tables)


def _recurrence(op: Recurrence, inputs: list[Value]) -> Value:
    count = len(inputs) - op.cell.matrices
    panels = (packed_columns(matrix, PANEL) for matrix in inputs[count:])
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
