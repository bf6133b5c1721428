"""The attention kernel for many queries. `attention.py` explains the running softmax."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf

from tilert.dtypes import BOOL, FLOAT32, INT32, UINT8
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.values import Mask, Number, Pointer
from tilert.kernels.native import functions
from tilert.kernels.native.attention import (
    KEY_BLOCK,
    AttentionKernel,
    Head,
    RunningSoftmax,
    decay_and_add,
    is_hiding,
    shift_for,
)
from tilert.kernels.native.movers import copy_row
from tilert.kernels.native.register_tiles import add_products
from tilert.kernels.native.shuffles import transposed
from tilert.region import ceil_div

QUERY_VECTORS = 2
"""The vectors of queries in a register tile. With more, short sequences would leave lanes idle."""
QUERY_BLOCK = 32
"""The most queries in a register tile, on any instruction set."""
QUERY_GROUP = 256
"""The queries that take their turns on one block of keys, while that is in the cache."""
FAR_CELLS = 128
"""Rows that are this many cells apart use too few sets of the first-level cache."""


@dataclass(frozen=True)
class QueryLanesKernel(AttentionKernel):
    """Attention with a query in each lane, so that the softmax needs no work across lanes.

    Only the queries, the output and operands that vary by query are transposed. Lanes past the last
    query repeat it.
    """

    @property
    def _state_bytes(self) -> int:
        """The bytes of one query's part of a RunningSoftmax."""
        return 4 * (self.depth + 1) + self.sums.itemsize * (self.value_depth + 1)

    @property
    def _copies_at(self) -> int:
        """The workspace holds the states, the transposed operands, and here keys and values."""
        return QUERY_GROUP * self._state_bytes + 8 * QUERY_BLOCK * KEY_BLOCK * len(self.operands)

    @property
    def workspace_bytes(self) -> int:
        return self._copies_at + 4 * KEY_BLOCK * (self.depth + self.value_depth)

    def emit(self, k: IrBuilder) -> None:
        width = QUERY_VECTORS * k.lanes
        with self.heads(k) as head, k.loop(head.out.sizes[0], step=QUERY_GROUP) as group:
            stop = (group + QUERY_GROUP).at_most(head.out.sizes[0])

            @contextmanager
            def blocks() -> Iterator[tuple[Number, RunningSoftmax]]:
                with k.loop(stop, start=group, step=width) as first:
                    queries = (k.workspace + (first - group) * self._state_bytes).of(FLOAT32)
                    peaks = queries + self.depth * width
                    weights = (peaks + width).of(self.sums)
                    yield first, RunningSoftmax(queries, peaks, weights, weights + width)

            with blocks() as (first, block):
                _transpose_in(k, block.queries, head.queries, first, 0, self.depth)
                block.peaks.store(k.constant(-inf, FLOAT32, width))
                with k.loop(self.value_depth + 1) as row:
                    (block.weights + row * width).store(k.constant(0, self.sums, width))
            with k.loop(head.keys.sizes[0], step=KEY_BLOCK) as key:
                count = (head.keys.sizes[0] - key).at_most(KEY_BLOCK)
                spare = (k.workspace + self._copies_at).of(FLOAT32)
                is_reused = stop - group > 2 * width
                keys = _block_of(k, head.keys, key, count, is_reused, spare)
                values = _block_of(
                    k, head.values, key, count, is_reused, spare + KEY_BLOCK * self.depth
                )
                with blocks() as (first, block):
                    self._add_keys(k, head._replace(keys=keys, values=values), first, block, key)
            with blocks() as (first, block):
                self._store(k, head.out, first, block)

    def _add_keys(
        self, k: IrBuilder, head: Head, first: Number, block: RunningSoftmax, first_key: Number
    ) -> None:
        """Emits the work of the queries from `first` on. `head` has just one block of keys."""
        lanes, width, count = k.lanes, QUERY_VECTORS * k.lanes, head.keys.sizes[0]
        operands = self._operands(k, head, first, first_key, count)
        old_peak, scores = block.peaks.load(width), k.buffer(FLOAT32, KEY_BLOCK * width)

        def hides(key: Number) -> Number:
            return is_hiding(self.score(old_peak.like(0), operands(key)), old_peak)

        # Each query decides for itself, so its bits do not depend on the register tile's width.
        passes = self.hidden(k, count, 1, width, hides)
        passing = k.buffer(INT32, width)
        passing.store(passes.to(INT32))

        def unless_passing(lane: Number | int, x: Number, neutral: float) -> Number:
            return (passing + lane).load(x.lanes).equals(0).choose(x, neutral) if self.skips else x

        with k.when(~passes.all()):
            rows = _tile_rows(k)
            with k.loop(count, step=rows) as key:
                keys = [head.keys.at([(key + n).at_most(count - 1)]) for n in range(rows)]
                for n, product in enumerate(_multiply(k, keys, 1, block.queries, self.depth)):
                    (scores + key * width + n * lanes).store(product)

            peak = k.variable(old_peak)
            with k.loop(count) as key:
                score = self.score((scores + key * width).load(width), operands(key))
                (scores + key * width).store(score := unless_passing(0, score, -inf))
                peak.value = peak.value.at_least(score)
            block.peaks.store(peak.value)
            shift, total = shift_for(peak.value), k.variable(old_peak.like(0))
            with k.loop(count) as key:
                weight = functions.exp((scores + key * width).load(width) - shift)
                (scores + key * width).store(weight)
                total.value += weight
            decay = k.buffer(self.sums, width)
            decay.store(functions.exp(old_peak - shift).to(self.sums))
            decay_and_add(block.weights, decay.load(width), total.value)

            for cell, rows in _even_groups(k, self.value_depth, _tile_rows(k)):
                values = [head.values.data + cell + n for n in range(rows)]
                for n, part in enumerate(
                    _multiply(k, values, head.values.strides[0], scores, count)
                ):
                    lane = n % QUERY_VECTORS * lanes
                    factor, part = (decay + lane).load(lanes), unless_passing(lane, part, -0.0)
                    decay_and_add(block.weighted + cell * width + n * lanes, factor, part)

    def _operands(
        self, k: IrBuilder, head: Head, first: Number, first_key: Number, count: Number
    ) -> Callable[[Number], list[Number]]:
        """Transposes the operands' parts for one block. Returns what loads them for a key."""
        width, spare = QUERY_VECTORS * k.lanes, k.workspace + QUERY_GROUP * self._state_bytes
        sources = []
        for number, (operand, x) in enumerate(zip(self.operands, head.operands, strict=True)):
            start, cells = (first_key, count) if operand.per_key else (0, 1)
            if operand.per_query:
                buffer = (spare + 8 * QUERY_BLOCK * KEY_BLOCK * number).of(operand.dtype)
                _transpose_in(k, buffer, x, first, start, cells)
                sources.append((buffer, width * operand.per_key, width))
            else:
                sources.append((x.data + start, int(operand.per_key), 0))
        return lambda key: [(data + key * step).load(lanes) for data, step, lanes in sources]

    def _store(
        self, k: IrBuilder, out: TensorArgument, first: Number, block: RunningSoftmax
    ) -> None:
        lanes, width = k.lanes, QUERY_VECTORS * k.lanes
        with k.loop((out.sizes[0] - first).at_most(width), step=lanes) as lane:
            weights = (block.weights + lane).load(lanes)
            for cell, mask in k.fixed_vectors(self.value_depth, lanes):
                rows = block.weighted + cell * width + lane
                cells = [(rows + n * width).load(lanes) for n in range(mask or lanes)]
                results = [self.normalised(x, weights) for x in cells]
                for n, row in enumerate(transposed((results * lanes)[:lanes])):
                    query = (first + lane + n).at_most(out.sizes[0] - 1)
                    (out.at([query]) + cell).store(row, mask)


