"""3x3 convolution by Winograd's minimal filtering: F(4x4, 3x3) and F(2x2, 3x3).

Each block of outputs comes from a transformed block of inputs, with one product for each of its
cells in place of nine for each output. Blocks go through in batches small enough that the
transformed inputs and the products stay in cache. Weights are transformed beforehand, and packed
as (channel block, cell and input channel, channels of the block).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tilert.dtypes import FLOAT32, INT64
from tilert.kernels.native.dense import LINE_CELLS, Weights, multiply
from tilert.kernels.native.epilogue import Stores, WithEpilogue
from tilert.kernels.native.tiling import RegisterTile
from tilert.region import round_up

if TYPE_CHECKING:
    from tilert.kernels.native.builder import Builder, Tensor
    from tilert.kernels.native.values import Mask, Number

Transform = Callable[[Sequence["Number"]], list["Number"]]


class Scheme(NamedTuple):
    """The three transforms along one axis."""

    filters: tuple[tuple[float, float, float], ...]
    inputs: Transform
    outputs: Transform


def _inputs_4(d: Sequence["Number"]) -> list["Number"]:
    a, b = d[2].times_plus(-4, d[4]), d[1].times_plus(-4, d[3])
    c, e = d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2]).times_plus(4, c), e.times_plus(-4, d[5] - d[3])
    return [first, a + b, a - b, e.times_plus(2, c), e.times_plus(-2, c), last]


def _outputs_4(m: Sequence["Number"]) -> list["Number"]:
    s, d, u, v = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + s + u, v.times_plus(2, d), u.times_plus(4, s), v.times_plus(8, d) + m[5]]


SCHEMES = {
    2: Scheme(
        ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]],
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] - m[3]],
    ),
    4: Scheme(  # evaluated at 0, 1, -1, 2, -2 and infinity
        (
            *((1 / 4, 0, 0), (-1 / 6, -1 / 6, -1 / 6), (-1 / 6, 1 / 6, -1 / 6)),
            *((1 / 24, 1 / 12, 1 / 6), (1 / 24, -1 / 12, 1 / 6), (0, 0, 1)),
        ),
        _inputs_4,
        _outputs_4,
    ),
}
"""By the side of a block of outputs."""


def workspace_bytes(side: int, tile: RegisterTile, batch: int, depth: int) -> int:
    row, planes, rows = round_up(depth, LINE_CELLS), (side + 2) ** 2, batch + tile.rows
    return 4 * (row + planes * (rows * (row + tile.width) + 2 * LINE_CELLS))


@dataclass(frozen=True)
class Winograd(WithEpilogue):
    """Its parameters are the blocks of a batch, and the padding above and to the left."""

    side: int
    tile: RegisterTile
    unroll: int

    def emit(self, k: "Builder") -> None:
        side, tile = self.side, self.tile
        batch, *before = k.parameters(3)
        out, x = k.tensor(self.epilogue.dtype, 4), k.tensor(FLOAT32, 4)
        packed, stores = k.tensor(FLOAT32, 3), Stores(k, self.epilogue, out)
        counts = [out.sizes[0], *(k.ceil_div(size, side) for size in out.sizes[1:3])]
        blocks = counts[0] * counts[1] * counts[2]
        step = k.ceil_div(k.ceil_div(blocks, k.ceil_div(blocks, batch)), tile.rows) * tile.rows
        space = _Space(k, self, step.at_most(blocks).at_least(tile.rows), x.sizes[3])

        def corner(block: "Number") -> list["Number"]:
            image, row, column = k.unravel(block, counts)
            return [image, row * side, column * side]

        with k.loop(blocks, step=step) as first:
            count = (blocks - first).at_most(step)
            with k.loop(count) as block:
                image, *cell = corner(first + block)
                starts = [out.origin[n] + cell[n - 1] - before[n - 1] - x.origin[n] for n in (1, 2)]
                self._transform_inputs(k, space, x, image, starts, block)
            with k.loop(packed.sizes[0]) as number:
                self._multiply(k, space, packed, number, count, x.sizes[3])
                channel = number * tile.width
                for masks in tile.masks(k, out.sizes[3] - channel):
                    with k.loop(count) as block:
                        self._transform_outputs(k, space, block)
                        self._store(k, space, stores, out, corner(first + block), channel, masks)

    def _transform_inputs(
        self,
        k: "Builder",
        space: "_Space",
        x: "Tensor",
        image: "Number",
        starts: list["Number"],
        block: "Number",
    ) -> None:
        span, lanes, transform = self.side + 2, self.tile.lanes, SCHEMES[self.side].inputs
        columns = k.counting(8) + starts[1]  # a vector holds a row of the block
        with k.loop(span) as row:
            extent = (starts[0] + row).within(x.sizes[1]).choose(x.sizes[2], 0)
            first = x.at([image, starts[0] + row, starts[1]]).address()
            addresses = k.counting(8) * (x.strides[2] * 4) + first
            (space.cells + row * 8).store(
                columns.within(extent).choose(addresses, space.zeros.address())
            )
        for channel, mask in k.vectors(x.sizes[3], lanes):
            with k.loop(span) as column:
                cells = [space.cells.follow(column + 8 * row, FLOAT32) for row in range(span)]
                results = transform([(cell + channel).load(lanes, mask) for cell in cells])
                for down, result in enumerate(results):
                    (space.halfway + (column + down * span) * lanes).store(result)
            target = k.variable(space.inputs + (block * space.row + channel))
            with k.loop(span) as row:
                for result in transform(space.halfway_row(row)):
                    target.value.store(result)
                    target.value += space.input_plane

    def _multiply(
        self,
        k: "Builder",
        space: "_Space",
        packed: "Tensor",
        number: "Number",
        count: "Number",
        depth: "Number",
    ) -> None:
        tile, stride = self.tile, packed.strides[1]
        pace = k.ceil_div(k.lift(self.unroll * tile.width * tile.rows), count).at_most(LINE_CELLS)
        with k.loop((self.side + 2) ** 2) as cell:
            own = packed.at([number, cell * depth])
            ahead = k.variable(own + depth * stride)
            with tile.groups(k, count) as rows:
                first = space.inputs + (cell * space.input_plane + rows.first * space.row)
                products = space.products + (cell * space.product_plane + rows.first * tile.width)
                for is_short in k.branches(rows.is_short):
                    with tile.sums(k, products, tile.rows - is_short) as sums:
                        pixels = [first + space.row * row for row in range(len(sums))]
                        multiply(
                            k,
                            sums,
                            pixels,
                            Weights(k.variable(own), stride, ahead, pace),
                            depth,
                            self.unroll,
                        )

    def _transform_outputs(self, k: "Builder", space: "_Space", block: "Number") -> None:
        side, span, tile = self.side, self.side + 2, self.tile
        lanes, transform = tile.lanes, SCHEMES[side].outputs
        with k.loop(tile.width, step=lanes) as channel:
            source = k.variable(space.products + (block * tile.width + channel))
            with k.loop(span) as row:
                products = []
                for _ in range(span):
                    products.append(source.value.load(lanes))
                    source.value += space.product_plane
                for across, result in enumerate(transform(products)):
                    (space.halfway + (row + across * span) * lanes).store(result)
            with k.loop(side) as column:
                for down, result in enumerate(transform(space.halfway_row(column))):
                    (space.results + (channel + (column + down * side) * tile.width)).store(result)

    def _store(
        self,
        k: "Builder",
        space: "_Space",
        stores: Stores,
        out: "Tensor",
        corner: list["Number"],
        channel: "Number",
        masks: list["Mask"],
    ) -> None:
        image, top, left = corner
        write = stores.writer(channel, masks, self.tile.lanes)
        with k.loop((out.sizes[1] - top).at_most(self.side)) as row:
            with k.loop((out.sizes[2] - left).at_most(self.side)) as column:
                index = [image, top + row, left + column]
                rows = [stream.row(tensor, index) for stream, tensor in stores.moving]
                write(space.results + (row * self.side + column) * self.tile.width, rows)


class _Space:
    """The workspace. Planes are a line longer than they need be, or they would share cache sets."""

    def __init__(self, k: "Builder", kernel: Winograd, rows: "Number", depth: "Number") -> None:
        span, tile = kernel.side + 2, kernel.tile
        self._span, self._lanes = span, tile.lanes
        self.row = k.ceil_div(depth, LINE_CELLS) * LINE_CELLS
        self.input_plane = rows * self.row + LINE_CELLS
        self.product_plane = rows * tile.width + LINE_CELLS
        self.zeros = k.workspace.of(FLOAT32)
        self.inputs = self.zeros + self.row
        self.products = self.inputs + self.input_plane * span**2
        self.cells = k.buffer(INT64, span * 8)
        self.halfway = k.buffer(FLOAT32, span**2 * tile.lanes)
        self.results = k.buffer(FLOAT32, kernel.side**2 * tile.width)
        with k.loop(self.row, step=tile.lanes) as cell:
            (self.zeros + cell).store(k.constant(0, FLOAT32, tile.lanes))

    def halfway_row(self, number: "Number") -> list["Number"]:
        """What the transform along the first axis left for the one along the second."""
        row = self.halfway + number * (self._span * self._lanes)
        return [(row + cell * self._lanes).load(self._lanes) for cell in range(self._span)]
