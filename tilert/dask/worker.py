"""Computes one chunk, in the thread that Dask calls from.

The pieces are padded out to their tensors' whole shapes, and the chunk is sliced from the whole
result, so every operator sees the shapes and positions of a local run. All that is one chain: only
the cells under the chunk are computed, and none of them depends on the padding.
"""

import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from tilert.dask.parcel import SCRATCH_SHARE, Parcel, SharedTrace, TraceRequest, task_bytes
from tilert.errors import InputError, WorkerError
from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value, ancestors, constant_like, convert
from tilert.graph.subgraphs import extract
from tilert.model.base import Model
from tilert.ops.base import TensorSpec
from tilert.ops.movers import Reshape, Slice
from tilert.ops.resampling import Pad
from tilert.passes import specialise
from tilert.region import Array, Region, box_shape
from tilert.runtime.blas import ONE_BLAS_THREAD
from tilert.runtime.constants import ConstantStore
from tilert.runtime.context import RunContext
from tilert.runtime.inline import InlineRunner
from tilert.runtime.program import Program
from tilert.scheduler.candidate import CandidatePlan
from tilert.scheduler.chain_estimate import ChainCut, ChainEstimate
from tilert.scheduler.chain_search import ChosenChain
from tilert.scheduler.cost import MEMORY, Budget
from tilert.scheduler.plan import Plan
from tilert.scheduler.problem import SchedulingProblem
from tilert.session.bodies import compile_bodies
from tilert.session.settings import Settings

CACHED_MODELS = 4
CACHED_TRACES = 8
"""A process keeps so many models, each with its weights, and so many traces of each."""

_preparing = threading.Lock()
"""So that of several threads, one reads the model and packs its weights."""
_models: dict[str, Callable[[TraceRequest], "_SpecialisedTrace"]] = {}
"""The models that this process has unpacked, by their Parcel's key. The latest used is last."""


class ChainSpec(NamedTuple):
    """A chain, by the numbers that its result and its sources have in the trace for `request`."""

    request: TraceRequest
    digest: str
    root: int
    sources: tuple[int, ...]


class SourcePart(NamedTuple):
    """What a task needs of a stored tensor."""

    region: Region
    chunks: tuple[Region, ...]
    """Those that it lies in."""


def compute_chunk(
    parcel: Parcel, chain: ChainSpec, region: Region, pieces: Sequence[SourcePart], *chunks: Any
) -> Array:
    """`chunks` are those of all the pieces, in sequence."""
    with _preparing, ONE_BLAS_THREAD:
        trace = _specialised(parcel, chain.request)
        program = trace.program(chain, region, [piece.region for piece in pieces])
    remaining, inputs = iter(chunks), []
    for piece, spec in zip(pieces, program.plan.inputs.values(), strict=True):
        inputs.append(array := np.empty(*spec))
        for place in piece.chunks:
            _copy_shared_cells(np.asarray(next(remaining)), place, array, piece.region)
    result: Array = InlineRunner().run(program, inputs, RunContext())[0]
    return result.reshape(box_shape(region))


def _copy_shared_cells(chunk: Array, place: Region, piece: Array, region: Region) -> None:
    if chunk.shape != box_shape(place):
        raise InputError(
            f"a chunk of an input has shape {chunk.shape}, but its Dask array declares "
            f"{box_shape(place)}. If it comes from map_blocks, pass that the right `chunks`."
        )
    taken: list[Any] = []
    placed: list[Any] = []
    for (first, last), (start, stop) in zip(place, region, strict=True):
        low, high = max(first, start), min(last, stop)
        taken.append(slice(low - first, high - first))
        placed.append(slice(low - start, high - start))
    cells = chunk[*taken, ...]
    is_ready = cells.dtype == piece.dtype
    piece[*placed, ...] = cells if is_ready else convert(cells, piece.dtype, InputError)


def forget(key: str) -> None:
    """Drops this process's copy of a model. It takes no lock, so a finalizer may call it."""
    _models.pop(key, None)


