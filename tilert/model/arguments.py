"""Checks and converts a caller's inputs and output names, and wraps the results of a run."""

import os
import reprlib
from collections.abc import Container, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from tilert import storage
from tilert.dtypes import TEXT, DType, finite_range, kind, type_name, working_type
from tilert.errors import InputError, TilertError
from tilert.kernels.strings import is_binary, spelled
from tilert.model.base import Model, Port, by_any_name, show_sizes
from tilert.model.size_search import fits, length_axes
from tilert.ops.base import TensorSpec
from tilert.region import Array, Shape, Sizes
from tilert.storage.chunked import Chunks, is_read_by_slices
from tilert.storage.guard import guarding
from tilert.storage.piecewise import Source, boxes

LISTED_NAMES = 20
"""An error lists all of a model's tensors if it has at most this many, and else the nearest."""


class Outputs(Mapping[str, Array]):
    """The arrays that a run gives, by name or by position, in the model's order."""

    _ports: Sequence[Port] = ()
    """Results that an earlier release pickled have none."""

    def __init__(self, arrays: dict[str, Array], ports: Sequence[Port] = ()) -> None:
        """An array of one of `ports` is found by any of that port's names."""
        self._arrays, self._ports = arrays, ports

    def __getitem__(self, key: str | int) -> Array:
        if isinstance(key, int | np.integer):
            return list(self._arrays.values())[key]
        if (name := name_among(self._arrays, key, self._ports)) not in self._arrays:
            raise KeyError(f"no output is called {key!r}; there are {quoted(list(self._arrays))}")
        return self._arrays[name]

    def __contains__(self, key: object) -> bool:
        return name_among(self._arrays, key, self._ports) in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)


def name_among(known: Container[str], name: Any, ports: Sequence[Port]) -> Any:
    """Returns `name`, or if only another name of the same port is `known`, that one."""
    if name in known or (port := by_any_name(ports).get(name)) is None:
        return name
    return next((other for other in port.names if other in known), name)


def renamed(
    given: Mapping[Any, Any], known: Container[str], ports: Sequence[Port]
) -> dict[Any, Any]:
    """Returns `given` with each key as `name_among` finds it. No port may be named twice."""
    keys: dict[Any, Any] = {}
    for key in given:
        if (first := keys.setdefault(name_among(known, key, ports), key)) != key:
            raise InputError(f'"{first}" and "{key}" are two names for one tensor: give only one')
    return {name: given[key] for name, key in keys.items()}


