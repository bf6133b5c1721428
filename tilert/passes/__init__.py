"""Graph to Graph. No pass sees workers or limits, so none of those can change a result's bits."""

from tilert.graph.core import Graph
from tilert.jit.isa import Isa
from tilert.passes.fusion import fuse
from tilert.passes.layer_norm import fuse_layer_norms
from tilert.passes.packing import pack
from tilert.passes.padding import fold_padding
from tilert.passes.pools import split_large_pools
from tilert.passes.products import split_long_products
from tilert.passes.recompute import recompute_cheap_values
from tilert.passes.reductions import split_long_reductions
from tilert.passes.scales import fold_scales
from tilert.passes.transposes import cancel_transposes


def optimise(graph: Graph, isa: Isa | None, *, winograd: bool = True) -> None:
    """Replaces the graph's outputs with cheaper equals. No `isa` means NumPy kernels."""
    simplify(graph, native=isa is not None)
    specialise(graph, isa, winograd=winograd)


def simplify(graph: Graph, *, native: bool) -> None:
    """The first half, which comes out the same for every instruction set."""
    split_long_products(graph)
    cancel_transposes(graph)
    fold_padding(graph)
    fold_scales(graph)
    if native:
        fuse_layer_norms(graph)
    recompute_cheap_values(graph)
    split_large_pools(graph)
    split_long_reductions(graph)


def specialise(graph: Graph, isa: Isa | None, *, winograd: bool) -> None:
    """The second half. A part of a graph gives the same bits as it does within the whole."""
    if isa:
        pack(graph, isa, winograd=winograd)
    fuse(graph, native=isa is not None)
