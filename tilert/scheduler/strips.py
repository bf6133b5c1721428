"""Lays a chain out exactly: the box of every call at every step, and the rolling buffers.

A chain's tile is a strip, through which a worker advances in steps. At each step, every link
computes only the rows that are newly needed. So rows are computed twice only where strips meet.
The tensor between two links lives in a rolling buffer, which keeps the rows that later steps still
read, and shifts them to its front before it would overflow.

Take two padded 3x3 convolutions, A and then B, on one strip of 8 rows, in steps of 2:

| step | B computes rows | so it reads | the buffer shifts | A computes | the buffer holds |
|---|---|---|---|---|---|
| 0 | | | | 0 | 0 |
| 1 | 0-1 | 0-2 | | 1-2 | 0-2 |
| 2 | 2-3 | 1-4 | 1-2 | 3-4 | 1-4 |
| 3 | 4-5 | 3-6 | 3-4 | 5-6 | 3-6 |
| 4 | 6-7 | 5-7 | 5-6 | 7 | 5-7 |

A computes each row once, and its buffer has 4 rows however tall the image is. Step 0 is a *lead
step*: A starts early, so that it never has to compute more rows at once than a usual step does.

A link that is a view, such as a slice of the channels, has no call and no buffer. Its readers
address the buffer of its input.
"""

from collections.abc import Container
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from tilert.errors import UnsupportedError
from tilert.ops.base import Layout, TensorSpec
from tilert.ops.movers import Expand
from tilert.region import Array, Shape, ceil_div, dense_strides, round_up
from tilert.scheduler import arena
from tilert.scheduler.aliases import dense_view
from tilert.scheduler.bounds import FAR, Bounds, BoundsInference, Interval, axis_following
from tilert.scheduler.chain import Chain, Link, NodeInfo, Strips
from tilert.scheduler.grid import grid_axes
from tilert.scheduler.memo import interned, memoised
from tilert.scheduler.plan import ALIGNMENT, Boxes, CutAxis, Span

MAX_LEAD_STEPS = 256
"""The most steps by which a chain's first links may start before its last one."""
LEAD_POSITIONS = 1 << 12
"""The most lead steps of all strips together, since planning takes memory for each. Beyond this, a
strip leads by at most its own length: a longer overlap would not be worth computing."""
MAX_POSITIONS = 1 << 22
"""The most positions on one axis of a grid, steps included. Each is a row in every table."""
BULKY_SHARE = 1 / 32
"""A buffer with this share of a chain's scratch may be to blame if the chain needs too much."""
NO_AXIS = -1
"""Stands for the rolling axis of a tile that is computed in one step."""


class TiledCall(NamedTuple):
    """A kernel call of a chain, with its boxes. Tensors go by their number, the output first."""

    link: int
    info: NodeInfo
    tensors: tuple[int, ...]
    boxes: tuple[Boxes, ...]

    @property
    def shifts_rows(self) -> bool:
        return self.tensors[0] in self.tensors[1:]

    @property
    def temporary_bytes(self) -> int:
        tensors = zip(self.boxes, self.info.specs, strict=True)
        return self.info.temporaries([TensorSpec(boxes.largest(), x.dtype) for boxes, x in tensors])


class Tiling(NamedTuple):
    """A chain, laid out. At each step of a tile, its calls are made in turn."""

    calls: tuple[TiledCall, ...]
    steps: int
    buffers: dict[int, Layout]
    """Where each tensor between two links lies in a worker's scratch, views included."""
    scratch_bytes: int
    temporary_bytes: int
    """The most that any of its NumPy kernels allocates."""
    bulky: int | None
    """The last tensor whose buffer is among the largest. Earlier ones may be so for its sake."""

    def tables(self) -> dict[int, int]:
        """The bytes of each table of spans, by its id. Calls and jobs share equal tables."""
        boxes = (each for call in self.calls for each in call.boxes)
        return {id(x.spans): x.spans.nbytes for each in boxes for x in (*each.cuts, *each.shifts)}


class _Operand(NamedTuple):
    """The part of a tensor that a call reads or writes."""

    tensor: int
    box: Bounds
    held: Bounds | None = None
    """What its buffer holds. Only a shift sets it, since that reads the buffer as it was."""


