"""Finds attention in a product, a softmax and a second product, and makes it one operator.

Between the first product and the softmax, any elementwise steps become the operator's program. So
do the steps that make a mask, such as `keys <= queries`, which is then never stored either.

Exporters also reshape and transpose on the way: to add a mask for each window, to repeat keys for
several heads, or to spell an einsum. `digits.py` follows the axes of the weights through all that,
and the operator gets the finest of them:

    scores (8, 6, 49, 49), reshaped to (2, 4, 6, 49, 49), plus a mask (1, 4, 1, 49, 49)
    ->  Attention with the leading axes (2, 4, 6)
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import takewhile
from math import inf
from typing import NamedTuple

from tilert.dtypes import FLOAT32, is_half
from tilert.graph.core import Graph, Value, nodes_of
from tilert.graph.patterns import anything, constant, either, function_of, match, node, number_in
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions
from tilert.kernels.native.attention import Zeroed
from tilert.lowering import compose
from tilert.ops.attention import Attention
from tilert.ops.elementwise import Elementwise
from tilert.ops.matmul import MatMul
from tilert.ops.movers import Expand, Reshape, Transpose
from tilert.ops.reductions import Reduce, Softmax
from tilert.passes.digits import Digit, DigitOrder, Digits, Placed, broadcast
from tilert.passes.fusion import program_of
from tilert.passes.rewrite import rebuilt, rewrite, users
from tilert.sizes import formula_key, is_free, nominal

MAX_DEPTH = 1024
"""The most cells of a key or a value. With more, as in attention over channels, the scores are
small beside the inputs, and the products are better cut along those cells. Attention with a free
count of cells is not fused either, since the kernel is specialised on that count."""
MAX_STEPS = 24
"""The most steps between the first product and the softmax, and the most in a mask."""
MAX_SCALE = 2.0**12
"""A factor of the queries or keys that is further from 1 stays there, since their product might
overflow or vanish without it."""

_UNIT = Digit(1, 1)
_SCORES = anything("scores")
_PEAK = node(Reduce, _SCORES, name="peak")
_SOFTMAX = node(
    Softmax, either(node("subtract", _SCORES, _PEAK, name="shifted"), _SCORES), name="softmax"
)
_ZERO = constant("", lambda x: number_in(x) == 0)
_IS_HIDDEN = node("equal", _PEAK, constant("", lambda x: number_in(x) == -inf), name="hidden")
_IS_NAN = node("not", node("equal", _SOFTMAX, _SOFTMAX, name="defined"), name="undefined")
_WEIGHTS = either(
    _SOFTMAX, node("where", either(_IS_HIDDEN, _IS_NAN), _ZERO, _SOFTMAX, name="kept")
)


class _Found(NamedTuple):
    """The parts of one attention, in the graph as it was."""

    out: Value
    side: int
    """Which input of the second product, `out`, is the weights."""
    before: list[Value]
    """The first product and the steps from it to the scores, inputs first."""
    parts: dict[str, Value]
    """The softmax and what belongs to it, by their names in `_WEIGHTS`."""
    after: list[Value]
    """The steps from there to the weights, the last one first."""


def fuse_attention(graph: Graph) -> None:
    if not any(isinstance(value.op, Softmax) for value in graph.computed()):
        return
    readers = users(graph)
    new: dict[Value, Value] = {}
    shared: dict[Hashable, Value] = {}

    def rule(value: Value, inputs: list[Value]) -> Value:
        for found in _candidates(value, readers) if _is_product(value) else ():
            if (fused := _Fusion(found, new, shared).result()) is not None:
                return new.setdefault(value, fused)
        return new.setdefault(value, rebuilt(value, inputs))

    rewrite(graph, rule)


def _candidates(out: Value, readers: Mapping[Value, set[Value | None]]) -> Iterator[_Found]:
    """The ways in which a product may end an attention whose inner values nothing else reads."""
    for side, weights in enumerate(out.inputs):
        after = []
        while isinstance(weights.op, Reshape | Transpose) or _only_rounds(weights):
            after.append(weights)
            weights = weights.inputs[0]
        if (parts := match(_WEIGHTS, weights)) is None or weights.dtype != FLOAT32:
            continue
        softmax, scores = parts["softmax"].op, parts["scores"]
        assert isinstance(softmax, Softmax)
        if "peak" in parts and parts["peak"].op != Reduce("max", (softmax.axis,)):
            continue
        steps = _steps_behind(scores)
        for product in filter(_is_product, steps):
            before = [product]
            before += (x for x in steps if _is_step(x) and any(y in before for y in x.inputs))
            inner = {*before, *parts.values(), *after}
            is_private = all(readers[x] <= {*inner, out} for x in inner)
            is_whole = scores in before and len(before) <= MAX_STEPS
            if is_whole and is_private and out.inputs[1 - side] not in inner:
                yield _Found(out, side, before, parts, after)


def _is_product(x: Value) -> bool:
    is_computed = isinstance(x.op, MatMul) and x.constant is None
    return is_computed and x.dtype == FLOAT32 and all(source.spec.size for source in x.inputs)


def _is_step(x: Value) -> bool:
    return x.constant is None and isinstance(x.op, Elementwise | Reshape | Transpose)


def _only_rounds(x: Value) -> bool:
    """Whether it casts to or from a 16-bit float, as exporters do after a float32 softmax."""
    types = (y.dtype for y in (x, *x.inputs))
    return function_of(x) == "cast" and all(dtype == FLOAT32 or is_half(dtype) for dtype in types)


def _steps_behind(scores: Value) -> list[Value]:
    """The values as large as the scores that are a few steps before them, inputs first."""
    found = [scores]
    for x in found:
        if len(found) <= 2 * MAX_STEPS and _is_step(x):
            found += {y: None for y in x.inputs if y.spec.size == x.spec.size and y not in found}
    return sorted(found, key=lambda x: x.serial)


class _ClashError(Exception):
    """The axes of the products and of the softmax do not line up as those of attention."""


class _Fusion:
    """Builds the operator for one attention. It is given old values, and returns new ones.

    It first follows the axes back from the weights, and builds once all their splits are known.
    """

    def __init__(
        self,
        found: _Found,
        new: Mapping[Value, Value],
        shared: dict[Hashable, Value],
    ) -> None:
        """`shared` keeps what has been built, since the layers of a model share their masks."""
        self._found, self._new, self._shared = found, new, shared
        self._weights = found.out.inputs[found.side]
        self._everything = (Digit(1, self._weights.spec.size),)
        self._digits = Digits(self._weights.spec.size)
        self._opened: dict[Placed, list[Placed]] = {}
        """The inputs of each value that is built again on the operator's axes."""
        self._scale = 1.0

    def result(self) -> Value | None:
        """The replacement for the second product, or None if this is not attention after all."""
        digits, found = self._digits, self._found
        try:
            key, cell, values, out = self._second_product()
            path = self._path(self._scores(key))
            depth, queries, keys = self._first_product(path[0], key)
        except _ClashError:
            return None
        if any(is_free(x.size) or x.size > MAX_DEPTH for x in (depth, cell)):
            return None
        of_keys = digits.finest((*keys.order, *values.order))
        rows = [x for x in digits.finest(queries.order) if x not in of_keys]
        query = max(reversed(rows), key=lambda x: nominal(x.size), default=_UNIT)
        digits.whole.append(query)
        for operand in [x for step in path[1:] for x in self._opened[step] if x not in path]:
            self._open_mask(operand, query, key, MAX_STEPS)
        queries, keys = self._without_scale(queries), self._without_scale(keys)
        for matrix in (queries, keys, values):
            self._open_repeats(matrix)

        graph = found.out.graph
        inner = (*found.before, *found.parts.values(), *found.after, found.out)
        graph.current = nodes_of(inner)
        # Leading axes of size 1 stay, or a chain would need reshapes to drop and restore them.
        batch = [_UNIT for _ in takewhile(lambda size: size == 1, found.out.shape[:-2])]
        batch += (x for x in digits.finest(self._everything) if x not in (query, key))
        program, operands = self._program(path, (*batch, query, key))
        matrices = (queries, query, depth), (keys, key, depth), (values, key, cell)
        inputs = [self._matrix(x, (*batch, *last)) for x, *last in matrices]
        fused = graph.add(Attention(program, _zeroed(found.parts)), *inputs, *operands)
        axes = (*batch, query, cell)
        fused = compose.expand(fused, [x.size for x in axes])
        return compose.reshape(digits.moved(Placed(fused, axes), out), found.out.shape)

    def _axes(self, x: Placed) -> list[DigitOrder]:
        if (axes := self._digits.by_axis(x)) is None:
            raise _ClashError
        return axes

    def _inputs(self, x: Placed) -> list[Placed]:
        if (inputs := self._digits.inputs(x)) is None:
            raise _ClashError
        return inputs

    def _second_product(self) -> tuple[Digit, Digit, Placed, DigitOrder]:
        """The digit of the keys, that of a value's cells, the values, and the output's order."""
        out, side = self._found.out, self._found.side
        flip = -1 if side else 1
        *batch, rows, columns = self._axes(Placed(self._weights, self._everything))
        queries, keys = (rows, columns)[::flip]
        cell = self._digits.extra(out.shape[-1 - side])
        if not keys or out.spec.size * keys[0].size != self._weights.spec.size * cell.size:
            raise _ClashError  # There is one key, or the product broadcasts the weights.
        self._digits.whole += keys
        axes = [*[()] * (out.rank - self._weights.rank), *batch]
        values = broadcast(out.inputs[1 - side], [*axes, *(keys, (cell,))[::flip]])
        return keys[0], cell, values, broadcast(out, [*axes, *(queries, (cell,))[::flip]]).order

    def _scores(self, key: Digit) -> Placed:
        """Places the scores, whose softmax must run along the keys."""
        order: DigitOrder = self._everything
        for x in self._found.after:
            order = self._inputs(Placed(x, order))[0].order
        scores, softmax = self._found.parts["scores"], self._found.parts["softmax"].op
        assert isinstance(softmax, Softmax)
        if self._axes(Placed(scores, order))[softmax.axis] != (key,):
            raise _ClashError
        return Placed(scores, order)

    def _path(self, scores: Placed) -> list[Placed]:
        """Places the first product and each step after it. The readers of each must agree."""
        before, finest = self._found.before, self._digits.finest
        placed = {scores.value: scores}
        for x in reversed(before[1:]):
            self._opened[placed[x]] = inputs = self._inputs(placed[x])
            for number, source in enumerate(inputs):
                if source.value in before:
                    inputs[number] = placed.setdefault(source.value, source)
                    if finest(inputs[number].order) != finest(source.order):
                        raise _ClashError
        return [placed[x] for x in before]

    def _first_product(self, product: Placed, key: Digit) -> tuple[Digit, Placed, Placed]:
        """The digit that it sums, the queries and the keys."""
        (left, right), (*batch, rows, columns) = product.value.inputs, self._axes(product)
        if (key,) not in (rows, columns):
            raise _ClashError
        depth = self._digits.extra(left.shape[-1])
        a = broadcast(left, [*batch, rows, (depth,)])
        b = broadcast(right, [*batch, (depth,), columns])
        return (depth, a, b) if columns == (key,) else (depth, b, a)

    def _open(self, x: Placed) -> list[Placed]:
        """The inputs of a step or an Expand, which will be built again. Else there are none."""
        is_open = _is_step(x.value) or (isinstance(x.value.op, Expand) and x.value.constant is None)
        if is_open and (inputs := self._digits.inputs(x)) is not None:
            self._opened[x] = inputs
        return self._opened.get(x, [])

    def _open_mask(self, x: Placed, query: Digit, key: Digit, steps: int) -> None:
        """An operand with a cell for each query and key is built again, without any Expand."""
        digits = self._digits.finest(x.order)
        if steps and x not in self._opened and query in digits and key in digits:
            for source in self._open(x):
                self._open_mask(source, query, key, steps - 1)

    def _open_repeats(self, x: Placed) -> None:
        """Queries, keys or values that are repeated for several heads are built without copies."""
        sources = list(_sources(x.value))
        while sources and not isinstance(sources[-1].op, Expand):
            sources.pop()
        for _ in sources:
            x = max(self._open(x), key=lambda y: y.value.spec.size, default=x)

    def _without_scale(self, x: Placed) -> Placed:
        """Moves a constant factor from queries or keys to the program, which spares a pass."""
        movers: list[Value] = []
        for source in _sources(x.value):
            if not isinstance(source.op, Elementwise):
                movers.append(source)
                continue
            if (scale := _scale_in(source)) is None:
                break
            unscaled = x
            for _ in (*movers, source):
                if (inputs := self._digits.inputs(unscaled)) is None:
                    return x
                unscaled = max(inputs, key=lambda y: y.value.spec.size)
            self._scale *= scale
            return unscaled
        return x

    def _built(self, x: Placed, axes: DigitOrder) -> Value:
        """The new value for `x`, with `axes`. Where it does not vary, they have size 1."""
        key = self._key(x, axes)
        if key not in self._shared:
            op, inputs = x.value.op, [self._built(y, axes) for y in self._opened.get(x, ())]
            if not inputs:
                source = Placed(self._new.get(x.value, x.value), x.order)
                self._shared[key] = self._digits.arranged(source, axes)
            elif isinstance(op, Elementwise):
                self._shared[key] = x.value.graph.add(op, *inputs)
            else:
                self._shared[key] = inputs[0]
        return self._shared[key]

    def _key(self, x: Placed, axes: DigitOrder) -> Hashable:
        return x.value, formula_key((self._digits.finest(x.order), axes))

    def _matrix(self, x: Placed, axes: DigitOrder) -> Value:
        """Queries, keys or values. The operator broadcasts only their leading axes."""
        matrix = self._built(x, axes)
        return compose.expand(matrix, (*matrix.shape[:-2], axes[-2].size, axes[-1].size))

    def _program(self, path: list[Placed], axes: DigitOrder) -> tuple[Program, list[Value]]:
        """The instructions that turn the product into the scores, and their operands."""
        product = path[0].value
        first = Value(product.graph, product.spec._replace(shape=tuple(x.size for x in axes)))
        scaled = first
        if self._scale != 1:
            scale = product.graph.constant(self._scale, FLOAT32)
            scaled = first * compose.with_rank(scale, first.rank)
        self._shared[self._key(path[0], axes)] = scaled
        steps = {self._built(x, axes) for x in path} - {first}
        is_native = all(map(_is_native, steps))
        for operand in _operands(steps, first):
            steps.update(_mask_steps(operand, native=is_native))
        operands = _operands(steps, first)
        return program_of([first, *operands], sorted(steps, key=lambda x: x.serial)), operands


