"""Work on strings that needs Python's knowledge of Unicode, or of how numbers are written.

Such work is done in the calling process, not in workers: the trace reads the input, and the result
becomes a constant.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, DType, finite_range, kind, working_type
from tilert.errors import InputError
from tilert.graph.core import Value, show_nodes
from tilert.kernels.strings import to_str
from tilert.ops.base import common_type

_NOT_FINITE = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def read_strings(x: Value) -> list[str]:
    """Returns the strings of `x` in row-major order. This ends a segment unless `x` is constant."""
    common_type("t", x.spec)
    try:
        return list(map(to_str, x.graph.read(x)[0].flat))
    except UnicodeDecodeError as error:
        raise _bad_data(x, f"takes UTF-8, but got {error.object[:40]!r}") from None


def map_strings(function: Callable[[str], Any], x: Value, dtype: DType) -> Value:
    return x.graph.constant(np.fromiter(map(function, read_strings(x)), dtype).reshape(x.shape))


def parse_numbers(x: Value, dtype: DType) -> Value:
    """Parses strings as `dtype`, which is float64, or an integer type that drops any fraction."""
    low, high = finite_range(dtype)

    def parse(string: str) -> float:
        try:
            if kind(dtype) == "f":
                return float(string)
            number = int(string if string.strip().lstrip("+-").isdigit() else float(string))
            if low <= number <= high:
                return number
        except (ValueError, OverflowError):
            pass
        raise _bad_data(x, f"cannot read {string[:40]!r} as {dtype}")

    return map_strings(parse, x, dtype)


def format_numbers(x: Value) -> Value:
    """Writes numbers as strings.

    A float gets the fewest digits that give it back, and no exponent. True is "1".
    """
    if kind(x.dtype) == "f":
        (numbers,) = x.graph.read(x)
        wide = numbers.astype(working_type(x.dtype))
        digits = (np.format_float_positional(number, trim="-") for number in wide.flat)
        strings = [_NOT_FINITE.get(string, string) for string in digits]
    else:
        strings = [str(int(number)) for number in x.graph.read(x)[0].flat]
    return x.graph.constant(np.array(strings, TEXT).reshape(x.shape))


def _bad_data(x: Value, complaint: str) -> InputError:
    return InputError(f"{show_nodes(x.graph.current)} {complaint}")
