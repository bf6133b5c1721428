"""A model on its way to Dask's workers, and the graph that they and the client trace from it."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from tilert.errors import UnsupportedError
from tilert.graph.core import Graph, NeedsData, Value, ancestors
from tilert.graph.free_sizes import Declared, at_sizes, with_symbols, without_free_sizes
from tilert.graph.subgraphs import extract, refuse_stand_ins, stand_ins
from tilert.model.base import Model
from tilert.model.wrappers import wrapped
from tilert.ops.base import TensorSpec
from tilert.passes import simplify
from tilert.scheduler.aliases import own_outputs
from tilert.session.settings import Settings, parse_bytes
from tilert.session.string_lowering import holds_text
from tilert.sizes import SizeTracker

TASK_BYTES = 256 << 20
"""The memory for one task, unless the Session has a `memory_limit`."""
SCRATCH_SHARE = 0.25
"""The share of a task's memory for intermediate tensors. The rest is for its inputs and result."""
ADVICE = "Call Session.run instead; a Session can be sent to Dask's workers, for many inputs."


@dataclass(frozen=True)
class Parcel:
    """A pickled model, as the one value of a Dask graph that every task depends on."""

    key: str
    """Its Dask key. That is random, since equal bytes may name a weight file that has changed."""
    contents: bytes = field(compare=False, repr=False)
    """The model and the settings."""


def task_bytes(settings: Settings) -> int:
    return TASK_BYTES if settings.memory_limit is None else parse_bytes(settings.memory_limit)


class TraceRequest(NamedTuple):
    """All that a trace depends on, beside the Parcel."""

    specs: tuple[TensorSpec, ...]
    names: tuple[str, ...]
    pad: bool
    dequantize: bool
    fed: tuple[str, ...] = ()
    """The optional inputs that are given."""


class SharedTrace:
    """The graph before it gets native operators. Processes refer to its values by number."""

    def __init__(self, model: Model, settings: Settings, request: TraceRequest) -> None:
        model = wrapped(model, pad=request.pad, dequantize=request.dequantize, fed=request.fed)
        try:
            graph, ports = _simplified(model, settings, request, model.declared_shapes)
        except Exception:  # As in a Session, a trace in plain numbers succeeds or words the error.
            graph, ports = _simplified(model, settings, request, None)
        self.ports = ports
        """For each input that is used, its position among the model's. A random key is last."""
        graph.outputs = dict(zip(graph.outputs, own_outputs(graph), strict=True))

        self.graph = graph
        self.values = ancestors(graph.outputs.values())
        self.numbers = {value: number for number, value in enumerate(self.values)}
        wiring = [
            (type(x.op).__name__, str(x.spec), [self.numbers[source] for source in x.inputs])
            for x in graph.computed()
        ]
        self.digest = blake2b(repr(wiring).encode(), digest_size=16).hexdigest()
        """A hash of the graph, which is equal where two processes mean the same by each number."""


def _simplified(
    model: Model, settings: Settings, request: TraceRequest, declared: Declared | None
) -> tuple[Graph, dict[Value, int]]:
    """Traces with the free sizes that a Session has, since the bits depend on what is folded."""
    specs, sizes = request.specs, None if declared is None else SizeTracker()
    if sizes and declared:
        specs = with_symbols(*without_free_sizes(specs, declared), sizes, model.inputs)
    try:
        whole = model.trace(specs, None, request.names, None, sizes)
    except NeedsData as error:
        raise UnsupportedError(f"Dask needs all shapes ahead, but {error}. {ADVICE}") from None
    if holds_text(whole):
        raise UnsupportedError(f"a model with strings cannot be cut into chunks. {ADVICE}")
    graph, sources = extract(whole.outputs, set(whole.inputs.values()), sizes)
    refuse_stand_ins(stand_ins(graph.computed()))
    simplify(graph, native=settings.kernels == "native")
    if graph.sizes:
        graph = at_sizes(graph, graph.sizes.values, fixed=True)
    ports = {value: port for port, value in enumerate(whole.inputs.values())}
    return graph, {x: ports[y] for x, y in zip(graph.inputs.values(), sources, strict=True)}
