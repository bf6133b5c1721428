"""Graph to Graph. No pass sees workers or limits, so none of those can change a result's bits."""

from tilert.graph.core import Graph
from tilert.kernels.native.isa import Isa
from tilert.passes.fusion import fuse
from tilert.passes.packing import pack
from tilert.passes.scales import fold_scales
from tilert.passes.transposes import cancel_transposes


def optimise(graph: Graph, isa: Isa | None) -> None:
    """Replaces the graph's outputs with cheaper equals. No `isa` means NumPy kernels."""
    cancel_transposes(graph)
    fold_scales(graph)
    if isa:
        pack(graph, isa)
    fuse(graph, native=isa is not None)
