"""The operator for all elementwise work, where an output cell reads only the matching cells."""

from dataclasses import dataclass
from functools import lru_cache

from tilert.dtypes import BOOL, DType, kind, type_name
from tilert.jit.kernel import Launch
from tilert.kernels.instructions import Instruction, Program
from tilert.kernels.native import functions
from tilert.kernels.native.elementwise import ElementwiseKernel
from tilert.kernels.native.epilogue import StreamedInput
from tilert.kernels.numpy.elementwise import FUNCTIONS, PORTABLE_FUNCTIONS, approximated, evaluate
from tilert.ops.base import Op, TensorSpec, broadcast_shapes, common_type, require
from tilert.ops.footprint import Footprint
from tilert.region import Shape, Tile


@dataclass(frozen=True)
class Elementwise(Op):
    """Runs a Program on inputs that broadcast as in NumPy."""

    program: Program

    @classmethod
    @lru_cache(maxsize=1024)
    def call(cls, name: str, *types: DType, to: DType | None = None) -> "Elementwise":
        """The operator for the function `name` of FUNCTIONS, checked against its inputs' types.

        `to` is the type that a cast gives.
        """
        function, inputs = FUNCTIONS[name], [TensorSpec((), dtype) for dtype in types]
        require(len(inputs) == function.arity, f"it takes {function.arity} inputs")
        values = inputs
        if name == "where":
            require(inputs[0].dtype == BOOL, "its condition must be bool")
            values = inputs[1:]
        dtype = common_type(function.kinds, *values)
        if to is not None:
            require(kind(to) in function.kinds, f"it cannot give {type_name(to)}")
            dtype = to
        slots = tuple(range(len(inputs)))
        return cls((Instruction(name, slots, BOOL if function.gives_bool else dtype),))

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        return TensorSpec(broadcast_shapes(*(x.shape for x in inputs)), self.program[-1].dtype)

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        return tuple(Footprint.broadcast(x.shape, out.shape) for x in inputs)

    def flops(self, out: TensorSpec, *inputs: TensorSpec) -> float:
        return len(self.program)

    def temporaries(self, out: TensorSpec, *inputs: TensorSpec) -> int:
        return super().temporaries(out) + out.size * sum(s.dtype.itemsize for s in self.program)

    def compute(self, out: Tile, *inputs: Tile) -> None:
        evaluate(self.program, out.data, *(x.data for x in inputs))

    def fold(self, out: Tile, *inputs: Tile) -> None:
        evaluate(self.program, out.data, *(x.data for x in inputs), functions=PORTABLE_FUNCTIONS)

    def machine_dependence(self, *_: TensorSpec) -> str | None:
        function = approximated(self.program)
        return function and f"NumPy computes its {function}"

    def native(self, out: TensorSpec, *inputs: TensorSpec) -> Launch | None:
        if not functions.supports(self.program, [x.dtype for x in inputs]):
            return None
        return Launch(ElementwiseKernel(self.program, out.dtype, out.rank, streamed(out, *inputs)))

    def permuted(self, order: Shape) -> Op:
        return self


def streamed(out: TensorSpec, *inputs: TensorSpec) -> tuple[StreamedInput, ...]:
    """Describes to a native kernel how each of `inputs` broadcasts against `out`."""
    return tuple(StreamedInput.of(*x, out.shape) for x in inputs)