def _zeroed(parts: Mapping[str, Value]) -> Zeroed:
    return "undefined" if "undefined" in parts else "hidden" if "hidden" in parts else "none"


def _sources(x: Value) -> Iterator[Value]:
    """`x` and the values before it, for as long as each rearranges or maps a single tensor."""
    for _ in range(MAX_STEPS):
        tensors = [source for source in x.inputs if source.spec.size > 1]
        if len(tensors) != 1 or x.constant or not (_is_step(x) or isinstance(x.op, Expand)):
            return
        yield x
        (x,) = tensors


def _scale_in(x: Value) -> float | None:
    """The moderate constant by which a step multiplies its one tensor, if that is all it does."""
    function, scale = function_of(x), None
    if function == "multiply":
        scale = number_in(x.inputs[0]) or number_in(x.inputs[1])
    elif function == "divide" and (divisor := number_in(x.inputs[1])):
        scale = 1 / divisor
    return scale if scale and 1 / MAX_SCALE <= abs(scale) <= MAX_SCALE else None


def _operands(steps: Iterable[Value], first: Value) -> list[Value]:
    order = sorted(steps, key=lambda x: x.serial)
    inside = {first, *order}
    return list(dict.fromkeys(x for step in order for x in step.inputs if x not in inside))


def _is_native(x: Value) -> bool:
    dtypes = [source.dtype for source in x.inputs]
    return isinstance(x.op, Elementwise) and functions.supports(x.op.program, dtypes)


def _is_plane(x: Value) -> bool:
    """Whether it varies both from query to query and from key to key."""
    return x.rank >= 2 and x.shape[-2] > 1 and x.shape[-1] > 1


def _mask_steps(mask: Value, *, native: bool) -> list[Value]:
    """The steps that make a mask, if they are few and the planes that they read are no larger.

    Else there are none, and the mask is stored. A program that is `native` stays so.
    """
    planes, steps = [mask] if _is_plane(mask) else [], []
    for x in planes:
        if x.constant is None and (_is_native(x) if native else isinstance(x.op, Elementwise)):
            steps.append(x)
            planes += {y: None for y in x.inputs if _is_plane(y) and y not in planes}
        if len(steps) > MAX_STEPS:
            return []
    return steps if sum(x.spec.size for x in planes if x not in steps) <= mask.spec.size else []
