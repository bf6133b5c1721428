"""The kernel for 3x3 convolution by Winograd's minimal filtering: F(4x4, 3x3) or F(2x2, 3x3).

The output is cut into square blocks of `side` pixels a side, each of which reads a square of `side
+ 2`, its span. That square and the filter are both transformed, multiplied cell by cell, summed
over the input channels, and transformed back. A 4x4 block thus takes 36 products for each pair of
channels, where the direct way takes 16 * 9 = 144. `winograd_transforms.py` works through an
example.

Blocks go in batches, small enough for the transformed inputs and the products to stay in cache. For
each cell, a batch is one matrix product, in which blocks take the place of pixels. Weights are
transformed beforehand, and packed as (channel block, cell and input channel, channels of the
block).
"""

from dataclasses import dataclass
from itertools import accumulate

from tilert.dtypes import FLOAT32, INT64
from tilert.jit.ir_builder import IrBuilder, TensorArgument
from tilert.jit.isa import LINE_CELLS
from tilert.jit.values import Mask, Number, Pointer
from tilert.kernels.native.dense import WeightCursor, multiply, prefetch_pace
from tilert.kernels.native.epilogue import EpilogueWriter, WithEpilogue
from tilert.kernels.native.register_tiles import PixelGroup, RegisterTile
from tilert.kernels.native.winograd_transforms import WINOGRAD_VARIANTS
from tilert.region import round_up

MAX_BATCH = 48
"""The most blocks in a batch, which shares one pass over the weights. It sizes a stack buffer."""


def workspace_bytes(side: int, tile: RegisterTile, batch: int, depth: int) -> int:
    """The bytes that `WinogradBuffers` lays out, for `batch` blocks of `depth` input channels."""
    row, planes, rows = round_up(depth, LINE_CELLS), (side + 2) ** 2, batch + tile.rows
    return 4 * (row + planes * (rows * (row + tile.width) + 2 * LINE_CELLS))


