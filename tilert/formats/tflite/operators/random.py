"""The operators that draw random numbers."""

from collections.abc import Callable

from tilert.formats.tflite.registry import OpContext, imports
from tilert.graph.core import Value
from tilert.lowering import random
from tilert.ops.base import TensorSpec

FROM_A_SHAPE: dict[str, Callable[..., Value]] = {
    "RANDOM_UNIFORM": random.uniform,
    "RANDOM_STANDARD_NORMAL": random.normal,
}
RANDOM_OPERATORS = frozenset({*FROM_A_SHAPE, "MULTINOMIAL"})


@imports(*FROM_A_SHAPE)
def from_a_shape(context: OpContext, shape: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    spec = TensorSpec(tuple(context.integers(shape)[0]), context.output_type)
    return FROM_A_SHAPE[context.operator.kind](context.graph, spec, _own(seed, seed2))


@imports("MULTINOMIAL")
def multinomial(
    context: OpContext, logits: Value, count: Value, *, seed: int = 0, seed2: int = 0
) -> Value:
    samples = context.integer(count)
    return random.multinomial(logits, samples, context.output_type, _own(seed, seed2))


def _own(*seeds: int) -> random.Seed:
    """Two zeros mean that the operator has no seed."""
    return seeds if any(seeds) else None
