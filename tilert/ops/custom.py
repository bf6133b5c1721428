"""The operator that a user's function computes, and how that function reaches a worker."""

import pickle
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilert.dtypes import TEXT, DType, kind, type_name
from tilert.errors import InputError, WorkerError
from tilert.forking import cached_property
from tilert.ops.base import WHOLE, Op, TensorSpec, require
from tilert.ops.footprint import Follow, Footprint, shifted
from tilert.pickling import reduced
from tilert.region import Array, Shape, Tile


class PicklableFunction:
    """A function that survives pickling even if it is a lambda or lives in `__main__`.

    It is packed when it first leaves the process, and unpacked when it is first called, so a
    function that cannot travel fails its own tile and nothing else.
    """

    def __init__(self, function: Callable[..., Any] | bytes, name: str) -> None:
        """`function` may be the bytes that cloudpickle made of one. `name` is for messages."""
        if isinstance(function, bytes):
            self._packed = function
        else:
            self.function = function
        self.name = name
        self._token = secrets.token_hex(8)

    @cached_property
    def function(self) -> Callable[..., Any]:
        unpacked: Callable[..., Any] = pickle.loads(self._packed)
        return unpacked

    @cached_property
    def caches(self) -> dict[object, Any]:
        """A home for caches that refer to this function, which must not outlive it."""
        return {}

    @cached_property
    def _packed(self) -> bytes:
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(self.function))
        except Exception as error:
            raise InputError(
                f"the custom operator {self.name} cannot be sent to another process: {error}. "
                "Create what cannot be pickled inside the function, or pass workers=0."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("function", self._packed, self.name)

    def __repr__(self) -> str:
        return f"<{self.name} {self._token}>"


@dataclass(frozen=True)
class Custom(Op):
    """Calls a function on copies of its input tiles, and crops the halo from the result."""

    foldable: ClassVar[bool] = False
    untrusted: ClassVar[bool] = True

    code: PicklableFunction
    halo: tuple[int | None, ...]
    """For each output axis, how many more cells a tile reads on each side. None forbids cuts."""
    input_types: tuple[DType, ...]
    spec: TensorSpec

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        shape = self.spec.shape
        require(all(size >= 0 for size in shape), f"{shape} is not a shape")
        for axis, size in enumerate(shape, -len(shape)):
            if self.halo[axis] is not None:
                first, *others = (x.shape[axis] if -axis <= x.rank else 1 for x in inputs)
                where = f"axis {axis + len(shape)} has a halo, so"
                advice = "; give it the halo None"
                require(first == size, f"{where} it cannot go from {first} to {size}{advice}")
                agree = all(other in (1, size) for other in others)
                require(agree, f"{where} its inputs must agree on it{advice}")
        return self.spec

    def footprint(self, out: TensorSpec, *inputs: TensorSpec) -> tuple[Footprint, ...]:
        def follow(axis: int, size: int) -> Follow | None:
            halo = self.halo[axis] if axis >= 0 and size == out.shape[axis] else None
            return None if halo is None else Follow(axis, shifted(-halo, halo))

        return tuple(
            Footprint(follow(*axis) for axis in enumerate(x.shape, out.rank - x.rank))
            for x in inputs
        )

    def grain(self, out: TensorSpec, *inputs: TensorSpec) -> Shape:
        return tuple(WHOLE if halo is None else 1 for halo in self.halo)

    def describe(self, *inputs: TensorSpec) -> str:
        return self.code.name

    def machine_dependence(self, *_: TensorSpec) -> str:
        return "it is a custom operator"

    def compute(self, out: Tile, *inputs: Tile) -> None:
        first = inputs[0]
        spans = [
            (0, size) if halo is None else first.bounds(axis)
            for axis, (halo, size) in enumerate(zip(self.halo, out.whole, strict=True))
        ]
        shape = tuple(stop - start for start, stop in spans)
        result = self.call([x.data for x in inputs], shape)
        corner = (origin - start for origin, (start, _) in zip(out.origin, spans, strict=True))
        box = tuple(slice(n, n + size) for n, size in zip(corner, out.data.shape, strict=True))
        out.data[...] = result[box]

    def call(self, inputs: list[Array], shape: Shape) -> Array:
        """Calls the function, whose result must have `shape` and the declared kind of number."""
        typed = zip(inputs, self.input_types, strict=True)
        returned = self.code.function(*(np.array(x, dtype, order="C") for x, dtype in typed))
        dtype, who = self.spec.dtype, f"the custom operator {self.code.name}"
        if not hasattr(returned, "__array__") and not np.isscalar(returned):
            raise WorkerError(f"{who} returned {type(returned).__name__}, not an array")
        result = np.asarray(returned)
        if result.shape != shape:
            given = " and ".join(str(x.shape) for x in inputs)
            raise WorkerError(
                f"{who} returned shape {result.shape} for {given}, where {shape} is needed. "
                "It must keep the halo; declare any other change of shape with shape=."
            )
        if kind(result.dtype) == kind(dtype) and (dtype == TEXT or kind(dtype) == "f"):
            return result.astype(dtype, copy=False)
        whole_numbers = {kind(result.dtype), kind(dtype)} <= set("iub")
        if whole_numbers and np.array_equal(converted := result.astype(dtype), result):
            return converted
        raise WorkerError(
            f"{who} returned {type_name(result.dtype)}, which does not fit its type "
            f"{type_name(dtype)}. Convert the result, or declare its type with dtype=."
        )
