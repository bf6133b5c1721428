"""The exact boxes of every call of a chain, and the rolling buffers between them.

A tile is a tall strip. At each step every link computes just the rows that are newly needed, so
overlap is computed twice only between strips. A buffer keeps the rows that are still needed, and
slides them to its front before it overflows.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from tilert.errors import UnsupportedError
from tilert.ops.base import Layout, TensorSpec
from tilert.ops.movers import Expand
from tilert.region import Array, Shape, ceil_div, dense_strides, round_up
from tilert.scheduler import arena
from tilert.scheduler.bounds import (
    FAR,
    Bounds,
    Interval,
    axis_following,
    input_bounds,
    rounded_to_grain,
    union,
)
from tilert.scheduler.chain import Chain, Link, NodeInfo, Strips
from tilert.scheduler.grid import grid_axes
from tilert.scheduler.memo import memoised
from tilert.scheduler.plan import ALIGNMENT, Boxes, CutAxis, Span

MAX_LEAD_STEPS = 256
"""Early links start up to this many steps before the last one, while the overlap builds up."""
LEAD_POSITIONS = 1 << 12
"""Planning takes memory for each such step of each strip. Strips so many that they exceed this are
led by no more than their own length, since a longer overlap would not be worth computing.
"""
MAX_POSITIONS = 1 << 22
"""On one axis of a grid. Each is a row in a table of every tensor."""
NO_AXIS = -1


class TiledCall(NamedTuple):
    """A call, with tensors by their number in the chain."""

    link: int
    info: NodeInfo
    tensors: tuple[int, ...]
    boxes: tuple[Boxes, ...]

    @property
    def shifts_rows(self) -> bool:
        return self.tensors[0] in self.tensors[1:]


class Tiling(NamedTuple):
    pieces: tuple[TiledCall, ...]
    steps: int
    buffers: dict[int, Layout]
    """In scratch, for all tensors between the links."""
    scratch_bytes: int
    temporary_bytes: int
    table_bytes: int


class _Operand(NamedTuple):
    tensor: int
    box: Bounds
    held: Bounds | None = None
    """What its buffer holds, if not what it does after this step's slide."""


class _DerivedCall(NamedTuple):
    link: int
    info: NodeInfo
    out: _Operand
    inputs: list[_Operand]


class _Rolling(NamedTuple):
    """One axis of a rolling buffer, as arrays of (strip, step)."""

    axis: int
    base: Array
    """The row at the buffer's front."""
    end: Array
    """All rows before this one have been computed."""
    moved: Interval
    """The rows that slide before the step."""


@memoised
def lay_out_node(info: NodeInfo, grid: Shape) -> Tiling:
    """Layers repeat, so this is worth remembering; a chain's tables are too large for that."""
    count = len(info.specs) - 1
    return lay_out(Chain(count, (Link(info, tuple(range(count))),)), Strips(grid))


def lay_out(chain: Chain, strips: Strips) -> Tiling:
    rolls = strips.axis if strips.step else NO_AXIS
    calls, held = _derive_calls(chain, _tiles(chain.links[-1].info, strips), rolls)
    first, steps = _busy_steps([call.out.box for call in calls], rolls)
    pieces = []
    for link, info, out, inputs in calls:
        operands = out, *inputs
        boxes = (_boxes(x.box, x.held or held.get(x.tensor), rolls, first) for x in operands)
        pieces.append(TiledCall(link, info, tuple(x.tensor for x in operands), tuple(boxes)))
    shapes = {x: tuple(int(np.max(interval.size)) for interval in box) for x, box in held.items()}
    return _with_buffers(tuple(pieces), steps, shapes, _carried(calls, rolls))