def quoted(names: Sequence[Any]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def output_names(model: Model, wanted: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the checked names of the `wanted` tensors, or of all outputs for None."""
    declared = tuple(port.name for port in model.outputs)
    if wanted is None:
        return declared
    names = tuple(dict.fromkeys(listed_names(wanted)))
    wrong = set(names).difference(declared)
    known = model.tensor_names() if wrong else ()
    wrong.difference_update(known)
    for name in names:
        if name in wrong:
            others = known if len(known) <= LISTED_NAMES else get_close_matches(name, known)
            inner = [other for other in others if other not in declared]
            raise InputError(
                f'the model has no tensor called "{name}". Its outputs are {quoted(declared)}'
                + (f"; it also has {quoted(inner)}." if inner else ".")
                + model.naming_note
            )
    return names


def listed_names(wanted: Any) -> list[str]:
    """Lists the names in the argument `outputs`, which is one name or a collection of them."""
    names: list[Any]
    try:
        names = [wanted] if isinstance(wanted, str | bytes) else list(wanted)
    except TypeError:
        names = [wanted]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise InputError(
            f"outputs takes a tensor's name or a list of names, but {reprlib.repr(wrong[0])} "
            "is not a string"
        )
    return names


def by_port(ports: Sequence[Port], given: Any, note: str = "") -> list[Any]:
    """Returns a value for each input port, from a dict, a tuple in order, or the only port's value.

    `note` ends the error for a name that no port has.
    """
    names = [port.name for port in ports]
    if isinstance(given, Mapping):
        known = set(names)
        if not known.issuperset(given):
            given = renamed(given, known, ports)
            if unknown := [name for name in given if name not in known]:
                has = ", ".join(" or ".join(quoted([x]) for x in port.names) for port in ports)
                raise InputError(
                    f"the model has no input {quoted(unknown)}; it has {has or 'none'}{note}"
                )
        if missing := [name for name in names if name not in given]:
            raise InputError(f"input {quoted(missing)} is missing; the model has {quoted(names)}")
        return [given[name] for name in names]
    values = list(given) if isinstance(given, tuple) else [given]
    if len(values) != len(names):
        raise InputError(
            f"the model has {len(names)} inputs ({quoted(names)}), but got {len(values)}. "
            "Pass a dict by name, or a tuple in that order."
        )
    return values


def fed_options(model: Model, given: Any) -> tuple[str, ...]:
    """Returns the names of the optional inputs that are `given`, in the model's order."""
    if not model.optional_inputs or not isinstance(given, Mapping):
        return ()
    if len(given) == len(model.inputs) and all(port.name in given for port in model.inputs):
        return ()  # A file may list hundreds of weights as inputs.
    return tuple(port.name for port in model.optional_inputs if port.name in given)


def input_values(model: Model, given: Any) -> list[Array | Source]:
    """Returns the inputs in the model's order, with its ranks, and types that convert to its own.

    Nothing large is read or copied. Integers that might not fit are checked piece by piece.
    """
    values = zip(model.inputs, by_port(model.inputs, given, note=model.naming_note), strict=True)
    return [x if port.takes(x) else _range_checked(port, _fitted(port, x)) for port, x in values]


def input_arrays(model: Model, given: Any) -> list[Array]:
    """Returns the inputs in the model's order, read whole, with its types and ranks."""
    values = zip(input_values(model, given), model.inputs, strict=True)
    return [loaded(value, port.dtype) for value, port in values]


def loaded(value: Array | Source, dtype: DType) -> Array:
    """Reads `value` whole into an array of `dtype`."""
    with np.errstate(all="ignore"), guarding([value]):
        return np.asarray(value, dtype)


def planned_inputs(model: Model, given: Any) -> list[tuple[TensorSpec, Array | Source | None]]:
    """Returns each input's spec and value, for planning.

    A tuple of sizes may stand for an input, whose value is then None. If `given` is None, the
    declared shapes are used.
    """
    if given is None:
        if free := [port.name for port in model.inputs if port.fixed_spec() is None]:
            raise InputError(f"input {quoted(free)} has free sizes: pass its shape")
        given = tuple(port.shape for port in model.inputs)
    elif len(model.inputs) == 1 and _is_shape(given):
        given = (given,)
    found = []
    for port, item in zip(model.inputs, by_port(model.inputs, given), strict=True):
        value = None if _is_shape(item) else _fitted(port, item)
        shape = tuple(map(int, item)) if value is None else value.shape
        if min(shape, default=0) < 0:
            raise InputError(f'input "{port.name}" cannot have the shape {shape}')
        found.append((TensorSpec(fitted_shape(port, shape), port.dtype), value))
    return found


def spelled_like(inputs: Sequence[Any], outputs: list[Any]) -> list[Any]:
    """Converts the outputs' strings to bytes if an input holds bytes, and else to str."""
    binary = any(map(_is_text, outputs)) and any(map(is_binary, inputs))
    return [spelled(x, binary=binary) if _is_text(x) else x for x in outputs]


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == TEXT


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(size, int | np.integer) for size in value)


def _fitted(port: Port, given: Any) -> Array | Source:
    """Checks an input's type and shape, and adds any axes of size 1 left out, without a copy."""
    value = _typed(port, given)
    shape = fitted_shape(port, value.shape)
    return value if shape == value.shape else value.reshape(shape)


def _typed(port: Port, value: Any) -> Array | Source:
    """Opens an input as an array or a Source, and checks that its kind of type suits the port."""
    if type(value) is np.ndarray and value.dtype == port.dtype != TEXT:
        return value
    if isinstance(value, os.PathLike):
        value = storage.read(Path(value), port.name)
    elif is_read_by_slices(value):
        value = Chunks(value)
    array = value if isinstance(value, Source) and port.dtype != TEXT else _as_array(port, value)
    if port.dtype == TEXT or not all(array.shape):
        return loaded(array, port.dtype)
    kinds = {kind(array.dtype), kind(port.dtype)}
    if len(kinds) > 1 and kinds != {"i", "u"}:
        given = type(value).__name__ if array.dtype == TEXT else type_name(array.dtype)
        raise InputError(
            f'input "{port.name}" is {given}, but the model takes {port.dtype}. '
            + _conversion_advice(value, port.dtype)
        )
    return array


def _conversion_advice(value: Any, dtype: DType) -> str:
    """Returns an error's advice on how to convert an input to `dtype`."""
    if isinstance(value, str):
        return "If it names a file, pass a pathlib.Path."
    if isinstance(value, Source | np.memmap):
        return "Scale and cast it in a tilert.Graph around the model, which is tiled with it."
    return f'Scale it as the model expects, then convert it with .astype("{dtype}").'


def _as_array(port: Port, value: Any) -> Array:
    try:
        array = np.asarray(value, TEXT if port.dtype == TEXT else None)
    except (MemoryError, TilertError):
        raise
    except Exception as error:  # An object's own `__array__` may raise anything.
        raise InputError(f'input "{port.name}" is not an array: {error}') from error
    if port.dtype != TEXT:
        return array
    types = set(map(type, array.flat))
    if wrong := [t for t in types if not issubclass(t, str | bytes)]:
        raise InputError(f'input "{port.name}" takes strings, but holds {wrong[0].__name__}')
    mixed = len({issubclass(t, bytes) for t in types}) > 1
    return spelled(array, binary=True) if mixed else array


def _range_checked(port: Port, value: Array | Source) -> Array | Source:
    """Checks that an input's integers fit the port's type.

    A Source is checked later, as it is read, so that it is decoded only once.
    """
    if kind(port.dtype) not in "iu" or value.dtype == port.dtype:
        return value
    (low, high), (least, most) = finite_range(value.dtype), finite_range(port.dtype)
    if least <= low and high <= most:
        return value
    if isinstance(value, Source):
        return value.checked(partial(_check_range, port))
    cells: Any = value
    with guarding([value]):
        for box in boxes(value.shape, value.itemsize):
            _check_range(port, cells[*box, ...])
    return value


def _check_range(port: Port, piece: Array) -> None:
    numbers = piece.astype(working_type(piece.dtype), copy=False)
    low, high, (least, most) = int(numbers.min()), int(numbers.max()), finite_range(port.dtype)
    if low < least or high > most:
        raise InputError(f'input "{port.name}" holds {low} to {high}, too wide for {port.dtype}')


def fitted_shape(port: Port, shape: Shape) -> Shape:
    """Returns `shape` with any axes of size 1 that the caller left out, or raises InputError."""
    if port.shape is None or fits(shape, port.shape):
        return shape
    rank, stored = len(port.shape), port.stored_shape or port.shape
    optional = [axis for axis, size in enumerate(stored) if size == 1 or axis == 0]
    candidates = set()
    for added in combinations(optional, rank - len(shape)) if len(shape) < rank else ():
        sizes = iter(shape)
        candidates.add(tuple(1 if axis in added else next(sizes) for axis in range(rank)))
    fitting = sorted(candidate for candidate in candidates if fits(candidate, port.shape))
    if len(fitting) == 1:
        return fitting[0]
    raise InputError(
        f'input "{port.name}" has shape {shape}, but the model takes {show_sizes(port.shape)}.'
        + _shape_advice(port.name, shape, port.shape, fitting)
    )


def _shape_advice(name: str, shape: Shape, declared: Sizes, fitting: list[Shape]) -> str:
    """Returns an error's advice on an input's shape. `fitting` are the shapes it could mean."""
    if fitting:
        return f" It could mean {' or '.join(map(str, fitting))}: reshape it."
    rank = len(shape)
    if rank != len(declared):
        return ""
    moves = {"last": (0, rank - 1, *range(1, rank - 1)), "first": (0, *range(2, rank), 1)}
    for place, order in moves.items() if rank > 2 else ():
        if fits(tuple(shape[axis] for axis in order), declared):
            return f"\nIt looks channels-{place}: pass {name}.transpose{order}."
    lengths = length_axes(declared, shape)
    is_short = all(
        want in (None, size) or (axis in lengths and 0 < size < (want or 0))
        for axis, (size, want) in enumerate(zip(shape, declared, strict=True))
    )
    return (
        "\nIf the network works at other sizes too, pass any_size=True (--any-size)."
        + " pad=True (--pad) mirrors the edges up to its size, and crops the result." * is_short
    )
