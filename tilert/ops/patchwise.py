"""The operator that runs a whole graph, its body, on each patch of its inputs.

A plane of a stack is a patch too, of one cell along the axis of planes. The body is planned once,
and one worker computes each patch, so the plan does not grow with the number of patches.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilert.kernels.patches import Patches
from tilert.ops.base import WHOLE, Op, TensorSpec
from tilert.ops.footprint import Follow, Footprint
from tilert.region import Array, Shape, Tile


class Body:
    """A graph of fixed sizes with one output. A Session replaces it with one that can be run."""

    flops = 0.0
    """The operations for one patch, or as many as would take the time that its plan does."""
    nbytes = 0
    """The memory for one patch."""
    machine_dependence: str | None = None
    """Why the bits of its plan are not portable."""

    def __init__(self, spec: TensorSpec, graph: Any = None) -> None:
        self.spec, self.graph = spec, graph

    def run(self, constants: list[Array], patches: Iterator[tuple[Array, list[Array]]]) -> None:
        """Fills the output of each patch from its inputs."""
        raise AssertionError("the body has not been compiled")


class PatchAxis(NamedTuple):
    """An axis of the inputs that is cut into patches, and the output's axis that follows it."""

    source: int
    target: int
    patches: Patches


@dataclass(frozen=True)
class Patchwise(Op):
    """Lays the results of the patches side by side, without overlap.

    Its first `arity` inputs are cut into patches. Any others are the constants of a compiled body.
    A random body has the key as the last of those `arity`. That is not cut, but made each patch's
    own, as a loop's key is made each step's.
    """

    foldable: ClassVar[bool] = False

    body: Body
    axes: tuple[PatchAxis, ...]
    arity: int
    is_untrusted: bool = False
    stream: int | None = None
    """For a random body, the stream of this operator. See `graph/draws.py`."""

    @property
    def cut_count(self) -> int:
        return self.arity - (self.stream is not None)

    @property
    def untrusted(self) -> bool:  # type: ignore[override]
        return self.is_untrusted

    def infer(self, *_: TensorSpec) -> TensorSpec:
        counts = {axis.target: axis.patches.count for axis in self.axes}
        sizes = (size * counts.get(axis, 1) for axis, size in enumerate(self.body.spec.shape))
        return self.body.spec._replace(shape=tuple(sizes))

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        def follow(axis: PatchAxis) -> Follow:
            size, patches = self.body.spec.shape[axis.target], axis.patches

            def reach(start: Any, stop: Any) -> tuple[Any, Any]:
                first, last = start // size, (stop - 1) // size
                return patches.start(first), patches.start(last) + patches.size

            return Follow(axis.target, reach)

        follows = {axis.source: follow(axis) for axis in self.axes}
        cut = (Footprint(map(follows.get, range(x.rank))) for x in inputs[: self.cut_count])
        return *cut, *(Footprint.whole(x.rank) for x in inputs[self.cut_count :])

    def grain(self, out: TensorSpec, *_: TensorSpec) -> Shape:
        targets = {axis.target for axis in self.axes}
        return tuple(n if axis in targets else WHOLE for axis, n in enumerate(self.body.spec.shape))

    def flops(self, out: TensorSpec, *_: TensorSpec) -> float:
        return self.body.flops / max(self.body.spec.size, 1)

    def temporaries(self, *_: TensorSpec) -> int:
        return self.body.nbytes

    def machine_dependence(self, *_: TensorSpec) -> str | None:
        return self.body.machine_dependence

    def compute(self, out: Tile, *inputs: Tile) -> None:
        constants = [x.data for x in inputs[self.arity :]]
        self.body.run(constants, self.patches(out, *inputs[: self.arity]))

    def patches(self, out: Tile, *inputs: Tile) -> Iterator[tuple[Array, list[Array]]]:
        """For each patch of a tile, views of its output and of its inputs."""
        sizes = [self.body.spec.shape[axis.target] for axis in self.axes]
        ends = (out.bounds(axis.target) for axis in self.axes)
        ranges = (range(low // n, high // n) for (low, high), n in zip(ends, sizes, strict=True))
        for numbers in product(*ranges):
            placed = list(zip(self.axes, numbers, sizes, strict=True))
            made = {axis.target: (number * size, size) for axis, number, size in placed}
            read = {x.source: (int(x.patches.start(n)), x.patches.size) for x, n, _ in placed}
            cut, keys = inputs[: self.cut_count], inputs[self.cut_count :]
            views = [_view(x, read) for x in cut] + [self._own_key(x.data, numbers) for x in keys]
            yield _view(out, made), views

    def _own_key(self, key: Array, numbers: Shape) -> Array:
        """The key of the patch with these numbers along the axes."""
        counts = [axis.patches.count for axis in self.axes]
        number = np.ravel_multi_index(numbers, counts)
        own: Array = key + np.array([0, self.stream], key.dtype) * (number + 1)
        return own


def _view(tile: Tile, spans: dict[int, tuple[int, int]]) -> Array:
    """The cells of a tile within a start and a size on some axes."""
    box: Any = [slice(None)] * tile.data.ndim
    for axis, (start, size) in spans.items():
        box[axis] = slice(start - tile.origin[axis], start - tile.origin[axis] + size)
    cells: Array = tile.data[tuple(box)]
    return cells
