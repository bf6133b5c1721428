"""A chain as a layer of a Dask graph. It holds a table per axis, and makes tasks on demand."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from copy import copy
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from dask.base import clone_key
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from tilert.dask.worker import ChainSpec, SourcePart, compute_chunk
from tilert.region import Array, Shape
from tilert.scheduler.bounds import Bounds


class ChainTasks(NamedTuple):
    """All that the tasks of a chain depend on, but for the model and the arrays that they read."""

    spec: ChainSpec
    edges: Sequence[Array]
    """For each axis of the result, where its chunks begin and end."""
    boxes: Sequence[Bounds]
    """For each array that the chain reads, the cells that each chunk needs."""

    @property
    def chunks(self) -> tuple[Shape, ...]:
        return tuple(tuple(np.diff(axis).tolist()) for axis in self.edges)


class _SourceBoxes:
    """The boxes that a chain needs of a Dask array, and the chunks under them."""

    def __init__(self, chunks: Sequence[Sequence[int]], box: Bounds) -> None:
        self._axes: list[_LayerAxis] = []
        for sizes, (follows, low, high) in zip(chunks, box, strict=True):
            edges, low, high = np.cumsum([0, *sizes]), np.atleast_1d(low), np.atleast_1d(high)
            first = edges.searchsorted(low, "right") - 1
            last = np.where(low < high, edges.searchsorted(high), first)
            spans = np.stack([low, high, first, last], axis=1)
            self._axes.append(_LayerAxis(follows, spans.tolist(), edges.tolist()))

    def at(self, position: Shape, name: str) -> tuple[SourcePart, list[TaskRef]]:
        """What the task at `position` needs of the array called `name`."""
        region, numbers, places = [], [], []
        for follows, spans, edges in self._axes:
            low, high, first, last = spans[0 if follows is None else position[follows]]
            region.append((low, high))
            numbers.append(range(first, last))
            places.append(pairwise(edges[first : last + 1]))
        chunks = [TaskRef((name, *index)) for index in product(*numbers)]
        return SourcePart(tuple(region), tuple(product(*places))), chunks


class _LayerAxis(NamedTuple):
    follows: int | None
    spans: list[list[int]]
    """For each position on the axis that it follows: a range of cells, and one of chunks."""
    edges: list[int]


class ChainLayer(Layer):
    """The tasks of one chain: one for each chunk of its result."""

    has_legacy_tasks = False

    def __init__(self, name: str, model: str, tasks: ChainTasks, sources: Sequence[Any]) -> None:
        """`model` is the key of the Parcel, and `sources` are the Dask arrays that it reads."""
        super().__init__()
        self.name, self._model, self._spec = name, model, tasks.spec
        self._sources: list[str] = [source.name for source in sources]
        self._boxes = [
            _SourceBoxes(x.chunks, box) for x, box in zip(sources, tasks.boxes, strict=True)
        ]
        self._edges = [axis.tolist() for axis in tasks.edges]
        self._positions = [range(len(axis) - 1) for axis in tasks.edges]
        self._blockers: tuple[Any, ...] = ()
        """Keys that every task waits for, without using their values."""

    def __getitem__(self, key: Any) -> Task:
        if key not in self:
            raise KeyError(key)
        position = key[1:]
        region = tuple((x[n], x[n + 1]) for x, n in zip(self._edges, position, strict=True))
        sources = zip(self._boxes, self._sources, strict=True)
        found = [boxes.at(position, name) for boxes, name in sources]
        pieces = tuple(piece for piece, _ in found)
        chunks = (chunk for _, under in found for chunk in under)
        task = Task(key, compute_chunk, TaskRef(self._model), self._spec, region, pieces, *chunks)
        return Task(key, _after, task, *map(TaskRef, self._blockers)) if self._blockers else task

    def __contains__(self, key: object) -> bool:
        return (
            isinstance(key, tuple)
            and len(key) == 1 + len(self._positions)
            and key[0] == self.name
            and all(n in axis for n, axis in zip(key[1:], self._positions, strict=True))
        )

    def __iter__(self) -> Iterator[Any]:
        return product([self.name], *self._positions)

    def __len__(self) -> int:
        return prod(map(len, self._positions))

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> set[Any]:
        return set(self)

    def cull(self, keys: set[Any], _: Collection[Any]) -> tuple[Layer, Mapping[Any, set[Any]]]:
        tasks = {key: self[key] for key in keys if key in self}
        dependencies = {key: set(task.dependencies) for key, task in tasks.items()}
        return MaterializedLayer(tasks, annotations=self.annotations), dependencies

    def clone(self, keys: set[Any], seed: Hashable, bind_to: Any = None) -> tuple[Layer, bool]:
        """For Dask's `clone` and `bind`: a copy in which `keys` have new names.

        If nothing that the copy reads is renamed, it is what has to wait for `bind_to`. The second
        result says so.
        """
        names = {key[0] if isinstance(key, tuple) else key for key in keys}
        if self.name not in names:
            return self, False

        def renamed(name: Any) -> Any:
            return clone_key(name, seed) if name in names else name

        layer = copy(self)
        layer.name, layer._model = renamed(self.name), renamed(self._model)
        layer._sources = list(map(renamed, self._sources))
        layer._blockers = tuple(map(renamed, self._blockers))
        is_leaf = names.isdisjoint([self._model, *self._sources, *self._blockers])
        if is_bound := is_leaf and bind_to is not None:
            layer._blockers += (bind_to,)
        return layer, is_bound


def _after(chunk: Array, *_blockers: object) -> Array:
    return chunk
