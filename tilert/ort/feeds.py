"""Turns an input feed that ONNX Runtime takes into one that a Session takes.

ONNX Runtime converts a list to the input's type, unwraps an OrtValue, passes over None, and does
not check the shape of an input that is declared as a scalar.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, DType, kind
from tilert.model.base import Model, Port
from tilert.ort.values import OrtValue


class Feeds:
    """The rules for one model's feeds."""

    def __init__(self, model: Model) -> None:
        ports = (*model.inputs, *model.optional_inputs)
        self._dtypes = {port.name: port.dtype for port in ports}
        self._scalars = [port.name for port in ports if port.shape == ()]

    def converted(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """The feed without None, and with arrays for its OrtValues and lists."""
        for value in feed.values():
            if type(value) is not np.ndarray:
                return {name: self._value(name, x) for name, x in feed.items() if x is not None}
        return feed

    def shaped_scalars(self, feed: Mapping[str, Any]) -> tuple[str, ...]:
        """The inputs that are declared as scalars, but have axes in a converted feed."""
        if not self._scalars:
            return ()
        return tuple([name for name in self._scalars if getattr(feed.get(name), "ndim", 0)])

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, OrtValue):
            return value.numpy()
        if isinstance(value, list) and name in self._dtypes:
            # The Session refuses a list that cannot be converted, and says why.
            with suppress(Exception):
                return _from_list(value, self._dtypes[name])
        return value


def without_ranks(model: Model, names: tuple[str, ...]) -> Model:
    """The same model, in which these inputs may have any shape."""

    def freed(ports: tuple[Port, ...]) -> list[Port]:
        return [replace(x, shape=None, stored_shape=None) if x.name in names else x for x in ports]

    variant = copy(model)
    variant._redeclare(freed(model.inputs), freed(model.optional_inputs))
    return variant


def _from_list(cells: list[Any], dtype: DType) -> Any:
    if dtype == TEXT:
        return np.asarray(cells, TEXT)
    array = np.asarray(cells)
    if kind(array.dtype) in "iu" and kind(dtype) in "iu":
        return array  # The Session checks that they fit, where NumPy might wrap them around.
    return np.asarray(cells, dtype)
