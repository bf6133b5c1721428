"""The definitions of the operators that move cells."""

import numpy as np

from tilert.dtypes import zero_of
from tilert.ops.dummy import Dummy
from tilert.ops.movers import Concat, Expand, Reshape, Slice, Transpose
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _reshape(op: Reshape, x: Array) -> Array:
    return x.reshape(op.shape)


@define.register
def _transpose(op: Transpose, x: Array) -> Array:
    return x.transpose(op.order)


@define.register
def _slice(op: Slice, x: Array) -> Array:
    for axis, cells in enumerate(op.ranges):
        x = x.take(list(cells), axis)
    return x


@define.register
def _concat(op: Concat, *inputs: Array) -> Array:
    return np.concatenate(inputs, op.axis)


@define.register
def _expand(op: Expand, x: Array) -> Array:
    return np.broadcast_to(x, op.shape)


@define.register
def _dummy(op: Dummy, *inputs: Array) -> Array:
    return np.full(op.spec.shape, zero_of(op.spec.dtype), op.spec.dtype)
