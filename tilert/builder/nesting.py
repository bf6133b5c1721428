"""Lowers `Graph.call`, which makes a loaded model one node of a graph that is being built."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from tilert.dtypes import kind, type_name
from tilert.errors import InputError, ModelError
from tilert.graph.core import Graph, NeedsData, Value
from tilert.lowering import compose
from tilert.model.arguments import fitted_shape, quoted
from tilert.model.base import Model, Port
from tilert.ops.base import require
from tilert.ops.dummy import Dummy

Item = TypeVar("Item")


class Sketch(Graph):
    """The graph into which the builder lowers each call to learn its shapes. It is never run."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Attributes that an earlier release did not pickle get their initial values."""
        vars(self).update(vars(Sketch()) | state)


class Results(list[Item], Generic[Item]):
    """A model's outputs in order. Their names work as indices, too."""

    def __init__(self, items: Iterable[Item], names: Sequence[str]) -> None:
        super().__init__(items)
        self._names = list(names)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"no output is called {key!r}; there are {quoted(self._names)}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


def lower(*inputs: Value, model: Model) -> list[Value]:
    """Adds `model` to the graph of `inputs`.

    A Sketch has no data, so there dummy nodes stand for a model whose inner shapes depend on data.
    """
    graph = inputs[0].graph
    fitted = [_fit(port, x) for port, x in zip(model.inputs, inputs, strict=True)]
    try:
        return model.build(graph, fitted, [port.name for port in model.outputs])
    except NeedsData:
        specs = [spec for port in model.outputs if (spec := port.fixed_spec())]
        if not isinstance(graph, Sketch) or len(specs) < len(model.outputs):
            raise
        return [graph.add(Dummy(spec), *inputs) for spec in specs]


def _fit(port: Port, x: Value) -> Value:
    """Casts and reshapes `x` for `port`, by those rules for a run's inputs that need no data."""
    require(
        x.dtype == port.dtype or kind(x.dtype) == kind(port.dtype) == "f",
        f'input "{port.name}" takes {type_name(port.dtype)}: convert the value with g.cast',
    )
    try:
        return compose.reshape(compose.convert(x, port.dtype), fitted_shape(port, x.shape))
    except InputError as error:
        raise ModelError(str(error)) from None
