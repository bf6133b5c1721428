"""The Model interface: declared inputs and outputs, and a way to trace a Graph for given shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from tilert.dtypes import TEXT, DType, type_name
from tilert.errors import InputError, ModelError, TilertError
from tilert.forking import cached_property
from tilert.graph.core import SHORT_LOOP_NODES, Evaluate, Graph, NeedsData, Repeat, Value
from tilert.graph.draws import add_key_input
from tilert.graph.free_sizes import Declared
from tilert.model.size_search import SizeSearch
from tilert.ops.base import TensorSpec
from tilert.pickling import reduced
from tilert.region import Shape, Sizes
from tilert.sizes import SizeTracker


@dataclass(frozen=True)
class Port:
    """An input or output, as the model declares it."""

    name: str
    shape: Sizes | None
    """A free size is None. The shape itself is None if not even the rank is declared."""
    dtype: DType
    scale: Any = None
    """A cell q of a quantised tensor stands for the real number scale * (q - zero_point)."""
    zero_point: Any = None
    stored_shape: Sizes | None = field(default=None, repr=False, compare=False)
    """The shape that `any_size` dropped."""
    aliases: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """Further names that it answers to: those of a TFLite file's signatures."""

    def __str__(self) -> str:
        shape = "(any shape)" if self.shape is None else show_sizes(self.shape)
        also = f" (or {', '.join(self.aliases)})" if self.aliases else ""
        return f"{self.name}{also}: {type_name(self.dtype)} {shape}"

    def __reduce__(self) -> tuple[Any, ...]:
        quantisation = self.scale, self.zero_point
        fields = self.name, self.shape, self.dtype, *quantisation, self.stored_shape
        return reduced("port", *fields, *[self.aliases] * bool(self.aliases))

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases

    def without_sizes(self) -> "Port":
        if self.shape is None:
            return self
        return replace(self, shape=(None,) * len(self.shape), stored_shape=self.shape)

    def sizes(self, rank: int) -> Sizes:
        """The sizes that the file declares, even under `any_size`, or else `rank` free sizes."""
        return self.stored_shape or self.shape or (None,) * rank

    def takes(self, value: object) -> bool:
        """Whether `value` is a plain array of numbers, of this very type and a fitting shape."""
        if type(value) is not np.ndarray or value.dtype != self.dtype or self.dtype == TEXT:
            return False
        shape, declared = value.shape, self.shape
        if declared is None or len(shape) != len(declared):
            return declared is None
        return tuple(compress(shape, self._is_fixed)) == self._fixed_sizes

    @cached_property
    def _is_fixed(self) -> list[bool]:
        return [size is not None for size in self.shape or ()]

    @cached_property
    def _fixed_sizes(self) -> Sizes:
        return tuple(compress(self.shape or (), self._is_fixed))

    def fixed_spec(self) -> TensorSpec | None:
        """The port's shape and type, or None if a size is free."""
        if self.shape is None or None in self.shape:
            return None
        return TensorSpec(tuple(size or 0 for size in self.shape), self.dtype)


def by_any_name(ports: Iterable[Port]) -> dict[str, Port]:
    return {name: port for port in ports for name in port.names}


def refusal(inputs: Sequence[Value], error: ModelError) -> str:
    """The message for inputs at whose shapes a trace raised `error`."""
    given = ", ".join(f'"{x.name}" of shape {x.shape}' if x.name else str(x.shape) for x in inputs)
    return f"the model cannot take {given}: {error}"


def show_sizes(sizes: Sizes) -> str:
    return str(sizes).replace("None", "?")