class _DerivedCall(NamedTuple):
    """A call whose boxes are still Bounds."""

    link: int
    info: NodeInfo
    out: _Operand
    inputs: list[_Operand]


class _Rolling(NamedTuple):
    """The rolling axis of a buffer. The arrays have an entry for each strip and step."""

    axis: int
    base: Array
    """The row at the buffer's front."""
    end: Array
    """All rows before this one have been computed."""
    shifted: Interval
    """The rows that move to the front before the step."""


class _BufferView(NamedTuple):
    """A link that lies within the buffer of another."""

    owner: int
    layout: Layout
    """The layout within the owner's buffer, whose front has offset 0."""


@memoised
def lay_out_node(info: NodeInfo, grid: Shape) -> Tiling:
    """Lays out a lone node. Layers repeat, so this is cached; a chain's tables are too large."""
    count = len(info.specs) - 1
    return lay_out(Chain(count, (Link(info, tuple(range(count))),)), Strips(grid))


def lay_out(chain: Chain, strips: Strips) -> Tiling:
    """The calls and buffers of a chain that is cut into these strips.

    Here and below, `rolls` is the axis of the grid along which a strip advances.
    """
    rolls = strips.axis if strips.step else NO_AXIS
    tiles = _tiles(chain.links[-1].info, strips)
    # Whether a reshape can be a view depends on the shapes of the buffers, and they on the views.
    whole = {chain.inputs + n: link.info.out.shape for n, link in enumerate(chain.links)}
    views, hoped = _views(chain, whole, whole), None
    while views.keys() != hoped:
        hoped = set(views)
        calls, held = _derive_calls(chain, tiles, rolls, hoped)
        shapes = {x: tuple(int(np.max(each.size)) for each in box) for x, box in held.items()}
        views = _views(chain, whole | shapes, hoped)
    made = [call for call in calls if call.out.tensor not in views]
    first, steps = _busy_steps([call.out.box for call in made], rolls)

    def boxes(x: _Operand) -> Boxes:
        if x.tensor not in views:
            return _boxes(x.box, x.held or held.get(x.tensor), rolls, first)
        return _boxes(x.box, None, rolls, first)._replace(shifts=shifts[views[x.tensor].owner])

    shifts = {x: _shifts(held[x], shapes[x], rolls, first) for x, _ in views.values()}
    for tensor, (owner, (offset, strides)) in views.items():
        fixed = (x.low if x.axis is None else 0 for x in held[owner])
        offset -= sum(map(mul, fixed, dense_strides(shapes[owner])))
        views[tensor] = _BufferView(owner, Layout(offset, strides))
    tiled = [
        TiledCall(
            link, info, tuple(x.tensor for x in (out, *inputs)), tuple(map(boxes, (out, *inputs)))
        )
        for link, info, out, inputs in made
    ]
    return _with_buffers(tuple(tiled), steps, shapes, _carried(calls, rolls), views)


def _views(
    chain: Chain, shapes: dict[int, Shape], allowed: Container[int]
) -> dict[int, _BufferView]:
    """The tensors in `allowed` that can be views of other links' buffers, which have `shapes`."""
    views: dict[int, _BufferView] = {}
    for tensor, (info, sources) in enumerate(chain.links[:-1], chain.inputs):
        if tensor in allowed and len(sources) == 1 and (source := sources[0]) >= chain.inputs:
            owner, layout = views.get(source) or (source, Layout(0, dense_strides(shapes[source])))
            if view := dense_view(info.op, info.out, info.specs[1], layout):
                views[tensor] = _BufferView(owner, view)
    return views


def _shifts(held: Bounds, shape: Shape, rolls: int, first_step: int) -> tuple[CutAxis, ...]:
    """Tables of how far a buffer's front lies from the origin of its tensor, negated."""
    strides, shifts = dense_strides(shape), []
    for axis, grid_axis, spans in _boxes(held, None, rolls, first_step).cuts:
        shifts.append(CutAxis(axis, grid_axis, interned(spans * -strides[axis])))
    return tuple(shifts)


