"""Elementwise functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilert.ops.elementwise import Elementwise
from tilert.reference.define import define
from tilert.region import Array

FORMULAS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "where": np.where,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": lambda a, b: np.where((a > b) | (a != a), a, b),
    "minimum": lambda a, b: np.where((a < b) | (a != a), a, b),
    "negative": lambda x: -x,
    "abs": lambda x: np.where(x < 0, -x, x),
    "relu": lambda x: np.where(x < 0, 0, x),
    "clip": lambda x, low, high: FORMULAS["minimum"](FORMULAS["maximum"](x, low), high),
    "sqrt": np.sqrt,
    "round": np.round,
    "floor": np.floor,
    "ceil": np.ceil,
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "equal": lambda a, b: a == b,
}


@define.register
def _(op: Elementwise, *inputs: Array) -> Any:
    (step,) = op.program  # only passes make longer ones
    return FORMULAS[step.function](*(inputs[slot] for slot in step.slots))
