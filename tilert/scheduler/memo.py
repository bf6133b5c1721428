"""Remembers what the scheduler has worked out about a node, since layers and shapes repeat.

A cache keeps its keys alive. What is known of a custom operator is therefore cached on the
operator's own function, and is freed with it; all other operators share the process's caches.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tilert.ops.base import Op, TensorSpec
from tilert.ops.cropped import Cropped
from tilert.ops.custom import Custom
from tilert.region import Array
from tilert.scheduler.chain import NodeInfo

CACHED_RESULTS = 1024
"""The most results that one cache keeps. A large model has a few hundred distinct nodes."""
MIN_INTERNED_ROWS = 64
"""A shorter table takes less memory than looking it up takes time."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_process_caches: dict[object, Any] = {}
_tables: "WeakValueDictionary[int, Array]" = WeakValueDictionary()


def node_info(op: Op, specs: tuple[TensorSpec, ...], native: bool) -> NodeInfo:
    """The same NodeInfo for all equal nodes, so that results for one serve the others."""
    return _cached(NodeInfo, op)(op, specs, native)


def memoised(
    function: Callable[Concatenate[NodeInfo, Arguments], Result],
) -> Callable[Concatenate[NodeInfo, Arguments], Result]:
    """Caches a pure function whose first argument is a NodeInfo."""

    @wraps(function)
    def recall(info: NodeInfo, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return _cached(function, info.op)(info, *args, **kwargs)

    return recall


def interned(table: Array) -> Array:
    """An equal table that is in use already, if there is one. Long inputs make long tables."""
    if len(table) < MIN_INTERNED_ROWS:
        return table
    known = _tables.setdefault(hash(table.tobytes()), table)
    return known if np.array_equal(known, table) else table


def _cached(function: Callable[..., Result], op: Op) -> Callable[..., Result]:
    """`function` behind the cache that may hold on to `op`."""
    op = op.op if type(op) is Cropped else op
    caches = op.code.caches if type(op) is Custom else _process_caches
    if function not in caches:
        caches[function] = lru_cache(CACHED_RESULTS)(function)
    cached: Callable[..., Result] = caches[function]
    return cached
