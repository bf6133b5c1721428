"""Lays weights out in the order in which native kernels read them.

Ordinary reshapes and transposes do that. On constant weights they fold away, and otherwise they are
nodes of the run.
"""

from tilert.graph.core import Value
from tilert.jit.dots import FMA, Dot
from tilert.jit.isa import Isa
from tilert.kernels.native.register_tiles import ANY_REST, RegisterTile
from tilert.lowering import compose
from tilert.lowering.padding import pad_axis
from tilert.region import Shape
from tilert.sizes import is_free, nominal


def tile_for(isa: Isa, channels: int, dot: Dot = FMA) -> RegisterTile:
    """The register tile for a product with this many output channels, which may be a free size."""
    roomy = isa._replace(registers=isa.registers - dot.spare_registers)
    tile = RegisterTile.best(roomy, nominal(channels))
    return tile._replace(rest=ANY_REST) if is_free(channels) else tile


def own_batch(matrix: Shape, rank: int) -> Shape:
    """The leading axes of a product of `rank` axes, up to the last one over which `matrix` varies.

    Any later ones count as further rows.
    """
    leading = (1,) * (rank - len(matrix)) + matrix[:-2]
    return leading[: max((axis + 1 for axis, size in enumerate(leading) if size > 1), default=0)]


def packed_filters(filters: Value, groups: int, width: int, terms: int = 1) -> Value:
    """Filters as (blocks of all groups, taps times input channels, output channels of a block)."""
    rows = compose.reshape(filters, (groups, filters.shape[0] // groups, -1))
    packed = packed_columns(compose.transpose(rows, (0, 2, 1)), width, terms)
    return compose.reshape(packed, (-1, *packed.shape[2:]))


def packed_columns(matrix: Value, width: int, terms: int = 1) -> Value:
    """From (..., rows, columns) to (..., blocks, rows, columns of a block), padded with zeros.

    Every `terms` rows become one, in which each column has its cells side by side.
    """
    *leading, rows, columns = matrix.shape
    padded = pad_axis(matrix, -1, 0, -columns % width)
    if terms == 1:
        return compose.move_axis(compose.reshape(padded, (*leading, rows, -1, width)), -2, -3)
    cells = compose.reshape(padded, (*leading, rows // terms, terms, -1, width))
    first = len(leading)
    moved = compose.transpose(cells, (*range(first), first + 2, first, first + 3, first + 1))
    return compose.reshape(moved, (*moved.shape[:-2], width * terms))
