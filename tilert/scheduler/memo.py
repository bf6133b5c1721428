"""Remembers what the scheduler has worked out about a node, since layers and shapes repeat.

A cache keeps its keys alive. What is known of a custom operator is therefore cached on the
operator's own function, and is freed with it; all other operators share the process's caches.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from tilert.ops.base import Op, TensorSpec
from tilert.ops.custom import Custom
from tilert.scheduler.chain import NodeInfo

CACHED_RESULTS = 1024
"""The most results that one cache keeps. A large model has a few hundred distinct nodes."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_process_caches: dict[object, Any] = {}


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


def _cached(function: Callable[..., Result], op: Op) -> Callable[..., Result]:
    """`function` behind the cache that may hold on to `op`."""
    caches = op.code.caches if type(op) is Custom else _process_caches
    if function not in caches:
        caches[function] = lru_cache(CACHED_RESULTS)(function)
    cached: Callable[..., Result] = caches[function]
    return cached