def _specialised(parcel: Parcel, request: TraceRequest) -> "_SpecialisedTrace":
    if (trace_for := _models.pop(parcel.key, None)) is None:
        model, settings = pickle.loads(parcel.contents)
        specialised = partial(
            _SpecialisedTrace, model, replace(settings, workers=0), ConstantStore()
        )
        trace_for = lru_cache(CACHED_TRACES)(specialised)
    _models[parcel.key] = trace_for
    for key in list(_models)[:-CACHED_MODELS]:
        forget(key)
    return trace_for(request)


class _SpecialisedTrace:
    """The chains of one trace, with the native operators of this CPU."""

    def __init__(
        self, model: Model, settings: Settings, store: ConstantStore, request: TraceRequest
    ) -> None:
        self._settings, self._store = settings, store
        self._trace = SharedTrace(model, settings, request)
        self._target, self._isa = self._settings.resolve()
        self._graphs: dict[ChainSpec, Graph] = {}
        self._latest: dict[int, Program] = {}
        """For each root. They keep the packed constants in the store."""

    def program(self, chain: ChainSpec, region: Region, pieces: Sequence[Region]) -> Program:
        plan, recipes = self._as_one_chain(_framed(self._graph(chain), region, pieces))
        program = self._latest[chain.root] = Program.of(plan, recipes, self._store, self._isa)
        return program

    def _graph(self, chain: ChainSpec) -> Graph:
        if chain.digest != self._trace.digest:
            raise WorkerError(
                "a Dask worker reads the model differently from the client; "
                "install the same versions of tilert and onnx on both"
            )
        if chain not in self._graphs:
            values = self._trace.values
            graph, _ = extract({"chunk": values[chain.root]}, {values[n] for n in chain.sources})
            specialise(graph, self._target.isa, winograd=(winograd := self._settings.winograd))
            target = self._target._replace(memory_limit=task_bytes(self._settings))
            compile_bodies(graph, target, self._isa, winograd=winograd)
            self._graphs[chain] = graph
        return self._graphs[chain]

    def _as_one_chain(self, graph: Graph) -> tuple[Plan, dict[bytes, Constant]]:
        """An operator that cannot be cut finely enough takes the memory that it needs."""
        problem = SchedulingProblem(graph, self._target._replace(memory_limit=inf))
        budget = Budget(*problem.target.caches, inf, SCRATCH_SHARE * task_bytes(self._settings))
        choice = _strips(problem, budget, problem.target.max_tile_elements)
        while choice is None:
            choice = _strips(problem, budget := budget._replace(worker=2 * budget.worker), None)
        return CandidatePlan(problem, [ChosenChain(problem.depth_first, choice)], budget).finish()


def _strips(
    problem: SchedulingProblem, budget: Budget, max_elements: int | None
) -> ChainCut | None:
    root = problem.depth_first[-1]
    estimate = ChainEstimate(root, problem.info, lambda _: MEMORY, 1, budget, max_elements)
    for link in reversed(problem.depth_first):
        estimate.add(link)
    return estimate.best()


def _framed(chain: Graph, region: Region, pieces: Sequence[Region]) -> Graph:
    """A copy of `chain` that takes those pieces of its inputs, and gives `region` of its result.

    A scalar is given with one axis, which a chain needs to advance along.
    """
    graph, copies = Graph(), dict[Value, Value]()
    for (name, source), piece in zip(chain.inputs.items(), pieces, strict=True):
        x = graph.input(name, TensorSpec(box_shape(piece), source.dtype))
        widths = tuple((low, n - high) for (low, high), n in zip(piece, source.shape, strict=True))
        if not source.spec.size:  # a chain has no empty links
            x = graph.constant(np.empty(*source.spec))
        copies[source] = (
            x if x.spec == source.spec else graph.add(Pad(widths), x, constant_like(x, 0))
        )
    ((name, root),) = chain.outputs.items()
    for value in ancestors([root]):
        graph.current = value.nodes
        if value.constant is not None:
            copies[value] = graph.constant(value.constant)
        elif value.op is not None:
            inputs = tuple(copies[x] for x in value.inputs)
            copies[value] = Value(graph, value.spec, value.op, inputs)
    crop = Slice(tuple(range(*bounds) for bounds in region))
    graph.outputs[name] = graph.add(crop if region else Reshape((1,)), copies[root])
    return graph
