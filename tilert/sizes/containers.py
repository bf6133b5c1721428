"""Finds and replaces the Sizes inside shapes, operators and other immutable records."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from operator import is_
from typing import Any, TypeVar

import numpy as np

from tilert.sizes.ranges import FreeRange, cell_range
from tilert.sizes.size import Size

Record = TypeVar("Record")


def map_sizes(function: Callable[[Any], Any], record: Record, leaf: type = Size) -> Record:
    """A record with `function` applied to each Size, or to each instance of `leaf`.

    It looks inside tuples, dataclasses and tables of objects. A part without any is not copied.
    """

    def mapped(part: Any) -> Any:
        kind: Any = type(part)
        if kind is int:
            return part
        if kind is leaf:
            return function(part)
        if isinstance(part, tuple):
            if all(map(is_, items := list(map(mapped, part)), part)):
                return part
            return tuple.__new__(kind, items)
        if kind is FreeRange:
            start, count = mapped(part.start), mapped(part.count)
            is_plain = type(start) is type(count) is int
            return (cell_range if is_plain else FreeRange)(start, count, part.step)
        if kind is np.ndarray and part.dtype == object:
            cells = list(map(mapped, part.flat))
            is_plain = all(type(cell) is int for cell in cells)
            return np.fromiter(cells, np.int64 if is_plain else object).reshape(part.shape)
        old = {name: vars(part)[name] for name in _fields(kind)}
        new = dict(zip(old, map(mapped, old.values()), strict=True))
        return part if all(map(is_, new.values(), old.values())) else replace(part, **new)

    result: Record = mapped(record)
    return result


def formula_key(record: Any) -> Any:
    """A key for caches. It is equal for records with the same formulas, and pins nothing."""
    kind: Any = type(record)
    if kind is int:
        return record
    if kind is Size:
        size = record.tracker.adopt(record)
        return size.formula if type(size) is Size else size
    if isinstance(record, tuple):
        return tuple(map(formula_key, record))
    if names := _fields(kind):
        return kind, *[formula_key(vars(record)[name]) for name in names]
    return record


def holds_sizes(record: Any) -> bool:
    return map_sizes(lambda _: 0, record) is not record


@cache
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else ()
