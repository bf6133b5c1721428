"""A custom operator is its function, called once on whole tensors."""

from tilert.ops.custom import Custom
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _custom(op: Custom, *inputs: Array) -> Array:
    return op.call(list(inputs), op.spec.shape)
