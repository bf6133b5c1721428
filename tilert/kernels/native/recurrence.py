"""The kernel for recurrent layers, with the loop over time inside it.

Only products, the rows that they multiply, and the next state are stored. All elementwise steps
between them run in registers: an LSTM is one product, and one loop that makes both its states. The
state goes straight into the output, where the next step in time reads it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, groupby

from tilert.dtypes import FLOAT32, DType
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.kernel import Kernel
from tilert.jit.values import Mask, Number, Pointer
from tilert.kernels.cells import PANEL, Cell, CellStep
from tilert.kernels.native.functions import FUNCTIONS
from tilert.kernels.native.register_tiles import SUMS_IN_FLIGHT, add_products
from tilert.region import ceil_div, round_up

BATCH_CHUNK = 32
"""The sequences that go through time together, and so share each pass over the weights."""
TILE_ROWS = 4
"""The sequences in a register tile. Those that are left over go one at a time."""


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """Its tensors are the output, the state before it, the other inputs, and packed weights."""

    cell: Cell
    rows: tuple[tuple[DType, int], ...]
    """The type and the width of each input but the weights."""

    @property
    def steps(self) -> dict[int, CellStep]:
        """The steps, by the slot that they fill."""
        return dict(enumerate(self.cell.steps, len(self.rows) + self.cell.matrices))

    @property
    def buffered(self) -> dict[int, int]:
        """The slots that are stored in the workspace, with the cells that a row takes there."""
        products = {slot: x for slot, x in self.steps.items() if x.function == "product"}
        slots = {*products, *(x.slots[0] for x in products.values())} & self.steps.keys()
        return {slot: round_up(self.steps[slot].width, PANEL) for slot in sorted(slots)}

    @property
    def workspace_bytes(self) -> int:
        return 4 * BATCH_CHUNK * sum(self.buffered.values())

    def emit(self, k: IrBuilder) -> None:
        out = k.tensor(FLOAT32, 3)
        state, *inputs = (k.tensor(dtype, 3) for dtype, _ in self.rows)
        matrices = [k.tensor(FLOAT32, 3) for _ in range(self.cell.matrices)]
        with k.loop(out.sizes[1], step=BATCH_CHUNK) as first:
            count = (out.sizes[1] - first).at_most(BATCH_CHUNK)
            previous, stride = (
                k.variable(state.at([k.lift(0), first])),
                k.variable(state.strides[1]),
            )
            with k.loop(out.sizes[0]) as time:
                step = _TimeStep(k, self, time, count)
                step.stored[0] = _rows(previous.value, stride.value)
                for slot, x in enumerate(inputs, 1):
                    step.stored[slot] = _rows(x.at([time, first]), x.strides[1])
                previous.value, stride.value = out.at([time, first]), out.strides[1]
                step.emit(dict(enumerate(matrices, len(self.rows))), previous.value, stride.value)


_Rows = Callable[[Number], Pointer]
"""Gives the address of a slot's row, for a sequence of the chunk."""


def _rows(first: Pointer, stride: Number | int) -> _Rows:
    return lambda row: first + row * stride


