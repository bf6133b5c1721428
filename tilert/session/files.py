"""Plans and runs a segment whose inputs or outputs may be chunked arrays.

A large array is streamed: the workers read or write it a chunk at a time (`streaming.py`). A small
one is staged: the caller copies it whole, which spares the workers the import of its library.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from tilert.errors import MemoryLimitError
from tilert.graph.core import Graph
from tilert.ops.base import TensorSpec
from tilert.ops.files import Write
from tilert.region import Array, Region, ceil_div
from tilert.runtime.context import RunContext
from tilert.runtime.ports import PortValue, runs_in_workers, with_copies
from tilert.scheduler import demand
from tilert.scheduler.plan import Plan
from tilert.scheduler.problem import SchedulingProblem
from tilert.session import parts
from tilert.session.engine import Engine
from tilert.session.planned import ShapePlan
from tilert.session.plans import GraphPlans, LruCache, Placement
from tilert.session.streaming import Stream, stream_of, with_handles, with_streams
from tilert.storage.chunked import Chunks, ChunkSink, is_portable
from tilert.storage.handles import handle_for
from tilert.storage.piecewise import PIECE_COPIES
from tilert.storage.resuming import ResumableSink

STAGED_BYTES = 8 << 20
STAGED_SHARE = 1 / 16
"""An array is staged if it has at most STAGED_BYTES, and at most this share of the memory limit."""
CHUNK_SHARE = 1 / 4
"""An array is staged too if one chunk in each worker would take more than this of the limit."""
LIBRARY_BYTES = 24 << 20
LIBRARY_SHARE = 1 / 4
"""A format's library takes about LIBRARY_BYTES in each worker. That is kept free, up to this share
of the limit."""
LATE_SHARE = 0.2
"""A plan writes late if more than this share of its work comes before it writes any chunk."""
KEPT_PLANS = 8
"""How many plans with files a graph keeps. A folder of files seldom has more layouts than this."""


class PlanKey(NamedTuple):
    """All that a plan with files depends on, beside the graph."""

    sizes: tuple[int, ...]
    streams: tuple[Stream | None, ...]
    """For each input and then each output. It is None where the port stays as it is."""
    reserved_bytes: int
    """The part of the limit that is kept for writing the shards of a staged output."""
    part: Region | None = None
    """For a resumable output, the box of it to write."""


class FilePlans:
    """The plans of one graph, for each way in which its ports are stored."""

    def __init__(self, engine: Engine, graph: Graph, placement: Placement) -> None:
        self._engine, self._plain = engine, GraphPlans(engine, graph, placement, is_lazy=True)
        self._plans = LruCache(KEPT_PLANS)

    def outputs(self, sizes: Sequence[int]) -> dict[str, TensorSpec]:
        return self._plain.ports(sizes)[1]

    def plan(self, sizes: Sequence[int], ports: Sequence[PortValue] = ()) -> Plan:
        """The plan for these inputs and destinations, with the copies that they need."""
        inputs, outputs = self._plain.ports(sizes)
        ports = [*ports, *[None] * (len(inputs) + len(outputs) - len(ports))]
        key, chosen = self._choose(tuple(sizes), ports)
        if chosen is None:
            return with_copies(self._plain.plan(sizes), ports)
        plan = with_copies(
            chosen.plan(), with_handles(key.streams, len(inputs), ports, lambda _: None)
        )
        return replace(plan, inputs=inputs, outputs=outputs)

    def run(
        self, sizes: Sequence[int], inputs: list[Any], context: RunContext, targets: list[Any]
    ) -> list[Any]:
        """As `Engine.execute`."""
        into, targets = targets, targets or [None] * len(self.outputs(sizes))
        ports = [*inputs, *targets]
        with ExitStack() as stack:
            if len(targets) == 1 and isinstance(targets[0], ResumableSink):
                key = self._key(tuple(sizes), ports, streams=True)
                runs = self._missing_parts(key, targets[0], context)
            else:
                key, chosen = self._choose(tuple(sizes), ports)
                if chosen is None:
                    program = self._plain.program(sizes, context)
                    return self._engine.execute(program, inputs, context, into)
                runs = [(lambda: chosen, context)]
            for source, stream in zip(inputs, key.streams, strict=False):
                if stream:
                    stack.enter_context(source.unchanged())

            @cache
            def ports_for(in_workers: bool) -> list[Any]:
                def handle(port: Chunks | ChunkSink) -> Array:
                    where = {"is_portable": is_portable(port.array), "for_workers": in_workers}
                    return stack.enter_context(handle_for(port.opened(), **where))

                return with_handles(key.streams, len(inputs), ports, handle)

            results = targets
            for planned, own in runs:
                program = planned().program(self._engine, context)
                given, count = ports_for(runs_in_workers(program.plan)), len(program.plan.inputs)
                results = self._engine.execute(program, given[:count], own, given[count:])
        return [x if y is None else y for x, y in zip(results, targets, strict=True)]

    def _choose(
        self, sizes: tuple[int, ...], ports: Sequence[PortValue]
    ) -> tuple[PlanKey, ShapePlan | None]:
        """The plan is None if the ports make no difference. Staging needs the least memory."""
        if any((key := self._key(sizes, ports, streams=True)).streams):
            with suppress(MemoryLimitError):
                return key, self._planned(key)
        key = self._key(sizes, ports, streams=False)
        return key, self._planned(key) if key.reserved_bytes else None

    def _key(self, sizes: tuple[int, ...], ports: Sequence[PortValue], *, streams: bool) -> PlanKey:
        """Decides which ports are streamed. Unless `streams` is set, all are staged."""
        target = self._engine.target
        specs = [spec for side in self._plain.ports(sizes) for spec in side.values()]
        most_staged = min(STAGED_BYTES, STAGED_SHARE * target.memory_limit)
        largest_chunk = CHUNK_SHARE * target.memory_limit / max(target.workers, 1) / PIECE_COPIES

        @cache
        def is_partly_needed() -> bool:
            problem = SchedulingProblem(self._plain.graph_at(sizes), target)
            return demand.reads_part_of_an_input(problem)

        def stream_for(port: Any, spec: TensorSpec) -> Stream | None:
            stream = stream_of(port, spec) if streams else None
            if stream is None or isinstance(port, ResumableSink):
                return stream
            if (
                stream.chunks == spec.shape
                or prod(stream.chunks) * stream.cell_bytes > largest_chunk
            ):
                return None
            is_worth_it = spec.nbytes > most_staged or (
                isinstance(port, Chunks) and is_partly_needed()
            )
            return stream if is_worth_it else None

        chosen = tuple(map(stream_for, ports, specs))
        staged = (port for port, stream in zip(ports, chosen, strict=True) if not stream)
        shards = [port.shard_bytes for port in staged if isinstance(port, ChunkSink)]
        return PlanKey(sizes, chosen, max(shards, default=0))

    def _planned(self, key: PlanKey) -> ShapePlan:
        with self._engine.lock:
            found: ShapePlan | None = self._plans.get(key)
        if found is None:
            target = self._engine.target
            libraries = min(target.workers * LIBRARY_BYTES, LIBRARY_SHARE * target.memory_limit)
            reserved = key.reserved_bytes + int(libraries) * any(key.streams)
            graph = with_streams(self._plain.graph_at(key.sizes), key.streams, key.part)
            found = self._plain.plan_alone(
                graph, reserved, streams=any(key.streams), writes_early=key.part is not None
            )
            with self._engine.lock:
                self._plans.put(key, found)
        return found

    def _missing_parts(
        self, key: PlanKey, sink: ResumableSink, context: RunContext
    ) -> list[tuple[Callable[[], ShapePlan], RunContext]]:
        """For each box that is still to be written, its plan and the context to run that in."""
        if (stream := key.streams[-1]) is None:  # The output is empty.
            return []
        graph, target = self._plain.graph_at(key.sizes), self._engine.target
        (out,) = graph.outputs.values()

        def key_for(box: Region) -> PlanKey:
            axes = zip(box, stream.chunks, out.shape, strict=True)
            return key._replace(part=tuple((a * n, min(b * n, size)) for (a, b), n, size in axes))

        @cache
        def seconds(box: Region) -> float:
            streaming = with_streams(graph, key.streams, key_for(box).part)
            problem = SchedulingProblem(streaming, target)
            work = demand.seconds(problem, demand.demands(problem)) / max(target.workers, 1)
            return work + self._plain.planning_seconds

        missing = sink.missing().reshape(tuple(map(ceil_div, out.shape, stream.chunks)))
        boxes = parts.covering(missing, seconds)
        if boxes and _writes_late(self._planned(key_for(max(boxes, key=seconds))).plan()):
            boxes = [part for box in boxes for part in parts.divided(box, seconds)]
        contexts = context.shared_out([seconds(box) for box in boxes])
        return [
            (partial(self._planned, key_for(x)), y) for x, y in zip(boxes, contexts, strict=True)
        ]


def _writes_late(plan: Plan) -> bool:
    jobs = [job for stage in plan.stages for job in stage]
    writing = next(n for n, job in enumerate(jobs) if isinstance(job.calls[-1].op, Write))
    work = [job.tiles * job.tile_seconds for job in jobs]
    return sum(work[:writing]) > LATE_SHARE * sum(work)
