"""From what a caller passes to what a model takes, and from results to what the caller gets."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import combinations
from typing import Any

import numpy as np

from tilert.dtypes import TEXT, kind, type_name
from tilert.errors import InputError
from tilert.graph.core import convert
from tilert.graph.model import Model, Port, Sizes, show_sizes
from tilert.kernels.strings import is_binary, spelled
from tilert.ops.base import TensorSpec
from tilert.region import Array, Shape

LISTED_NAMES = 20
"""A message lists all the right names up to this many, and the nearest ones beyond."""


class Outputs(Mapping[str, Array]):
    """Arrays by name, in the model's order. Positions work too."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays

    def __getitem__(self, key: str | int) -> Array:
        if isinstance(key, int | np.integer):
            return list(self._arrays.values())[key]
        if key not in self._arrays:
            raise KeyError(f"no output is called {key!r}; there are {quoted(list(self._arrays))}")
        return self._arrays[key]

    def __contains__(self, key: object) -> bool:
        return key in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)


def quoted(names: Sequence[Any]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def output_names(model: Model, wanted: str | Sequence[str] | None) -> tuple[str, ...]:
    declared = tuple(port.name for port in model.outputs)
    if wanted is None:
        return declared
    names = (wanted,) if isinstance(wanted, str) else tuple(dict.fromkeys(wanted))
    for name in names:
        if name not in declared and name not in (known := model.tensor_names()):
            others = known if len(known) <= LISTED_NAMES else get_close_matches(str(name), known)
            inner = [other for other in others if other not in declared]
            raise InputError(
                f'the model has no tensor called "{name}". Its outputs are {quoted(declared)}'
                + (f"; it also has {quoted(inner)}." if inner else ".")
            )
    return names


def by_port(ports: Sequence[Port], given: Any, role: str = "input") -> list[Any]:
    """A value for each port, from a dict, a tuple in order, or the only port's value."""
    names = [port.name for port in ports]
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"the model has no {role} {quoted(unknown)}; it has {quoted(names)}")
        if missing := [name for name in names if name not in given]:
            raise InputError(f"{role} {quoted(missing)} is missing; the model has {quoted(names)}")
        return [given[name] for name in names]
    values = list(given) if isinstance(given, tuple) else [given]
    if len(values) != len(names):
        raise InputError(
            f"the model has {len(names)} {role}s ({quoted(names)}), but got {len(values)}. "
            "Pass a dict by name, or a tuple in that order."
        )
    return values


def input_arrays(model: Model, given: Any) -> list[Array]:
    """The inputs in the model's order, with its types and ranks."""
    arrays = []
    for port, value in zip(model.inputs, by_port(model.inputs, given), strict=True):
        array = _typed(port, value)
        shape = fitted_shape(port, array.shape)
        arrays.append(array if shape == array.shape else array.reshape(shape))
    return arrays


def input_specs(model: Model, given: Any) -> list[TensorSpec]:
    """Like `input_arrays`, but a tuple of sizes may stand for an array, and None for them all."""
    if given is None:
        if free := [port.name for port in model.inputs if port.fixed_spec() is None]:
            raise InputError(f"input {quoted(free)} has free sizes: pass its shape")
        given = tuple(port.shape for port in model.inputs)
    elif len(model.inputs) == 1 and _is_shape(given):
        given = (given,)
    specs = []
    for port, value in zip(model.inputs, by_port(model.inputs, given), strict=True):
        shape = tuple(map(int, value)) if _is_shape(value) else _typed(port, value).shape
        if min(shape, default=0) < 0:
            raise InputError(f'input "{port.name}" cannot have the shape {shape}')
        specs.append(TensorSpec(fitted_shape(port, shape), port.dtype))
    return specs


def spelled_like(inputs: Sequence[Array], outputs: list[Array]) -> list[Array]:
    """The outputs, with bytes for strings if an input holds bytes, and else with str."""
    return [
        spelled(x, binary=any(map(is_binary, inputs))) if x.dtype == TEXT else x for x in outputs
    ]


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(size, int | np.integer) for size in value)


def _typed(port: Port, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype == port.dtype != TEXT:
        return value
    try:
        array = np.asarray(value, TEXT if port.dtype == TEXT else None)
    except (TypeError, ValueError) as error:
        raise InputError(f'input "{port.name}" is not an array: {error}') from error
    if port.dtype == TEXT:
        types = set(map(type, array.flat))
        if strays := [t for t in types if not issubclass(t, str | bytes)]:
            raise InputError(f'input "{port.name}" takes strings, but holds {strays[0].__name__}')
        mixed = len({issubclass(t, bytes) for t in types}) > 1
        return spelled(array, binary=True) if mixed else array
    kinds = {kind(array.dtype), kind(port.dtype)}
    if array.size and len(kinds) > 1 and kinds != {"i", "u"}:
        given = type(value).__name__ if array.dtype == TEXT else type_name(array.dtype)
        raise InputError(
            f'input "{port.name}" is {given}, but the model takes {port.dtype}. '
            f'Scale it as the model expects, then convert it with .astype("{port.dtype}").'
        )
    if array.dtype == port.dtype:
        return array
    try:
        return convert(array, port.dtype, InputError)
    except InputError:
        span = f"{array.min()} to {array.max()}"
        raise InputError(f'input "{port.name}" holds {span}, too wide for {port.dtype}') from None


def fitted_shape(port: Port, shape: Shape) -> Shape:
    """`shape`, with any axes of size 1 that the caller left out."""
    if port.shape is None or _fits(shape, port.shape):
        return shape
    rank, stored = len(port.shape), port.stored_shape or port.shape
    optional = [axis for axis, size in enumerate(stored) if size == 1 or axis == 0]
    candidates = set()
    for added in combinations(optional, rank - len(shape)) if len(shape) < rank else ():
        sizes = iter(shape)
        candidates.add(tuple(1 if axis in added else next(sizes) for axis in range(rank)))
    fitting = sorted(candidate for candidate in candidates if _fits(candidate, port.shape))
    if len(fitting) == 1:
        return fitting[0]
    raise InputError(
        f'input "{port.name}" has shape {shape}, but the model takes {show_sizes(port.shape)}.'
        + _advice(port.name, shape, port.shape, fitting)
    )


def _fits(shape: Shape, declared: Sizes) -> bool:
    return shape == declared or (
        len(shape) == len(declared)
        and all(want in (None, size) for size, want in zip(shape, declared, strict=True))
    )


def _advice(name: str, shape: Shape, declared: Sizes, fitting: list[Shape]) -> str:
    if fitting:
        return f" It could mean {' or '.join(map(str, fitting))}: reshape it."
    rank = len(shape)
    if rank != len(declared):
        return ""
    moves = {"last": (0, rank - 1, *range(1, rank - 1)), "first": (0, *range(2, rank), 1)}
    for place, order in moves.items() if rank > 2 else ():
        if _fits(tuple(shape[axis] for axis in order), declared):
            return f"\nIt looks channels-{place}: pass {name}.transpose{order}."
    return "\nIf the network works at other sizes too, pass any_size=True (--any-size)."
