"""The elementwise functions in NumPy, and the evaluation of a program of them."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, DType, kind, working_type
from tilert.errors import InputError
from tilert.jit.values import truncation_type
from tilert.kernels import elementary
from tilert.kernels.instructions import Program
from tilert.kernels.native import functions as native
from tilert.kernels.numpy import portable
from tilert.kernels.numpy.erf import erf
from tilert.region import Array, Shape

NUMBERS = "fiu"
"""The kinds of type that arithmetic takes, in the letters of `dtypes.kind`."""
BITS = "iub"
"""The kinds of type that bitwise functions take."""
ANYTHING = "fiubt"
"""All kinds of type, text included."""


class NumpyFunction(NamedTuple):
    """An elementwise function, with the types that it takes and gives."""

    apply: Callable[..., object]
    """The function, called as `apply(*arguments, out=result)`. `out` may be an argument too."""
    arity: int
    kinds: str
    """The kinds of type that it takes (see `dtypes.kind`). Its arguments share one type."""
    gives_bool: bool = False
    exact: bool = True
    """Whether NumPy gives the same bits on any machine and for any memory layout. If not, it gets
    dense copies."""


def _cast(x: Array, *, out: Array) -> None:
    if not np.can_cast(x.dtype, out.dtype, "unsafe"):
        # ml_dtypes lacks some casts between its types, but all of them fit in float32.
        x = x.astype(FLOAT32)
    if kind(x.dtype) == "f" and out.dtype.kind in "iu":
        x = _truncated(x.astype(working_type(x.dtype), copy=False), out.dtype)
    np.copyto(out, x, casting="unsafe")


def _truncated(x: Array, dtype: DType) -> Array:
    """Floats as their `truncation_type`. NumPy's own cast leaves an overflow to the CPU."""
    via = truncation_type(dtype)
    limit = 2.0 ** (8 * via.itemsize - 1)
    if x.size and -limit < x.min() and x.max() < limit:
        return x.astype(via)
    if dtype == np.uint64:
        x = np.where((x >= limit) & (x < 2 * limit), x - x.dtype.type(2 * limit), x)
    return np.where(np.abs(x) < limit, x, x.dtype.type(-limit)).astype(via)


def _where(condition: Array, yes: Array, no: Array, *, out: Array) -> None:
    out[...] = np.where(condition, yes, no)


def _relu(x: Array, *, out: Array) -> None:
    np.maximum(x, x.dtype.type(0), out=out)


def _clip(x: Array, low: Array, high: Array, *, out: Array) -> None:
    x.clip(low, high, out=out)


def _logistic(x: Array, *, out: Array) -> None:
    np.divide(1, 1 + np.exp(-x), out=out)


def _dividing(function: np.ufunc) -> NumpyFunction:
    """Wraps a division, so that an integer divided by zero raises InputError."""

    def apply(a: Array, b: Array, *, out: Array) -> None:
        if b.dtype.kind in "iu" and not b.all():
            raise InputError("an integer is divided by zero")
        function(a, b, out=out)

    return NumpyFunction(apply, 2, NUMBERS)


def _power(base: Array, exponent: Array, *, out: Array) -> None:
    if base.dtype.kind != "i":
        np.power(base, exponent, out=out)
        return
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    inverse = exponent < 0
    powers = np.power(base, np.where(inverse, exponent & 1, exponent))
    out[...] = np.where(inverse & (np.abs(base) != 1), 0, powers)


def _approximate(function: Callable[..., object], arity: int = 1) -> NumpyFunction:
    """Wraps a function of floats whose last bit may depend on the machine and the memory layout."""
    return NumpyFunction(function, arity, "f", exact=False)


FUNCTIONS: dict[str, NumpyFunction] = {
    "cast": NumpyFunction(_cast, 1, "fiub"),
    # A cast that the model itself asks for, which `passes/halves.py` must not drop.
    "convert": NumpyFunction(_cast, 1, "fiub"),
    "where": NumpyFunction(_where, 3, ANYTHING),
    "add": NumpyFunction(np.add, 2, NUMBERS),
    "subtract": NumpyFunction(np.subtract, 2, NUMBERS),
    "multiply": NumpyFunction(np.multiply, 2, NUMBERS),
    "divide": NumpyFunction(np.divide, 2, "f"),
    "maximum": NumpyFunction(np.maximum, 2, NUMBERS),
    "minimum": NumpyFunction(np.minimum, 2, NUMBERS),
    "negative": NumpyFunction(np.negative, 1, NUMBERS),
    "abs": NumpyFunction(np.abs, 1, NUMBERS),
    "relu": NumpyFunction(_relu, 1, NUMBERS),
    "clip": NumpyFunction(_clip, 3, NUMBERS),
    "sqrt": NumpyFunction(np.sqrt, 1, "f"),
    "round": NumpyFunction(np.rint, 1, "f"),
    "floor": NumpyFunction(np.floor, 1, "f"),
    "ceil": NumpyFunction(np.ceil, 1, "f"),
    "sign": NumpyFunction(np.sign, 1, NUMBERS),
    "floor_divide": _dividing(np.floor_divide),
    # The result of "mod" has the sign of the divisor, and that of "fmod" the sign of the dividend.
    "mod": _dividing(np.mod),
    "fmod": _dividing(np.fmod),
    "power": NumpyFunction(_power, 2, NUMBERS, exact=False),
    "erf": NumpyFunction(erf, 1, "f"),
    "exp": _approximate(np.exp),
    "expm1": _approximate(np.expm1),
    "log": _approximate(np.log),
    "log1p": _approximate(np.log1p),
    "logistic": _approximate(_logistic),
    "sin": _approximate(np.sin),
    "cos": _approximate(np.cos),
    "tan": _approximate(np.tan),
    "asin": _approximate(np.arcsin),
    "acos": _approximate(np.arccos),
    "atan": _approximate(np.arctan),
    "atan2": _approximate(np.arctan2, 2),
    "sinh": _approximate(np.sinh),
    "cosh": _approximate(np.cosh),
    "tanh": _approximate(np.tanh),
    "asinh": _approximate(np.arcsinh),
    "acosh": _approximate(np.arccosh),
    "atanh": _approximate(np.arctanh),
    "and": NumpyFunction(np.bitwise_and, 2, BITS),
    "or": NumpyFunction(np.bitwise_or, 2, BITS),
    "xor": NumpyFunction(np.bitwise_xor, 2, BITS),
    "not": NumpyFunction(np.invert, 1, BITS),
    "shift_left": NumpyFunction(np.left_shift, 2, "iu"),
    "shift_right": NumpyFunction(np.right_shift, 2, "iu"),
    "less": NumpyFunction(np.less, 2, NUMBERS, gives_bool=True),
    "less_equal": NumpyFunction(np.less_equal, 2, NUMBERS, gives_bool=True),
    "equal": NumpyFunction(np.equal, 2, ANYTHING, gives_bool=True),
}


