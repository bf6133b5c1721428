"""Stored sizes in a Reshape.

At the declared size, a Reshape falls into *runs*: the fewest input and output axes that hold the
same cells. (1, 3, 64, 96) to [-1, 3, 32, 2, 48, 2] has the runs 3 to 3, 64 to (32, 2), and 96 to
(48, 2). Each run must still hold its own cells now. Otherwise a -1 elsewhere takes up the change,
or the count happens to agree as for 96x64, and the cells are scrambled.
"""

from collections.abc import Sequence
from math import prod

from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.model.any_size.declared import beneath_elementwise
from tilert.model.any_size.retrace import Retrace
from tilert.ops.base import require
from tilert.ops.movers import Reshape


def reshape(trace: Retrace, x: Value, sizes: Sequence[int], is_stored: Sequence[bool]) -> Value:
    twin = trace.twin()
    is_fixed = [kept and size != -1 for size, kept in zip(sizes, is_stored, strict=True)]
    if twin is None or twin.outputs[0].rank != len(sizes) or not twin.outputs[0].spec.size:
        for size, fixed in zip(sizes, is_fixed, strict=True):
            if fixed and trace.is_stale(size) and any(trace.is_freed(x, a) for a in range(x.rank)):
                trace.refuse(f"its size {size}")
        return compose.reshape(x, sizes)
    refit = _Refit(trace, x, twin.inputs[0], twin.outputs[0], sizes, is_fixed)
    result = compose.reshape(x, refit.sizes)
    if refit.sizes != list(sizes):
        trace.note(f"{list(sizes)} becomes {refit.sizes}: {', '.join(dict.fromkeys(refit.why))}")
    if result.inputs == (x,):
        trace.lineage.detach(result, refit.blocks)
    return result


class _Refit:
    """Works out a Reshape's new `sizes`. A name with `was` belongs to the declared trace."""

    def __init__(
        self,
        trace: Retrace,
        x: Value,
        x_was: Value,
        result_was: Value,
        sizes: Sequence[int],
        is_fixed: list[bool],
    ) -> None:
        self._trace, self._x, self._given, self._is_fixed = trace, x, list(sizes), is_fixed
        self._source, self._source_was = list(x.shape), list(x_was.shape)
        self._target_was = list(result_was.shape)
        self._lengths = trace.declared.shuffles.get(beneath_elementwise(result_was), set())
        self.sizes = list(sizes)
        self.why: list[str] = []
        self.blocks: list[int] = []
        """The axes of the result that are a fixed part of a freed axis."""
        self._first = int(self._take_out_batch())
        """The first axis of the result that is still to be settled."""
        for axis, (was, size) in enumerate(zip(self._source_was, self._source, strict=True)):
            if was == 1 != size:
                self._place_former_unit(axis)
        for sources, targets in Reshape(tuple(self._target_was)).runs(tuple(self._source_was)):
            if any(map(self._has_changed, sources)):
                self._settle(sources, targets)

    def _take_out_batch(self) -> bool:
        """A leading size that was the batch stays the batch, even where `x` has it merged."""
        was, batch = self._trace.input_sizes.get((0, 0), (1, 1))
        if was == batch or not (was and batch and self._source) or self._target_was[:1] != [was]:
            return False
        is_traced = batch == 1 or any(a == 0 for _, a in self._trace.freed_roots(self._x, 0))
        if (
            self._x.constant
            or not is_traced
            or self._source[0] % batch
            or self._source_was[0] % was
        ):
            return False
        if self._is_fixed[0]:
            self._follow(0, batch, "the batch follows the input")
        self._source[0], self._source_was[0] = self._source[0] // batch, self._source_was[0] // was
        self._target_was[0] = 1
        return True

    def _place_former_unit(self, axis: int) -> None:
        """An axis of size 1 was in no run. It goes to a free size beside it, or to another 1."""
        cells, was = prod(self._source_was[:axis]), self._target_was
        axes = range(self._first, len(was))
        beside = [n for n in axes if cells in (prod(was[:n]), prod(was[: n + 1]))]
        units = [n for n in beside if was[n] == 1]
        if any(not self._is_fixed[n] for n in units) or (not units and self._any_free(beside)):
            return
        if not units:
            self._trace.refuse(f"its shape {self._given}")
        earlier = sum(prod(self._source_was[:n]) == cells for n in range(self._first, axis))
        target = units[min(earlier, len(units) - 1)]
        self._follow(target, self.sizes[target] * self._source[axis], "an axis passes through")

    def _settle(self, sources: list[int], targets: list[int]) -> None:
        cells = prod(self._source[axis] for axis in sources)
        fixed = [axis for axis in targets if self._is_fixed[axis]]
        lengths = [axis for axis in targets if axis in self._lengths]
        if len(fixed) < len(targets) or self._has_grown_unit(targets):
            if any(self.sizes[axis] == -1 for axis in targets):
                self._check_beside_free_size(sources, targets, fixed)
            self.blocks += fixed
        elif len(sources) == len(targets) == 1:
            self._follow(targets[0], cells, "an axis passes through")
        elif lengths:
            block = prod(self.sizes[axis] for axis in targets[1:])
            require(cells % block == 0, f"{cells} cells do not divide into blocks of {block}")
            self._follow(lengths[0], cells // block, "a pixel shuffle or unshuffle stays one")
            self.blocks += targets[1:]
        elif len(targets) > 1 or cells != self.sizes[targets[0]]:
            self._trace.refuse(f"its shape {self._given}")

    def _check_beside_free_size(
        self, sources: list[int], targets: list[int], fixed: list[int]
    ) -> None:
        """In (H, W, 24) to [-1, 4], the 4 is part of the 24. In H * W to [-1, 96], the 96 is W."""
        free = next(axis for axis in targets if self.sizes[axis] == -1)
        for side, inward in (
            ([n for n in fixed if n < free], 1),
            ([n for n in fixed if n > free], -1),
        ):
            steady = 1
            for axis in sources[::inward]:
                if self._has_changed(axis):
                    break
                steady *= self._source[axis]
            sizes = [self.sizes[axis] for axis in side]
            if steady % prod(sizes) and any(
                self._trace.is_stale(size) or (size > self._target_was[free] and steady % size)
                for size in sizes
            ):
                self._trace.refuse(f"its shape {self._given}")

    def _has_changed(self, axis: int) -> bool:
        """Merged axes may have changed while their product has not."""
        if self._source[axis] != self._source_was[axis]:
            return True
        lengths = [root for root in self._trace.freed_roots(self._x, axis) if root[1]]
        return len(lengths) > 1

    def _has_grown_unit(self, targets: list[int]) -> bool:
        """Whether a computed size beside the run was 1, and so takes part of it only now."""
        beside = {targets[0] - 1, targets[-1] + 1} & set(range(self._first, len(self.sizes)))
        grown = [n for n in beside if self._target_was[n] == 1 < self._given[n]]
        had_unit = any(was == 1 != n for was, n in zip(self._source_was, self._source, strict=True))
        return bool(grown) and not had_unit

    def _any_free(self, axes: list[int]) -> bool:
        return not all(self._is_fixed[axis] for axis in axes)

    def _follow(self, axis: int, size: int, why: str) -> None:
        if size != self.sizes[axis]:
            self.sizes[axis] = size
            self.why.append(why)
