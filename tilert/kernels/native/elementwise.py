"""The kernel that runs a program of elementwise functions in one pass over a tile."""

from dataclasses import dataclass
from functools import reduce
from operator import and_

from tilert.dtypes import DType
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.kernel import Kernel
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions
from tilert.kernels.native.epilogue import StreamedInput


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """Runs `program` on inputs that broadcast. An empty program copies the first input."""

    program: Program
    dtype: DType
    rank: int
    inputs: tuple[StreamedInput, ...]

    def emit(self, k: IrBuilder) -> None:
        out = k.tensor(self.dtype, self.rank)
        inputs = [(stream, k.tensor(stream.dtype, stream.rank)) for stream in self.inputs]
        *outer, width = out.sizes or [k.lift(1)]
        rowwise = [(stream, x) for stream, x in inputs if stream.per_row or not stream.uniform]
        if outer and all(stream.per_row and not stream.uniform for stream, _ in rowwise):
            # Rows that lie end to end in every tensor are one long row, however short each is.
            tensors = [out, *(x for _, x in rowwise)]
            joined = reduce(and_, (x.strides[-2].equals(width) for x in tensors))
            width = joined.choose(width * outer[-1], width)
            outer[-1] = joined.choose(k.lift(1), outer[-1])
        with k.loops(outer) as index:
            target = out.at(index)
            rows = [(stream, stream.row(x, index)) for stream, x in inputs]
            fixed = {n: row.load().splat(k.lanes) for n, (s, row) in enumerate(rows) if s.uniform}
            # With AVX-512, LLVM miscompiles a narrowing store under a constant mask of one lane:
            # it writes the wide cell. So a scalar gets no mask.
            vectors = k.vectors(width, k.lanes) if self.rank else k.fixed_vectors(1, k.lanes)
            for cell, mask in vectors:
                values = [
                    fixed[n] if stream.uniform else stream.load(row, cell, k.lanes, mask)
                    for n, (stream, row) in enumerate(rows)
                ]
                (target + cell).store(functions.run(self.program, values), mask)