def _portable(name: str) -> NumpyFunction:
    """The slower form of an approximate function that has the same bits on every machine."""
    usual, formula = FUNCTIONS[name], elementary.FUNCTIONS[name]
    widened = portable.on_arrays(lambda *xs: formula(*(x.to(FLOAT64) for x in xs)))
    # A float32 angle is short enough for a far quicker reduction.
    narrow = portable.on_arrays(native.FAST_FLOAT32[name]) if name in ("sin", "cos") else widened

    def apply(*arguments: Array, out: Array) -> None:
        chosen = narrow if out.dtype == FLOAT32 else widened
        (chosen if out.dtype.kind == "f" else usual.apply)(*arguments, out=out)

    return usual._replace(apply=apply)


PORTABLE_FUNCTIONS = FUNCTIONS | {name: _portable(name) for name in elementary.FUNCTIONS}


def approximated(program: Program) -> str | None:
    """The first function of a program whose result FUNCTIONS leave to the machine."""
    inexact = (x for x in program if not FUNCTIONS[x.function].exact and kind(x.dtype) == "f")
    return next((x.function for x in inexact), None)


def evaluate(
    program: Program, out: Array, *inputs: Array, functions: dict[str, NumpyFunction] = FUNCTIONS
) -> None:
    """Writes the program's result to `out`. The first input may be `out` itself."""
    slots, dtype = list(inputs), out.dtype
    dtypes, shared = tuple([x.dtype for x in inputs]), tuple([x is out for x in inputs])
    for step in _steps(program, dtype, dtypes, shared):
        arguments = [slots[slot] for slot in step.slots]
        if step.is_direct:
            functions[step.function].apply(*arguments, out=out)
            slots.append(out)
        else:
            function, target = functions[step.function], out if step.in_place else None
            slots.append(_apply(function, arguments, target, out.shape, step.dtype))
    if slots[-1] is not out:
        out[...] = slots[-1]


class _Step(NamedTuple):
    """An instruction, and where its result goes."""

    function: str
    slots: tuple[int, ...]
    dtype: DType
    in_place: bool
    """Whether the result goes to the output's own memory, which no later step then reads."""
    is_direct: bool
    """Whether it also needs no change of type."""


@lru_cache(maxsize=1024)
def _steps(
    program: Program, out: DType, inputs: tuple[DType, ...], shared: tuple[bool, ...]
) -> list[_Step]:
    """`shared` says which inputs are the output itself."""
    last_use = {slot: index for index, x in enumerate(program) for slot in x.slots}
    holders, types = [slot for slot, is_out in enumerate(shared) if is_out], list(inputs)
    steps = []
    for index, x in enumerate(program):
        function = FUNCTIONS[x.function]
        is_free = all(last_use.get(slot, index) <= index for slot in holders)
        fits = function.apply in (_cast, _where) or working_type(x.dtype) == x.dtype
        in_place = is_free and x.dtype == out and function.exact and fits
        is_wide = all(working_type(types[slot]) == types[slot] for slot in x.slots)
        steps.append(_Step(x.function, x.slots, x.dtype, in_place, in_place and is_wide))
        holders += [len(types)] * in_place
        types.append(x.dtype)
    return steps


def _apply(
    function: NumpyFunction, arguments: list[Array], out: Array | None, shape: Shape, dtype: DType
) -> Array:
    """Applies a function, in `out` if it is given. Narrow floats go through float32 and back."""
    wide = dtype
    if function.apply not in (_cast, _where):
        wide = working_type(dtype)
        arguments = [x.astype(working_type(x.dtype), copy=False) for x in arguments]
    if function.exact:
        result = np.empty(shape, wide) if out is None else out
        function.apply(*arguments, out=result)
    else:
        result = np.empty(shape, wide)
        dense = [np.broadcast_to(argument, shape).flatten() for argument in arguments]
        function.apply(*dense, out=result.reshape(-1))
    return result.astype(dtype, copy=False)
