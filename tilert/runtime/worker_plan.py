"""The part of a Plan that is needed to compute its tiles, and the numbers that a shape fills in."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilert.ops.base import Layout, TensorSpec
from tilert.region import Array, Shape
from tilert.runtime.records import Records, write_records
from tilert.scheduler.plan import FIRST_PORT, Call, NumberedJob, Place, Plan
from tilert.sizes import Evaluator, SizeTracker, formula_key, map_sizes

if TYPE_CHECKING:  # Workers import this module, and have no need of graphs.
    from tilert.graph.size_tensors import SizeTensor


class Slot(NamedTuple):
    """Stands for a size in a call that Python makes: its position among the numbers of a shape."""

    position: int


class WorkerPlan(NamedTuple):
    jobs: tuple[NumberedJob, ...]
    """They lack their calls."""
    calls: tuple[tuple[Call | None, ...], ...]
    """Each job's calls. One that NumPy never makes is None, since `records` has all of it."""
    records: Records
    buffers: int
    size_tensors: dict[bytes, tuple[int, list[int]]]
    """For each constant that depends on the shape, the bytes of a cell and each cell's slot."""


def worker_plan(plan: Plan) -> WorkerPlan:
    """For a plan of one shape."""
    return _worker_plan(plan, None, ())


class FlexiblePlan:
    """A plan whose numbers are formulas. It tells what they are for each shape that it serves."""

    def __init__(self, plan: Plan, tensors: Sequence["SizeTensor"], sizes: SizeTracker) -> None:
        slots, self._plan, self._sizes = _Slots(), plan, sizes
        self.worker_plan = _worker_plan(plan, slots, tensors)
        ports = [*plan.inputs.values(), *plan.outputs.values()]
        self._shapes = _Rows(slots, [spec.shape for spec in ports])
        self._dtypes = [spec.dtype for spec in ports]
        self._layouts = _Rows(slots, [(x.layout.offset, *x.layout.strides) for _, x in plan.nested])
        self._bytes = list(map(slots.of, (plan.arena_bytes, plan.scratch_bytes, plan.peak_bytes)))
        self.evaluate = Evaluator(sizes, slots.sizes)

    def at(self, values: Sequence[int], memory_limit: float) -> tuple[Plan, Array] | None:
        """The outline of the plan for a shape, and its numbers. None if it does not serve that.

        The outline has the shape's ports and memory. Its calls still hold formulas; see `filled`.
        """
        if (numbers := self.evaluate(values)) is None:
            return None
        plan, specs = self._plan, list(map(TensorSpec, self._shapes.at(numbers), self._dtypes))
        layouts = zip(plan.nested, self._layouts.at(numbers), strict=True)
        nested = [(n, Place(x.buffer, Layout(y[0], y[1:]), specs[n])) for (n, x), y in layouts]
        arena, scratch, peak = map(numbers.__getitem__, self._bytes)
        outline = replace(
            plan,
            inputs=dict(zip(plan.inputs, specs, strict=False)),
            outputs=dict(zip(plan.outputs, specs[len(plan.inputs) :], strict=True)),
            arena_bytes=arena,
            scratch_bytes=scratch,
            peak_bytes=peak,
            spare_bytes=memory_limit - peak,
            nested=tuple(nested),
        )
        return outline, np.array(numbers, np.int64)

    def filled(self, outline: Plan, values: Sequence[int]) -> Plan:
        """The whole plan for a shape, with plain numbers throughout."""
        sizes = self._sizes.fork(values)
        sizes.pin_all()
        return map_sizes(sizes.adopt, outline)


class _Slots:
    """Gives each distinct size of a plan a position among the numbers of a shape."""

    def __init__(self) -> None:
        self.sizes: list[Any] = []
        self._positions: dict[Hashable, int] = {}

    def of(self, size: Any) -> int:
        position = self._positions.setdefault(formula_key(size), len(self.sizes))
        if position == len(self.sizes):
            self.sizes.append(size)
        return position


class _Rows:
    """Tuples of sizes, of which many are equal, as the shapes of a decoder's caches are."""

    def __init__(self, slots: _Slots, rows: Sequence[Shape]) -> None:
        positions = [tuple(map(slots.of, row)) for row in rows]
        self._distinct = list(dict.fromkeys(positions))
        self._order = list(map(self._distinct.index, positions))

    def at(self, numbers: list[int]) -> Iterator[Shape]:
        distinct = [tuple(map(numbers.__getitem__, row)) for row in self._distinct]
        return map(distinct.__getitem__, self._order)


def _worker_plan(plan: Plan, slots: _Slots | None, tensors: Sequence["SizeTensor"]) -> WorkerPlan:
    slot_of = (slots or _Slots()).of

    def for_numpy(call: Call) -> Call | None:
        if call.launch and not call.launch.may_refuse:
            return None
        if slots is None:
            return call
        call = call._replace(label=call.label._replace(inputs=(), output=()))
        return map_sizes(lambda size: Slot(slot_of(size)), call)

    jobs = list(plan.numbered())
    return WorkerPlan(
        tuple([x._replace(job=x.job._replace(calls=())) for x in jobs]),
        tuple([tuple(map(for_numpy, x.job.calls)) for x in jobs]),
        write_records(plan, slot_of),
        FIRST_PORT + len(plan.inputs) + len(plan.outputs),
        {x.key: (x.spec.dtype.itemsize, list(map(slot_of, x.words))) for x in tensors},
    )
