"""A stage as a layer of a Dask graph. It holds a table per axis, and makes tasks on demand."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from tilert.dask.worker import Order, Piece, compute_chunk
from tilert.region import Array, Shape
from tilert.scheduler.needs import Box


class Reading:
    """The boxes that a stage needs of a Dask array, and the chunks under them."""

    def __init__(self, name: str, chunks: Sequence[Sequence[int]], box: Box) -> None:
        self.name = name
        self._axes: list[_Axis] = []
        for sizes, (follows, low, high) in zip(chunks, box, strict=True):
            edges, low, high = np.cumsum([0, *sizes]), np.atleast_1d(low), np.atleast_1d(high)
            first = edges.searchsorted(low, "right") - 1
            last = np.where(low < high, edges.searchsorted(high), first)
            spans = np.stack([low, high, first, last], axis=1)
            self._axes.append(_Axis(follows, spans.tolist(), edges.tolist()))

    def at(self, position: Shape) -> tuple[Piece, list[TaskRef]]:
        region, numbers, places = [], [], []
        for follows, spans, edges in self._axes:
            low, high, first, last = spans[0 if follows is None else position[follows]]
            region.append((low, high))
            numbers.append(range(first, last))
            places.append(pairwise(edges[first : last + 1]))
        chunks = [TaskRef((self.name, *index)) for index in product(*numbers)]
        return Piece(tuple(region), tuple(product(*places))), chunks


class _Axis(NamedTuple):
    follows: int | None
    spans: list[list[int]]
    """For each position on the axis that it follows: a range of cells, and one of chunks."""
    edges: list[int]


class StageLayer(Layer):
    has_legacy_tasks = False

    def __init__(
        self, name: str, model: str, order: Order, edges: Sequence[Array], readings: list[Reading]
    ) -> None:
        """`model` is the key of the Parcel."""
        super().__init__()
        self.name, self._model, self._order, self._readings = name, model, order, readings
        self._edges = [axis.tolist() for axis in edges]
        self._positions = [range(len(axis) - 1) for axis in edges]

    def __getitem__(self, key: Any) -> Task:
        if key not in self:
            raise KeyError(key)
        position = key[1:]
        region = tuple((x[n], x[n + 1]) for x, n in zip(self._edges, position, strict=True))
        found = [reading.at(position) for reading in self._readings]
        pieces = tuple(piece for piece, _ in found)
        chunks = (chunk for _, under in found for chunk in under)
        return Task(key, compute_chunk, TaskRef(self._model), self._order, region, pieces, *chunks)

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