class _TimeStep:
    """Emits the cell for the `count` sequences of a chunk."""

    def __init__(self, k: IrBuilder, kernel: RecurrenceKernel, time: Number, count: Number) -> None:
        self._k, self._kernel, self._time, self._count = k, kernel, time, count
        self._steps = kernel.steps
        self._widths = dict(enumerate(width for _, width in kernel.rows))
        self._widths |= {slot: step.width for slot, step in self._steps.items()}
        self.stored: dict[int, _Rows] = {}
        """Where the slots lie that are in memory by now. All others are computed as needed."""

    def emit(self, matrices: dict[int, TensorArgument], out: Pointer, stride: Number) -> None:
        buffered, state = self._kernel.buffered, self._kernel.cell.state
        targets: list[tuple[int, _Rows]] = []
        for slot, start in zip(buffered, accumulate(buffered.values(), initial=0), strict=False):
            buffer = self._k.workspace.of(FLOAT32) + start * BATCH_CHUNK
            targets.append((slot, _rows(buffer, buffered[slot])))
        starts = accumulate((self._widths[slot] for slot in state), initial=0)
        targets += [
            (x, _rows(out + start, stride)) for x, start in zip(state, starts, strict=False)
        ]

        def loop_of(target: tuple[int, _Rows]) -> tuple[int, bool]:
            """Neighbours for which this is equal share a loop."""
            slot = target[0]
            is_product = slot in self._steps and self._steps[slot].function == "product"
            return (slot, True) if is_product else (self._widths[slot], False)

        # A product has its buffer first. If it is also a part of the state, it is copied there.
        for (_, is_product), group in groupby(sorted(targets, key=lambda x: x[0]), loop_of):
            (slot, rows), *others = group
            if is_product:
                source, weights = self._steps[slot].slots
                self._multiply(rows, self.stored[source], matrices[weights], self._widths[slot])
                self.stored[slot] = rows
            if rest := others if is_product else [(slot, rows), *others]:
                self._store(rest)

    def _store(self, targets: list[tuple[int, _Rows]]) -> None:
        """Emits one loop that computes and stores some slots of one width."""
        k, width = self._k, self._widths[targets[0][0]]
        with k.loop(self._count) as row:
            for cell, mask in k.fixed_vectors(width, k.lanes):
                vector = self._vectors(row, cell, mask)
                for slot, rows in targets:
                    (rows(row) + cell).store(vector(slot, 0), mask)
        self.stored.update(targets)

    def _vectors(self, row: Number, cell: Number, mask: Mask) -> Callable[[int, int], Number]:
        """A function that emits the vector of a slot that lies some cells after `cell`."""
        lanes, known = self._k.lanes, dict[tuple[int, int, bool], Number]()

        def vector(slot: int, offset: int, is_uniform: bool = False) -> Number:
            if self._widths[slot] == 1:
                offset, is_uniform = 0, True
            if (key := (slot, offset, is_uniform)) in known:
                return known[key]
            if rows := self.stored.get(slot):
                data = rows(row) + offset
                found = data.load().splat(lanes) if is_uniform else (data + cell).load(lanes, mask)
            elif (step := self._steps[slot]).function == "slice":
                found = vector(step.slots[0], offset + step.start, is_uniform)
            else:
                operands = (vector(source, offset, is_uniform) for source in step.slots)
                found = FUNCTIONS[step.function](*operands).to(step.dtype)
            known[key] = found
            return found

        return vector

    def _multiply(self, target: _Rows, source: _Rows, weights: TensorArgument, width: int) -> None:
        """Emits a product, a panel of weights at a time.

        Every other step in time takes the panels backward, and so begins with those that are still
        in the cache.
        """
        k, panels = self._k, ceil_div(width, PANEL)
        vectors = ceil_div(min(width, PANEL), k.lanes)
        tiled = self._count // TILE_ROWS * TILE_ROWS
        tiles = (
            (0, tiled, TILE_ROWS, min(vectors, k.isa.registers // (2 * TILE_ROWS - 1))),
            (tiled, self._count, 1, min(vectors, SUMS_IN_FLIGHT)),
        )
        with k.loop(panels) as turn:
            panel = (self._time & 1).equals(0).choose(turn, panels - 1 - turn)
            for start, stop, rows, most in tiles:
                across = next(n for n in range(most, 0, -1) if vectors % n == 0)
                with k.loop(stop, start=start, step=rows) as row:
                    with k.loop(vectors * k.lanes, step=across * k.lanes) as column:
                        sources = [source(row + n) for n in range(rows)]
                        sums = _sums(k, sources, weights.at([panel]) + column, weights, across)
                        for n, totals in enumerate(sums):
                            first = target(row + n) + panel * PANEL + column
                            for m, total in enumerate(totals):
                                (first + m * k.lanes).store(total)


def _sums(
    k: IrBuilder, sources: list[Pointer], columns: Pointer, weights: TensorArgument, vectors: int
) -> list[list[Number]]:
    """Emits a register tile. Terms are added in order, so a sum does not depend on its shape."""
    k.clobber_registers()
    zeros = k.constant(0, FLOAT32, k.lanes)
    sums = [[k.variable(zeros) for _ in range(vectors)] for _ in sources]
    with k.loop(weights.sizes[1]) as term:
        row = columns + term * weights.strides[1]
        factors = [(row + n * k.lanes).load(k.lanes) for n in range(vectors)]
        for source, totals in zip(sources, sums, strict=True):
            add_products(totals, source[term].splat(k.lanes), factors)
    return [[total.value for total in totals] for totals in sums]
