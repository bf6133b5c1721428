"""Models that wrap another one, to dequantise its outputs or to pad its inputs.

The added steps are nodes of the same graph, and are tiled with the rest.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

from tilert.dtypes import FLOAT32
from tilert.errors import InputError, ModelError
from tilert.forking import cached_property
from tilert.graph.core import Graph, Value
from tilert.lowering import compose, padding
from tilert.lowering.quantisation import dequantise
from tilert.model.arguments import fitted_shape
from tilert.model.base import Model, Options, Port, by_any_name, refusal
from tilert.model.size_search import SizeSearch, length_axes
from tilert.ops.base import TensorSpec
from tilert.region import Shape

CACHED_SEARCHES = 64
"""A padded model remembers its size searches for up to this many sets of input shapes."""


class Wrapper(Model):
    """A model that adds steps around its `inner` model, and shares that model's options."""

    def __init__(self, model: Model) -> None:
        self._adopt(model)

    def tensor_names(self) -> Sequence[str]:
        return self.inner.tensor_names()

    def with_options(self, options: Options) -> Self:
        duplicate = copy(self)
        duplicate._adopt(self.inner.with_options(options))
        return duplicate

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        """Returns the inputs and outputs that the wrapper declares."""
        return self.inner.inputs, self.inner.outputs

    def _adopt(self, model: Model) -> None:
        self.inner = model
        vars(self).pop("declared_shapes", None)  # A copy has the original's.
        super().__init__(*self._ports(), Options())
        self.options, self.is_random = model.options, model.is_random
        self.naming_note = model.naming_note


class Dequantised(Wrapper):
    """Gives real values for the quantised outputs."""

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        ports = by_any_name(port for port in self.inner.outputs if port.scale is not None)
        results = self.inner.build(graph, inputs, names)
        return [
            _dequantised(y, ports[name]) if name in ports else y
            for name, y in zip(names, results, strict=True)
        ]

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        real = partial(replace, dtype=FLOAT32, scale=None, zero_point=None)
        outputs = [port if port.scale is None else real(port) for port in self.inner.outputs]
        return self.inner.inputs, outputs


def _dequantised(q: Value, port: Port) -> Value:
    with q.graph.node(f"dequantize {port.name}", "Dequantize", [q]) as node:
        node.outputs = (y := dequantise(q, port.scale, port.zero_point, axis=-1),)
    return y


class Padded(Wrapper):
    """Mirrors the inputs' far edges up to sizes that the model takes, and crops the results."""

    @cached_property
    def declared_shapes(self) -> None:
        """The search for sizes needs plain numbers."""

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        search = self._search([x.spec for x in inputs], names)
        sizes = search.above()
        shapes = search.shapes(sizes or search.given)
        for port, shape in zip(self.inner.inputs, shapes, strict=True):
            fitted_shape(port, shape)
        mirrored = [_mirrored(x, shape) for x, shape in zip(inputs, shapes, strict=True)]
        try:
            results = self.inner.build(graph, mirrored, names)
        except ModelError as error:
            raise InputError(f"{refusal(inputs, error)}\nPadding does not help.") from error
        kept = search.cropped(sizes or search.given, [y.shape for y in results])
        return [_cropped(*output) for output in zip(results, kept, names, strict=True)]

    def _search(self, specs: Sequence[TensorSpec], names: Sequence[str]) -> SizeSearch:
        """Returns the size search for these inputs and outputs.

        Searches are cached with their traces, since a model whose shapes depend on data is built
        many times.
        """
        key = tuple(specs), tuple(names)
        if (search := self._searches.get(key)) is None:
            if len(self._searches) >= CACHED_SEARCHES:
                self._searches.clear()
            search = self._searches[key] = self.inner.search(specs, names)
        return search

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        self._searches: dict[object, SizeSearch] = {}
        outputs = [replace(port, shape=None) for port in self.inner.outputs]
        return list(map(with_free_lengths, self.inner.inputs)), outputs

    def __reduce__(self) -> tuple[type[Self], tuple[Model]]:
        return type(self), (self.inner,)


def wrapped(model: Model, *, pad: bool, dequantize: bool, fed: Sequence[str] = ()) -> Model:
    """The model as one run sees it. `fed` names the optional inputs that the run gives."""
    model = model.feeding(fed) if fed else model
    model = Dequantised(model) if dequantize else model
    return Padded(model) if pad else model


def with_free_lengths(port: Port) -> Port:
    """Frees the sizes of a port's lengths, which are its axes other than batch and channels."""
    if port.shape is None:
        return port
    stored = port.sizes(len(port.shape))
    free = length_axes(stored, stored)
    shape = tuple(None if axis in free else size for axis, size in enumerate(port.shape))
    return replace(port, shape=shape, stored_shape=stored)


def _mirrored(x: Value, shape: Shape) -> Value:
    """Pads the far end of each axis of `x` up to `shape`, by reflection."""
    if shape != x.shape:
        with x.graph.node(f"pad {x.name}".strip(), "Pad", [x]) as node:
            widths = [(0, size - given) for size, given in zip(shape, x.shape, strict=True)]
            node.outputs = (x := padding.pad(x, widths, "reflect"),)
    return x


def _cropped(y: Value, shape: Shape, name: str) -> Value:
    if shape != y.shape:
        with y.graph.node(f"crop {name}", "Crop", [y]) as node:
            node.outputs = (y := compose.sliced(y, dict(enumerate(map(slice, shape)))),)
    return y
