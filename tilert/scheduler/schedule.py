"""Puts a Plan together: storage, stages, cuts and places."""

from collections import defaultdict
from math import ceil
from typing import NamedTuple

from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value
from tilert.kernels.native.isa import Isa
from tilert.kernels.native.kernel import Launch
from tilert.ops.base import Layout
from tilert.scheduler import arena
from tilert.scheduler.cuts import Work, choose_tiling, serial_seconds
from tilert.scheduler.plan import ARENA, FIRST_PORT, Call, Job, Label, Place, Plan, View
from tilert.scheduler.storage import Storage

SECONDS_WORTH_A_WORKER = 300e-6
"""Waking a worker and hearing back takes about a third of this."""
MAX_SHARED_STAGE_BYTES = 64 << 20
"""Side by side, jobs hold all their outputs at once. Ones this large fill every worker alone."""


class Target(NamedTuple):
    """What a plan is made for."""

    workers: int
    isa: Isa | None = None
    """None for NumPy kernels."""
    max_tile_elements: int | None = None
    min_workers: int | None = None
    """If set, a small run takes fewer than `workers`, down to this many."""


def schedule(graph: Graph, target: Target) -> tuple[Plan, dict[bytes, Constant]]:
    """The plan, and the constants that it refers to by key."""
    storage = Storage(graph)
    launches = {value: _launch(value, target) for value in storage.work}
    works = {
        value: Work(value.op, (value.spec, *value.input_specs), launches[value] is not None)
        for value in storage.work
        if value.op
    }
    seconds = {value: serial_seconds(work) for value, work in works.items()}
    workers = _worker_count(target, sum(seconds.values()))
    stages, ready = _stages(storage)
    places = _Places(graph, storage, stages)

    planned, temporary_bytes = [], 0
    for stage in stages:
        jobs, total = [], sum(seconds[value] for value in stage)
        for value in sorted(stage, key=seconds.__getitem__, reverse=True):
            share = min(workers, ceil(workers * seconds[value] / total))
            tiling = choose_tiling(works[value], max(share, 1), target.max_tile_elements)
            tensors = tuple([places.of(tensor) for tensor in (value, *value.inputs)])
            call = Call(_label(value), works[value].op, launches[value], tensors, tiling.boxes)
            jobs.append(Job((call,), tiling.grid, tiling.tile_seconds))
            temporary_bytes = max(temporary_bytes, tiling.temporary_bytes)
        planned.append(tuple(jobs))

    inputs = {name: value.spec for name, value in graph.inputs.items()}
    outputs = {name: value.spec for name, value in graph.outputs.items()}
    scratch = max((launch.workspace for launch in launches.values() if launch), default=0)
    staged = sum(spec.nbytes for spec in (*inputs.values(), *outputs.values())) if workers else 0
    peak = places.arena_bytes + staged + max(workers, 1) * (scratch + temporary_bytes)
    views = tuple(
        View(_label(x), (x.spec, *x.input_specs), ready[x])
        for x in storage.order
        if x in storage.waits_for
    )
    kernels = f"native ({target.isa.name})" if target.isa else "numpy"
    plan = Plan(
        inputs, outputs, tuple(planned), views, workers, kernels, places.arena_bytes, scratch, peak
    )
    return plan, places.constants


def _launch(value: Value, target: Target) -> Launch | None:
    specs = value.input_specs
    if target.isa is None or value.op is None or not all(spec.size for spec in specs):
        return None
    return value.op.native(value.spec, *specs)


def _worker_count(target: Target, seconds: float) -> int:
    if target.min_workers is None:
        return target.workers
    useful = int(seconds / SECONDS_WORTH_A_WORKER)
    return max(target.min_workers, min(useful, target.workers) if useful > 1 else 0)


def _stages(storage: Storage) -> tuple[list[list[Value]], dict[Value, int]]:
    """Each job goes in the first stage after its inputs', so that branches run side by side."""
    ready: dict[Value, int] = defaultdict(int)
    stages: list[list[Value]] = []
    held: list[int] = []
    work, earliest = set(storage.work), 0
    for value in storage.order:
        if value not in work:
            ready[value] = max((ready[x] for x in storage.waits_for.get(value, ())), default=0)
            continue
        stage = max([earliest, *(ready[source] for source in value.inputs)])
        if stage < len(stages) and held[stage] + value.spec.nbytes > MAX_SHARED_STAGE_BYTES:
            stage = earliest = len(stages)
        if stage == len(stages):
            stages.append([])
            held.append(0)
        stages[stage].append(value)
        held[stage] += value.spec.nbytes
        ready[value] = stage + 1
    return stages, ready


class _Places:
    """Gives each owner of memory a buffer and an offset."""

    def __init__(self, graph: Graph, storage: Storage, stages: list[list[Value]]) -> None:
        self._homes = storage.homes
        self.constants: dict[bytes, Constant] = {}
        ports = enumerate((*graph.inputs.values(), *storage.outputs), FIRST_PORT)
        self._buffers = {value: (buffer, 0) for buffer, value in ports}
        lifetimes: dict[Value, arena.Lifetime] = {}
        for number, stage in enumerate(stages):
            for value in stage:
                for tensor in (value, *value.inputs):
                    owner = self._homes[tensor].owner
                    if owner.constant is None and owner not in self._buffers:
                        first = lifetimes[owner].first if owner in lifetimes else number
                        lifetimes[owner] = arena.Lifetime(owner.spec.nbytes, first, number)
        offsets, self.arena_bytes = arena.allocate(list(lifetimes.values()))
        self._buffers |= {x: (ARENA, at) for x, at in zip(lifetimes, offsets, strict=True)}

    def of(self, value: Value) -> Place:
        owner, layout = self._homes[value]
        if owner.constant is not None:
            self.constants[owner.constant.key] = owner.constant
            return Place(owner.constant.key, layout, value.spec)
        buffer, start = self._buffers[owner]
        offset = layout.offset + start // value.dtype.itemsize
        return Place(buffer, Layout(offset, layout.strides), value.spec)


def _label(value: Value) -> Label:
    if not value.nodes:
        return Label((), "copy", "")
    first = value.nodes[0]
    return Label(tuple([node.name for node in value.nodes]), first.op, first.detail)
