"""The function `define`, with which each operator's definition is registered."""

from functools import singledispatch

from tilert.ops.base import Op
from tilert.region import Array


@singledispatch
def define(op: Op, *inputs: Array) -> Array:
    """The whole output of `op`. Floats arrive as float64; the caller rounds the result."""
    raise NotImplementedError(f"the reference has no definition of {type(op).__name__}")