def _block_of(
    k: IrBuilder, x: TensorArgument, first: Number, count: Number, is_reused: Number, spare: Pointer
) -> TensorArgument:
    """Some rows of `x`. If they are reused and lie far apart, they are copied to `spare` first.

    Between the heads of one token, rows lie a power of two apart, and evict each other from caches.
    """
    data, stride, cells = k.variable(x.at([first])), k.variable(x.strides[0]), x.sizes[1]
    with k.when(is_reused & (x.strides[0] >= FAR_CELLS) & x.strides[0].differs(cells)):
        with k.loop(count) as row:
            copy_row(k, spare + row * cells, x.at([first + row]), cells)
        data.value, stride.value = spare, cells
    return TensorArgument(data.value, x.origin, [count, cells], [stride.value, x.strides[1]])


def _tile_rows(k: IrBuilder) -> int:
    """The keys, or cells of the values, in a register tile."""
    spare = k.isa.registers - QUERY_VECTORS - 1
    return next(rows for rows in (8, 6, 4) if rows * QUERY_VECTORS <= spare)


def _multiply(
    k: IrBuilder, rows: Sequence[Pointer], step: Number | int, vectors: Pointer, count: Number | int
) -> list[Number]:
    """Emits a register tile: for each row, the sum over n of its cell n * step times vectors[n].

    `vectors` has QUERY_VECTORS vectors for each of the `count` terms, and so has each row's sum.
    """
    k.clobber_registers()
    zeros = k.constant(0, FLOAT32, k.lanes)
    sums = [[k.variable(zeros) for _ in range(QUERY_VECTORS)] for _ in rows]

    def add_term(term: Number) -> None:
        row = vectors + term * (QUERY_VECTORS * k.lanes)
        factors = [(row + n * k.lanes).load(k.lanes) for n in range(QUERY_VECTORS)]
        for source, totals in zip(rows, sums, strict=True):
            add_products(totals, source[term * step].splat(k.lanes), factors)
            k.pin(totals)

    unrolled = k.lift(count) // 4 * 4
    with k.loop(unrolled, step=4) as term:
        for offset in range(4):
            add_term(term + offset)
    with k.loop(count, start=unrolled) as term:
        add_term(term)
    return [total.value for totals in sums for total in totals]


