"""Bounds on a model: far above what real ones need, and low enough to refuse a bad one quickly."""

from tilert.errors import UnsupportedError
from tilert.graph.core import Graph
from tilert.ops.base import TensorSpec

RANK = 32
"""The axes of a tensor: half of NumPy's limit, since kernels split axes in two."""
ELEMENTS = 2**44
"""The elements of one tensor: more than a whole-slide image has in any layer."""
NODES = 250_000
"""The nodes of a file with its functions expanded, and of a trace with its loops unrolled."""
DEPTH = 24
"""The levels of subgraphs and functions inside each other."""
ITERATIONS = 10_000
"""The steps of one loop that is unrolled. It is also the greatest length of a sequence."""
EINSUM_OPERANDS = 64
"""As in NumPy. The search for an order of their products grows as the fourth power of this."""
BIN_SAMPLES = 4096
"""The samples that RoiAlign takes along one side of a bin. Detectors take 2."""
SPARSE_ELEMENTS = 2**31
"""The elements of a sparse weight once it is dense."""


class Exceeded(UnsupportedError):
    """A model is past one of these bounds. Reading it stops at once."""


def check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Exceeded(f"tilert takes at most {limit:,} {what}")


def count_nodes(graph: Graph, count: int) -> None:
    """Notes that a subgraph of `count` nodes is about to be traced. Its call counts as one more."""
    graph.traced += count + 1
    check(graph.traced, NODES, "nodes, with loops unrolled")


def check_tensor(spec: TensorSpec) -> None:
    check(spec.rank, RANK, "axes")
    check(spec.size, ELEMENTS, "elements in a tensor")
