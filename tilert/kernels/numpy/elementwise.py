"""The table of elementwise functions, and the evaluation of a Program."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilert.kernels.program import Program
from tilert.region import Array

NUMBERS = "fiu"
ANYTHING = "fiubt"


class Function(NamedTuple):
    apply: Callable[..., object]
    """Called as `apply(*arguments, out=result)`. `out` may be one of the arguments."""
    arity: int
    kinds: str
    """The kinds of type that it takes (see `dtypes.kind`). Its arguments share one type."""
    gives_bool: bool = False
    exact: bool = True
    """False where NumPy's last bit depends on the memory layout; it then gets dense arrays."""


def _cast(x: Array, *, out: Array) -> None:
    np.copyto(out, x, casting="unsafe")


def _where(condition: Array, yes: Array, no: Array, *, out: Array) -> None:
    out[...] = np.where(condition, yes, no)


def _relu(x: Array, *, out: Array) -> None:
    np.maximum(x, x.dtype.type(0), out=out)


def _logistic(x: Array, *, out: Array) -> None:
    np.divide(1, 1 + np.exp(-x), out=out)


FUNCTIONS: dict[str, Function] = {
    "cast": Function(_cast, 1, "fiub"),
    "where": Function(_where, 3, ANYTHING),
    "add": Function(np.add, 2, NUMBERS),
    "subtract": Function(np.subtract, 2, NUMBERS),
    "multiply": Function(np.multiply, 2, NUMBERS),
    "divide": Function(np.divide, 2, "f"),
    "maximum": Function(np.maximum, 2, NUMBERS),
    "minimum": Function(np.minimum, 2, NUMBERS),
    "negative": Function(np.negative, 1, NUMBERS),
    "abs": Function(np.abs, 1, NUMBERS),
    "relu": Function(_relu, 1, NUMBERS),
    "clip": Function(np.clip, 3, NUMBERS),
    "sqrt": Function(np.sqrt, 1, "f"),
    "round": Function(np.rint, 1, "f"),
    "floor": Function(np.floor, 1, "f"),
    "ceil": Function(np.ceil, 1, "f"),
    "exp": Function(np.exp, 1, "f", exact=False),
    "tanh": Function(np.tanh, 1, "f", exact=False),
    "logistic": Function(_logistic, 1, "f", exact=False),
    "less": Function(np.less, 2, NUMBERS, gives_bool=True),
    "less_equal": Function(np.less_equal, 2, NUMBERS, gives_bool=True),
    "equal": Function(np.equal, 2, ANYTHING, gives_bool=True),
}


def evaluate(program: Program, out: Array, *inputs: Array) -> None:
    """Writes the program's result to `out`. The first input may be `out` itself."""
    slots = list(inputs)
    last_use = {slot: index for index, step in enumerate(program) for slot in step.slots}
    for index, step in enumerate(program):
        function = FUNCTIONS[step.function]
        arguments = [slots[slot] for slot in step.slots]
        out_is_free = all(
            last_use.get(slot, index) <= index for slot, held in enumerate(slots) if held is out
        )
        if not function.exact:
            arguments = [np.broadcast_to(argument, out.shape).flatten() for argument in arguments]
            result = np.empty(out.shape, step.dtype)
            function.apply(*arguments, out=result.reshape(-1))
        else:
            reuse = out_is_free and step.dtype == out.dtype
            result = out if reuse else np.empty(out.shape, step.dtype)
            function.apply(*arguments, out=result)
        slots.append(result)
    if slots[-1] is not out:
        out[...] = slots[-1]
