"""Finds attention in a product, a softmax and a second product, and makes it one operator.

Between the first product and the softmax, any elementwise steps become the operator's program. So
does a mask that is computed from a row and a column, such as `keys <= queries`, which is then never
stored either. Exporters also reshape the leading axes on the way, to add a mask for each window or
to repeat keys for several heads. The operator gets the finest of those shapes:

    scores (8, 6, 49, 49), reshaped to (2, 4, 6, 49, 49), plus a mask (1, 4, 1, 49, 49)
    ->  Attention with the leading axes (2, 4, 6)
"""

from collections.abc import Iterable, Iterator, Mapping
from math import inf, prod
from typing import NamedTuple

from tilert.dtypes import FLOAT32, kind
from tilert.graph.core import Graph, Value
from tilert.graph.patterns import anything, constant, either, function_of, match, node, number_in
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions
from tilert.kernels.native.attention import Zeroed
from tilert.lowering import compose
from tilert.ops.attention import Attention
from tilert.ops.elementwise import Elementwise
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Expand, Reshape, Transpose, common_factors
from tilert.ops.reductions import Reduce, Softmax
from tilert.passes.fusion import program_of
from tilert.passes.rewrite import rebuilt, rewrite, users
from tilert.region import Shape

MAX_DEPTH = 1024
"""The most cells of a key or a value. With more, as in attention over channels, the scores are
small beside the inputs, and the products are better cut along those cells."""
MAX_STEPS = 24
"""The most elementwise steps between the first product and the softmax, and the most in a mask."""

_Varying = tuple[bool, ...]
"""For each of the operator's leading axes, whether a tensor varies along it."""

_SCORES = anything("scores")
_SOFTMAX = node(Softmax, _SCORES, name="softmax", where=lambda x: x.op == Softmax(x.rank - 1))
_ZERO = constant("", lambda x: number_in(x) == 0)
_PEAK = node(Reduce, _SCORES, name="peak", where=lambda x: x.op == Reduce("max", (x.rank - 1,)))
_IS_HIDDEN = node("equal", _PEAK, constant("", lambda x: number_in(x) == -inf), name="hidden")
_IS_NAN = node("not", node("equal", _SOFTMAX, _SOFTMAX, name="defined"), name="undefined")
_WEIGHTS = either(
    _SOFTMAX, node("where", either(_IS_HIDDEN, _IS_NAN), _ZERO, _SOFTMAX, name="kept")
)


class _Found(NamedTuple):
    """The parts of one attention, in the graph as it was."""

    product: Value
    scores: Value
    path: list[Value]
    """All values from the product to the weights, which nothing else reads."""
    zeroed: Zeroed


def fuse_attention(graph: Graph) -> None:
    if not any(isinstance(value.op, Softmax) for value in graph.computed()):
        return
    readers = users(graph)
    new: dict[Value, Value] = {}
    masks: dict[object, Value] = {}

    def rule(value: Value, inputs: list[Value]) -> Value:
        found = _find(value, readers) if isinstance(value.op, MatMul) else None
        fused = _Fusion(value, found, new, masks).result() if found else None
        new[value] = rebuilt(value, inputs) if fused is None else fused
        return new[value]

    rewrite(graph, rule)


def _find(out: Value, readers: Mapping[Value, set[Value | None]]) -> _Found | None:
    (weights, values), after = out.inputs, []
    if out.dtype != FLOAT32 or not (out.spec.size and values.spec.size):
        return None
    while _only_regroups(weights) or _is_float_cast(weights):
        after.append(weights)
        weights = weights.inputs[0]
    if (parts := match(_WEIGHTS, weights)) is None or weights.rank < 2:
        return None
    scores = parts.pop("scores")
    if scores.spec.size * out.shape[-1] != out.spec.size * scores.shape[-1]:
        return None  # The second product broadcasts the weights.
    for product in _products_behind(scores):
        before = _between(product, scores)
        path = [*before, *parts.values(), *after]
        is_private = all(readers[x] <= {*path, out} for x in path) and values not in path
        if is_private and before and max(product.inputs[0].shape[-1], out.shape[-1]) <= MAX_DEPTH:
            zeroed: Zeroed = "hidden" if "hidden" in parts else "none"
            return _Found(product, scores, path, "undefined" if "undefined" in parts else zeroed)
    return None


def _is_step(x: Value) -> bool:
    return x.constant is None and (isinstance(x.op, Elementwise) or _only_regroups(x))


