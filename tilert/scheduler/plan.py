"""A Plan is data: stages of tiled jobs, and a place for every tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from math import prod
from typing import NamedTuple

from tilert.jit.isa import BASELINE, Isa
from tilert.jit.kernel import Launch
from tilert.ops.base import Layout, Op, TensorSpec, replace_at
from tilert.region import Array, Shape
from tilert.sizes import largest

ALIGNMENT = 64
"""Every tensor starts on a multiple of this many bytes, which is a cache line."""

ARENA = 0
SCRATCH = 1
SPILL = 2
FIRST_PORT = 3
"""Buffers are numbered: the arena, a worker's own scratch, the file, each input, each output."""


class Place(NamedTuple):
    """Where a tensor lies during a run."""

    buffer: int | bytes
    """A buffer's number, or a constant's key."""
    layout: Layout
    spec: TensorSpec


class Span(NamedTuple):
    """The part of one axis of a tensor that a call reads or writes, in cells."""

    start: int
    size: int
    cell: int
    """Where `start` lies in the tensor's place. It differs from `start` in a rolling buffer."""


SPAN_BYTES = 8 * len(Span._fields)
TABLE_COPIES = 2
"""Tables of spans are held by the plan, and once more in shared memory for all workers."""


class CutAxis(NamedTuple):
    """An axis of a tensor whose Span follows an axis of the grid."""

    axis: int
    grid_axis: int
    spans: Array
    """A table of int64, with a row for each position on the grid's axis and the columns of Span."""


class Boxes(NamedTuple):
    """The box of one tensor for every tile. It grows with the grid's rows plus columns."""

    fixed: tuple[Span, ...]
    """The Span on each axis that is the same for all tiles. It is zeros on an axis in `cuts`."""
    cuts: tuple[CutAxis, ...]
    shifts: tuple[CutAxis, ...] = ()
    """For a view of a buffer in scratch, what the buffer's own position adds to the address. Only
    the last column of these tables counts, and it is in elements."""

    def shift(self, position: Shape) -> int:
        return sum([int(table[position[grid_axis], -1]) for _, grid_axis, table in self.shifts])

    def spans(self, position: Shape) -> list[Span]:
        spans = list(self.fixed)
        for axis, grid_axis, table in self.cuts:
            spans[axis] = Span(*table[position[grid_axis]].tolist())
        return spans

    def cells(self, positions: int) -> int:
        """The cells of all its boxes together, on a grid with so many tiles times steps."""
        sizes = {axis: int(spans[:, 1].sum()) for axis, _, spans in self.cuts}
        repeats = positions // prod(len(cut.spans) for cut in self.cuts)
        return repeats * prod(sizes.get(axis, span.size) for axis, span in enumerate(self.fixed))

    def largest(self) -> Shape:
        """A shape that holds each of the boxes."""
        sizes = [span.size for span in self.fixed]
        for axis, _, table in self.cuts:
            sizes[axis] = largest(table[:, 1]) if table.dtype == object else int(table[:, 1].max())
        return tuple(sizes)


class Label(NamedTuple):
    """What the user's model calls a piece of work."""

    names: tuple[str, ...]
    """The names of its nodes. After fusion there are several."""
    op: str
    detail: str
    inputs: tuple[Shape, ...]
    output: Shape
    """The shapes in the model's own layout: the first node's inputs, and the last one's output."""
    tensor: str = ""
    """The name of that output."""

    def __str__(self) -> str:
        return f'node "{self.names[0]}" ({self.op})' if self.names else self.op


class Call(NamedTuple):
    """A kernel, with the tensors that it writes and reads. The output comes first."""

    label: Label
    op: Op
    launch: Launch | None
    """The native kernel, or None for NumPy's."""
    places: tuple[Place, ...]
    boxes: tuple[Boxes, ...]
    shifts_rows: bool = False
    """Whether it only moves rows within a rolling buffer."""


class Job(NamedTuple):
    """Computes one stored tensor. At each step of a tile, its calls are made in turn."""

    calls: tuple[Call, ...]
    grid: Shape
    tile_seconds: float
    """The estimated time of one tile."""
    axis: int = 0
    steps: int = 1
    """Along that axis of the grid, each tile takes this many positions, one after another."""

    @property
    def tiles(self) -> int:
        return prod(self.grid)

    @property
    def tile_microseconds(self) -> int:
        return int(self.tile_seconds * 1e6) + 1

    def position(self, tile: int) -> Shape:
        """Where a tile lies on the grid."""
        position = []
        for count in reversed(self.grid):
            tile, index = divmod(tile, count)
            position.append(index)
        return tuple(reversed(position))

    def positions(self, tile: int) -> list[Shape]:
        """For each step of a tile, which row of the tables of spans it uses along each axis."""
        position = self.position(tile)
        if self.steps == 1:
            return [position]
        first = position[self.axis] * self.steps
        return [replace_at(position, self.axis, first + step) for step in range(self.steps)]


