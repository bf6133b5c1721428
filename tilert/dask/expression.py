"""A chain as an array expression, for Dask with `array.query-planning` switched on.

Dask has no public base class for these yet, so this module is imported only in that mode.
"""

from functools import cached_property
from typing import Any

from dask.array._array_expr._expr import ArrayExpr
from dask.base import tokenize
from dask.task_spec import DataNode

from tilert.dask.layer import ChainLayer


class ChainExpression(ArrayExpr):
    """The expressions that the chain reads are further operands, which Dask may rewrite."""

    _parameters = ["title", "parcel", "tasks", "meta"]  # noqa: RUF012 - as Dask declares it

    @cached_property
    def _name(self) -> str:
        return f"{self.title}-{self.deterministic_token}"

    @cached_property
    def _meta(self) -> Any:
        return self.meta

    @cached_property
    def chunks(self) -> Any:
        return self.tasks.chunks

    @property
    def _sources(self) -> list[Any]:
        return list(self.operands[len(self._parameters) :])

    def __dask_tokenize__(self) -> str:
        sources = [source.name for source in self._sources]
        return tokenize(self.parcel.key, self.tasks.spec, self.chunks, sources)

    def _layer(self) -> dict[Any, Any]:
        """Dask calls this when it computes, with the sources as its optimiser has left them."""
        key = self.parcel.key
        layer = ChainLayer(self._name, key, self.tasks, self._sources)
        return {key: DataNode(key, self.parcel), **layer}