def _only_regroups(x: Value) -> bool:
    """Whether it is a reshape of the leading axes alone."""
    return isinstance(x.op, Reshape) and x.rank >= 2 and x.inputs[0].shape[-2:] == x.shape[-2:]


def _is_float_cast(x: Value) -> bool:
    return function_of(x) == "cast" and kind(x.dtype) == kind(x.inputs[0].dtype) == "f"


def _steps_behind(scores: Value) -> list[Value]:
    """The values as large as the scores that are a few steps before them, inputs first."""
    found = [scores]
    for x in found:
        if len(found) <= 2 * MAX_STEPS and _is_step(x):
            found += {y: None for y in x.inputs if y.spec.size == x.spec.size and y not in found}
    return sorted(found, key=lambda x: x.serial)


def _products_behind(scores: Value) -> Iterator[Value]:
    for x in _steps_behind(scores):
        is_product = isinstance(x.op, MatMul) and x.constant is None and x.dtype == FLOAT32
        if is_product and x.shape[-2:] == scores.shape[-2:] and x.inputs[0].spec.size:
            yield x


def _between(product: Value, scores: Value) -> list[Value]:
    """The product, and the steps by which the scores depend on it. Empty if they are too many."""
    path = [product]
    for x in _steps_behind(scores):
        if _is_step(x) and any(source in path for source in x.inputs):
            path.append(x)
    return path if len(path) <= MAX_STEPS else []


class _Fusion:
    """Builds the operator for one attention. It is given old values, and returns new ones."""

    def __init__(
        self, out: Value, found: _Found, new: Mapping[Value, Value], masks: dict[object, Value]
    ) -> None:
        """`masks` keeps what has been arranged, since the layers of a model share their masks."""
        self._out, self._found, self._new, self._masks = out, found, new, masks
        self._steps: dict[Value, Value] = {}
        self._batch: Shape = ()

    def result(self) -> Value | None:
        """None if the shapes that the leading axes take have no common factors."""
        out, (product, scores, path, zeroed), graph = self._out, self._found, self._out.graph
        (queries, query_scales), (keys, key_scales) = map(_without_scales, product.inputs)
        values = out.inputs[1]
        shapes = [x.shape[:-2] for x in (out, *path) if x.shape[-2:] == scores.shape[-2:]]
        if (batch := common_factors(out.shape[:-2], *shapes)) is None:
            return None
        for repeated in filter(None, (_repeated_shape(keys), _repeated_shape(values))):
            if prod(repeated) == prod(batch):
                batch = common_factors(batch, repeated) or batch
        is_split = len(batch) > sum(size > 1 for size in out.shape[:-2])
        self._batch = batch if is_split else out.shape[:-2]

        nodes = (each for x in (*path, out) for each in x.nodes)
        graph.current = tuple(dict.fromkeys(nodes))
        everywhere = tuple(size > 1 for size in self._batch)
        first = Value(graph, product.spec._replace(shape=(*self._batch, *product.shape[-2:])))
        self._steps[product] = first
        if scales := [compose.reshape(x, (1,) * first.rank) for x in (*query_scales, *key_scales)]:
            self._steps[product] = first * prod(scales[1:], start=scales[0])
        last = compose.cast(self._score(scores, everywhere), FLOAT32)
        program, operands = _program(first, [*self._steps.values(), last])
        matrices = (
            self._matrix(x, self._narrowed(reader, everywhere, x))
            for x, reader in ((queries, product), (keys, product), (values, out))
        )
        queries, keys, values = matrices
        op = Attention(program, zeroed)
        fused = graph.add(op, queries, compose.move_axis(keys, -1, -2), values, *operands)
        return compose.reshape(fused, out.shape)

    def _score(self, x: Value, varying: _Varying) -> Value:
        """A step towards the scores, or an operand of one, on the operator's leading axes."""
        if x in self._steps:
            return self._steps[x]
        if x not in self._found.path:
            return self._mask(x, varying, MAX_STEPS)
        assert x.op is not None
        inputs = [self._score(y, self._narrowed(x, varying, y)) for y in x.inputs]
        self._steps[x] = x.graph.add(x.op, *inputs) if isinstance(x.op, Elementwise) else inputs[0]
        return self._steps[x]

    def _mask(self, x: Value, varying: _Varying, depth: int) -> Value:
        """An operand. One with a cell for each score is computed again, without any Expand."""
        if (key := (x, self._batch, varying)) not in self._masks:
            is_open = depth and _is_plane(x) and (_is_step(x) or isinstance(x.op, Expand))
            if x.op and is_open and x.constant is None and self._groups(x, varying) is not None:
                inputs = [self._mask(y, self._narrowed(x, varying, y), depth - 1) for y in x.inputs]
                is_function = isinstance(x.op, Elementwise)
                self._masks[key] = x.graph.add(x.op, *inputs) if is_function else inputs[0]
            else:
                self._masks[key] = self._reshaped(x, varying)
        return self._masks[key]

    def _matrix(self, x: Value, varying: _Varying) -> Value:
        """Queries, keys or values, without the copies that repeat them for several heads."""
        if _repeated_shape(x) is None or self._groups(x, varying) is None:
            return self._reshaped(x, varying)
        (source,) = x.inputs
        matrix = self._matrix(source, self._narrowed(x, varying, source))
        return compose.move_axis(matrix, -1, -2) if isinstance(x.op, Transpose) else matrix

    def _reshaped(self, x: Value, varying: _Varying) -> Value:
        sizes = (size if varies else 1 for size, varies in zip(self._batch, varying, strict=True))
        return compose.reshape(self._new.get(x, x), (*sizes, *(1, 1, *x.shape)[-2:]))

    def _groups(self, x: Value, varying: _Varying) -> list[list[int]] | None:
        """For each leading axis of `x`, the operator's axes that it holds. None if they clash."""
        axes, groups = [axis for axis, varies in enumerate(varying) if varies], list[list[int]]()
        for size in x.shape[:-2]:
            groups.append(group := [])
            while axes and prod(self._batch[axis] for axis in group) < size:
                group.append(axes.pop(0))
            if prod(self._batch[axis] for axis in group) != size:
                return None
        return groups

    def _narrowed(self, x: Value, varying: _Varying, source: Value) -> _Varying:
        """The axes along which an input of `x` varies, given those of `x`."""
        if isinstance(x.op, Reshape):
            return varying
        groups = self._groups(x, varying)
        assert groups is not None
        sizes = zip(reversed(groups), reversed(source.shape[:-2]), strict=False)
        kept = {axis for group, size in sizes if size > 1 for axis in group}
        return tuple(axis in kept for axis in range(len(varying)))