class View(NamedTuple):
    """A node that takes no work, because its output and inputs share their memory."""

    label: Label
    stage: int
    """The first stage that could read it."""


class NumberedJob(NamedTuple):
    """A job, with its place in the numbering of all the tiles of a run."""

    job: Job
    first: int
    """The number of its first tile."""
    prior_tiles: int
    """How many tiles the earlier stages have. All must be finished before the job starts."""


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """How a run will be cut up and where its tensors will lie. Making one runs nothing."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    """The `shape` and `dtype` of each output."""
    stages: tuple[tuple[Job, ...], ...]
    """The jobs of a stage do not depend on each other."""
    views: tuple[View, ...]
    workers: int
    kernels: str
    arena_bytes: int
    """The shared memory for stored tensors."""
    scratch_bytes: int
    """The private memory of each worker, for rolling buffers and its kernels' workspace."""
    spill_bytes: int
    """The part of the temporary file that holds stored tensors."""
    spare_bytes: float
    """What the memory limit leaves for copies of the inputs and outputs."""
    peak_bytes: int
    """The most memory that a run adds, over all processes."""
    weight_bytes: int
    """The shared memory of its constants. It is no part of `peak_bytes`, since it outlasts the run,
    and since a Session's plans share the constants that they have in common."""
    disk_bytes: int
    """The size of its temporary file."""
    tiles: int
    nested: tuple[tuple[int, Place], ...] = ()
    """The inputs, by position, that lie inside an output, as a decoder's past keys do in its
    present ones. Workers need a copy of an input anyway, so the caller writes it straight there."""
    complete: bool = True
    """False if it ends where later shapes depend on data."""

    @property
    def portable(self) -> bool | None:
        """Whether every CPU with AVX2, AVX-512 or NEON gives these bits, on any system.

        It is None if nothing prevents that so far, but the plan is not complete.
        """
        return False if self.why_not_portable else (self.complete or None)

    @property
    def why_not_portable(self) -> str | None:
        """What makes the bits depend on the machine: the kernels, or else the first such node."""
        if self.kernels == kernels_name(None):
            return "it uses NumPy kernels"
        if self.kernels == kernels_name(BASELINE):
            return "baseline kernels have no fused multiply-add"
        for call in (call for call in self.calls() if not call.launch):
            if reason := call.op.machine_dependence(*(place.spec for place in call.places)):
                return f"{printable(str(call.label))}: {reason}"
        return None

    @property
    def recomputed(self) -> float:
        """The arithmetic that overlapping tiles do over again, as a share of what is needed."""
        needed = done = 0.0
        for job in (job for stage in self.stages for job in stage):
            for call in (call for call in job.calls if not call.shifts_rows):
                specs = [place.spec for place in call.places]
                cells = call.boxes[0].cells(job.tiles * job.steps)
                needed += call.op.flops(*specs) * specs[0].size
                done += call.op.flops(*specs) * cells
        return max(done / needed - 1, 0) if needed else 0

    def numbered(self) -> Iterator[NumberedJob]:
        first = 0
        for stage in self.stages:
            prior_tiles = first
            for job in stage:
                yield NumberedJob(job, first, prior_tiles)
                first += job.tiles

    def calls(self) -> Iterator[Call]:
        return (call for stage in self.stages for job in stage for call in job.calls)

    def __repr__(self) -> str:
        lines = [
            f"Plan: {_counted(len(self.stages), 'stage')}, {_counted(self.tiles, 'tile')}, "
            f"{_counted(self.workers, 'worker')}, {self.kernels} kernels",
            f"peak memory {show_bytes(self.peak_bytes)}, disk {show_bytes(self.disk_bytes)}, "
            f"{self.recomputed:.1%} recomputed, weights {show_bytes(self.weight_bytes)}",
            self._portability(),
            f"stage  {'node':26}  {'operator':14}  {'output':20}  kernel  grid",
        ]
        for number, stage in enumerate(self.stages):
            for job in stage:
                grid = show_shape(job.grid) + (f", {job.steps} steps" if job.steps > 1 else "")
                for call in (call for call in job.calls if not call.shifts_rows):
                    name = printable(next(iter(call.label.names), ""))[-26:]
                    lines.append(
                        f"{number:5}  {name:26}  {printable(call.label.op):14.14}  "
                        f"{show_shape(call.places[0].spec.shape):20}  "
                        f"{'native' if call.launch else 'numpy':6}  "
                        + (grid if call is job.calls[-1] else "chained")
                    )
        if not self.complete:
            lines.append("This is the first segment only: later shapes depend on its results.")
        return "\n".join(lines)

    def _portability(self) -> str:
        if reason := self.why_not_portable:
            return f"bits may differ on another CPU: {reason}"
        return "the same bits on every CPU" + ("" if self.complete else ", up to its end")

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def kernels_name(isa: Isa | None) -> str:
    """What `Plan.kernels` calls those of an instruction set, or NumPy's."""
    return f"native ({isa.name})" if isa else "numpy"


def show_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def show_bytes(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} bytes"


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
