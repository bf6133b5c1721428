"""`tilert.dask.run`: turns a model into lazy Dask arrays, one for each of its chains."""

import os
import secrets
import warnings
from collections.abc import Sequence
from math import isnan
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, finalize

import cloudpickle
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from tilert.dask.chains import ChunkedChain, divide
from tilert.dask.layer import ChainLayer, ChainTasks
from tilert.dask.parcel import (
    ADVICE,
    SCRATCH_SHARE,
    Parcel,
    SharedTrace,
    TraceRequest,
    task_bytes,
)
from tilert.dask.stores import read_chunked, read_zarr
from tilert.dask.worker import ChainSpec, forget
from tilert.dtypes import TEXT
from tilert.errors import InputError, UnsupportedError
from tilert.graph.core import Value
from tilert.model.arguments import by_port, fed_options, output_names, planned_inputs
from tilert.model.base import Port
from tilert.model.wrappers import wrapped
from tilert.region import Shape
from tilert.scheduler.plan import show_bytes
from tilert.session.session import Session, model_and_settings, next_key
from tilert.storage.chunked import is_chunked

_parcels: WeakKeyDictionary[Session, Parcel] = WeakKeyDictionary()


def run(
    session: Session,
    inputs: Any,
    *,
    outputs: Sequence[str] | None = None,
    pad: bool = False,
    dequantize: bool = False,
) -> dict[str, da.Array]:
    """The model's outputs by name, as lazy Dask arrays. It reads and computes nothing.

    Args:
        session: Its `memory_limit` is what one task may take, 256 MiB by default. Its `workers`
            and `spill_dir` do not apply: a task computes in the thread that Dask gives it.
        inputs: A dict, a tuple in the model's order, or one value for a model with one input.
            A value is a Dask array, a Zarr array or its `Path`, or a small NumPy array.
        outputs, pad, dequantize: As for `Session.run`.
    """
    if not isinstance(session, Session):
        raise InputError(f"the first argument must be a Session, not {type(session).__name__}")
    model, settings = model_and_settings(session)
    fed = fed_options(model, inputs)
    variant = wrapped(model, pad=pad, dequantize=dequantize, fed=fed)
    given = list(map(_lazy, variant.inputs, by_port(variant.inputs, inputs)))
    blanks = tuple(np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in given)
    planned = planned_inputs(variant, blanks)
    specs, names = tuple(x for x, _ in planned), output_names(model, outputs)
    request = TraceRequest(specs, names, bool(pad), bool(dequantize), fed)
    trace, parcel = SharedTrace(model, settings, request), _parcel_of(session)
    if model.is_random:
        given.append(da.asarray(next_key(session)))

    arrays = {x: _with_ones(given[port], x.shape) for x, port in trace.ports.items()}
    chunks = {value: tuple(map(max, array.chunks)) for value, array in arrays.items()}
    empty = (x for x in trace.values if not x.spec.size)
    arrays |= {x: da.zeros(x.shape, dtype=x.dtype, chunks=x.shape) for x in empty}
    chains = divide(trace.graph, chunks, (1 - SCRATCH_SHARE) * task_bytes(settings))
    _warn_of_large_tasks(chains, task_bytes(settings))
    for chain in chains:
        sources = sorted(chain.sources, key=trace.numbers.__getitem__)
        numbers = tuple(trace.numbers[x] for x in sources)
        spec = ChainSpec(request, trace.digest, trace.numbers[chain.root], numbers)
        tasks = ChainTasks(spec, chain.edges, [chain.sources[x] for x in sources])
        arrays[chain.root] = _chain_array(chain.root, parcel, tasks, [arrays[x] for x in sources])
    return {name: arrays[value] for name, value in trace.graph.outputs.items()}


