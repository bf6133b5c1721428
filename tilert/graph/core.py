"""The Graph: values of known shapes, each made by one operator. A size may be a formula."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from tilert.dtypes import INT64, DType, kind, type_name
from tilert.errors import ModelError, TilertError, UnsupportedError
from tilert.graph.arithmetic import Arithmetic
from tilert.graph.constant import Constant, Literal, fold
from tilert.graph.size_tensors import (
    SizeTensor,
    can_hold_sizes,
    cells_of,
    fold_sizes,
    formulas_in,
    settled,
    size_tensor,
)
from tilert.ops.base import Op, TensorSpec
from tilert.ops.elementwise import Elementwise
from tilert.region import Array, Shape
from tilert.sizes import SizeTracker, formula_key, holds_sizes, is_free, map_sizes

if TYPE_CHECKING:
    from tilert.graph.draws import Draws
    from tilert.graph.loops import Loop

Evaluate: TypeAlias = Callable[["Graph", Sequence["Value"]], list[Array]]
"""Computes some values of a graph that is still being traced. Each call ends a segment."""
Repeat: TypeAlias = Callable[["Graph", "Loop", Sequence["Value"]], list["Value"]]
"""Runs a loop on operands from a graph that is still being traced. It ends a segment, and gives a
Value without an operator for each result of `Loop.run`."""

SHORT_LOOP_NODES = 2000
"""A loop is short if it has up to about this many nodes once it is unrolled. Planning those takes a
few seconds at most, and they then run with no Python between the steps."""

_serials = count()


@dataclass(eq=False)
class Node:
    """A node of the user's model, which errors and profiles name. It is lowered to Values."""

    name: str
    op: str
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...] = ()
    detail: str = field(default="", repr=False)
    """What `Op.describe` says of its main operator."""
    main: "Value | None" = field(default=None, repr=False)
    """The output of that operator, for describing it at other sizes."""


class Observer(Protocol):
    """Is told of each node of a trace, before it is lowered and after. It may refuse the node."""

    def enter(self, node: Node) -> None: ...

    def leave(self, node: Node) -> None: ...


class Value(Arithmetic):
    """A tensor: an input, a constant, a loop's result or that of `op`. It compares by identity."""

    __slots__ = ("constant", "graph", "inputs", "name", "nodes", "op", "serial", "spec")

    def __init__(
        self,
        graph: "Graph",
        spec: TensorSpec,
        op: Op | None = None,
        inputs: tuple["Value", ...] = (),
        constant: Constant | None = None,
    ) -> None:
        self.graph = graph
        self.spec = spec
        self.op = op
        self.inputs = inputs
        self.constant = constant
        """The contents, if they are known before any run. A folded value keeps its `op` too."""
        self.nodes = graph.current
        """The user's nodes that this value is part of. After fusion there are several."""
        self.name = ""
        self.serial = next(_serials)
        """A number above that of any of its inputs. Sorting by it gives an order to compute in."""

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def rank(self) -> int:
        return len(self.spec.shape)

    @property
    def is_computed(self) -> bool:
        """Whether a run computes it, unlike an input, a constant or a loop's result."""
        return self.op is not None and self.constant is None

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple([value.spec for value in self.inputs])

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__ if self.op else self.name or 'constant'} {self.spec}>"

    def _operate(self, function: str, *operands: Any) -> "Value":
        return elementwise(function, *operands)


