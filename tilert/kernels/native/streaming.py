"""The kernel that copies a large input into shared memory, past the caches."""

from dataclasses import dataclass

from tilert.dtypes import UINT8
from tilert.jit.ir_builder import IrBuilder
from tilert.jit.isa import LINE_BYTES
from tilert.jit.kernel import Kernel

STREAMS = 4
"""The copy advances through this many parts side by side, as `vector_product.py` explains."""


@dataclass(frozen=True)
class StreamingCopyKernel(Kernel):
    """Its arguments are the addresses of a target and a source, and a count of bytes.

    An ordinary store first fetches the line that it overwrites. These do not, which takes two
    fifths off the time of a copy that no cache holds.
    """

    def emit(self, k: IrBuilder) -> None:
        target, source = (k.arguments.follow(word, UINT8) for word in range(2))
        nbytes = k.arguments[2]
        head = (-target.address() & (LINE_BYTES - 1)).at_most(nbytes)
        part = (nbytes - head) // (STREAMS * LINE_BYTES) * LINE_BYTES
        k.move(target, source, head)
        with k.loop(head + part, start=head, step=LINE_BYTES) as first:
            for at in (first + part * stream for stream in range(STREAMS)):
                (target + at).stream((source + at).load(LINE_BYTES))
        done = head + part * STREAMS
        k.move(target + done, source + done, nbytes - done)
        k.fence()