def _parcel_of(session: Session) -> Parcel:
    """The Session's pickled model, which is made once.

    When the Session and its lazy arrays are gone, so is the copy of the model that Dask's threads
    made in this process.
    """
    if session not in _parcels:
        contents = cloudpickle.dumps(model_and_settings(session))
        parcel = Parcel(f"tilert-model-{secrets.token_hex(16)}", contents)
        finalize(parcel, forget, parcel.key)
        _parcels.setdefault(session, parcel)
    return _parcels[session]


def _lazy(port: Port, value: Any) -> Any:
    if port.dtype == TEXT:
        raise UnsupportedError(f'input "{port.name}" takes strings, which have no chunks. {ADVICE}')
    if isinstance(value, str):
        raise InputError(f'input "{port.name}" is str. If it names a file, pass a pathlib.Path.')
    if isinstance(value, os.PathLike):
        return read_zarr(Path(value), port.name)
    if is_chunked(value) and not isinstance(value, da.Array):
        return read_chunked(value)
    try:
        array = da.asarray(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f'input "{port.name}" is not an array of numbers: {error}') from error
    if any(map(isnan, array.shape)):
        raise InputError(f'input "{port.name}" has unknown sizes: call its compute_chunk_sizes()')
    return array


def _warn_of_large_tasks(chains: Sequence[ChunkedChain], limit: int) -> None:
    """Warns now if a task exceeds `limit` bytes. Workers would die of it, perhaps hours later."""
    if too_large := [chain for chain in chains if chain.task_bytes > limit]:
        chain = max(too_large, key=lambda chain: chain.task_bytes)
        nodes = "".join(f' up to node "{x.name}" ({x.op})' for x in chain.root.nodes[-1:])
        warnings.warn(
            f"the work{nodes} cannot be cut finely enough: a task takes "
            f"{show_bytes(chain.task_bytes)}, beyond the limit of {show_bytes(limit)}",
            RuntimeWarning,
            3,
        )


def _with_ones(array: Any, shape: Shape) -> Any:
    """Adds the axes of size 1 that it lacks.

    Dask's reshape might move the chunks' edges, and Dask cannot clone an array that was indexed.
    """
    for axis, size in enumerate(shape):
        if array.shape[axis : axis + 1] != (size,):
            meta = np.empty((0,) * (array.ndim + 1), array.dtype)
            array = array.map_blocks(np.expand_dims, axis=axis, new_axis=axis, meta=meta)
    return array


def _chain_array(root: Value, parcel: Parcel, tasks: ChainTasks, sources: list[Any]) -> Any:
    """The result of a chain, as the kind of array that Dask is configured for."""
    title = f"tilert_{root.nodes[-1].op}" if root.nodes else "tilert"  # the dashboard shows it
    meta = np.empty((0,) * root.rank, root.dtype)
    array_type: Any = da.Array
    if hasattr(array_type, "expr"):
        from tilert.dask.expression import ChainExpression

        operands = title, parcel, tasks, meta, *(source.expr for source in sources)
        return array_type(ChainExpression(*operands))  # type: ignore[no-untyped-call]
    token = tokenize(parcel.key, tasks.spec, tasks.chunks, [x.name for x in sources])
    layer = ChainLayer(f"{title}-{token}", parcel.key, tasks, sources)
    return array_type(_with_layer(layer, parcel, sources), layer.name, tasks.chunks, meta=meta)


def _with_layer(layer: ChainLayer, parcel: Parcel, sources: list[da.Array]) -> HighLevelGraph:
    below = HighLevelGraph.merge(*(source.dask for source in sources))
    # The Parcel is a bare value, since Dask's `clone` would leave the old key inside a DataNode.
    model = MaterializedLayer({parcel.key: parcel})
    layers: dict[str, Layer] = {**below.layers, parcel.key: model, layer.name: layer}
    needs = {parcel.key, *(name for source in sources for name in source.__dask_layers__())}
    return HighLevelGraph(layers, {**below.dependencies, parcel.key: set(), layer.name: needs})
