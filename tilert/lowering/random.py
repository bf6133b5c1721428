"""The random operators of both formats, as arithmetic on standard distributions.

In each function, a `seed` is the node's own, which then replaces that of the run.
"""

from collections.abc import Sequence
from math import inf

import numpy as np

from tilert.dtypes import DType, kind, type_name, working_type
from tilert.graph.core import Graph, Value, elementwise
from tilert.graph.draws import draws_of, hashed
from tilert.kernels.philox import Distribution
from tilert.lowering import compose
from tilert.lowering.functions import locate, where, widened
from tilert.ops.base import TensorSpec, require
from tilert.ops.random import Random

Seed = Sequence[float] | None


def standard(graph: Graph, distribution: Distribution, spec: TensorSpec, seed: Seed) -> Value:
    """Numbers of the shape of `spec`, in the type that its arithmetic is done in."""
    require(kind(spec.dtype) == "f", f"it makes floats, not {type_name(spec.dtype)}")
    require(all(size >= 0 for size in spec.shape), "its shape has a negative size")
    # The kernel's vectors lie along the last axis, so axes of size 1 are left off the end.
    shape = spec.shape or (1,)
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    draws, own = draws_of(graph), None if seed is None else hashed(*seed)
    op = Random(TensorSpec(shape, working_type(spec.dtype)), distribution, draws.next_stream(), own)
    return compose.reshape(graph.add(op, draws.key), spec.shape)


def normal(graph: Graph, spec: TensorSpec, seed: Seed, mean: float = 0, scale: float = 1) -> Value:
    return compose.cast(_scaled(standard(graph, "normal", spec, seed), scale, mean), spec.dtype)


def uniform(graph: Graph, spec: TensorSpec, seed: Seed, low: float = 0, high: float = 1) -> Value:
    """From `low` up to, but not including, `high`. No rounding takes a number to `high` itself."""
    fractions = standard(graph, "uniform", spec, seed)
    with np.errstate(all="ignore"):
        first, end = np.array([low, high]).astype(spec.dtype)
        last = np.nextafter(end, first)
        is_too_wide = np.isinf(fractions.dtype.type(high - low))
    if is_too_wide:
        y = _scaled(fractions, high / 2 - low / 2, low / 2) * 2
    else:
        y = _scaled(fractions, high - low, low)
    if y is not fractions or y.dtype != spec.dtype:
        y = elementwise("minimum" if low <= high else "maximum", y, float(last))
    return compose.cast(y, spec.dtype)


def bernoulli(chances: Value, seed: Seed) -> Value:
    """True in each cell with that cell's chance."""
    return standard(chances.graph, "uniform", chances.spec, seed) < widened(chances)


def dropout(x: Value, ratio: float, seed: Seed) -> tuple[Value, Value]:
    """`x` with a share `ratio` of its cells zeroed and the others scaled up, and which are kept."""
    kept = elementwise("less_equal", ratio, standard(x.graph, "uniform", x.spec, seed))
    return compose.cast(where(kept, widened(x) * (1 / (1 - ratio)), 0), x.dtype), kept


def multinomial(logits: Value, count: int, dtype: DType, seed: Seed) -> Value:
    """For each row of `logits`, `count` classes that are drawn by the row's softmax.

    The largest of the logits plus Gumbel noise has that distribution, and needs no exponential. A
    class whose logit is not finite is never drawn, as in ONNX Runtime and LiteRT.
    """
    require(logits.rank == 2, "its logits must have a row for each batch, of a cell for each class")
    require(kind(dtype) == "i", f"it gives integers, not {type_name(dtype)}")
    require(count >= 0, f"it cannot draw {count} samples")
    rows, classes = logits.shape
    noise = standard(logits.graph, "gumbel", TensorSpec((rows, count, classes), logits.dtype), seed)
    finite = where(elementwise("abs", widened(logits)) < inf, widened(logits), -inf)
    # Beside large logits, the noise would be lost in rounding.
    centred = finite - compose.reduce(finite, "max", [1])
    return compose.cast(locate(compose.unsqueeze(centred, [1]) + noise, 2, largest=True), dtype)


def _scaled(x: Value, scale: float, offset: float) -> Value:
    x = x if scale == 1 else x * scale
    return x + offset if offset else x
