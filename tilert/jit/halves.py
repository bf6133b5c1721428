"""Emits conversions of halves, which are float16 and bfloat16, to and from float32.

Generated code holds a half as its 16 bits, and never computes with it. LLVM's own `half` is used
only where the CPU converts it, since LLVM would otherwise call a library that may not be loaded.
"""

import numpy as np

from tilert.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, DType, is_half
from tilert.jit.isa import Isa
from tilert.jit.values import Number, ir_type

UINT16: DType = np.dtype(np.uint16)

EXTRA_BITS = 13
"""How many more bits of fraction a float32 has than a float16."""
EXTRA_BIAS = (127 - 15) << 23
"""The difference between the two types' exponent biases, in its place in a float32."""
INFINITY = 0x7C00
"""The bits of float16's infinity. Those of a NaN are greater."""
SMALLEST_NORMAL = 0x0400
"""The bits of 2**-14. A float16 below that is its own bits times 2**-24."""


def converted(x: Number, dtype: DType) -> Number:
    """`Number.to`, where either type is a half. It rounds to the nearest, and ties to even."""
    if is_half(x.dtype):
        return _widened(x).to(dtype)
    return _rounded(_rounded_to_odd(x) if x.dtype == FLOAT64 else x.to(FLOAT32), dtype)


def _cpu_converts(isa: Isa, dtype: DType) -> bool:
    return dtype == FLOAT16 and ("f16c" in isa.features or isa.architecture == "aarch64")


def _through_half(x: Number, first: str, second: str, dtype: DType) -> Number:
    """Casts `x` to LLVM's `half` with the instruction `first`, and to `dtype` with `second`."""
    half, target = f"<{x.lanes} x half>" if x.lanes else "half", ir_type(dtype, x.lanes)
    raw = x.k.ir.pure(half, f"{first} {x.raw} to {half}", x.raw)
    return Number(x.k, x.k.ir.pure(target, f"{second} {raw} to {target}", raw), dtype, x.lanes)


def _widened(x: Number) -> Number:
    if _cpu_converts(x.k.isa, x.dtype):
        return _through_half(x, "bitcast", "fpext", FLOAT32)
    bits = x.bits_as(UINT16).to(INT32)
    if x.dtype != FLOAT16:
        # A bfloat16 is the upper half of a float32.
        return (bits << 16).bits_as(FLOAT32)
    size = bits & 0x7FFF
    normal = (size << EXTRA_BITS) + EXTRA_BIAS
    # The highest exponent, 31, must become the highest again: 31 + 2 * 112 = 255.
    large = (size < INFINITY).choose(normal, normal + EXTRA_BIAS)
    small = (size.to(FLOAT32) * 2.0**-24).bits_as(INT32)
    return ((size < SMALLEST_NORMAL).choose(small, large) | (bits ^ size) << 16).bits_as(FLOAT32)


def _rounded(x: Number, dtype: DType) -> Number:
    """A float32 as a half."""
    if _cpu_converts(x.k.isa, dtype):
        return _through_half(x, "fptrunc", "bitcast", dtype)
    size = x.intrinsic("fabs")
    bits = size.bits_as(INT32)
    if dtype == FLOAT16:
        large = _without_low_bits(bits - EXTRA_BIAS, EXTRA_BITS).at_most(INFINITY)
        # From 0.5 to 1, float32 values are 2**-24 apart, so the sum rounds as a subnormal does.
        small = (size + 0.5).bits_as(INT32) - size.like(0.5).bits_as(INT32)
        bits = (size < 2.0**-14).choose(small, large)
    else:
        bits = _without_low_bits(bits, 16)
    # Rounding would turn some NaNs into infinity or 0. With every bit set, either half is a NaN.
    bits = x.equals(x).choose(bits, 0x7FFF)
    return (bits | (x.bits_as(INT32) >> 16) & 0x8000).to(UINT16).bits_as(dtype)


def _without_low_bits(bits: Number, count: int) -> Number:
    """`bits / 2**count`, rounded with ties to even. A carry moves on into the exponent."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _rounded_to_odd(x: Number) -> Number:
    """A float64 as the float32 that equals it, or else as that neighbour whose last bit is 1.

    The result is a tie between two halves only if `x` is, so rounding it again adds no error.
    """
    nearest = x.to(FLOAT32)
    back = nearest.to(FLOAT64)
    truncated = nearest.bits_as(INT32) - (back.intrinsic("fabs") > x.intrinsic("fabs")).to(INT32)
    return (truncated | back.differs(x).to(INT32)).bits_as(FLOAT32)