class Graph:
    """Makes Values. It keeps no list of them: it computes whatever its `outputs` depend on."""

    def __init__(
        self,
        evaluate: Evaluate | None = None,
        repeat: Repeat | None = None,
        sizes: SizeTracker | None = None,
    ) -> None:
        self.sizes = sizes
        """The tracker of its free sizes. Without one, all that the trace reads is plain numbers."""
        self.inputs: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.current: tuple[Node, ...] = ()
        """The nodes that new values belong to."""
        self.scopes: list[dict[Any, Any]] = []
        """Tables in which the tracer keeps the values that it will use again. See `holding`."""
        self.observer: Observer | None = None
        self.notes: list[str] = []
        """How `any_size` has read the numbers that the model stores, a line for each."""
        self.traced = 0
        """How many nodes of files have been traced, with functions expanded and loops unrolled."""
        self.unrollable: float = inf
        """How many more nodes loops may be unrolled into, before the trace ends with NeedsData."""
        self.is_loop_body = False
        """Whether the graph is one step of a loop, whose plans should serve the other steps too."""
        self.windows_must_fit = False
        """Whether a pool whose window exceeds its input is an error, even if its format allows it.
        So it is in a search for the sizes that a model is meant for."""
        self.draws: Draws | None = None
        """What random nodes draw from now. Only a graph of a random model that is to run has it."""
        self.repeat = repeat
        self._evaluate = evaluate
        self._results: dict[Hashable, tuple[TensorSpec, Constant | None]] = {}
        """What `add` has inferred and folded so far. Layers repeat, with the same shapes."""
        self._computed: tuple[tuple[Value, ...], list[Value]] = (), []
        """The last answer of `computed`, after the outputs that it was for."""

    @property
    def has_symbols(self) -> bool:
        """Whether its shapes, operators and constants may hold Sizes."""
        return self.sizes is not None and bool(self.sizes.values)

    def input(self, name: str, spec: TensorSpec) -> Value:
        value = self.inputs[name] = Value(self, spec)
        value.name = name
        return value

    def constant(self, contents: Any, dtype: Any = None) -> Value:
        """A value for a Constant, or for an array or number that nobody will change."""
        if not isinstance(contents, Constant):
            contents = Literal(np.asarray(contents, dtype))
        return Value(self, contents.spec, constant=contents)

    def size_constant(self, sizes: int | Shape) -> Value:
        """An int64 constant of one size, or of several, that leaves them free."""
        shape, cells = ((len(sizes),), sizes) if isinstance(sizes, tuple) else ((), [sizes])
        return self.constant(size_tensor(TensorSpec(shape, INT64), cells))

    def add(self, op: Op, *inputs: Value) -> Value:
        """The output of `op`. Raises ModelError if the inputs do not suit it."""
        known = tuple([value.constant for value in inputs if value.constant is not None])
        folds = op.foldable and len(known) == len(inputs)
        key: Hashable
        if not self.has_symbols:
            key = op, *([x.key for x in known] if folds else [value.spec for value in inputs])
        elif folds:
            key = formula_key(op), *map(formulas_in, known)
        else:
            return Value(self, op.infer(*[value.spec for value in inputs]), op, inputs)
        if (found := self._results.get(key)) is None:
            spec = op.infer(*[value.spec for value in inputs])
            found = self._results[key] = self._folded(spec, op, known) if folds else (spec, None)
        spec, folded = found
        return Value(self, spec, op, inputs, folded)

    def _folded(
        self, spec: TensorSpec, op: Op, inputs: tuple[Constant, ...]
    ) -> tuple[TensorSpec, Constant | None]:
        """A tensor whose shape is free is left to the run, even if it is made of constants."""
        if self.sizes and self.has_symbols:
            spec, op = map_sizes(self.sizes.adopt, (spec, op))
            if holds_sizes((spec, op)):
                return spec, None
            inputs = tuple(map(settled, inputs))
            if any(isinstance(x, SizeTensor) for x in inputs):
                return spec, fold_sizes(spec, op, inputs)
        return spec, fold(spec, op, inputs)

    def computed(self) -> list[Value]:
        """The values that a run computes, each after its inputs. Constants are not among them."""
        outputs = tuple(self.outputs.values())
        if self._computed[0] != outputs:
            self._computed = outputs, [x for x in ancestors(outputs) if x.is_computed]
        return self._computed[1]

    def read(self, *values: Value) -> list[Array]:
        """The contents of values that a shape or a branch depends on.

        Unless all are constants this ends a segment, so ask for all that a node needs in one call.
        """
        return [constant.array() for constant in self._read(values)]

    def read_cells(self, *values: Value) -> list[list[Any]]:
        """As `read`, but gives flat lists, in which an integer may be a free size."""
        return list(map(cells_of, self._read(values)))

    def _read(self, values: Sequence[Value]) -> list[Constant]:
        known = [value.constant or self._from_sizes(value) for value in values]
        unknown = [value for value, found in zip(values, known, strict=True) if found is None]
        if unknown and self._evaluate is None:
            raise NeedsData("its shape depends on data that only a run computes")
        arrays = self._evaluate(self, unknown) if unknown and self._evaluate else ()
        computed = iter(list(map(self._computed_constant, unknown, arrays)))
        return [found or next(computed) for found in known]

    def _from_sizes(self, value: Value) -> Constant | None:
        """Folds a value that only its free sizes have kept from folding, and so pins those."""
        if not self.has_symbols or depends_on_data(value):
            return None
        folded: dict[Value, Value] = {}
        for x in ancestors([value]):
            if isinstance(x.constant, SizeTensor):
                folded[x] = self.constant(x.constant.array())
            elif x.op and not x.constant:
                inputs = (folded.get(source, source) for source in x.inputs)
                folded[x] = self.add(map_sizes(int, x.op), *inputs)
        return folded[value].constant

    def _computed_constant(self, value: Value, array: Array) -> Constant:
        """Each integer of a small array that a run has computed is one more free size."""
        if self.sizes is None or not can_hold_sizes(array):
            return Literal(array)
        cells, name = enumerate(array.reshape(-1).tolist()), value.name or "a computed tensor"
        symbols = [self.sizes.symbol(cell, f"{name}[{n}]") for n, cell in cells]
        return size_tensor(TensorSpec(array.shape, array.dtype), symbols)

    @contextmanager
    def node(self, name: str, op: str, inputs: Iterable[Any]) -> Iterator[Node]:
        """Within the block, new values belong to a new Node, and errors name it.

        The block must set the node's `outputs`.
        """
        node = Node(name, op, tuple(inputs))
        outer, self.current = self.current, (node,)
        try:
            if observer := self.observer:
                observer.enter(node)
            yield node
            if observer:
                observer.leave(node)
        except (ModelError, UnsupportedError) as error:
            given = ", ".join(f"{type_name(x.dtype)} {x.shape}" for x in node.inputs)
            error.args = (f'node "{name}" ({op}{" of " + given if given else ""}): {error}',)
            raise
        finally:
            self.current = outer
        self.nodes.append(node)

    @contextmanager
    def holding(self, scope: dict[Any, Any]) -> Iterator[None]:
        """Marks the Values in `scope` as still needed, so that a segment's end keeps them.

        Whatever is not held is merely computed again, should a later segment need it.
        """
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()


