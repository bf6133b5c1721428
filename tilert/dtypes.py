"""Element types: NumPy's own, those of ml_dtypes (bfloat16, float8, int4), and text."""

import re
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
TEXT: DType = np.dtype(object)
"""The type of a tensor of strings, whose elements are Python objects."""


def kind(dtype: DType) -> str:
    """One of "f" (float), "i" (signed), "u" (unsigned), "b" (bool), "t" (text) or "?".

    Unlike `dtype.kind`, it knows the types of ml_dtypes.
    """
    if dtype.kind in "fiub":
        return dtype.kind
    if dtype.kind in "OUST":
        return "t"
    prefixes = {"float": "f", "bfloat": "f", "int": "i", "uint": "u"}
    return next((k for prefix, k in prefixes.items() if dtype.name.startswith(prefix)), "?")


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and kind(dtype) == "f"


def type_name(dtype: DType) -> str:
    return "string" if kind(dtype) == "t" else dtype.name


def zero_of(dtype: DType) -> str | int:
    """What a blank cell holds: 0, or the empty string."""
    return "" if dtype == TEXT else 0


def bit_width(dtype: DType) -> int:
    """The bits that hold a value. The narrowest types take a whole byte in memory."""
    digits = re.search(r"\d+", dtype.name)
    return int(digits[0]) if digits else 8 * dtype.itemsize


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: float32 for the narrower floats.

    Integers of less than a byte get a whole one.
    """
    if kind(dtype) == "f":
        return FLOAT32 if dtype.itemsize < FLOAT32.itemsize else dtype
    return dtype if dtype.kind != "V" else {"i": INT8, "u": UINT8}.get(kind(dtype), dtype)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value of a type, which for floats are the infinities."""
    if kind(dtype) == "f":
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else finite_range(dtype)


def finite_range(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest finite number of a type, as Python numbers."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    import ml_dtypes

    describe: Any = ml_dtypes.finfo if kind(dtype) == "f" else ml_dtypes.iinfo
    number = float if kind(dtype) == "f" else int
    return number(describe(dtype).min), number(describe(dtype).max)
