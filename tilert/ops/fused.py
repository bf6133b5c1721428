"""The operator that joins another to the elementwise work after it, such as a bias and a ReLU."""

from dataclasses import dataclass, replace

import numpy as np

from tilert.jit.kernel import Launch
from tilert.kernels.native.epilogue import Epilogue, WithEpilogue
from tilert.kernels.numpy.elementwise import evaluate
from tilert.ops.base import Op, TensorSpec
from tilert.ops.elementwise import Elementwise, streamed
from tilert.ops.footprint import Footprint
from tilert.region import Shape, Tile


@dataclass(frozen=True)
class Fused(Op):
    """Computes `head` and then `epilogue` in one tile, so that the head's output is never stored.

    The first `arity` inputs are the head's. The epilogue takes the head's output, then the other
    inputs.
    """

    head: Op
    arity: int
    epilogue: Elementwise

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        return self.epilogue.infer(self.head.infer(*inputs[: self.arity]), *inputs[self.arity :])

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        own, rest = inputs[: self.arity], inputs[self.arity :]
        return (*self.head.footprint(out, *own), *self.epilogue.footprint(out, *rest))

    def grain(self, out: TensorSpec, *inputs: TensorSpec) -> Shape:
        return self.head.grain(out, *inputs[: self.arity])

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        """Counts only the head's operations: by custom, a bias and an activation are free."""
        return self.head.flops(out, *inputs[: self.arity])

    def effort(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return self.head.effort(out, *inputs[: self.arity]) + len(self.epilogue.program)

    def temporaries(self, out: TensorSpec, *inputs: TensorSpec) -> int:
        sums = self._sums(out, inputs[0])
        head = self.head.temporaries(sums, *inputs[: self.arity])
        return sums.nbytes + max(head, self.epilogue.temporaries(out))

    def native(self, out: TensorSpec, *inputs: TensorSpec) -> Launch | None:
        launch = self.head.native(self._sums(out, inputs[0]), *inputs[: self.arity])
        if launch is None:
            return None
        assert isinstance(launch.kernel, WithEpilogue)
        epilogue = Epilogue(self.epilogue.program, streamed(out, *inputs[self.arity :]))
        workspace = launch.workspace + launch.operand_workspace * len(epilogue.operands)
        return Launch(replace(launch.kernel, epilogue=epilogue), launch.parameters, workspace)

    def machine_dependence(self, out: TensorSpec, *inputs: TensorSpec) -> str | None:
        own = self.head.machine_dependence(self._sums(out, inputs[0]), *inputs[: self.arity])
        return own or self.epilogue.machine_dependence()

    def compute(self, out: Tile, *inputs: Tile) -> None:
        dtype = self.head.sum_type(inputs[0].data.dtype)
        sums = (
            out if out.data.dtype == dtype else out._replace(data=np.empty(out.data.shape, dtype))
        )
        self.head.compute(sums, *inputs[: self.arity])
        evaluate(
            self.epilogue.program, out.data, sums.data, *[x.data for x in inputs[self.arity :]]
        )

    def _sums(self, out: TensorSpec, first: TensorSpec) -> TensorSpec:
        """The head's output, which the epilogue takes."""
        return out._replace(dtype=self.head.sum_type(first.dtype))