def _transpose_in(
    k: IrBuilder,
    target: Pointer,
    x: TensorArgument,
    first: Number,
    start: Number | int,
    count: Number | int,
) -> None:
    """Copies `count` cells, from `start` on, of a register tile's rows of `x`, as columns."""
    lanes, width = k.lanes, QUERY_VECTORS * k.lanes
    dtype = UINT8 if target.dtype == BOOL else target.dtype
    with k.loop(width, step=lanes) as lane:
        rows = [x.at([(first + lane + n).at_most(x.sizes[0] - 1)]) + start for n in range(lanes)]

        def copy(cell: Number, mask: Mask, columns: int) -> None:
            cells = [(row + cell).of(dtype).load(lanes, mask) for row in rows]
            for n, column in enumerate(transposed(cells)[:columns]):
                (target + (cell + n) * width + lane).of(dtype).store(column)

        if isinstance(count, int):
            for cell, rest in k.fixed_vectors(count, lanes):
                copy(cell, rest, rest or lanes)
        else:
            for cell, mask in k.vectors(count, lanes):
                copy(cell, mask, lanes)


def _even_groups(k: IrBuilder, count: int, most: int) -> Iterator[tuple[Number, int]]:
    """Emits its body for groups of up to `most` cells: 32 in groups of 6 is 2 * 6 + 4 * 5."""
    size, larger = divmod(count, ceil_div(count, most))
    edge = larger * (size + 1)
    for start, stop, step in (0, edge, size + 1), (edge, count, size):
        if start < stop:
            with k.loop(stop, start=start, step=step) as cell:
                yield cell, step