@dataclass(frozen=True)
class WinogradKernel(WithEpilogue):
    """A 3x3 convolution with a stride of 1, whose filters are already transformed.

    Its parameters are the blocks in a batch, and the padding above and to the left.
    """

    side: int
    """The output pixels along each side of a block: 2 or 4."""
    tile: RegisterTile
    unroll: int
    """How many input channels one turn of the inner loop takes."""
    looks_ahead: bool = False
    """Whether it prefetches the next batch's inputs, and this one's outputs, as it multiplies."""
    parts: int = 1
    """How many tensors hold the input's channels. All but the last hold whole cache lines."""

    def emit(self, k: IrBuilder) -> None:
        side, tile = self.side, self.tile
        batch, *before = k.parameters(3)
        out = k.tensor(self.epilogue.stored_type(), 4)
        parts = [k.tensor(FLOAT32, 4) for _ in range(self.parts)]
        *offsets, depth = accumulate((x.sizes[3] for x in parts), initial=k.lift(0))
        packed, writer = k.tensor(FLOAT32, 3), EpilogueWriter(k, self.epilogue, out)
        counts = [out.sizes[0], *(k.ceil_div(size, side) for size in out.sizes[1:3])]
        blocks = counts[0] * counts[1] * counts[2]
        step = k.ceil_div(k.ceil_div(blocks, k.ceil_div(blocks, batch)), tile.rows) * tile.rows
        space = WinogradBuffers(k, self, step, depth)

        def corner(block: Number) -> list[Number]:
            """The index of a block's first pixel in the output tile."""
            image, row, column = k.unravel(block, counts)
            return [image, row * side, column * side]

        def under(corner: list[Number]) -> list[Number]:
            """The index, in the input tile, of the first pixel that a block reads."""
            (image, *cell), origin = corner, parts[0].origin
            return [
                image,
                *(out.origin[n] + cell[n - 1] - before[n - 1] - origin[n] for n in (1, 2)),
            ]

        lookahead = Prefetcher(k, self, parts, out) if self.looks_ahead else None
        with k.loop(blocks, step=step) as first:
            count = (blocks - first).at_most(step)
            with k.loop(count) as block:
                own = corner(first + block)
                for x, offset in zip(parts, offsets, strict=True):
                    self._transform_inputs(k, space, x, under(own), block, offset, x is parts[-1])
                if lookahead:
                    lookahead.note(block, under(corner(first + step + block)), own)
            with k.loop(packed.sizes[0]) as number:
                channel = number * tile.width
                self._multiply(k, space, packed, number, count, depth, lookahead)
                for masks in tile.masks(k, out.sizes[3] - channel):
                    with k.loop(count) as block:
                        self._transform_outputs(k, space, block)
                        self._store(k, space, writer, out, corner(first + block), channel, masks)

    def _transform_inputs(
        self,
        k: IrBuilder,
        space: "WinogradBuffers",
        x: TensorArgument,
        corner: list[Number],
        block: Number,
        offset: Number,
        is_last: bool,
    ) -> None:
        """Transforms the square of `x` at `corner` into the inputs of the batch's `block`.

        `offset` is the number of channels in the parts before `x`.
        """
        image, *starts = corner
        span, lanes, transform = self.side + 2, self.tile.lanes, WINOGRAD_VARIANTS[self.side].inputs
        # One vector of 8 addresses covers a row of the block, which has at most 6 pixels.
        columns = k.iota(8) + starts[1]
        with k.loop(span) as row:
            extent = (starts[0] + row).within(x.sizes[1]).choose(x.sizes[2], 0)
            first = x.at([image, starts[0] + row, starts[1]]).address()
            addresses = k.iota(8) * (x.strides[2] * 4) + first
            (space.cells + row * 8).store(
                columns.within(extent).choose(addresses, space.zeros.address())
            )
        for channel, mask in k.vectors(x.sizes[3], lanes, has_rest=is_last):
            with k.loop(span) as column:
                cells = [space.cells.follow(column + 8 * row, FLOAT32) for row in range(span)]
                results = transform([(cell + channel).load(lanes, mask) for cell in cells])
                for down, result in enumerate(results):
                    (space.halfway + (column + down * span) * lanes).store(result)
            with k.loop(span) as row:
                targets = self._input_places(space, block, offset + channel, row)
                for target, result in zip(targets, transform(space.halfway_row(row)), strict=True):
                    target.store(result)

    def _input_places(
        self, space: "WinogradBuffers", block: Number, channel: Number, row: Number
    ) -> list[Pointer]:
        """Where each cell in one row of a transformed block keeps a vector of channels."""
        span = self.side + 2
        first = space.inputs + (block * space.row + channel + row * span * space.input_plane)
        return [first + space.input_plane * cell for cell in range(span)]

    def _multiply(
        self,
        k: IrBuilder,
        space: "WinogradBuffers",
        packed: TensorArgument,
        number: Number,
        count: Number,
        depth: Number,
        lookahead: "Prefetcher | None",
    ) -> None:
        """Computes the products of `count` blocks, for the block of output channels `number`."""
        tile, stride = self.tile, packed.strides[1]
        pace = prefetch_pace(k, tile, count)
        with k.loop((self.side + 2) ** 2) as cell:
            own = packed.at([number, cell * depth])
            ahead = k.variable(own + depth * stride)
            with tile.groups(k, count) as rows:
                if lookahead:
                    lookahead.fetch(cell, rows, number * tile.width)
                first = space.inputs + (cell * space.input_plane + rows.first * space.row)
                products = space.products + (cell * space.product_plane + rows.first * tile.width)
                for is_short in k.branches(rows.is_short):
                    with tile.sums(k, products, tile.rows - is_short) as sums:
                        pixels = [first + space.row * row for row in range(len(sums))]
                        weights = WeightCursor(k.variable(own), stride, ahead, pace)
                        multiply(k, sums, pixels, weights, depth, self.unroll)

    def _transform_outputs(self, k: IrBuilder, space: "WinogradBuffers", block: Number) -> None:
        """Transforms one block's products back into pixels, in `space.results`."""
        side, span, tile = self.side, self.side + 2, self.tile
        lanes, transform = tile.lanes, WINOGRAD_VARIANTS[side].outputs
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
        k: IrBuilder,
        space: "WinogradBuffers",
        writer: EpilogueWriter,
        out: TensorArgument,
        corner: list[Number],
        channel: Number,
        masks: list[Mask],
    ) -> None:
        """Runs the epilogue on those pixels of a block that lie in the tile, and stores them."""
        image, top, left = corner
        write = writer.for_channels(channel, masks, self.tile.lanes)
        with k.loop((out.sizes[1] - top).at_most(self.side)) as row:
            with k.loop((out.sizes[2] - left).at_most(self.side)) as column:
                rows = writer.rows_at([image, top + row, left + column])
                write(space.results + (row * self.side + column) * self.tile.width, rows)


