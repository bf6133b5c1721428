"""The operator for recurrent layers, whose loop over time is inside its kernel."""

from dataclasses import dataclass
from typing import ClassVar

from tilert.dtypes import FLOAT32
from tilert.jit.kernel import Launch
from tilert.kernels.cells import Cell
from tilert.kernels.instructions import Instruction
from tilert.kernels.native import functions
from tilert.kernels.native.recurrence import TILE_ROWS, RecurrenceKernel
from tilert.kernels.numpy.recurrence import recur
from tilert.ops.base import WHOLE, Op, TensorSpec, broadcast_shapes, common_type, require
from tilert.ops.footprint import Footprint
from tilert.ops.matmul import summed_by_blas
from tilert.region import Shape, Tile

STEP_EFFORT = 20
"""The operations that a cell's typical elementwise step takes for each unit. Many are an exp."""


@dataclass(frozen=True)
class Recurrence(Op):
    """Applies a cell again and again, and gives the state after each step: (time, batch, row).

    Its inputs are the state before the first step, further inputs of the cell, and its weights.
    All but the weights are (time, batch, row), and broadcast along the first two axes.
    """

    foldable: ClassVar[bool] = False
    sequential: ClassVar[bool] = True

    cell: Cell
    packed: bool = False
    """Whether the weights are in panels, for the native kernel. A pass arranges that."""

    def infer(self, state: TensorSpec, *inputs: TensorSpec) -> TensorSpec:
        rows = self._rows(state, *inputs)
        require(all(x.rank == 3 for x in rows) and state.shape[0] == 1, "its inputs clash")
        steps, batch = broadcast_shapes(*(x.shape[:2] for x in rows))
        return TensorSpec((steps, batch, state.shape[-1]), common_type("f", state))

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        rows = [Footprint.broadcast(x.shape[:2], out.shape[:2]) for x in self._rows(*inputs)]
        weights = (Footprint.whole(x.rank) for x in inputs[len(rows) :])
        return *(Footprint([*follows, None]) for follows in rows), *weights

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        return WHOLE, 1, WHOLE

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        products = (step for step in self.cell.steps if step.function == "product")
        terms = sum(inputs[step.slots[1]].shape[-2] * step.width for step in products)
        return 2 * terms / max(out.shape[-1], 1)

    def effort(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        """With too few sequences to fill a register tile, the kernel waits for the weights."""
        waiting = TILE_ROWS / min(max(out.shape[1], 1), TILE_ROWS)
        return waiting * self.flops(out, *inputs) + STEP_EFFORT * len(self.cell.steps)

    def temporaries(self, out: TensorSpec, *inputs: TensorSpec) -> int:
        weights = sum(x.nbytes for x in inputs[len(self._rows(*inputs)) :])
        return weights + 4 * 8 * out.shape[1] * sum(step.width for step in self.cell.steps)

    def machine_dependence(self, out: TensorSpec, *_: TensorSpec) -> str | None:
        return summed_by_blas(out)

    def compute(self, out: Tile, state: Tile, *inputs: Tile) -> None:
        assert not self.packed
        recur(self.cell, out.data, state.data, [x.data for x in inputs])

    def native(self, out: TensorSpec, *inputs: TensorSpec) -> Launch | None:
        if not self.packed:
            return None
        rows = tuple((x.dtype, x.shape[-1]) for x in self._rows(*inputs))
        kernel = RecurrenceKernel(self.cell, rows)
        return Launch(kernel, (), kernel.workspace_bytes)

    def describe(self, state: TensorSpec, *_: TensorSpec) -> str:
        return f"state of {state.shape[-1]}"

    def suits_native_kernel(self, *inputs: TensorSpec) -> bool:
        """A cast stands in for each product and slice, so that the slots keep their numbers."""
        stand_ins = {"product": "cast", "slice": "cast"}
        program = tuple(
            Instruction(stand_ins.get(step.function, step.function), step.slots, step.dtype)
            for step in self.cell.steps
        )
        return inputs[0].dtype == FLOAT32 and functions.supports(program, [x.dtype for x in inputs])

    def _rows(self, *inputs: TensorSpec) -> tuple[TensorSpec, ...]:
        """The inputs that are not weights."""
        return inputs[: len(inputs) - self.cell.matrices]