def _is_plane(x: Value) -> bool:
    """Whether it varies both from query to query and from key to key."""
    return x.rank >= 2 and min(x.shape[-2:]) > 1


def _without_scales(x: Value) -> tuple[Value, list[Value]]:
    """Takes a constant factor off the queries or the keys, which spares a pass over them."""
    if function_of(x) == "multiply" and x.constant is None:
        for factor, other in (x.inputs, x.inputs[::-1]):
            if number_in(factor) is not None and other.shape == x.shape:
                return other, [factor]
    return x, []


def _repeated_shape(x: Value) -> Shape | None:
    """If `x` rearranges an Expand of matrices along leading axes, the sizes of those axes."""
    swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if x.constant is None and (x.op == Transpose(swap) or _only_regroups(x)):
        return _repeated_shape(x.inputs[0])
    is_repeat = isinstance(x.op, Expand) and x.inputs[0].shape[-2:] == x.shape[-2:]
    return x.shape[:-2] if is_repeat and x.constant is None else None


def _program(first: Value, path: Iterable[Value]) -> tuple[Program, list[Value]]:
    """The instructions for the steps of `path` from the product `first` on, and their operands."""
    steps = set(path) - {first}
    for operand in [x for step in steps for x in step.inputs if x not in steps]:
        steps.update(_mask_steps(operand))
    order = sorted(steps, key=lambda x: x.serial)
    operands = [x for step in order for x in step.inputs if x not in steps and x is not first]
    operands = list(dict.fromkeys(operands))
    return program_of([first, *operands], order), operands


def _mask_steps(mask: Value) -> list[Value]:
    """The few native steps that make a mask of rows and columns alone, or else none."""
    steps = [mask] if _is_plane(mask) else []
    for x in steps:
        op, dtypes = x.op, [source.dtype for source in x.inputs]
        is_native = isinstance(op, Elementwise) and functions.supports(op.program, dtypes)
        if not is_native or x.constant is not None or len(steps) > MAX_STEPS:
            return []
        steps += {source: None for source in x.inputs if _is_plane(source) and source not in steps}
    return steps
