"""Makes matrix products that keep their weights as narrow as the model stores them."""

import numpy as np

from tilert.dtypes import FLOAT32, INT8, INT16, UINT8, DType, kind
from tilert.graph.core import Value
from tilert.graph.patterns import function_of
from tilert.jit.dots import Dot
from tilert.jit.isa import Isa
from tilert.kernels.native.weights import Storage
from tilert.lowering import compose
from tilert.lowering.compose import cast
from tilert.lowering.functions import add_all
from tilert.ops.blocks import BlockProduct, RoundBlocks
from tilert.ops.movers import Reshape, Transpose
from tilert.ops.packed import Contraction
from tilert.passes.packing.integers import unless_zero
from tilert.passes.packing.layouts import own_batch, packed_columns, tile_for
from tilert.passes.stored_forms import StoredForm, unfolded
from tilert.region import Shape


def compact_product(isa: Isa, x: Value, w: StoredForm | None) -> Value | None:
    """None unless the weights are a constant that one of the kernels can read as it is stored."""
    if w is None or any(part.constant is None for part in (w.cells, *w.parameters)):
        return None
    *_, depth, channels = w.cells.shape
    rank, groups = max(x.rank, w.cells.rank), _groups(w)
    if groups is None:
        return None
    batch, op = own_batch(w.cells.shape, rank), x.op
    if isinstance(op, RoundBlocks) and w.is_integer and not batch and groups * op.block == depth:
        dot = Dot.best(isa, INT8, seven_bits=w.bits <= 4)
        tile = tile_for(isa, channels, dot)
        storage, packed = _packed(w, batch, groups, tile.width, dot.terms, dot.weights)
        native = BlockProduct(tile, (), channels, dot, storage, op.block)
        return x.graph.add(native, compose.with_rank(x.inputs[0], rank), *packed)
    tile = tile_for(isa, channels)
    storage, packed = _packed(
        w, batch, groups, tile.width, 1, UINT8 if w.bits <= 4 else w.cells.dtype
    )
    contraction = Contraction(tile, (), channels, storage=storage)
    return x.graph.add(contraction, compose.with_rank(x, rank), *packed)


def _groups(w: StoredForm) -> int | None:
    """How many groups of rows have parameters of their own. None if columns come in blocks too."""
    shapes, full = [x.shape for x in w.parameters if x.rank], w.cells.shape
    counts = {shape[-2] for shape in shapes} - {1}
    others = [axis for axis in range(len(full)) if axis != len(full) - 2]
    fits = all(shape[axis] in (1, full[axis]) for shape in shapes for axis in others)
    return max(counts, default=1) if fits and len(counts) < 2 else None


def _packed(
    w: StoredForm, batch: Shape, groups: int, width: int, terms: int, dtype: DType
) -> tuple[Storage, list[Value]]:
    """The weights and their tables, as `kernels/native/weights.py` reads them."""
    *leading, depth, channels = w.cells.shape

    def packed(matrix: Value, terms: int = 1) -> Value:
        return packed_columns(compose.reshape(matrix, batch + matrix.shape[-2:]), width, terms)

    def table(parameter: Value) -> Value:
        """One number for the whole matrix fills a single row, which broadcasts."""
        if parameter.rank:
            return packed(compose.expand(parameter, (*leading, groups, channels)))
        return compose.expand(parameter, (*[1] * (len(batch) + 2), width))

    if not w.is_integer:
        return Storage(dtype), [packed(w.cells)]
    fields = w.fields(depth // groups)
    codes, zero = w.cells, w.zero_point()
    if fields > 1:
        if kind(codes.dtype) == "i":
            codes, zero = (cast(x + (1 << w.bits - 1), UINT8) for x in (codes, zero))
        stored = _stored_bytes(codes, fields)
        codes = _in_bytes(codes, fields) if stored is None else stored
        codes, zero = cast(codes, dtype), cast(zero, dtype)
    elif codes.dtype != dtype:
        shift = -128 if dtype == INT8 else 128
        codes, zero = (cast(cast(x, INT16) + shift, dtype) for x in (codes, zero))
    scale = codes.graph.constant(1, FLOAT32) if w.scale is None else w.scale
    # The kernel counts the groups in the table of scales, so that has them all.
    scales = table(compose.expand(scale, (*leading, groups, channels)))
    zeros = [] if unless_zero(zero) is None else [table(zero)]
    return Storage(dtype, fields, bool(zeros)), [packed(codes, terms), scales, *zeros]


def _in_bytes(codes: Value, fields: int) -> Value:
    """Puts every `fields` rows of small unsigned integers into one, the first in the low bits."""
    rows = (compose.sliced(codes, {-2: slice(n, None, fields)}) for n in range(fields))
    return add_all(x * (1 << 8 // fields * n) for n, x in enumerate(rows))


def _stored_bytes(codes: Value, fields: int) -> Value | None:
    """What `_in_bytes` would give, if `codes` were unpacked from the transpose of just that."""
    *leading, depth, channels = codes.shape
    rows = _before_reshapes(codes)
    if rows.op != Transpose((1, 0)) or rows.shape != (depth, channels):
        return None
    if function_of(masked := _before_reshapes(rows.inputs[0])) != "and":
        return None
    if function_of(shifted := unfolded(masked.inputs[0])) != "shift_right":
        return None
    (source, shifts), mask = shifted.inputs, masked.inputs[1]
    expected = (shifts, range(0, 8, 8 // fields)), (mask, (1 << 8 // fields) - 1)
    if source.shape[-1:] != (1,) or not all(
        x.constant and np.array_equal(x.constant.array(), numbers) for x, numbers in expected
    ):
        return None
    matrix = compose.transpose(compose.reshape(source, (channels, depth // fields)))
    return compose.reshape(matrix, (*leading, *matrix.shape))


def _before_reshapes(x: Value) -> Value:
    while isinstance((x := unfolded(x)).op, Reshape):
        x = x.inputs[0]
    return x
