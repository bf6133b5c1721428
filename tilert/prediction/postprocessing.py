"""The nodes after a model: probabilities, labels, and the type in which values are stored."""

from collections.abc import Sequence

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, INT32, DType, finite_range
from tilert.errors import InputError
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import locate, where
from tilert.prediction.options import Step
from tilert.storage.flags import CLIPPED, NAN, flagged_type

OVERSHOOT = 5 / 255
"""A value this share of its type's range beyond that range is not counted as clipped. Networks that
restore images overshoot by a little wherever the picture is pure black or white."""


def after_steps(y: Value, axes: str, steps: Sequence[Step], name: str) -> tuple[Value, str]:
    """The result of the steps, and its axes. Without named axes, the last holds the channels."""
    for step in steps:
        y = real(y)
        if step.name == "sigmoid":
            y = elementwise("logistic", y)
        elif step.name == "threshold":
            y = compose.cast(y > step.threshold, np.dtype(np.uint8))
        elif not y.rank or ("c" not in axes and len(axes) > 2):
            raise InputError(
                f'--post {step.name} works over channels, and "{name}" has shape {y.shape} with '
                f"axes {axes}. If those are wrong, correct them with --model-axes."
            )
        elif step.name == "softmax":
            y = compose.softmax(y, axes.find("c"))
        else:
            axis = axes.find("c") % y.rank
            if (classes := int(y.shape[axis])) == 1:
                raise InputError(
                    f'"{name}" has one channel, so its argmax is always 0: use --post threshold:T'
                )
            y = compose.cast(locate(y, axis, largest=True), np.min_scalar_type(classes - 1))
            axes = axes[:axis] + axes[axis + 1 :]
    return y, axes


def real(y: Value) -> Value:
    return y if y.dtype == FLOAT64 else compose.cast(y, FLOAT32)


def rounded_to(levels: Value, dtype: DType, *, with_flags: bool) -> Value:
    """clip(round(levels)) in an integer type, with 0 for NaN. See `storage/flags.py` for flags."""
    low, high = finite_range(dtype)
    rounded = elementwise("round", levels)
    clipped = compose.clip(rounded, low, high)
    is_number = elementwise("equal", levels, levels)
    if not with_flags:
        return compose.cast(where(is_number, clipped, constant_like(levels, 0)), dtype)
    span = high - low + 1
    fits = elementwise(
        "less_equal", elementwise("abs", rounded - clipped), round(OVERSHOOT * (span - 1))
    )
    codes = where(fits, clipped, clipped + CLIPPED * span)
    codes = where(is_number, codes, constant_like(levels, NAN * span))
    return compose.cast(codes - low if low else codes, flagged_type(dtype) or INT32)
