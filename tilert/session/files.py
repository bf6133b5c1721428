"""Plans and runs a segment whose inputs or outputs may be chunked arrays.

A large one is streamed: a Read or a Write joins the graph, and a handle takes the array's place
among the plan's ports. A small one is staged, which spares the workers the import of its library.
The operators are added after the passes, so the bits are those of any other run.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from tilert.dtypes import kind
from tilert.errors import MemoryLimitError
from tilert.graph.core import Graph, Value
from tilert.graph.subgraphs import extract
from tilert.lowering import compose
from tilert.ops.base import TensorSpec
from tilert.ops.files import HANDLE, Read, Write
from tilert.passes.rewrite import rewrite
from tilert.region import Array, Region, Shape, ceil_div, whole_box
from tilert.runtime.context import RunContext
from tilert.runtime.ports import FutureSlot, PortValue, runs_in_workers, with_copies
from tilert.scheduler import demand
from tilert.scheduler.plan import Plan
from tilert.scheduler.problem import SchedulingProblem
from tilert.session import parts
from tilert.session.engine import Engine
from tilert.session.planned import ShapePlan
from tilert.session.plans import GraphPlans, Placement, Recent
from tilert.storage.chunked import Chunks, ChunkSink, is_portable
from tilert.storage.handles import handle_for
from tilert.storage.piecewise import PIECE_COPIES, Sink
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


class Stream(NamedTuple):
    """What a plan knows of a chunked array."""

    chunks: Shape
    """With the rank of the tensor."""
    cell_bytes: int


class Ends(NamedTuple):
    """All that a plan depends on, beside the graph."""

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
        self._plans = Recent(KEPT_PLANS)

    def outputs(self, sizes: Sequence[int]) -> dict[str, TensorSpec]:
        return self._plain.ports(sizes)[1]

    def plan(self, sizes: Sequence[int], ports: Sequence[PortValue] = ()) -> Plan:
        """The plan for these inputs and destinations, with the copies that they need."""
        inputs, outputs = self._plain.ports(sizes)
        ports = [*ports, *[None] * (len(inputs) + len(outputs) - len(ports))]
        ends, chosen = self._choose(tuple(sizes), ports)
        if chosen is None:
            return with_copies(self._plain.plan(sizes), ports)
        plan = with_copies(chosen.plan(), _with_handles(ends, len(inputs), ports, lambda _: None))
        return replace(plan, inputs=inputs, outputs=outputs)

    def run(
        self, sizes: Sequence[int], inputs: list[Any], context: RunContext, targets: list[Any]
    ) -> list[Any]:
        """As `Engine.execute`."""
        into, targets = targets, targets or [None] * len(self.outputs(sizes))
        ports = [*inputs, *targets]
        with ExitStack() as stack:
            if len(targets) == 1 and isinstance(targets[0], ResumableSink):
                ends = self._ends(tuple(sizes), ports, streams=True)
                runs = self._missing_parts(ends, targets[0], context)
            else:
                ends, chosen = self._choose(tuple(sizes), ports)
                if chosen is None:
                    program = self._plain.program(sizes, context)
                    return self._engine.execute(program, inputs, context, into)
                runs = [(lambda: chosen, context)]
            for source, stream in zip(inputs, ends.streams, strict=False):
                if stream:
                    stack.enter_context(source.unchanged())

            @cache
            def ports_for(in_workers: bool) -> list[Any]:
                def handle(port: Chunks | ChunkSink) -> Array:
                    where = {"is_portable": is_portable(port.array), "for_workers": in_workers}
                    return stack.enter_context(handle_for(port.opened(), **where))

                return _with_handles(ends, len(inputs), ports, handle)

            results = targets
            for planned, own in runs:
                program = planned().program(self._engine, context)
                given, count = ports_for(runs_in_workers(program.plan)), len(program.plan.inputs)
                results = self._engine.execute(program, given[:count], own, given[count:])
        return [x if y is None else y for x, y in zip(results, targets, strict=True)]

    def _choose(
        self, sizes: tuple[int, ...], ports: Sequence[PortValue]
    ) -> tuple[Ends, ShapePlan | None]:
        """The plan is None if the ports make no difference. Staging needs the least memory."""
        if any((ends := self._ends(sizes, ports, streams=True)).streams):
            with suppress(MemoryLimitError):
                return ends, self._planned(ends)
        ends = self._ends(sizes, ports, streams=False)
        return ends, self._planned(ends) if ends.reserved_bytes else None

    def _ends(self, sizes: tuple[int, ...], ports: Sequence[PortValue], *, streams: bool) -> Ends:
        target = self._engine.target
        specs = [spec for side in self._plain.ports(sizes) for spec in side.values()]
        most_staged = min(STAGED_BYTES, STAGED_SHARE * target.memory_limit)
        largest_chunk = CHUNK_SHARE * target.memory_limit / max(target.workers, 1) / PIECE_COPIES

        @cache
        def is_partly_needed() -> bool:
            problem = SchedulingProblem(self._plain.graph_at(sizes), target)
            return demand.reads_part_of_an_input(problem)

        def stream_for(port: Any, spec: TensorSpec) -> Stream | None:
            stream = _stream(port, spec) if streams else None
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
        return Ends(sizes, chosen, max(shards, default=0))

    def _planned(self, ends: Ends) -> ShapePlan:
        with self._engine.lock:
            found: ShapePlan | None = self._plans.get(ends)
        if found is None:
            target = self._engine.target
            libraries = min(target.workers * LIBRARY_BYTES, LIBRARY_SHARE * target.memory_limit)
            reserved = ends.reserved_bytes + int(libraries) * any(ends.streams)
            graph = _streaming(self._plain.graph_at(ends.sizes), ends)
            found = self._plain.plan_alone(
                graph, reserved, streams=any(ends.streams), writes_early=ends.part is not None
            )
            with self._engine.lock:
                self._plans.put(ends, found)
        return found

    def _missing_parts(
        self, ends: Ends, sink: ResumableSink, context: RunContext
    ) -> list[tuple[Callable[[], ShapePlan], RunContext]]:
        """For each box that is still to be written, its plan and the context to run that in."""
        graph, target, stream = (
            self._plain.graph_at(ends.sizes),
            self._engine.target,
            ends.streams[-1],
        )
        (out,) = graph.outputs.values()
        if stream is None:  # The output is empty.
            return []

        def ends_for(box: Region) -> Ends:
            axes = zip(box, stream.chunks, out.shape, strict=True)
            return ends._replace(part=tuple((a * n, min(b * n, size)) for (a, b), n, size in axes))

        @cache
        def seconds(box: Region) -> float:
            problem = SchedulingProblem(_streaming(graph, ends_for(box)), target)
            work = demand.seconds(problem, demand.demands(problem)) / max(target.workers, 1)
            return work + self._plain.planning_seconds

        missing = sink.missing().reshape(tuple(map(ceil_div, out.shape, stream.chunks)))
        boxes = parts.covering(missing, seconds)
        if boxes and _writes_late(self._planned(ends_for(max(boxes, key=seconds))).plan()):
            boxes = [part for box in boxes for part in parts.divided(box, seconds)]
        contexts = context.shared_out([seconds(box) for box in boxes])
        return [
            (partial(self._planned, ends_for(x)), y) for x, y in zip(boxes, contexts, strict=True)
        ]


def _stream(port: Any, spec: TensorSpec) -> Stream | None:
    """How a port could be streamed, or None if it cannot."""
    if kind(spec.dtype) == "t" or not spec.size:
        return None
    if isinstance(port, FutureSlot) and port.chunks is not None:
        shape, chunks, dtype = spec.shape, port.chunks, spec.dtype
    elif isinstance(port, Chunks | ChunkSink):
        shape, chunks, dtype = port.array.shape, port.chunks, port.dtype
    else:
        return None
    axes = [
        (size, min(chunk, size)) for size, chunk in zip(shape, chunks, strict=True) if size != 1
    ]
    if [size for size, _ in axes] != [size for size in spec.shape if size != 1]:
        return None
    long = (chunk for _, chunk in axes)
    return Stream(tuple(1 if size == 1 else next(long) for size in spec.shape), dtype.itemsize)


def _streaming(graph: Graph, ends: Ends) -> Graph:
    """A copy of a graph in which handles are inputs: in place of those read, then one for each
    output that is written."""
    copy, sources = extract(graph.outputs, set(graph.inputs.values()))
    copies = dict(zip(sources, copy.inputs.values(), strict=True))
    reads: dict[Value, Value] = {}
    copy.inputs = {}
    for (name, given), stream in zip(graph.inputs.items(), ends.streams, strict=False):
        x = copies.get(given, given)
        if stream is None:
            copy.inputs[name] = x
            continue
        with copy.node(f"read {name}", "Read", []):
            reads[x] = copy.add(Read(*stream, x.spec), copy.input(name, HANDLE))
    # Every value is made anew, since it must be younger than the Read that it depends on.
    rewrite(
        copy, lambda x, inputs: Value(copy, x.spec, x.op, tuple(reads.get(y, y) for y in inputs))
    )
    outputs = zip(list(copy.outputs.items()), ends.streams[len(graph.inputs) :], strict=True)
    for (name, y), stream in outputs:
        y = copy.outputs[name] = reads.get(y, y)
        if stream:
            box = ends.part or whole_box(y.shape)
            handle = copy.input(f"\0{name}", HANDLE)
            with copy.node(f"write {name}", "Write", [y]):
                part = compose.sliced(y, {axis: slice(*edges) for axis, edges in enumerate(box)})
                write = Write(*stream, tuple(start for start, _ in box), y.shape)
                copy.outputs[name] = copy.add(write, part, handle)
    return copy


def _with_handles(
    ends: Ends, inputs: int, ports: Sequence[Any], handle: Callable[[Any], Any]
) -> list[Any]:
    """The ports of the graph that `_streaming` makes, given those of the first."""
    pairs = list(zip(ports, ends.streams, strict=True))
    return [
        *(handle(port) if stream else port for port, stream in pairs[:inputs]),
        *(handle(port) for port, stream in pairs[inputs:] if stream),
        *(_Nowhere() if stream else port for port, stream in pairs[inputs:]),
    ]


class _Nowhere(Sink):
    """The place for the output of a Write, which has no bytes."""

    def write_from(self, source: Array) -> None:
        assert not source.nbytes


def _writes_late(plan: Plan) -> bool:
    jobs = [job for stage in plan.stages for job in stage]
    writing = next(n for n, job in enumerate(jobs) if isinstance(job.calls[-1].op, Write))
    work = [job.tiles * job.tile_seconds for job in jobs]
    return sum(work[:writing]) > LATE_SHARE * sum(work)