class NeedsData(UnsupportedError):
    """A trace met what only a run can tell: a computed shape or branch, or a long loop's end."""


def ancestors(
    values: Iterable[Value], known: Container[Value] = (), *, folded: bool = True
) -> list[Value]:
    """`values` and all that they depend on, inputs first.

    The walk stops at values in `known` and, if `folded`, at constants.
    """
    found = set(values)
    pending = list(found)
    while pending:
        value = pending.pop()
        if value in known or (folded and value.constant is not None):
            continue
        for source in value.inputs:
            if source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found, key=attrgetter("serial"))


def nodes_of(values: Iterable[Value]) -> tuple[Node, ...]:
    """The user's nodes that any of `values` is part of, each once and in order."""
    return tuple(dict.fromkeys(node for value in values for node in value.nodes))


def show_nodes(nodes: Iterable[Node]) -> str:
    """Names nodes in a message, as in: node "conv1" (Conv)."""
    return ", ".join(f'node "{node.name}" ({node.op})' for node in nodes)


def depends_on_data(*values: Value) -> bool:
    """Whether computing them takes more than constants and the inputs' shapes."""
    return any(not (x.constant or (x.op and x.op.foldable)) for x in ancestors(values))


def elementwise(function: str, *operands: Any, to: DType | None = None) -> Value:
    """Applies a function of `kernels/numpy/elementwise.py`, by name. `to` is the type of a cast.

    Operands that are numbers or arrays take the type of the last one that is a Value.
    """
    like = next(x for x in reversed(operands) if isinstance(x, Value))
    values = [x if isinstance(x, Value) else constant_like(like, x) for x in operands]
    return like.graph.add(Elementwise.call(function, *[x.dtype for x in values], to=to), *values)


def constant_like(like: Value, contents: Any) -> Value:
    """A constant of the type of `like`, which must hold it exactly unless it is a float type."""
    if is_free(contents) and (like.dtype == INT64 or like.dtype.kind == "f"):
        return elementwise("cast", like.graph.size_constant(contents), to=like.dtype)
    return like.graph.constant(convert(contents, like.dtype, ModelError))


def convert(contents: Any, dtype: DType, error: type[TilertError]) -> Array:
    """A copy of `contents` as `dtype`. Raises `error` unless integers and booleans stay exact."""
    if kind(dtype) == "t":
        strings = np.array(contents, dtype)
        if not all(isinstance(cell, str | bytes) for cell in strings.flat):
            raise error(f"{contents!r:.60} is neither a string nor an array of strings")
        return strings
    given = np.asarray(contents)
    if kind(given.dtype) not in "fiub":
        raise error(f"{contents!r:.60} is neither a number nor an array of numbers")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if kind(dtype) != "f" and not np.array_equal(array, given):
        raise error(f"{contents!r:.60} does not fit in {type_name(dtype)}; cast the tensor first")
    return array
