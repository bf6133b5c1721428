"""Makes a graph read and write chunked arrays itself, a chunk at a time.

A Read or a Write joins the graph, and a handle takes the array's place among the plan's ports. The
operators are added after the passes, so the bits are those of any other run. If both x and y are
streamed:

    y = f(x)   becomes   Write(f(Read(handle of x)), handle of y)
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilert.dtypes import kind
from tilert.graph.core import Graph, Value
from tilert.graph.subgraphs import extract
from tilert.lowering import compose
from tilert.ops.base import TensorSpec
from tilert.ops.files import HANDLE, Read, Write
from tilert.passes.rewrite import rewrite
from tilert.region import Array, Region, Shape, whole_box
from tilert.runtime.ports import FutureSlot
from tilert.storage.chunked import Chunks, ChunkSink
from tilert.storage.piecewise import Sink


class Stream(NamedTuple):
    """What a plan knows of a chunked array."""

    chunks: Shape
    """The shape of a chunk, with the rank of the tensor."""
    cell_bytes: int


def stream_of(port: Any, spec: TensorSpec) -> Stream | None:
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


def with_streams(graph: Graph, streams: Sequence[Stream | None], part: Region | None) -> Graph:
    """A copy of a graph that streams its ports. `streams` are for its inputs, then its outputs.

    A streamed input is replaced by its handle, and the outputs' handles are further inputs at the
    end. If `part` is given, only that box of the output is written.
    """
    copy, sources = extract(graph.outputs, set(graph.inputs.values()))
    copies = dict(zip(sources, copy.inputs.values(), strict=True))
    reads: dict[Value, Value] = {}
    copy.inputs = {}
    for (name, given), stream in zip(graph.inputs.items(), streams, strict=False):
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
    outputs = zip(list(copy.outputs.items()), streams[len(graph.inputs) :], strict=True)
    for (name, y), stream in outputs:
        y = copy.outputs[name] = reads.get(y, y)
        if stream:
            box = part or whole_box(y.shape)
            handle = copy.input(f"\0{name}", HANDLE)
            with copy.node(f"write {name}", "Write", [y]):
                cells = compose.sliced(y, {axis: slice(*edges) for axis, edges in enumerate(box)})
                write = Write(*stream, tuple(start for start, _ in box), y.shape)
                copy.outputs[name] = copy.add(write, cells, handle)
    return copy


def with_handles(
    streams: Sequence[Stream | None],
    inputs: int,
    ports: Sequence[Any],
    handle: Callable[[Any], Any],
) -> list[Any]:
    """The ports of the graph that `with_streams` makes, given those of the original graph."""
    pairs = list(zip(ports, streams, strict=True))
    return [
        *(handle(port) if stream else port for port, stream in pairs[:inputs]),
        *(handle(port) for port, stream in pairs[inputs:] if stream),
        *(_Nowhere() if stream else port for port, stream in pairs[inputs:]),
    ]


class _Nowhere(Sink):
    """The place for the output of a Write, which has no bytes."""

    def write_from(self, source: Array) -> None:
        assert not source.nbytes
