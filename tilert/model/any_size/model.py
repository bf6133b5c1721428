"""The base class of files and built graphs, which traces them at sizes they do not declare."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from tilert.errors import TilertError
from tilert.graph.core import Graph, Observer, Value
from tilert.model.any_size.declared import DeclaredTrace
from tilert.model.any_size.refusals import Refusals
from tilert.model.any_size.retrace import Retrace
from tilert.model.base import Model, Port
from tilert.ops.base import TensorSpec
from tilert.region import Shape
from tilert.sizes import map_sizes


class SizedModel(Model):
    """A file or a built graph, as opposed to a wrapper around one."""

    _last_declared: tuple[object, DeclaredTrace] = None, DeclaredTrace()
    """The shapes and tensor names of the last trace at the declared sizes, and that trace."""

    @abstractmethod
    def lower(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        """Adds the model's nodes to `graph`, and returns the tensors called `names`."""

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        shapes = tuple(map(_declared_shape, self.inputs, inputs))
        observer: Observer | None = None
        if shapes != tuple(x.shape for x in inputs):
            shapes = map_sizes(int, shapes)
            declared = self._declared_trace(shapes, names)
            observer = Retrace(graph, inputs, shapes, declared, Refusals())
        # This model may be a node of another, whose observer must be put back afterwards.
        outer, graph.observer = graph.observer, observer
        try:
            return self.lower(graph, inputs, names)
        finally:
            graph.observer = outer

    def _declared_trace(self, shapes: Sequence[Shape], names: Sequence[str]) -> DeclaredTrace:
        """Traces the model at its declared `shapes`.

        The trace covers all outputs beside `names`, since the result of a Resize may be joined with
        another tensor on the way to any of them.
        """
        wanted = list(dict.fromkeys([*(port.name for port in self.outputs), *names]))
        key, trace = self._last_declared
        if key != (shapes, wanted):
            graph = Graph()
            graph.observer = trace = DeclaredTrace()
            ports = zip(self.inputs, shapes, strict=True)
            inputs = [
                graph.input(port.name, TensorSpec(shape, port.dtype)) for port, shape in ports
            ]
            with suppress(TilertError):  # The trace goes as far as it can without data.
                self.lower(graph, inputs, wanted)
            self._last_declared = (shapes, wanted), trace
        return trace


def _declared_shape(port: Port, x: Value) -> Shape:
    """The shape that the file declares for `port`, with the sizes of `x` where it has none."""
    if port.stored_shape is None or len(port.stored_shape) != x.rank:
        return x.shape
    sizes = zip(port.stored_shape, x.shape, strict=True)
    return tuple(given if stored is None else stored for stored, given in sizes)
