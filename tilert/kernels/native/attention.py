"""The attention kernels, which take a softmax over the keys without storing the scores.

Keys go in fixed blocks. For each query, a kernel keeps the largest score so far (the peak), the sum
of exp(score - peak), and the sum of the values weighted so. When a block raises the peak, both sums
are first multiplied by exp(old peak - new peak). With blocks of two keys:

    scores    values    peak    sum of weights          sum of weighted values
    1, 2      a, b      2       1/e + 1                 a/e + b
    0, 3      c, d      3       (1/e + 1)/e + 1/e³ + 1  (a/e + b)/e + c/e³ + d

The result is the last sum over the one before it. Keys and values need no transpose.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from tilert.dtypes import BOOL, FLOAT32, INT32, UINT8, DType
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.kernel import Kernel
from tilert.jit.values import Mask, Number, Pointer
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions
from tilert.kernels.native.dense import LINE_CELLS
from tilert.kernels.native.movers import copy_row
from tilert.kernels.native.reductions import SUM_LANES, reduce_lanes
from tilert.kernels.native.shuffles import lane_sums, transposed
from tilert.region import ceil_div, round_up

Zeroed = Literal["none", "hidden", "undefined"]
"""Which queries give zeros in place of NaN: none, those whose scores are all minus infinity, or all
whose softmax is NaN."""

KEY_BLOCK = 96
"""The keys between two updates of the peak. Their scores fit in the first-level cache, and every
register tile and vector width divides this."""
QUERY_VECTORS = 2
"""The vectors of queries in a register tile. With more, short sequences would leave lanes idle."""
QUERY_BLOCK = 32
"""The most queries in a register tile, on any instruction set."""
QUERY_GROUP = 256
"""The queries that take their turns on one block of keys, while that is in the cache."""
VALUE_CELLS = 64
"""The cells of a row of values that `QueryRowKernel` sums in registers at once."""
FAR_CELLS = 128
"""Rows that are this many cells apart use too few sets of the first-level cache."""
HIDING_SCORE = -1e37
"""A mask that turns a score of 0 into this or less hides the key, as float32's least value does."""
VISIBLE_SCORE = -1e30
"""Beside a peak above this, a hidden key's weight is exactly 0."""


class ScoreOperand(NamedTuple):
    """A bias, a mask or a scale: whether it varies from query to query, and from key to key."""

    dtype: DType
    per_query: bool
    per_key: bool


class _Head(NamedTuple):
    """The tensors of one attention head, each a matrix with a row for each query or key."""

    out: TensorArgument
    queries: TensorArgument
    keys: TensorArgument
    values: TensorArgument
    operands: list[TensorArgument]


@dataclass(frozen=True)
class _AttentionKernel(Kernel):
    """Its tensors are the output, the queries, the keys, the values, and then each operand."""

    rank: int
    depth: int
    value_depth: int
    """The cells of a query or key, and those of a value."""
    program: Program
    """Turns a product, in slot 0, and the operands into a score."""
    operands: tuple[ScoreOperand, ...]
    zeroed: Zeroed
    skips: bool
    """Whether a query passes over a block of keys that are all hidden at a product of 0."""
    sums: DType
    """The type of the running sums."""

    @contextmanager
    def heads(self, k: IrBuilder) -> Iterator[_Head]:
        """Emits a loop over the leading axes."""
        dtypes = [FLOAT32] * 4 + [operand.dtype for operand in self.operands]
        tensors = [k.tensor(dtype, self.rank) for dtype in dtypes]
        with k.loops(tensors[0].sizes[:-2]) as index:
            out, queries, keys, values, *operands = (
                TensorArgument(x.at(index), x.origin[-2:], x.sizes[-2:], x.strides[-2:])
                for x in tensors
            )
            yield _Head(out, queries, keys, values, operands)

    def score(self, product: Number, operands: Sequence[Number]) -> Number:
        return functions.run(self.program, [product, *operands]).splat(product.lanes)

    def hidden(
        self, k: IrBuilder, count: Number, step: int, lanes: int, hides: Callable[[Number], Number]
    ) -> Number:
        """For each lane, whether `hides` holds at every `step`th key of a block."""
        is_hidden, key = k.variable(k.constant(self.skips, BOOL, lanes)), k.variable(k.lift(0))
        if self.skips:
            with k.repeat() as again:
                is_hidden.value &= hides(key.value)
                key.value += step
                again.append(~(~is_hidden.value).all() & (key.value < count))
        return is_hidden.value

    def normalised(self, weighted: Number, weights: Number) -> Number:
        result = (weighted / weights).to(FLOAT32)
        if self.zeroed == "none":
            return result
        is_kept = weights > 0 if self.zeroed == "undefined" else weights.differs(0)
        return is_kept.choose(result, 0)


