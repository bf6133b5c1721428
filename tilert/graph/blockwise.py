"""Computes a recipe a block at a time, so that its intermediate tensors never exist whole.

A box of the result is carried back through the steps by their footprints, and is halved until no
step's box exceeds BLOCK_BYTES. Take the column sums of an int8 matrix, with blocks of 2 MiB:

    step        whole                  first block
    weight      int8 (4096, 1024)      a view of columns 0 to 127
    cast        int32, 16 MiB          (4096, 128), 2 MiB
    sum         int32 (1, 1024)        (1, 128), written straight into the result

A step that both halves would compute, such as a softmax along the axis that is cut, is computed
beforehand in the same way, and is kept until both halves are done.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tilert.ops.base import WHOLE, Op, TensorSpec, replace_at
from tilert.ops.movers import Reshape, Transpose
from tilert.region import (
    Array,
    Region,
    Shape,
    Tile,
    box_cells,
    box_shape,
    ceil_div,
    hull,
    round_up,
    whole_box,
)

BLOCK_BYTES = 2 << 20
"""The most bytes of one step in a block. Smaller blocks spend their time in Python, and larger ones
leave the cache."""
MAX_OVERLAP = 1.25
"""If two halves together need more than this many times a step's box, it is computed beforehand."""


class Step:
    """One tensor of a recipe: an operator on earlier steps or, without one, a stored array."""

    def __init__(
        self, spec: TensorSpec, op: Op | None = None, inputs: Sequence["Step"] = ()
    ) -> None:
        specs = [source.spec for source in inputs]
        self.spec: TensorSpec = spec
        self.op, self.inputs = op, inputs
        self.footprints = op.footprint(spec, *specs) if op and spec.size else ()
        self.grain = op.grain(spec, *specs) if op and spec.size else (1,) * spec.rank

    def aligned(self, box: Region) -> Region:
        """The smallest box around `box` whose edges respect the grain."""
        return tuple(
            (0, size) if grain == WHOLE else (low - low % grain, min(round_up(high, grain), size))
            for (low, high), grain, size in zip(box, self.grain, self.spec.shape, strict=True)
        )


class _Bounds(NamedTuple):
    """What a block takes of one step."""

    box: Region
    nbytes: int
    reads: list[tuple[Step, Region]]
    """The box of each of its inputs."""


_Block: TypeAlias = dict[Step, _Bounds]
"""The steps that a box of the first one needs computed. Each comes before those that it reads."""
_Task: TypeAlias = Iterator["_Task"]
"""Work that yields the tasks that must be finished before it goes on."""


def write_blockwise(steps: Sequence[Step], stored: Mapping[Step, Array], out: Array) -> None:
    """Computes the last of `steps` into `out`. Each step comes after those that it reads.

    `stored` has the array of each step without an operator.
    """
    # glibc keeps as much freed memory as twice the largest allocation that it has taken back. This
    # one is never touched, and spares every block the page faults of fresh memory.
    np.empty(4 * BLOCK_BYTES, np.uint8)
    known = {step: Tile.of(array) for step, array in stored.items()}
    for step in steps[:-1]:
        if isinstance(step.op, Reshape | Transpose) and step.inputs[0] in known:
            source = known[step.inputs[0]].data
            if isinstance(step.op, Transpose) or source.flags.c_contiguous:
                known[step] = Tile.of(step.op.evaluate(source))
    block = _block(steps[::-1], steps[-1], whole_box(out.shape), known)
    tasks = [_fill(block, Tile.of(out), known)]  # They may nest deeper than Python's stack.
    while tasks:
        if (task := next(tasks[-1], None)) is None:
            tasks.pop()
        else:
            tasks.append(task)


def _fill(block: _Block, out: Tile, known: Mapping[Step, Tile]) -> _Task:
    """Computes the block's first step into `out`, from the tiles that are `known`."""
    if max(bounds.nbytes for bounds in block.values()) <= BLOCK_BYTES:
        return _compute(block, out, known)
    steps = list(block)
    halves, shared = _best_cut(block, known)
    if shared:
        read = {x for step in steps if step not in shared for x in step.inputs}
        for step in (x for x in reversed(steps) if x in shared and x in read):
            tile = _empty(step, block[step].box)
            yield _fill(_block(steps, step, block[step].box, known), tile, known)
            known = {**known, step: tile}
        yield _fill(_block(steps, steps[0], block[steps[0]].box, known), out, known)
    elif halves:
        for half in halves:
            yield _fill(half, _crop(out, half[steps[0]].box), known)
    else:
        _compute(block, out, known)


