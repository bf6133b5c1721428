"""Divides a graph into chains, each with one stored result, and those results into chunks.

The inputs' chunks are carried forward, so that every tensor has a natural chunk. Then each chain
grows backward from its result, for as long as its tasks would not repeat each other's work.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import lcm, prod
from operator import attrgetter
from typing import Any

import numpy as np

from tilert.graph.core import Graph, Value
from tilert.kernels.native.winograd_transforms import WINOGRAD_VARIANTS
from tilert.ops.base import replace_at
from tilert.ops.footprint import Follow, Footprint
from tilert.ops.reductions import BlockReduce
from tilert.ops.windowed import Conv
from tilert.ops.winograd import suits_winograd
from tilert.passes.rewrite import users
from tilert.region import Shape, ceil_div, round_up
from tilert.scheduler.bounds import Bounds, BoundsInference, Interval

GOOD_OVERLAP = 1.25
"""Chunks are merged until no tensor's cells are needed more often than this, memory allowing."""
MAX_OVERLAP = 1.5
"""A tensor whose cells would be computed more often than this is stored."""
SHORT_AXIS = 16
"""Reading an axis of up to this many cells whole, such as an image's colours, is still local."""
WORTH_HALVING = 0.9
"""Chunks stay as they are if halving them leaves a task with more than this share of its bytes."""


class ChunkedChain:
    """The values that one task runs through, and the box of each that every chunk needs."""

    def __init__(
        self,
        root: Value,
        chunk: Shape,
        joins: Callable[["ChunkedChain", Value, Bounds], bool],
        tensors: "_TensorTable",
    ) -> None:
        self.root, self.chunk = root, chunk
        self.edges = [
            np.append(np.arange(0, extent, size), extent)
            for extent, size in zip(root.shape, chunk, strict=True)
        ]
        self.members: dict[Value, Bounds] = {}
        self.sources: dict[Value, Bounds] = {}
        """The stored tensors that it reads."""
        chunks = [Interval(axis, x[:-1], x[1:]) for axis, x in enumerate(self.edges)]
        inference = BoundsInference(root, chunks)
        while pending := inference.pending:
            value = max(pending, key=attrgetter("serial"))
            if value is not root and not joins(self, value, pending[value]):
                self.sources[value] = pending.pop(value)
                continue
            box = self.members[value] = inference.visit(value, tensors.grains[value], value.shape)
            inputs = zip(value.inputs, tensors.footprints[value], strict=True)
            inference.read(box, [(x, each, x.shape) for x, each in inputs if x.constant is None])

    @property
    def chunk_bytes(self) -> int:
        return prod(self.chunk) * self.root.dtype.itemsize

    @property
    def task_bytes(self) -> int:
        """Those of the largest pieces, and of the result."""
        return self.chunk_bytes + sum(
            x.dtype.itemsize * prod(int(np.max(interval.size)) for interval in box)
            for x, box in self.sources.items()
        )

    @property
    def boxes(self) -> list[Bounds]:
        return [*self.members.values(), *self.sources.values()]

    def copies(self, box: Bounds) -> int:
        """How many tasks need the very same cells."""
        followed = {interval.axis for interval in box}
        return prod(len(x) - 1 for axis, x in enumerate(self.edges) if axis not in followed)

    def cells(self) -> float:
        """All that its tasks read and compute."""
        return sum(
            self.copies(box) * prod(float(np.sum(x.size)) for x in box) for box in self.boxes
        )


def divide(graph: Graph, chunks: Mapping[Value, Shape], task_bytes: float) -> list[ChunkedChain]:
    """Sources first. `chunks` has the inputs' own. An empty tensor gets no chain."""
    tensors, stored, chains = _TensorTable(graph, chunks), set(graph.outputs.values()), []
    for value in reversed(graph.computed()):
        if value in stored and value.spec.size:
            chains.append(chain := _best_chain(value, tensors, task_bytes))
            stored.update(chain.sources)
    return chains[::-1]