def _derive_calls(
    chain: Chain, tiles: Bounds, rolls: int, views: Container[int]
) -> tuple[list[_DerivedCall], dict[int, Bounds]]:
    """The calls in order, and what each buffer holds. They are found from the last backward."""
    last = chain.inputs + len(chain.links) - 1
    inference, calls = BoundsInference(last, tiles), []
    held: dict[int, Bounds] = {}
    for link, (info, sources) in reversed(list(enumerate(chain.links))):
        tensor, shape = chain.inputs + link, info.out.shape
        box, rolling = tiles, None
        if tensor != last:
            box = inference.visit(tensor, info.grains, shape)
        if tensor != last and tensor not in views:
            held[tensor] = list(box)
            if (axis := axis_following(box, rolls)) is not None:
                box[axis], rolling = _roll(box[axis], axis, info.grains[axis], shape[axis])
                held[tensor][axis] = Interval(rolls, rolling.base, rolling.end)
        shapes = [spec.shape for spec in info.specs[1:]]
        reads = inference.read(box, zip(sources, info.footprints, shapes, strict=True))
        inputs = list(map(_Operand, sources, reads))
        calls.append(_DerivedCall(link, info, _Operand(tensor, box), inputs))
        if rolling and rolling.shifted.size.any():
            calls.append(_shift_rows(calls[-1], held[tensor], rolling))
    return calls[::-1], held


def _shift_rows(maker: _DerivedCall, held: Bounds, rolling: _Rolling) -> _DerivedCall:
    """The call that copies the rows still needed from where the step before left them."""
    link, info, (tensor, box, _), _ = maker
    moved, before = list(box), list(held)
    moved[rolling.axis] = rolling.shifted
    before[rolling.axis] = held[rolling.axis]._replace(low=np.roll(rolling.base, 1, axis=1))
    copy = NodeInfo(Expand(info.out.shape), (info.out, info.out), info.native)
    return _DerivedCall(link, copy, _Operand(tensor, moved), [_Operand(tensor, moved, before)])


