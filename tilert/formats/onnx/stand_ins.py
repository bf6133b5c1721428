"""Dummy nodes in place of an operator that tilert lacks."""

from collections.abc import Sequence
from typing import Any

from tilert.dtypes import FLOAT32
from tilert.formats.onnx.registry import Context
from tilert.graph.core import Value
from tilert.model.base import Port
from tilert.ops.base import TensorSpec
from tilert.ops.dummy import Dummy


def lower(op_type: str, ports: Sequence[Port | None], context: Context, *given: Any) -> list[Value]:
    """A dummy for each output. What the file does not declare is taken from the first input."""
    inputs = [x for x in given if isinstance(x, Value)]
    first = inputs[0].spec if inputs else TensorSpec((), FLOAT32)

    def spec(port: Port | None) -> TensorSpec:
        if port is None:
            return first
        if port.shape is None or (context.options.any_size and len(port.shape) == first.rank):
            return first._replace(dtype=port.dtype)
        sizes = zip(port.shape, (*first.shape, *[1] * len(port.shape)), strict=False)
        return TensorSpec(tuple(own if size is None else size for size, own in sizes), port.dtype)

    return [context.graph.add(Dummy(spec(port), op_type), *inputs) for port in ports]