class _TensorTable:
    """What is known of each value before there are chains."""

    def __init__(self, graph: Graph, chunks: Mapping[Value, Shape]) -> None:
        self.readers, self.natural = users(graph), dict(chunks)
        self.grains: dict[Value, Shape] = {}
        self.footprints: dict[Value, tuple[Footprint, ...]] = {}
        for value in graph.computed():
            assert value.op is not None
            self.grains[value] = _grains(value)
            self.footprints[value] = value.op.footprint(value.spec, *value.input_specs)
            self.natural[value] = self._carried(value) if value.spec.size else value.shape

    def joins(self, chain: ChunkedChain, value: Value, box: Bounds) -> bool:
        if value.op is None or isinstance(value.op, BlockReduce) or not value.spec.size:
            return False
        is_gathered = any(
            interval.axis is None and interval.size > max(size, SHORT_AXIS)
            for interval, size in zip(box, self.natural[value], strict=True)
        )
        is_shared = chain.copies(box) > 1 or not self.readers[value] <= chain.members.keys()
        return not (is_gathered or is_shared) and _overlap(box) <= MAX_OVERLAP

    def fitted(self, value: Value, chunk: Shape) -> Shape:
        axes = zip(chunk, self.grains[value], value.shape, strict=True)
        return tuple(min(round_up(max(n, 1), grain or extent), extent) for n, grain, extent in axes)

    def _carried(self, value: Value) -> Shape:
        """The chunk that lies over one of each input that has several."""
        sizes: dict[int, int] = {}
        for x, footprint in zip(value.inputs, self.footprints[value], strict=True):
            if (chunk := self.natural.get(x, x.shape)) == x.shape:
                continue
            for follow, size, extent in zip(footprint, chunk, x.shape, strict=True):
                if follow is not None:
                    whole = value.shape[follow.axis]
                    pace = _pace(follow, whole) if size < extent else 0
                    over = round(size / pace) if pace > 0 else whole
                    sizes[follow.axis] = max(sizes.get(follow.axis, 0), over)
        return self.fitted(value, tuple(sizes.get(*axis) for axis in enumerate(value.shape)))


def _best_chain(root: Value, tensors: _TensorTable, task_bytes: float) -> ChunkedChain:
    """Natural chunks, merged while that saves overlap, or halved until a task fits."""

    def resized(chain: ChunkedChain, axis: int, size: int) -> Shape:
        return tensors.fitted(root, replace_at(chain.chunk, axis, size))

    ladder = [chain := ChunkedChain(root, tensors.natural[root], tensors.joins, tensors)]
    while chain.chunk_bytes <= task_bytes:
        if _overlap(worst := max(chain.boxes, key=_overlap)) <= GOOD_OVERLAP:
            break
        axis = max(worst, key=lambda interval: _overlap([interval])).axis
        assert axis is not None
        chunk = resized(chain, axis, 2 * chain.chunk[axis])
        ladder.append(chain := ChunkedChain(root, chunk, tensors.joins, tensors))
    chain = next((x for x in reversed(ladder) if x.task_bytes <= task_bytes), ladder[0])

    while chain.task_bytes > task_bytes:
        members, enough = chain.members, WORTH_HALVING * chain.task_bytes
        halves = (resized(chain, axis, ceil_div(n, 2)) for axis, n in enumerate(chain.chunk))
        trials = [ChunkedChain(root, x, partial(_is_among, members), tensors) for x in halves]
        if not (helpful := [trial for trial in trials if trial.task_bytes <= enough]):
            break
        best = min(helpful, key=lambda trial: trial.task_bytes * trial.cells())
        chain = ChunkedChain(root, best.chunk, tensors.joins, tensors)
    return chain


def _is_among(
    members: Mapping[Value, Bounds], _chain: ChunkedChain, value: Value, _box: Bounds
) -> bool:
    return value in members


def _grains(value: Value) -> Shape:
    """With room for any Winograd block, which is chosen later. Bits depend on the whole block."""
    op = value.op
    assert op is not None
    grains = op.grain(value.spec, *value.input_specs)
    if (
        isinstance(op, Conv)
        and op.groups == 1
        and suits_winograd(op.window, value.inputs[0].shape[-1])
    ):
        return grains[0], lcm(*WINOGRAD_VARIANTS), lcm(*WINOGRAD_VARIANTS), grains[-1]
    return grains


def _pace(follow: Follow, extent: int) -> float:
    """The cells of an input for each further cell of an output axis."""
    (low, high), (first, last) = follow.reach(0, extent), follow.reach(0, half := extent // 2 or 1)
    return float(high - low - (last - first)) / max(extent - half, 1)


def _overlap(box: Bounds) -> float:
    """How often the tasks need each of the cells that they need, leaving exact copies aside."""
    overlap = 1.0
    for interval in box:
        used: Any = interval.low < interval.high
        if interval.axis is not None and used.any():
            overlap *= interval.size.sum() / (interval.high[used].max() - interval.low[used].min())
    return overlap