@dataclass(frozen=True)
class Options:
    """The settings that change how a model is read."""

    any_size: bool = False
    custom_ops: Mapping[str, Any] = field(default_factory=dict)
    stand_in: bool = False
    """Whether dummy nodes replace unknown operators."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("options", self.any_size, dict(self.custom_ops), self.stand_in)


class Model(ABC):
    """A file or a built graph. It never changes, and can be pickled."""

    is_random = False
    """Whether it may draw random numbers. Its traces then have a last input for the run's key."""
    naming_note = ""
    """What an error adds when the caller uses a name that the model does not have."""
    optional_inputs: tuple[Port, ...] = ()
    """The inputs that have a default, which are not among `inputs`. See `feeding`."""

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        options: Options,
        optional_inputs: Sequence[Port] = (),
    ) -> None:
        self.options = options
        self.inputs, self.outputs, self.optional_inputs = (
            tuple(port.without_sizes() if options.any_size else port for port in ports)
            for ports in (inputs, outputs, optional_inputs)
        )

    @abstractmethod
    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        """Adds the model to `graph`, and returns the tensors called `names`."""

    @abstractmethod
    def tensor_names(self) -> Sequence[str]:
        """The names of all tensors that `build` can be asked for."""

    @abstractmethod
    def with_options(self, options: Options) -> Self:
        """The same model, read with other options."""

    def feeding(self, names: Sequence[str]) -> Self:
        """The same model, with these of its `optional_inputs` added to the end of its `inputs`."""
        raise AssertionError("a model with optional inputs must define how they are fed")

    def _redeclare(self, inputs: Sequence[Port], optional_inputs: Sequence[Port]) -> None:
        """Gives a copy of a model other inputs."""
        self.inputs, self.optional_inputs = tuple(inputs), tuple(optional_inputs)
        vars(self).pop("declared_shapes", None)

    @cached_property
    def declared_shapes(self) -> Declared | None:
        """The inputs' shapes, or () if all are fixed. None if a trace needs plain numbers."""
        is_fixed = all(port.fixed_spec() for port in self.inputs)
        return () if is_fixed else [port.shape for port in self.inputs]

    def trace(
        self,
        specs: Sequence[TensorSpec],
        evaluate: Evaluate | None = None,
        names: Sequence[str] | None = None,
        repeat: Repeat | None = None,
        sizes: SizeTracker | None = None,
    ) -> Graph:
        """The graph that computes `names`, or the declared outputs, from inputs of `specs`."""
        return self._trace_into(Graph(evaluate, repeat, sizes), specs, names)

    def _trace_into(
        self, graph: Graph, specs: Sequence[TensorSpec], names: Sequence[str] | None = None
    ) -> Graph:
        inputs = [graph.input(p.name, spec) for p, spec in zip(self.inputs, specs, strict=True)]
        if self.is_random:
            add_key_input(graph)
        names = [port.name for port in self.outputs] if names is None else names
        try:
            graph.outputs = dict(zip(names, self.build(graph, inputs, names), strict=True))
        except ModelError as error:
            # A trace with Sizes is tried again with plain numbers, and gets its advice then.
            if graph.has_symbols or all(port.fixed_spec() for port in self.inputs):
                raise
            raise InputError(refusal(inputs, error) + self._advice(specs, names)) from error
        return graph

    def search(self, specs: Sequence[TensorSpec], names: Sequence[str]) -> SizeSearch:
        """A search for the input sizes near those of `specs` at which `names` can be computed."""

        def trace(shapes: list[Shape]) -> list[Shape] | None:
            graph, inputs = Graph(), []
            graph.windows_must_fit = True
            for port, spec, shape in zip(self.inputs, specs, shapes, strict=True):
                inputs.append(graph.input(port.name, spec._replace(shape=shape)))
            try:
                return [y.shape for y in self.build(graph, inputs, names)]
            except TilertError as error:
                return [] if isinstance(error, NeedsData) else None

        shapes = [spec.shape for spec in specs]
        stored = [port.sizes(len(x)) for port, x in zip(self.inputs, shapes, strict=True)]
        return SizeSearch(trace, shapes, stored, [port.shape for port in self.inputs])

    def _advice(self, specs: Sequence[TensorSpec], names: Sequence[str]) -> str:
        """A line for an error that names the nearest shapes that work, if there are any."""
        search = self.search(specs, names)
        if (above := search.above()) is None or above == search.given:
            return ""
        nearest = [sizes for sizes in (search.below(above), above) if sizes]
        shown = " or ".join(" with ".join(map(str, search.shapes(sizes))) for sizes in nearest)
        return (
            f"\nThe nearest that it can take: {shown}. "
            "pad=True (--pad) mirrors the edges up to such a size, and crops the result."
        )

    def check(self) -> None:
        """Traces now if all sizes are fixed, so that a fault shows at load.

        The trace ends where it needs data, or at a loop that is not short.
        """
        specs = [spec for port in self.inputs if (spec := port.fixed_spec())]
        if len(specs) == len(self.inputs):
            graph = Graph()
            graph.unrollable = SHORT_LOOP_NODES
            with suppress(NeedsData):
                self._trace_into(graph, specs)

    def __repr__(self) -> str:
        inputs, outputs = ("; ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"<tilert model: {inputs} -> {outputs}>"
