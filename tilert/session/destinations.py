"""Checks and opens the places that a run's results go to, which are given as `into`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tilert import storage
from tilert.dtypes import kind, type_name
from tilert.errors import InputError
from tilert.model.arguments import quoted, renamed
from tilert.model.base import Port
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Destination, FutureSlot, Output
from tilert.storage.chunked import ChunkSink, is_array_like
from tilert.storage.faults import failing_to
from tilert.storage.format import MASK
from tilert.storage.metadata import Metadata
from tilert.storage.overlap import find_overlap
from tilert.storage.piecewise import Sink, without_ones
from tilert.storage.resuming import Identity


@dataclass(frozen=True)
class FileDestination:
    """A file to write an output to, and the array's name in that file if it is an archive."""

    path: Path
    name: str
    metadata: Metadata = field(default=Metadata(), compare=False)
    identity: Identity | None = field(default=None, compare=False)
    """What the result is made from, if unfinished work is to be kept and resumed."""

    def __fspath__(self) -> str:
        return str(self.path)

    def slot(self, writer: "storage.Writer", spec: TensorSpec) -> Output:
        """Makes the output's place in the file. A subclass may convert the output on its way."""
        return writer.slot(self.path, self.name, *spec, self.metadata, self.identity)

    def future_slot(self, spec: TensorSpec) -> FutureSlot:
        """What `slot` will give, told without making the file."""
        with failing_to("write", self.path):
            writer = storage.format_of(self.path).writer(self.path, self.metadata)
            return FutureSlot(writer.is_mapped(spec.dtype), writer.chunks(self.name, *spec))


class Destinations:
    """The `into` argument of one run, as an array or a FileDestination for each output it names.

    Making one checks all that can be known without the outputs' shapes, and creates no file.
    """

    def __init__(
        self, into: Any, names: Sequence[str], inputs: Mapping[str, Any], ports: Sequence[Port] = ()
    ) -> None:
        """`names` are those of the outputs. `inputs` are needed to refuse writing over one.

        `into` may call an output by any name of its port among `ports`.
        """
        into = renamed(into, names, ports) if isinstance(into, Mapping) else into
        self._given = {name: _checked(name, x) for name, x in by_name(into, names).items()}
        _refuse_overlap(self._given, inputs)
        self.has_files = not all(isinstance(x, np.ndarray) for x in self._given.values())

    def expected(self, name: str, spec: TensorSpec) -> Output | FutureSlot | None:
        """What a run would write an output to, or None for a new array. No file is made."""
        place = self._given.get(name)
        if isinstance(place, FileDestination):
            return place.future_slot(spec)
        return None if place is None else _fitted(name, place, spec)

    @contextmanager
    def opened(self, pause: Callable[[Array], object]) -> Iterator[dict[str, Destination]]:
        """Gives a Destination for each name. The files appear only if the `with` block succeeds.

        `pause` is called with each piece that is written to a Sink, and may raise.
        """
        if not self.has_files:  # A Writer would import every format.
            yield {name: partial(_fitted, name, place) for name, place in self._given.items()}
            return

        def output(name: str, place: Any, spec: TensorSpec) -> Output:
            is_file = isinstance(place, FileDestination)
            slot = place.slot(writer, spec) if is_file else _fitted(name, place, spec)
            return slot.watched(pause) if isinstance(slot, Sink) else slot

        with storage.Writer() as writer:
            yield {name: partial(output, name, place) for name, place in self._given.items()}
            writer.publish()

    def results(self) -> dict[str, Any]:
        """What the caller gets for each output: its own array, or the finished file, opened."""
        results = dict(self._given)
        files: dict[Path, dict[str, str]] = {}
        for name, place in self._given.items():
            if isinstance(place, FileDestination) and place.name != MASK:
                files.setdefault(place.path, {})[name] = place.name
        for path, members in files.items():
            results.update(zip(members, storage.reopen(path, list(members.values())), strict=True))
        return results


def by_name(into: Any, names: Sequence[str]) -> dict[str, Any]:
    """Turns any form of `into` into a dict by output name, without outputs that have no place."""
    if into is None:
        return {}
    if not isinstance(into, Mapping):
        places = into if isinstance(into, tuple) else (into,)
        if isinstance(into, str | os.PathLike) and storage.is_archive(Path(into)):
            places *= len(names)
        if len(places) != len(names):
            raise InputError(
                f"there are {len(names)} outputs ({quoted(names)}), but into has {len(places)}. "
                "Pass a dict by name, or a tuple in that order."
            )
        into = dict(zip(names, places, strict=True))
    known = set(names)
    if unknown := [name for name in into if name not in known]:
        raise InputError(f"into has {quoted(unknown)}, but the outputs are {quoted(names)}")
    return {name: place for name, place in into.items() if place is not None}


def _checked(name: str, place: Any) -> Any:
    """One output's place, with a path made a FileDestination. Raises if it cannot be written to."""
    if isinstance(place, str | os.PathLike):
        entry = place if isinstance(place, FileDestination) else FileDestination(Path(place), name)
        storage.check_destination(entry.path)
        return entry
    if not isinstance(place, np.ndarray) and not is_array_like(place):
        raise InputError(
            f'into for output "{name}" must be a path, or an array with a shape, a dtype and '
            f"slicing, not {type(place).__name__}"
        )
    is_sealed = getattr(place, "read_only", False) or not hasattr(place, "__setitem__")
    if is_sealed or (isinstance(place, np.ndarray) and not place.flags.writeable):
        raise InputError(f'into for output "{name}" is read-only')
    return place


def _refuse_overlap(outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
    """Raises InputError if an output would be written over an input or another output.

    Differently named members of one archive do not overlap, so only the first of them is checked.
    """
    written: dict[str, Any] = {}
    archives: dict[str, set[str]] = {}
    for name, place in outputs.items():
        if isinstance(place, FileDestination) and place.name == MASK:
            continue
        if isinstance(place, FileDestination) and storage.is_archive(place.path):
            members = archives.setdefault(os.path.realpath(place), set())
            is_further_member = bool(members) and place.name not in members
            members.add(place.name)
            if is_further_member:
                continue
        written[name] = place
    if (pair := find_overlap(list(written.values()), list(inputs.values()))) is None:
        return
    name, other = ([*written, *inputs][position] for position in pair)
    if pair[1] >= len(written):
        raise InputError(
            f'into for output "{name}" overlaps input "{other}"; write it somewhere else'
        )
    raise InputError(
        f'outputs "{name}" and "{other}" would be written to the same place; '
        "only a .npz file holds several arrays"
    )


def _fitted(name: str, place: Any, spec: TensorSpec) -> Output:
    """The caller's array as an Output. Raises InputError unless it has the output's shape and type.

    Axes of size 1 and the byte order may differ. A string type of fixed width is refused, since it
    would cut long strings short.
    """
    dtype = np.dtype(place.dtype)
    if kind(spec.dtype) == "t":
        has_type = dtype.kind in "OT"
    else:
        has_type = kind(dtype) != "t" and dtype.newbyteorder("=") == spec.dtype
    if not has_type or without_ones(place.shape) != without_ones(spec.shape):
        raise InputError(
            f'output "{name}" is {type_name(spec.dtype)} {spec.shape}, '
            f"but into has {place.dtype} {place.shape}"
        )
    if not isinstance(place, np.ndarray):
        return ChunkSink(place, f'output "{name}"')
    return np.asarray(place).reshape(spec.shape)