def _best_cut(block: _Block, known: Mapping[Step, Tile]) -> tuple[list[_Block], set[Step]]:
    """The halves of a block, and the steps that both would compute.

    It cuts the outermost axis along which those steps are small, or else the one along which they
    are smallest. A block that cannot be cut has no halves, and all its other steps count as shared.
    """
    first, *others = steps = list(block)
    box, cuts = block[first].box, list[tuple[int, list[_Block], set[Step]]]()
    for axis, ((start, stop), grain) in enumerate(zip(box, first.grain, strict=True)):
        if grain == WHOLE or stop - start <= grain:
            continue
        middle = start + ceil_div(stop - start, grain) // 2 * grain
        sides = (replace_at(box, axis, side) for side in ((start, middle), (middle, stop)))
        halves = [_block(steps, first, side, known) for side in sides]
        shared = {
            x
            for x in others
            if sum(half[x].nbytes for half in halves if x in half) > MAX_OVERLAP * block[x].nbytes
        }
        largest = max((block[x].nbytes for x in shared), default=0)
        if largest <= BLOCK_BYTES:
            return halves, shared
        cuts.append((largest, halves, shared))
    return min(cuts, key=lambda cut: cut[0])[1:] if cuts else ([], set(others))


def _block(steps: Sequence[Step], first: Step, box: Region, known: Mapping[Step, Tile]) -> _Block:
    """Carries a box of `first` back through `steps`, in which readers come before their inputs."""
    block, wanted = _Block(), {first: box}
    for step in (x for x in steps if x in wanted):
        box = step.aligned(wanted[step])
        sources = zip(step.inputs, step.footprints, strict=True)
        reads = [(x, footprint.region(box, x.spec.shape)) for x, footprint in sources]
        block[step] = _Bounds(box, box_cells(box) * step.spec.dtype.itemsize, reads)
        for source, read in reads:
            if source not in known and all(box_shape(read)):
                wanted[source] = hull(wanted[source], read) if source in wanted else read
    return block


def _compute(block: _Block, out: Tile, known: Mapping[Step, Tile]) -> None:
    """Runs each step on its box. A tile is dropped as soon as its last reader is done."""
    first, tiles = next(iter(block)), dict(known)
    last_reader = {x: step for step in reversed(block) for x in step.inputs}
    with np.errstate(all="ignore"):
        for step, (box, _, reads) in reversed(block.items()):
            inputs = [_crop(tiles[x], r) if all(box_shape(r)) else _empty(x, r) for x, r in reads]
            tiles[step] = _tile(step, box, inputs, out if step is first else None)
            for source in step.inputs:
                if last_reader[source] is step:
                    tiles.pop(source, None)


def _tile(step: Step, box: Region, inputs: list[Tile], out: Tile | None) -> Tile:
    """One box of a step, in `out` if that is given, and else as a view of its input if possible."""
    assert step.op
    if out is None and isinstance(step.op, Reshape | Transpose):
        op = Reshape(box_shape(box)) if isinstance(step.op, Reshape) else step.op
        return Tile(op.evaluate(inputs[0].data), _origin(box), step.spec.shape)
    out = out or _empty(step, box)
    step.op.fold(out, *inputs)
    return out


def _empty(step: Step, box: Region) -> Tile:
    return Tile(np.empty(box_shape(box), step.spec.dtype), _origin(box), step.spec.shape)


def _crop(tile: Tile, box: Region) -> Tile:
    """A view of the part of a tile that `box`, a box of the whole tensor, names."""
    within = tuple((low - n, high - n) for (low, high), n in zip(box, tile.origin, strict=True))
    return Tile(Tile.of(tile.data, within).data, _origin(box), tile.whole)


def _origin(box: Region) -> Shape:
    return tuple([start for start, _ in box])
