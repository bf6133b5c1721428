"""The passes, which rewrite a Graph into one that is cheaper to run.

No pass sees the workers or the memory limit, so neither can change the bits of a result.
"""

from tilert.graph.core import Graph
from tilert.jit.isa import Isa
from tilert.passes.attention import fuse_attention
from tilert.passes.fusion import fuse
from tilert.passes.gathers import gather_stored_cells
from tilert.passes.halves import widen_halves
from tilert.passes.indices import localise_indexing
from tilert.passes.integers import find_integer_products
from tilert.passes.layer_norm import fuse_layer_norms
from tilert.passes.merged_axes import keep_axes_apart
from tilert.passes.packing import pack
from tilert.passes.padding import fold_padding
from tilert.passes.pools import split_large_pools
from tilert.passes.products import split_long_products
from tilert.passes.recompute import recompute_cheap_values
from tilert.passes.reductions import split_long_reductions
from tilert.passes.requantise import fold_requantising
from tilert.passes.rolls import flatten_rolls
from tilert.passes.running_totals import split_running_totals
from tilert.passes.scales import fold_scales
from tilert.passes.statistics import share_statistics
from tilert.passes.transposes import cancel_transposes
from tilert.passes.tuning import tune_convolutions


def optimise(graph: Graph, isa: Isa | None, *, winograd: bool = True) -> None:
    """Runs all passes on `graph`, in place. `isa` is None for NumPy kernels."""
    simplify(graph, native=isa is not None)
    specialise(graph, isa, winograd=winograd)


def simplify(graph: Graph, *, native: bool) -> None:
    """Runs the passes whose result is the same for every instruction set."""
    widen_halves(graph)
    localise_indexing(graph)
    fuse_attention(graph)
    share_statistics(graph)
    keep_axes_apart(graph)
    find_integer_products(graph)
    gather_stored_cells(graph)
    split_long_products(graph)
    split_running_totals(graph)
    cancel_transposes(graph)
    flatten_rolls(graph)
    fold_padding(graph)
    fold_scales(graph)
    fold_requantising(graph)
    if native:
        fuse_layer_norms(graph)
    recompute_cheap_values(graph)
    split_large_pools(graph)
    split_long_reductions(graph)
    tune_convolutions(graph)


def specialise(graph: Graph, isa: Isa | None, *, winograd: bool) -> None:
    """Runs the passes that fit a graph to one instruction set.

    They give a part of a graph the same bits as it has within the whole, which Dask relies on.
    """
    if isa:
        pack(graph, isa, winograd=winograd)
    fuse(graph, native=isa is not None)