def _tiles(info: NodeInfo, strips: Strips) -> Bounds:
    """The bounds of the chain's output. On the rolling axis, they are by strip and step."""
    box, axes = [], grid_axes(info.out, info.alignments)
    for axis, (along, count) in enumerate(zip(axes, strips.grid, strict=True)):
        rolls = strips.step and axis == strips.axis
        if max(count, along.extent // strips.step if rolls else 0) > MAX_POSITIONS:
            raise UnsupportedError(
                f"tilert cuts an axis into at most {MAX_POSITIONS:,} pieces, "
                f"and a tensor of {info.out} needs more"
            )
        if rolls:
            edges = along.edges(count)[:, None]
            steps = ceil_div(int(np.diff(edges, axis=0).max()), strips.step)
            affordable = max(steps, LEAD_POSITIONS // count)
            lead = min(MAX_LEAD_STEPS, ceil_div(along.extent, strips.step), affordable)
            offsets = np.arange(-lead, steps + 1) * strips.step
            rows = np.clip(edges[:-1] + offsets, edges[:-1], edges[1:])
            box.append(Interval(axis, rows[:, :-1], rows[:, 1:]))
        elif count > 1:
            edges = along.edges(count)
            box.append(Interval(axis, edges[:-1], edges[1:]))
        else:
            box.append(Interval(None, 0, along.extent))
    return box


def _roll(interval: Interval, axis: int, grain: int, extent: int) -> tuple[Interval, _Rolling]:
    """Given the rows that each step reads, finds those that it computes, and where they are kept.

    `keep` is the first row that this or a later step reads, and `done` is `end` one step earlier.
    """
    used = interval.low < interval.high
    keep = np.minimum.accumulate(np.where(used, interval.low, FAR)[:, ::-1], axis=1)[:, ::-1]
    end = np.maximum.accumulate(np.where(used, round_up(interval.high, grain), 0), axis=1)
    # The first step reads the whole overlap. Lead steps at the later steps' pace spread that out,
    # so that the buffers before this one need not hold it all at once.
    if pace := int((np.diff(end) * (end[:, :-1] > 0)).max(initial=0)):
        ramp = np.arange(end.shape[1]) * pace
        end = np.maximum.accumulate((end - ramp)[:, ::-1], axis=1)[:, ::-1] + ramp
    end = np.clip(end, 0, extent)
    done = np.concatenate([np.zeros_like(end[:, :1]), end[:, :-1]], axis=1)
    keep = np.minimum(keep, end)
    start = np.maximum(done, keep)

    def shifting(slack: int) -> tuple[Array, Array]:
        """The row at the buffer's front, which moves only as rows are added, and when it does."""
        base = np.maximum.accumulate(np.where(end > done, keep // slack * slack, 0), axis=1)
        return base, (base != np.roll(base, 1, axis=1)) & (keep < done)

    # A buffer that would shift more rows than it adds gets as much slack as it keeps rows.
    base, shifts = shifting(1)
    if ((done - keep) * shifts).sum() > (end - start).sum():
        base, shifts = shifting(int(((done - keep) * shifts).max()))
    shifted = Interval(interval.axis, keep * shifts, done * shifts)
    return Interval(interval.axis, start, end), _Rolling(axis, base, end, shifted)


def _busy_steps(outputs: list[Bounds], rolls: int) -> tuple[int, int]:
    """The first step at which anything is computed, and how many there are from that one on."""
    sizes = [x.size.any(axis=0) for box in outputs for x in box if x.axis == rolls]
    if not sizes:
        return 0, 1
    first = int(np.any(sizes, axis=0).argmax())
    return first, len(sizes[0]) - first


def _carried(calls: list[_DerivedCall], rolls: int) -> set[int]:
    """The tensors of which some row is read at a later step than the one that computes it."""
    made = {call.out.tensor: call.out.box for call in calls}  # A tensor's maker wins over a shift.
    carried = set()
    for tensor, box, _ in (operand for call in calls for operand in call.inputs):
        if tensor in made and (axis := axis_following(made[tensor], rolls)) is not None:
            read = box[axis]
            if np.any((read.low < made[tensor][axis].low) & (read.size > 0)):
                carried.add(tensor)
    return carried


def _boxes(box: Bounds, bases: Bounds | None, rolls: int, first_step: int) -> Boxes:
    """Bounds as the tables of a Plan. `bases` is what the tensor's buffer holds, if it has one."""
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
        cuts.append(CutAxis(axis, grid_axis, interned(spans)))
    return Boxes(tuple(fixed), tuple(cuts))


def _with_buffers(
    tiled: tuple[TiledCall, ...],
    steps: int,
    shapes: dict[int, Shape],
    carried: set[int],
    views: dict[int, _BufferView],
) -> Tiling:
    """Places the buffers in scratch, after the kernels' workspace.

    A buffer that carries no rows from one step to the next shares its space with others.
    """
    lifetimes: dict[int, arena.Lifetime] = {}
    dtypes = {call.tensors[0]: call.info.out.dtype for call in tiled}
    for turn, call in enumerate(tiled):
        for tensor in shapes.keys() & {views[x].owner if x in views else x for x in call.tensors}:
            first = lifetimes[tensor].first if tensor in lifetimes else turn
            span = (0, len(tiled)) if tensor in carried else (first, turn)
            nbytes = prod(shapes[tensor]) * dtypes[tensor].itemsize
            lifetimes[tensor] = arena.Lifetime(nbytes, *span)
    offsets, nbytes = arena.allocate(list(lifetimes.values()))
    launches = [call.info.launch for call in tiled]
    workspace = round_up(max((x.workspace for x in launches if x), default=0), ALIGNMENT)
    buffers = {
        x: Layout((workspace + offset) // dtypes[x].itemsize, dense_strides(shapes[x]))
        for x, offset in zip(lifetimes, offsets, strict=True)
    }
    for x, (owner, layout) in views.items():
        buffers[x] = layout._replace(offset=layout.offset + buffers[owner].offset)
    temporaries = max((call.temporary_bytes for call in tiled if not call.info.launch), default=0)
    bulky = [x for x, life in lifetimes.items() if life.nbytes >= BULKY_SHARE * nbytes]
    return Tiling(tiled, steps, buffers, workspace + nbytes, temporaries, max(bulky, default=None))
