"""Opens a source: a path, a URL, or an array, of which an xarray DataArray names its own axes."""

import os
import warnings
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilert import storage
from tilert.errors import InputError
from tilert.runtime.ports import Input
from tilert.storage.chunked import Chunks, fingerprint, is_read_by_slices
from tilert.storage.faults import failing_to
from tilert.storage.metadata import UNNAMED, Metadata
from tilert.storage.piecewise import PIECE_BYTES, Source, pieces_of
from tilert.storage.stamps import Stamp
from tilert.storage.urls import Location, Url, location
from tilert.storage.zarrs.dimensions import letter_of


class Opened(NamedTuple):
    cells: Input
    metadata: Metadata
    mask: Input | None
    place: Location | None
    """None for an array."""
    restored: tuple[tuple[str, str], ...] = ()
    """The axes of space that the user has renamed, each with the letter that a result gets back,
    since an affine or a georeference is in terms of those."""

    def __str__(self) -> str:
        return str(self.place or "the source")

    @property
    def is_array(self) -> bool:
        """Whether it is a TIFF or a plain Zarr array, which may be fed as any array is."""
        return self.place is not None and (
            storage.is_tiff(self.place) or storage.suffix_of(self.place) in ("", ".zarr")
        )

    def with_axes(self, letters: str | None) -> "Opened":
        """The source with the user's names for its axes, which may leave out all of size 1."""
        metadata, shape = self.metadata, self.cells.shape
        if letters is None:
            return self
        if len(letters) == sum(size != 1 for size in shape):
            remaining = iter(letters)
            letters = "".join(UNNAMED if size == 1 else next(remaining) for size in shape)
        if len(letters) != len(shape):
            named = f"axes {metadata.axes} and " * bool(metadata.axes)
            raise InputError(f"--axes {letters} does not suit it: it has {named}shape {shape}")
        pairs = [(new, old) for new, old in zip(letters, metadata.axes, strict=False) if new != old]
        renamed = {new: old for new, old in pairs if old in "zyx" and new != UNNAMED}
        if metadata.header is not None and renamed.keys() == set(renamed.values()):
            return self._replace(
                metadata=replace(metadata, axes=letters), restored=tuple(renamed.items())
            )
        lost = {old for new, old in pairs if new != UNNAMED}
        spacings = {axis: x for axis, x in metadata.spacings.items() if axis not in lost}
        metadata = replace(metadata, axes=letters, spacings=spacings)
        if lost.isdisjoint("yx"):
            return self._replace(metadata=metadata)
        if metadata.header is not None:
            warnings.warn(
                f"{self} loses its place in space with --axes {letters}", RuntimeWarning, 2
            )
        return self._replace(metadata=replace(metadata, header=None, is_georeferenced=False))

    def identity(self) -> str:
        """A text that changes when its cells do. An array that is in no file is read for it."""
        cells, place = self.cells, self.place
        with failing_to("read", self):
            if isinstance(place, Url):
                return blake2b(f"{place} {place.stamp()}".encode()).hexdigest()
            files = cells.files if isinstance(cells, Source) else ()
            if files := files or ((place,) if place else ()):
                stamps = [fingerprint(x) if x.is_dir() else Stamp.of(x) for x in files]
                return f"{cells.shape} {cells.dtype} {stamps}"
        digest = blake2b(f"{cells.shape} {cells.dtype}".encode())
        for _, piece in pieces_of(cells):
            digest.update(piece.tobytes())
        return digest.hexdigest()


def open_source(source: Any, name: str) -> Opened:
    """`name` is that of the input, which picks one of several arrays in a file."""
    if isinstance(source, str | os.PathLike | Url):
        place = location(source) if isinstance(source, str) else source
        place = place if isinstance(place, Url) else Path(place)
        cells, metadata, mask = storage.describe(place, name)
        return Opened(_readable_in_parts(cells, place), metadata, mask, place)
    axes = "".join(map(letter_of, map(str, getattr(source, "dims", ()))))
    axes = "".join(x if axes.count(x) == 1 else UNNAMED for x in axes)
    metadata = Metadata(axes if axes.strip(UNNAMED) else "")
    try:
        cells = Chunks(source) if is_read_by_slices(source) else np.asarray(source)
    except (TypeError, ValueError) as error:
        raise InputError(f"a source is a path, a URL or an array: {error}") from None
    if cells.dtype == object and not cells.shape:
        raise InputError(f"a source is a path, a URL or an array, not {type(source).__name__}")
    return Opened(cells, metadata, None, None)


def _readable_in_parts(cells: Input, place: Location) -> Input:
    """A large mapping that kernels cannot read in place goes in chunks, and so is not staged."""
    if isinstance(cells, Source) or cells.nbytes <= PIECE_BYTES:
        return cells
    is_plain = cells.dtype.isnative and cells.flags.c_contiguous and cells.flags.aligned
    return cells if is_plain else Chunks(cells, place)
