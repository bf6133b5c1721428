"""Cuts a graph down to the cells that its outputs need, as for a window of a large result.

A chain does that for the tensors inside it, but a stored tensor is computed whole. So each tensor
is first replaced by its demand: the one box that holds all that its readers need. For rows 100 to
200 of two padded 3x3 convolutions, the first one's demand is rows 99 to 201.
"""

from collections.abc import Mapping
from copy import copy

from tilert.graph.core import Graph, Value
from tilert.ops.base import WHOLE
from tilert.ops.cropped import Cropped
from tilert.region import Region, box_cells, hull, round_up, whole_box
from tilert.scheduler import cost
from tilert.scheduler.plan import Boxes, Call, Span
from tilert.scheduler.problem import SchedulingProblem

WORTH_CROPPING = 0.9
"""A graph is cropped if that leaves at most this share of its work. Some views become copies."""


def demands(problem: SchedulingProblem) -> dict[Value, Region]:
    """The box of each computed value that the outputs need, in whole grains. No box is empty."""
    needed = _needed(problem)
    return {value: needed[value] for value in problem.computed}


def input_demands(problem: SchedulingProblem) -> dict[Value, Region]:
    """The box of each input that is read, if any is."""
    needed = _needed(problem)
    return {x: needed[x] for x in problem.graph.inputs.values() if x in needed}


def reads_part_of_an_input(problem: SchedulingProblem) -> bool:
    boxes = input_demands(problem).items()
    return any(box_cells(box) < WORTH_CROPPING * x.spec.size for x, box in boxes)


def _needed(problem: SchedulingProblem) -> dict[Value, Region]:
    needed = {value: whole_box(value.shape) for value in problem.outputs}
    for value in reversed(problem.computed):
        info = problem.info(value)
        is_whole = info.op.sequential or not value.spec.size
        axes = zip(
            needed.get(value) or whole_box(value.shape), info.grains, value.shape, strict=True
        )
        box = needed[value] = (
            whole_box(value.shape) if is_whole else tuple(_rounded(*x) for x in axes)
        )
        for x, footprint in zip(value.inputs, info.footprints, strict=True):
            read = whole_box(x.shape) if is_whole else footprint.region(box, x.shape)
            needed[x] = hull(read, needed.get(x, read))
    return needed


def seconds(problem: SchedulingProblem, boxes: Mapping[Value, Region] | None = None) -> float:
    """About how long one core takes to compute these boxes, or else all the values."""
    return sum(
        (box_cells(boxes[x]) if boxes else x.spec.size)
        * (problem.info(x).element_seconds + x.dtype.itemsize * cost.SHARED_CACHE)
        for x in problem.computed
    )


def cropped(problem: SchedulingProblem) -> Graph | None:
    """The graph that computes only what is needed. None if that would save little."""
    boxes = demands(problem)
    if seconds(problem, boxes) >= WORTH_CROPPING * seconds(problem):
        return None
    new: dict[Value, Value] = {}
    for value in problem.computed:
        tensors, op = (value, *value.inputs), problem.info(value).op
        regions = tuple(boxes.get(x, whole_box(x.shape)) for x in tensors)
        spec = value.spec
        if regions != tuple(whole_box(x.shape) for x in tensors):
            op = Cropped(op, tuple(x.spec for x in tensors), regions)
            spec = op.infer()
        new[value] = Value(value.graph, spec, op, tuple(new.get(x, x) for x in value.inputs))
        new[value].nodes, new[value].name = value.nodes, value.name
    graph = copy(problem.graph)
    graph.outputs = {name: new.get(x, x) for name, x in graph.outputs.items()}
    return graph


def uncropped(call: Call) -> Call:
    """The call of a Cropped as one of its own operator, on boxes of the whole tensors."""
    if not isinstance(op := call.op, Cropped):
        return call
    places = (x._replace(spec=spec) for x, spec in zip(call.places, op.wholes, strict=True))
    return call._replace(
        op=op.op, places=tuple(places), boxes=tuple(map(_moved, call.boxes, op.origins))
    )


def _moved(boxes: Boxes, origin: tuple[int, ...]) -> Boxes:
    """Boxes of a cropped tensor as boxes of the whole one, in which the crop starts at `origin`."""
    cut = {x.axis for x in boxes.cuts}
    fixed = (
        span if axis in cut else span._replace(start=span.start + origin[axis])
        for axis, span in enumerate(boxes.fixed)
    )
    cuts = (
        x._replace(spans=x.spans + Span(origin[x.axis], 0, 0)) if origin[x.axis] else x
        for x in boxes.cuts
    )
    return boxes._replace(fixed=tuple(fixed), cuts=tuple(cuts))


def _rounded(interval: tuple[int, int], grain: int, extent: int) -> tuple[int, int]:
    if grain == WHOLE:
        return 0, extent
    start = min(interval[0], extent - 1) // grain * grain
    return start, min(round_up(max(interval[1], start + 1), grain), extent)
