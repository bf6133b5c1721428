"""Gives a trace its free sizes, and copies a graph to other values of them."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol

from tilert.dtypes import DType, kind
from tilert.graph.constant import Constant
from tilert.graph.core import Graph, Value, ancestors
from tilert.graph.size_tensors import SizeTensor, size_tensor
from tilert.ops.base import Op, TensorSpec
from tilert.ops.elementwise import Elementwise
from tilert.ops.indexing import Scatter
from tilert.ops.movers import Mover
from tilert.region import Sizes
from tilert.sizes import SizeTracker, holds_sizes, map_sizes

_EXACT = frozenset({"add", "subtract", "multiply", "divide", "negative", "floor", "ceil", "where"})
_EXACT |= {"less", "less_equal", "equal", "and", "or", "not"}
"""The elementwise functions that give the same bits in every kernel."""

Declared = Sequence[Sizes | None]
"""For each input, its shape with None for each free size. If that is None itself, all are free.
An empty sequence says that no input has a free size."""
Masked = tuple[tuple[Sizes, DType], ...]
"""The shape and type of each input, with None for each free size."""


class InputPort(Protocol):
    """What a model declares of an input."""

    @property
    def name(self) -> str: ...

    def sizes(self, rank: int) -> Sizes: ...


def without_free_sizes(specs: Sequence[TensorSpec], declared: Declared) -> tuple[Masked, list[int]]:
    """The specs with None for each free size, and the values of those sizes."""
    shapes, dtypes = zip(*specs, strict=True) if specs else ((), ())
    masked = [(None,) * len(x) if y is None else y for x, y in zip(shapes, declared, strict=True)]
    sizes = zip(chain(*shapes), chain(*masked), strict=True)
    return tuple(zip(masked, dtypes, strict=True)), [size for size, fixed in sizes if fixed is None]


def with_symbols(
    masked: Masked, values: Sequence[int], sizes: SizeTracker, ports: Sequence[InputPort]
) -> tuple[TensorSpec, ...]:
    """Undoes `without_free_sizes`, with a new symbol of `sizes` for each value.

    Kernels are tuned to the sizes that the file stores, or else to one image or sequence.
    """
    remaining, specs = iter(values), []
    for number, (shape, dtype) in enumerate(masked):
        name = ports[number].name if ports else f"inputs[{number}]"
        stored = ports[number].sizes(len(shape)) if ports else shape
        axes = []
        for axis, (size, typical) in enumerate(zip(shape, stored, strict=True)):
            if size is None:
                typical = typical or (1 if axis == 0 < len(shape) - 1 else None)
                size = sizes.symbol(next(remaining), f"{name}.shape[{axis}]", typical)
            axes.append(size)
        specs.append(TensorSpec(tuple(axes), dtype))
    return tuple(specs)


def has_free_sizes(graph: Graph) -> bool:
    """Whether anything that the graph takes or computes may differ from one run to the next."""
    if graph.sizes is None or graph.sizes.is_fixed:
        return False
    values = ancestors([*graph.inputs.values(), *graph.outputs.values()])
    return any(isinstance(x.constant, SizeTensor) or holds_sizes((x.spec, x.op)) for x in values)


def adopt_sizes(graph: Graph, sizes: SizeTracker) -> None:
    """Restates a graph in terms of `sizes`. If none is free, it folds as with fixed shapes."""
    graph.sizes = sizes
    _copy(graph, graph, lambda *_: sizes.is_fixed)


def fix_sizes(graph: Graph) -> None:
    """Pins all free sizes, for work that needs plain numbers. The graph then serves one shape."""
    if graph.sizes and graph.has_symbols:
        graph.sizes.pin_all()
        adopt_sizes(graph, graph.sizes)


def at_sizes(graph: Graph, values: Sequence[int], *, fixed: bool) -> Graph:
    """A copy of a graph for other values of its sizes, which gives the same bits as the graph.

    If `fixed`, its shapes are plain numbers, and what they make constant is folded.
    """
    assert graph.sizes
    other = Graph(sizes=graph.sizes.fork(values))
    if fixed and other.sizes:
        other.sizes.pin_all()
    _copy(graph, other, lambda op, *specs: fixed and _folds_exactly(op, *specs))
    return other


def _folds_exactly(op: Op, *inputs: TensorSpec) -> bool:
    """Folding uses NumPy, whose floats may differ in their last bit from a native kernel's."""
    steps: Any = op.program if isinstance(op, Elementwise) else ()
    if isinstance(op, Mover | Scatter) or all(kind(x.dtype) != "f" for x in (*inputs, *steps)):
        return True
    return bool(steps) and all(
        step.function in _EXACT or (step.function == "cast" and kind(step.dtype) == "f")
        for step in steps
    )


def _copy(source: Graph, target: Graph, may_fold: Callable[..., bool]) -> None:
    """Makes the inputs and outputs of `target` from those of `source`, which may be `target`."""
    assert target.sizes
    adopt, copies, adopted = target.sizes.adopt, dict[Value, Value](), dict[int, Any]()

    def restated(record: Any) -> Any:
        if id(record) not in adopted:  # Values share their operators, specs and constants.
            if isinstance(record, SizeTensor):
                adopted[id(record)] = size_tensor(record.spec, list(map(adopt, record.words)))
            else:
                adopted[id(record)] = map_sizes(adopt, record)
        return adopted[id(record)]

    for value in ancestors([*source.inputs.values(), *source.outputs.values()]):
        target.current, spec = value.nodes, restated(value.spec)
        constant: Constant | None = value.constant and restated(value.constant)
        if constant or value.op is None:
            copies[value] = Value(target, spec, constant=constant)
        else:
            op, inputs = restated(value.op), tuple([copies[x] for x in value.inputs])
            if all(x.constant for x in inputs) and may_fold(op, *(x.spec for x in inputs)):
                constant = target.add(op, *inputs).constant
            parts = (None, (), constant) if constant else (op, inputs, None)
            copies[value] = Value(target, spec, *parts)
        copies[value].name = value.name
    target.current = ()
    target.inputs = {name: copies[value] for name, value in source.inputs.items()}
    target.outputs = {name: copies[value] for name, value in source.outputs.items()}