def _derive_calls(
    chain: Chain, tiles: Bounds, rolls: int
) -> tuple[list[_DerivedCall], dict[int, Bounds]]:
    """From the last link backward. Returns the calls in order, and what each buffer holds."""
    last = chain.inputs + len(chain.links) - 1
    needed, calls = {last: tiles}, []
    held: dict[int, Bounds] = {}
    for link, (info, sources) in reversed(list(enumerate(chain.links))):
        tensor, shape = chain.inputs + link, info.out.shape
        box, rolling = needed.pop(tensor), None
        if tensor != last:
            box = rounded_to_grain(box, info.grains, shape)
            held[tensor] = list(box)
            if (axis := axis_following(box, rolls)) is not None:
                box[axis], rolling = _roll(box[axis], axis, info.grains[axis], shape[axis])
                held[tensor][axis] = Interval(rolls, rolling.base, rolling.end)
        inputs = []
        for source, footprint, spec in zip(sources, info.footprints, info.specs[1:], strict=True):
            read = input_bounds(footprint, box, spec.shape)
            inputs.append(_Operand(source, read))
            if source >= chain.inputs:
                needed[source] = (
                    union(needed[source], read, spec.shape) if source in needed else read
                )
        calls.append(_DerivedCall(link, info, _Operand(tensor, box), inputs))
        if rolling and rolling.moved.size.any():
            calls.append(_shift_rows(calls[-1], held[tensor], rolling))
    return calls[::-1], held


def _shift_rows(maker: _DerivedCall, held: Bounds, rolling: _Rolling) -> _DerivedCall:
    """Copies the rows that are still needed from where the step before had them."""
    link, info, (tensor, box, _), _ = maker
    moved, before = list(box), list(held)
    moved[rolling.axis] = rolling.moved
    before[rolling.axis] = held[rolling.axis]._replace(low=np.roll(rolling.base, 1, axis=1))
    copy = NodeInfo(Expand(info.out.shape), (info.out, info.out), info.native)
    return _DerivedCall(link, copy, _Operand(tensor, moved), [_Operand(tensor, moved, before)])


