"""Divides a run's time among its nodes, so that the parts add up to the whole.

A stage lasts from the end of the one before it to the end of its own last tile. Its kernel calls
share that time in proportion to how long each kept the workers busy.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilert.runtime.context import TimedPlan
from tilert.runtime.executor import Timing
from tilert.runtime.ports import runs_in_workers
from tilert.scheduler.plan import Label, Plan

NANOSECOND = 1e-9
"""The seconds in one tick of `time.perf_counter_ns`."""
CALLER = "caller"
"""What a profile calls the calling thread, when that computes the tiles in place of workers."""

BEFORE = "before the first tile: inputs, wake-up"
BETWEEN = "between segments"
AFTER = "after the last tile: wake-up, outputs"
"""These three label the rows for time that belongs to no stage."""


class TimedRun(NamedTuple):
    """One run of a model, with the timings of each segment. Times are `time.perf_counter_ns`."""

    start: int
    segments: Sequence[TimedPlan]
    stop: int

    @property
    def seconds(self) -> float:
        """How long the run took, less the time spent fetching the workers' timings."""
        fetching = sum(segment.fetched - segment.stop for segment in self.segments)
        return (self.stop - self.start - fetching) * NANOSECOND


class RowKey(NamedTuple):
    """Identifies a row of a profile. Equal nodes, as in the iterations of a loop, share a row."""

    label: Label
    kernel: str


@dataclass
class Cost:
    """The figures of a row: its share of the run's time, its arithmetic, and its tiles."""

    seconds: float = 0
    flops: float = 0
    tiles: float = 0

    def add(self, other: "Cost", weight: float = 1) -> None:
        self.seconds += other.seconds * weight
        self.flops += other.flops * weight
        self.tiles += other.tiles * weight


@dataclass
class Accounts:
    """Where the time of some runs went, on average. `rows` and `outside` add up to `seconds`."""

    seconds: float = 0
    rows: dict[RowKey, Cost] = field(default_factory=lambda: defaultdict(Cost))
    """The cost of each node, in the order in which the nodes run."""
    outside: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds outside any stage, by what happens in them."""
    busy: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds that each worker spent in kernels."""

    @classmethod
    def of(cls, runs: Sequence[TimedRun]) -> "Accounts":
        accounts = cls()
        for run in runs:
            accounts._add_run(run, 1 / len(runs))
        return accounts

    def by_operator(self) -> dict[str, Cost]:
        """The rows' costs summed for each type of operator, with the slowest first."""
        totals: dict[str, Cost] = defaultdict(Cost)
        for key, cost in self.rows.items():
            totals[key.label.op].add(cost)
        return dict(sorted(totals.items(), key=lambda total: -total[1].seconds))

    def _add_run(self, run: TimedRun, weight: float) -> None:
        """Adds one run's figures, multiplied by `weight`."""
        self.seconds += run.seconds * weight
        scale, previous = NANOSECOND * weight, run.start
        for segment in run.segments:
            timings = [timing for calls in segment.timings for timing in calls]
            first = min((timing.start for timing in timings), default=segment.stop)
            last = max((timing.stop for timing in timings), default=segment.stop)
            for key, cost in _rows(segment.plan, timings, first):
                self.rows[key].add(cost, weight)
            for name, calls in timings_by_worker(segment):
                self.busy[name] += sum(timing.stop - timing.start for timing in calls) * scale
            if segment is not run.segments[0]:
                self.outside[BETWEEN] += (segment.start - previous) * scale
                previous = segment.start
            self.outside[BEFORE] += (first - previous) * scale
            self.outside[AFTER] += (segment.stop - last) * scale
            previous = segment.fetched
        self.outside[AFTER] += (run.stop - previous) * scale


def timings_by_worker(segment: TimedPlan) -> Iterator[tuple[str, list[Timing]]]:
    """The name of each worker, or of the caller, with the calls that it made."""
    for number, calls in enumerate(segment.timings):
        yield f"worker {number}" if runs_in_workers(segment.plan) else CALLER, calls


def stage_numbers(plan: Plan) -> list[int]:
    """The number of each job's stage, by the job's number."""
    return [number for number, stage in enumerate(plan.stages) for _ in stage]


def _rows(plan: Plan, timings: Sequence[Timing], start: int) -> list[tuple[RowKey, Cost]]:
    """One row for each node of a plan, given all its timings and when its first call began."""
    stage_of = stage_numbers(plan)
    ends, stage_busy = [start] * len(plan.stages), [0] * len(plan.stages)
    call_busy: dict[tuple[int, int], int] = defaultdict(int)
    for timing in timings:
        # A clock too coarse to see a call must not leave its stage's time without an owner.
        stage, busy = stage_of[timing.job], max(timing.stop - timing.start, 1)
        ends[stage] = max(ends[stage], timing.stop)
        stage_busy[stage] += busy
        call_busy[timing.job, timing.call] += busy

    parts = [_RowPart(view.stage, RowKey(view.label, "view"), Cost()) for view in plan.views]
    for number, (job, _, _) in enumerate(plan.numbered()):
        stage = stage_of[number]
        wall = (ends[stage] - (ends[stage - 1] if stage else start)) * NANOSECOND
        for index, call in enumerate(job.calls):
            specs = [place.spec for place in call.places]
            seconds = wall * call_busy[number, index] / stage_busy[stage]
            kind = type(call.launch.kernel).__name__ if call.launch else "NumPy"
            cost = Cost(seconds, call.op.flops(*specs) * specs[0].size, job.tiles)
            parts.append(_RowPart(stage, RowKey(call.label, kind.removesuffix("Kernel")), cost))

    nodes: dict[Hashable, list[_RowPart]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.stage):
        names, op, _, inputs, *_ = part.key.label
        nodes[names[:1], op, inputs].append(part)
    return [_merged(node) for node in nodes.values()]


class _RowPart(NamedTuple):
    """One call or view, and its cost. A node's row is made of one or more of these."""

    stage: int
    key: RowKey
    cost: Cost


def _merged(parts: list[_RowPart]) -> tuple[RowKey, Cost]:
    """Sums a node's parts into its row, which names the kernel that does most of its arithmetic."""
    main = max(parts, key=lambda part: (part.cost.flops, part.cost.tiles))
    label = max((part.key.label for part in parts), key=lambda label: len(label.names))
    seconds, flops = sum(x.cost.seconds for x in parts), sum(x.cost.flops for x in parts)
    return RowKey(label, main.key.kernel), Cost(seconds, flops, main.cost.tiles)