class Prefetcher:
    """Emits prefetches of a Winograd kernel's pixels during its multiplications.

    The multiplications work from cache, while the transforms of a large image would wait for every
    line. So while one cell is multiplied, the matching pixel of each block is fetched.
    """

    def __init__(
        self, k: IrBuilder, kernel: WinogradKernel, parts: list[TensorArgument], out: TensorArgument
    ) -> None:
        self._k, self._kernel, self._out = k, kernel, out
        self._sources = [(x, k.buffer(INT64, MAX_BATCH)) for x in parts]
        self._targets = k.buffer(INT64, MAX_BATCH)

    def note(self, block: Number, source: list[Number], target: list[Number]) -> None:
        """Records the corners of a block of the next batch's input and this batch's output."""
        for x, corners in self._sources:
            corners[block] = x.at(source).address()
        self._targets[block] = self._out.at(target).address()

    def fetch(self, cell: Number, rows: PixelGroup, channel: Number) -> None:
        """Prefetches the pixel that matches `cell`, in each of the blocks `rows`."""
        k, out, side = self._k, self._out, self._kernel.side
        down, across = cell // (side + 2), cell % (side + 2)
        is_last = channel + self._kernel.tile.width >= out.sizes[3]
        # A block's first two columns are the last two of the block before it.
        with k.when(is_last & (across >= 2)), k.loop(rows.size) as row:
            for x, corners in self._sources:
                corner = corners.follow(rows.first + row, FLOAT32)
                with k.loop(x.sizes[3], step=LINE_CELLS) as line:
                    (corner + (down * x.strides[1] + across * x.strides[2] + line)).prefetch(2)
        with k.when((down < side) & (across < side)), k.loop(rows.size) as row:
            corner = self._targets.follow(rows.first + row, out.data.dtype)
            pixel = corner + (down * out.strides[1] + across * out.strides[2] + channel)
            for offset in range(0, self._kernel.tile.width, LINE_CELLS):
                (pixel + offset).prefetch(2)


class WinogradBuffers:
    """The scratch memory of a Winograd kernel.

    The workspace holds a pixel of `zeros` for the padding, then the transformed `inputs`, then the
    `products`. The last two have a plane for each cell, with a row for each block of the batch.
    Planes are one cache line longer than they need be, or they would fall into the same cache sets.

    The stack holds what one block needs: the addresses of its input pixels (`cells`), its values
    between the two axes of a transform (`halfway`), and its output pixels (`results`).
    """

    def __init__(self, k: IrBuilder, kernel: WinogradKernel, rows: Number, depth: Number) -> None:
        span, tile = kernel.side + 2, kernel.tile
        self._span, self._lanes = span, tile.lanes
        self.rows, self.row = rows, k.ceil_div(depth, LINE_CELLS) * LINE_CELLS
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

    def halfway_row(self, number: Number) -> list[Number]:
        """Loads one line of `halfway`, as the input of the transform along the second axis."""
        row = self.halfway + number * (self._span * self._lanes)
        return [(row + cell * self._lanes).load(self._lanes) for cell in range(self._span)]
