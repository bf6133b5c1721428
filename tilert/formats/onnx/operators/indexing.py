"""Gathering and scattering."""

from tilert.formats.onnx.registry import Context, imports
from tilert.graph import indexing
from tilert.graph.core import Value
from tilert.kernels.numpy.indexing import Combiner
from tilert.ops.base import require

_COMBINERS: dict[str, Combiner] = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "mean": "mean",
}


def _combiner(reduction: str) -> Combiner:
    require(reduction in _COMBINERS, f'its reduction cannot be "{reduction}"')
    return _COMBINERS[reduction]


@imports("Gather")
def gather(_: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, indices, axis)


@imports("GatherElements")
def gather_elements(_: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(x, indices, axis)


@imports("GatherND")
def gather_nd(_: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(x, indices, batch_dims)


@imports("Scatter", "ScatterElements")
def scatter_elements(
    _: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    require(indices.shape == updates.shape, "its indices and updates must have one shape")
    return indexing.put(x, {axis: indices}, updates, _combiner(reduction))


@imports("ScatterND")
def scatter_nd(
    _: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return indexing.scatter_nd(x, indices, updates, _combiner(reduction))
