"""What a trace has assumed of the free sizes: bounds on formulas, and values that they avoid."""

import operator
import sys
from collections.abc import Callable
from math import inf
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from tilert.sizes.formulas import Formula, primitive


class Guard(NamedTuple):
    """The values that one formula may take. Each limit comes with the line of code that set it."""

    low: tuple[float, str] = -inf, ""
    high: tuple[float, str] = inf, ""
    excluded: tuple[tuple[int, str], ...] = ()

    def breach(self, value: int) -> tuple[str, str] | None:
        """The limit that `value` breaks and where it was set, or None if there is none."""
        (low, above), (high, below) = self.low, self.high
        if not low <= value <= high:
            limit = f"== {low}" if low == high else f">= {low}" if value < low else f"<= {high}"
            return limit, above if value < low else below
        return next(((f"!= {n}", site) for n, site in self.excluded if n == value), None)


def record(
    guards: dict[Formula, Guard],
    relation: Callable[[Any, Any], bool],
    formula: Formula,
    value: int,
) -> Formula:
    """Notes that `relation(formula, 0)` must keep the answer that it has for `value`.

    The guard is put on the formula's core, which is returned: 4n - 10 < 0 becomes n <= 2.
    """
    factor, core, offset = primitive(formula)
    now, answer = (value - offset) // factor, relation(value, 0)
    old = low, high, excluded = guards.get(core, Guard())
    # The answer can change only between these three neighbouring values of the core.
    root = -offset // factor
    others = [n for n in range(root - 1, root + 2) if relation(factor * n + offset, 0) != answer]
    if relation in (operator.eq, operator.ne) and value:
        known = [n for n, _ in excluded]
        excluded += tuple((n, _site()) for n in others if low[0] <= n <= high[0] and n not in known)
    elif relation in (operator.eq, operator.ne):
        low, high = (limit if limit[0] == now else (now, _site()) for limit in (low, high))
    elif others[0] > now:
        high = high if high[0] < others[0] else (others[0] - 1, _site())
    else:
        low = low if low[0] > others[-1] else (others[-1] + 1, _site())
    if (low, high, excluded) != old:
        guards[core] = Guard(low, high, excluded)
    return core


def _site() -> str:
    """The nearest line of the running code that is outside this package."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{'/'.join(PurePath(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
