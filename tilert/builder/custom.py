"""`tilert.custom_op`, and how such an operator enters a graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from tilert.builder.layers import as_dtype, integers
from tilert.dtypes import DType
from tilert.errors import InputError, ModelError
from tilert.graph.core import Value
from tilert.ops.base import TensorSpec, require
from tilert.ops.custom import Custom, PicklableFunction
from tilert.pickling import reduced
from tilert.region import Shape
from tilert.sizes import map_sizes


@dataclass(frozen=True)
class CustomOperator:
    """What `custom_op` returns. Pass it to `Graph.apply`, or in `custom_ops=`."""

    code: PicklableFunction
    halo: int | tuple[int | None, ...] | None
    shape: PicklableFunction | None
    dtype: DType | None

    def lower(self, *inputs: Value) -> Value:
        """Adds the operator to the graph of `inputs`. Pickles of version 1 name this method."""
        require(inputs, "a custom operator needs at least one input")
        first, shape = inputs[0], self._output_shape([x.shape for x in inputs])
        halo = self.halo if isinstance(self.halo, tuple) else (self.halo,) * first.rank
        require(len(halo) == first.rank, f"its halo {halo} does not have {first.rank} axes")
        if len(shape) != first.rank:
            require({*halo} <= {None}, f"with a halo, it cannot go from {first.shape} to {shape}")
            halo = (None,) * len(shape)
        spec = TensorSpec(shape, first.dtype if self.dtype is None else self.dtype)
        op = Custom(self.code, halo, tuple(x.dtype for x in inputs), spec)
        return first.graph.add(op, *inputs)

    def takes(self, keyword: str) -> bool:
        """Whether the user's function accepts an argument of this name."""
        try:
            inspect.signature(self.code.function).bind_partial(**{keyword: None})
        except (TypeError, ValueError):
            return False
        return True

    def with_keywords(self, keywords: Mapping[str, Any]) -> "CustomOperator":
        """The same operator, with a node's attributes bound to its function."""
        code = PicklableFunction(partial(self.code.function, **keywords), self.code.name)
        return CustomOperator(code, self.halo, self.shape, self.dtype) if keywords else self

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("custom_op", self.code, self.halo, self.shape, self.dtype)

    def _output_shape(self, shapes: list[Shape]) -> Shape:
        if self.shape is None:
            return shapes[0]
        try:
            return integers(self.shape.function(*map_sizes(int, tuple(shapes))), "a size")
        except Exception as error:
            raise ModelError(f"its shape function failed: {error!r}") from error


def custom_op(
    function: Callable[..., Any],
    *,
    halo: int | Sequence[int | None] | None = None,
    shape: Callable[..., Sequence[int]] | None = None,
    dtype: Any = None,
) -> CustomOperator:
    """An operator that `function` computes, a tile at a time, in the workers.

    The function gets a tile of each input with `halo` more cells a side on each axis (fewer at the
    tensor's edge) and returns the matching array, which tilert crops. None, for an axis or for all,
    means never cut. The attributes of an ONNX node arrive as keyword arguments.

    `shape`, a function of the input shapes, and `dtype` default to the first input's. Only axes
    that are never cut may change size.
    """
    if not callable(function):
        raise InputError(f"a custom operator needs a function, not {function!r:.60}")
    if not (shape is None or callable(shape)):
        raise InputError(f"shape must be a function of the input shapes, not {shape!r:.60}")
    name = getattr(function, "__name__", type(function).__name__)
    return CustomOperator(
        PicklableFunction(function, name),
        tuple(map(_margin, halo)) if np.iterable(halo) else _margin(halo),
        None if shape is None else PicklableFunction(shape, name),
        None if dtype is None else as_dtype(dtype),
    )


def checked_operator(given: object, role: str) -> CustomOperator:
    """Raises InputError unless `given` came from `custom_op`. `role` names it in the message."""
    if not isinstance(given, CustomOperator):
        raise InputError(f"{role} must come from tilert.custom_op(function), not be {given!r:.60}")
    return given


def _margin(cells: object) -> int | None:
    if cells is None:
        return None
    if isinstance(cells, Integral) and int(cells) >= 0:
        return int(cells)
    raise InputError(f"a halo is None or a count of cells for each axis, not {cells!r:.60}")