def _tiles(info: NodeInfo, strips: Strips) -> Bounds:
    box = []
    for axis, (ruler, count) in enumerate(
        zip(grid_axes(info.out, info.grains), strips.grid, strict=True)
    ):
        rolls = strips.step and axis == strips.axis
        if max(count, ruler.extent // strips.step if rolls else 0) > MAX_POSITIONS:
            raise UnsupportedError(
                f"tilert cuts an axis into at most {MAX_POSITIONS:,} pieces, "
                f"and a tensor of {info.out} needs more"
            )
        if rolls:
            edges = ruler.edges(count)[:, None]
            steps = ceil_div(int(np.diff(edges, axis=0).max()), strips.step)
            affordable = max(steps, LEAD_POSITIONS // count)
            lead = min(MAX_LEAD_STEPS, ceil_div(ruler.extent, strips.step), affordable)
            rows = np.clip(
                edges[:-1] + np.arange(-lead, steps + 1) * strips.step, edges[:-1], edges[1:]
            )
            box.append(Interval(axis, rows[:, :-1], rows[:, 1:]))
        elif count > 1:
            edges = ruler.edges(count)
            box.append(Interval(axis, edges[:-1], edges[1:]))
        else:
            box.append(Interval(None, 0, ruler.extent))
    return box


def _roll(interval: Interval, axis: int, grain: int, extent: int) -> tuple[Interval, _Rolling]:
    """From the rows that each step reads, those that it computes, and where they are kept."""
    used = interval.low < interval.high
    keep = np.minimum.accumulate(np.where(used, interval.low, FAR)[:, ::-1], axis=1)[:, ::-1]
    end = np.maximum.accumulate(np.where(used, -(-interval.high // grain) * grain, 0), axis=1)
    # The first step reads the whole overlap. Starting early, at the later steps' pace, spreads
    # that out, and the buffers before this one need not hold it all at once.
    if pace := int((np.diff(end) * (end[:, :-1] > 0)).max(initial=0)):
        ramp = np.arange(end.shape[1]) * pace
        end = np.maximum.accumulate((end - ramp)[:, ::-1], axis=1)[:, ::-1] + ramp
    end = np.clip(end, 0, extent)
    done = np.concatenate([np.zeros_like(end[:, :1]), end[:, :-1]], axis=1)
    keep = np.minimum(keep, end)
    start = np.maximum(done, keep)

    carry = int((done - keep).max())
    slack = carry if carry > (end - start).max() else 1
    base = keep // slack * slack
    shifts_rows = (base != np.roll(base, 1, axis=1)) & (keep < done)
    moved = Interval(interval.axis, keep * shifts_rows, done * shifts_rows)
    return Interval(interval.axis, start, end), _Rolling(axis, base, end, moved)


def _busy_steps(outputs: list[Bounds], rolls: int) -> tuple[int, int]:
    """The first step at which anything is computed, and how many there are from that one on."""
    sizes = [
        interval.size.any(axis=0) for box in outputs for interval in box if interval.axis == rolls
    ]
    if not sizes:
        return 0, 1
    first = int(np.any(sizes, axis=0).argmax())
    return first, len(sizes[0]) - first


def _carried(calls: list[_DerivedCall], rolls: int) -> set[int]:
    """The tensors of which some row is read at a later step than the one that computes it."""
    made = {call.out.tensor: call.out.box for call in calls}  # a slide comes before the maker
    carried = set()
    for tensor, box, _ in (operand for call in calls for operand in call.inputs):
        if tensor in made and (axis := axis_following(made[tensor], rolls)) is not None:
            read = box[axis]
            if np.any((read.low < made[tensor][axis].low) & (read.size > 0)):
                carried.add(tensor)
    return carried


def _boxes(box: Bounds, bases: Bounds | None, rolls: int, first_step: int) -> Boxes:
    fixed, cuts = [], []
    for axis, interval in enumerate(box):
        base = bases[axis] if bases else Interval(None, 0, 0)
        grid_axis = base.axis if interval.axis is None else interval.axis
        columns = interval.low, interval.size, interval.low - base.low
        if grid_axis is None:
            fixed.append(Span(*columns))
            continue
        spans = np.empty((*columns[-1].shape, len(columns)), np.int64)
        spans[..., 0], spans[..., 1], spans[..., 2] = columns
        if grid_axis == rolls:
            spans = np.ascontiguousarray(spans[:, first_step:]).reshape(-1, len(columns))
        fixed.append(Span(0, 0, 0))
        cuts.append(CutAxis(axis, grid_axis, spans))
    return Boxes(tuple(fixed), tuple(cuts))


def _with_buffers(
    pieces: tuple[TiledCall, ...], steps: int, shapes: dict[int, Shape], carried: set[int]
) -> Tiling:
    """Buffers that carry nothing from step to step share space. Kernels' workspace is first."""
    lifetimes: dict[int, arena.Lifetime] = {}
    dtypes = {piece.tensors[0]: piece.info.out.dtype for piece in pieces}
    for turn, piece in enumerate(pieces):
        for tensor in shapes.keys() & piece.tensors:
            first = lifetimes[tensor].first if tensor in lifetimes else turn
            span = (0, len(pieces)) if tensor in carried else (first, turn)
            lifetimes[tensor] = arena.Lifetime(
                prod(shapes[tensor]) * dtypes[tensor].itemsize, *span
            )
    offsets, nbytes = arena.allocate(list(lifetimes.values()))
    launches = [piece.info.launch for piece in pieces]
    workspace = round_up(max((x.workspace for x in launches if x), default=0), ALIGNMENT)
    buffers = {
        x: Layout((workspace + offset) // dtypes[x].itemsize, dense_strides(shapes[x]))
        for x, offset in zip(lifetimes, offsets, strict=True)
    }
    temporaries = max((_temporaries(piece) for piece in pieces if not piece.info.launch), default=0)
    tables = sum(
        cut.spans.nbytes for piece in pieces for boxes in piece.boxes for cut in boxes.cuts
    )
    return Tiling(pieces, steps, buffers, workspace + nbytes, temporaries, tables)


def _temporaries(piece: TiledCall) -> int:
    tensors = zip(piece.boxes, piece.info.specs, strict=True)
    return piece.info.temporaries([TensorSpec(boxes.largest(), x.dtype) for boxes, x in tensors])