def _hides(score: Number, peak: Number) -> Number:
    return score.equals(-inf) | ((score <= HIDING_SCORE) & (peak > VISIBLE_SCORE))


def _shift(peak: Number) -> Number:
    """What is subtracted from the scores. It is 0 while all are minus infinity, to avoid NaN."""
    return peak.equals(-inf).choose(peak.like(0), peak)


class _QueryBlock(NamedTuple):
    """The state of a register tile's queries, which lie side by side in each array's rows."""

    queries: Pointer
    peaks: Pointer
    weights: Pointer
    weighted: Pointer


@dataclass(frozen=True)
class QueryLanesKernel(_AttentionKernel):
    """Attention with a query in each lane, so that the softmax needs no work across lanes.

    Only the queries, the output and operands that vary by query are transposed. Lanes past the last
    query repeat it.
    """

    @property
    def _state_bytes(self) -> int:
        """The bytes of one query's part of a _QueryBlock."""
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
            def blocks() -> Iterator[tuple[Number, _QueryBlock]]:
                with k.loop(stop, start=group, step=width) as first:
                    queries = (k.workspace + (first - group) * self._state_bytes).of(FLOAT32)
                    peaks = queries + self.depth * width
                    weights = (peaks + width).of(self.sums)
                    yield first, _QueryBlock(queries, peaks, weights, weights + width)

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
        self, k: IrBuilder, head: _Head, first: Number, block: _QueryBlock, first_key: Number
    ) -> None:
        """Emits the work of the queries from `first` on. `head` has just one block of keys."""
        lanes, width, count = k.lanes, QUERY_VECTORS * k.lanes, head.keys.sizes[0]
        operands = self._operands(k, head, first, first_key, count)
        old_peak, scores = block.peaks.load(width), k.buffer(FLOAT32, KEY_BLOCK * width)

        def hides(key: Number) -> Number:
            return _hides(self.score(old_peak.like(0), operands(key)), old_peak)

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
            shift, total = _shift(peak.value), k.variable(old_peak.like(0))
            with k.loop(count) as key:
                weight = functions.exp((scores + key * width).load(width) - shift)
                (scores + key * width).store(weight)
                total.value += weight
            decay = k.buffer(self.sums, width)
            decay.store(functions.exp(old_peak - shift).to(self.sums))
            _decay_and_add(block.weights, decay.load(width), total.value)

            for cell, rows in _even_groups(k, self.value_depth, _tile_rows(k)):
                values = [head.values.data + cell + n for n in range(rows)]
                for n, part in enumerate(
                    _multiply(k, values, head.values.strides[0], scores, count)
                ):
                    lane = n % QUERY_VECTORS * lanes
                    factor, part = (decay + lane).load(lanes), unless_passing(lane, part, -0.0)
                    _decay_and_add(block.weighted + cell * width + n * lanes, factor, part)

    def _operands(
        self, k: IrBuilder, head: _Head, first: Number, first_key: Number, count: Number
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

    def _store(self, k: IrBuilder, out: TensorArgument, first: Number, block: _QueryBlock) -> None:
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


@dataclass(frozen=True)
class QueryRowKernel(_AttentionKernel):
    """Attention for a query at a time, as in decoding. The lanes hold cells of a key, or keys."""

    @property
    def workspace_bytes(self) -> int:
        return self.sums.itemsize * round_up(self.value_depth, SUM_LANES)

    def emit(self, k: IrBuilder) -> None:
        lanes, weighted = SUM_LANES, k.workspace.of(self.sums)
        with self.heads(k) as head, k.loop(head.out.sizes[0]) as query:
            peak, weights = k.buffer(FLOAT32, 1), k.buffer(self.sums, 1)
            peak[0], weights[0] = -inf, 0
            with k.loop(self.value_depth, step=lanes) as cell:
                (weighted + cell).store(k.constant(0, self.sums, lanes))
            block = _QueryBlock(head.queries.at([query]), peak, weights, weighted)
            with k.loop(head.keys.sizes[0], step=KEY_BLOCK) as key:
                self._add_keys(k, head, query, block, key)
            for cell, mask in k.fixed_vectors(self.value_depth, lanes):
                result = self.normalised((weighted + cell).load(lanes), weights[0])
                (head.out.at([query]) + cell).store(result, mask)

    def _add_keys(
        self, k: IrBuilder, head: _Head, query: Number, block: _QueryBlock, first_key: Number
    ) -> None:
        lanes, count = SUM_LANES, (head.keys.sizes[0] - first_key).at_most(KEY_BLOCK)
        old_peak, scores = block.peaks[0], k.buffer(FLOAT32, KEY_BLOCK)
        zeros = k.constant(0, FLOAT32, lanes)

        def score(products: Number, key: Number) -> Number:
            """The scores of the keys from `key` on. Past the last, they are minus infinity."""
            mask = k.mask(count - key, lanes)
            operands = [
                (x.at([query]) + first_key + key).load(lanes, mask) if per_key else x.at([query])[0]
                for (_, _, per_key), x in zip(self.operands, head.operands, strict=True)
            ]
            return mask.choose(self.score(products, operands), -inf)

        def hides(key: Number) -> Number:
            return _hides(score(zeros, key), old_peak)

        passes = self.hidden(k, count, lanes, lanes, hides)
        with k.when(~passes.all()):
            peaks, partial = k.variable(old_peak.splat(lanes)), k.buffer(FLOAT32, lanes * lanes)
            with k.loop(count, step=lanes) as key:
                with k.loop(lanes) as n:
                    row = head.keys.at([first_key + (key + n).at_most(count - 1)])
                    _prefetch(k, head.values.at([first_key + key + n]), self.value_depth)
                    total = k.variable(zeros)
                    for cell, mask in k.fixed_vectors(self.depth, lanes):
                        a, b = ((x + cell).load(lanes, mask) for x in (block.queries, row))
                        total.value = a.fma(b, total.value)
                    (partial + n * lanes).store(total.value)
                products = lane_sums([(partial + n * lanes).load(lanes) for n in range(lanes)])
                (scores + key).store(found := score(products, key))
                peaks.value = peaks.value.at_least(found)
            block.peaks[0] = peak = reduce_lanes(peaks.value, "max")
            shift, total = _shift(peak), k.variable(zeros)
            with k.loop(count, step=lanes) as key:
                (scores + key).store(weight := functions.exp((scores + key).load(lanes) - shift))
                total.value += weight
            decay = functions.exp(old_peak - shift).to(self.sums)
            _decay_and_add(block.weights, decay, reduce_lanes(total.value, "sum"))

            for cell, rest in k.fixed_vectors(self.value_depth, VALUE_CELLS):
                size = rest or VALUE_CELLS
                parts = {start: k.variable(zeros) for start in range(0, size, lanes)}
                with k.loop(count) as key:
                    row = head.values.at([first_key + key]) + cell
                    _prefetch(k, head.keys.at([first_key + key + KEY_BLOCK]) + cell, size)
                    for start, part in parts.items():
                        mask = size - start if size - start < lanes else None
                        part.value = (row + start).load(lanes, mask).fma(scores[key], part.value)
                for start, part in parts.items():
                    _decay_and_add(block.weighted + cell + start, decay, part.value)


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


def _prefetch(k: IrBuilder, row: Pointer, cells: int) -> None:
    with k.loop(cells, step=LINE_CELLS) as cell:
        (row + cell).prefetch(2)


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
            cell = source[term * step].splat(k.lanes)
            for total, factor in zip(totals, factors, strict=True):
                total.value = cell.fma(factor, total.value)
            k.pin(totals)

    unrolled = k.lift(count) // 4 * 4
    with k.loop(unrolled, step=4) as term:
        for offset in range(4):
            add_term(term + offset)
    with k.loop(count, start=unrolled) as term:
        add_term(term)
    return [total.value for totals in sums for total in totals]


def _decay_and_add(running: Pointer, decay: Number, part: Number) -> None:
    running.store(running.load(part.lanes).fma(decay, part.to(running.dtype)))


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
