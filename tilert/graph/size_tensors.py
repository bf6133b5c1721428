"""Small constants whose cells are free sizes, such as the result of ONNX's Shape.

Exporters compute shapes with ordinary operators. Those are folded here cell by cell, so that a
Reshape further on is told formulas, and no node is left to run.
"""

import operator
import secrets
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from tilert.dtypes import BOOL, DType
from tilert.graph.constant import Constant, Literal
from tilert.ops.base import Op, TensorSpec
from tilert.ops.elementwise import Elementwise
from tilert.ops.indexing import Gather
from tilert.ops.movers import Mover
from tilert.ops.reductions import Reduce
from tilert.region import Array
from tilert.sizes import applied, formula_key, is_free

MAX_CELLS = 64
"""The most cells of a tensor of sizes. The widths of a Pad are two for each of 32 axes."""

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "clip": lambda x, low, high: min(max(x, low), high),
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "fmod": lambda a, b: a % abs(b) if a >= 0 else -(-a % abs(b)),
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "cast": operator.pos,
}
"""The elementwise functions that a Size computes itself."""
_REDUCERS: dict[str, Any] = {"sum": operator.add, "prod": operator.mul, "max": max, "min": min}


class SizeTensor(Constant):
    """A constant of one shape of the inputs. Asking for its `array` pins the sizes in it.

    A flexible plan holds it like any constant, and writes it anew for each shape.
    """

    def __init__(self, spec: TensorSpec, words: Sequence[int]) -> None:
        self.spec = spec
        self.words = tuple(words)
        """The cells in row-major order. A float is held as its bits, which are an integer too."""
        self._key = secrets.token_bytes(16)

    def array(self) -> Array:
        return _decoded(list(map(int, self.words)), self.spec.dtype).reshape(self.spec.shape)


def size_tensor(spec: TensorSpec, words: Sequence[int]) -> Constant:
    """A SizeTensor, or a Literal if none of the cells is free."""
    tensor = SizeTensor(spec, words)
    return tensor if any(map(is_free, words)) else Literal(tensor.array())


def settled(constant: Constant) -> Constant:
    """A SizeTensor becomes a Literal once guards have pinned all its cells."""
    is_pinned = isinstance(constant, SizeTensor) and not any(map(is_free, constant.words))
    return Literal(constant.array()) if is_pinned else constant


def formulas_in(constant: Constant) -> Hashable:
    """As the constant's `key`, but equal for SizeTensors of the same formulas."""
    if isinstance(constant, SizeTensor):
        return constant.spec, formula_key(constant.words)
    return constant.key


def can_hold_sizes(array: Array) -> bool:
    """Whether the cells of an array that a trace reads become free sizes of the next segment."""
    return array.dtype.kind in "iu" and array.dtype != np.uint64 and array.size <= MAX_CELLS


def cells_of(constant: Constant) -> list[Any]:
    """The cells as a flat list. Integers may be Sizes."""
    if isinstance(constant, SizeTensor) and constant.spec.dtype.kind != "f":
        return list(constant.words)
    cells: list[Any] = constant.array().reshape(-1).tolist()
    return cells


def fold_sizes(spec: TensorSpec, op: Op, inputs: Sequence[Constant]) -> Constant | None:
    """The result of `op` on constants of which some are SizeTensors. None if a run must make it."""
    specs = spec, *(x.spec for x in inputs)
    if any(x.size > MAX_CELLS or x.dtype.kind not in "iufb" for x in specs):
        return None
    words, are_integers = list(map(_words, inputs)), all(x.dtype.kind != "f" for x in specs)
    if isinstance(op, Gather):
        if any(isinstance(x, SizeTensor) for x in inputs[1:]):
            return None
        cells = list(op.evaluate(words[0], *(x.array() for x in inputs[1:])).flat)
    elif isinstance(op, Mover):
        cells = list(op.evaluate(*words).flat)
    elif isinstance(op, Elementwise):
        function = _cell_function(op, tuple(x.dtype for x in specs), are_integers)
        columns = [np.broadcast_to(x, spec.shape).flat for x in words]
        cells = list(map(function, *columns))
    elif isinstance(op, Reduce) and op.reducer in _REDUCERS and are_integers:
        rows = np.moveaxis(words[0], op.axes, range(-len(op.axes), 0)).reshape(spec.size, -1)
        cells = [reduce(_REDUCERS[op.reducer], row) for row in rows]
    else:
        return None
    if spec.dtype == BOOL:
        return Literal(np.array(list(map(bool, cells)), BOOL).reshape(spec.shape))
    # A run wraps an integer around where it overflows, and a formula does not.
    limits = np.iinfo(_word_type(spec.dtype))
    low, high = limits.min, min(limits.max, np.iinfo(np.int64).max)
    return size_tensor(spec, cells) if all(low <= cell <= high for cell in cells) else None


def _cell_function(
    op: Elementwise, dtypes: tuple[DType, ...], are_integers: bool
) -> Callable[..., Any]:
    name = op.program[0].function if len(op.program) == 1 else ""
    if name == "where":
        return lambda condition, yes, no: yes if condition else no
    if are_integers and name in _ON_INTEGERS:
        return _ON_INTEGERS[name]
    return partial(applied, _OnWords(op, dtypes[1:]))


@dataclass(frozen=True)
class _OnWords:
    """An elementwise operator as a function of words, which a formula can call at each shape."""

    op: Elementwise
    dtypes: tuple[DType, ...]

    def __call__(self, *words: int) -> int:
        cells = (_decoded([word], dtype) for word, dtype in zip(words, self.dtypes, strict=True))
        result = self.op.evaluate(*cells)
        return int(result.view(_word_type(result.dtype))[0])


def _word_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind in "fb" else dtype


def _decoded(words: list[int], dtype: DType) -> Array:
    return np.array(words, _word_type(dtype)).view(dtype)


def _words(constant: Constant) -> Array:
    """The words of any small constant, in an array of objects that has its shape."""
    if not isinstance(constant, SizeTensor):
        return constant.array().view(_word_type(constant.spec.dtype)).astype(object)
    return np.fromiter(constant.words, object).reshape(constant.spec.shape)
