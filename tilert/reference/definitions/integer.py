"""Products of 8-bit integers, summed in int64."""

from typing import Any

from tilert.dtypes import INT64
from tilert.ops.integer import IntegerProduct
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _integer_product(op: IntegerProduct, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Any:
    return define(op.plain, x.astype(INT64) - x_zero, w.astype(INT64) - w_zero)
