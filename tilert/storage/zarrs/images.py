"""Writes a result as an OME-Zarr 0.5 image: a group, whose arrays `0`, `1` ... are its levels."""

from functools import partial
from typing import Any

from tilert.dtypes import TEXT, DType
from tilert.errors import InputError
from tilert.region import Shape
from tilert.storage.arrays import saved_type
from tilert.storage.atomic import uninterrupted
from tilert.storage.chunked import ChunkSink
from tilert.storage.metadata import UNNAMED, Metadata, Spacing
from tilert.storage.zarrs import pyramid
from tilert.storage.zarrs.arrays import OME_SUFFIX, ZarrWriter
from tilert.storage.zarrs.chunking import chunk_shape
from tilert.storage.zarrs.multiscales import ORDER
from tilert.storage.zarrs.nodes import import_zarr

_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


def arrange(metadata: Metadata, shape: Shape) -> str:
    """The axes in the order t c z y x. A batch keeps its letter, and takes the place of time."""
    axes = metadata.axes
    if not axes:
        return axes
    long = {letter for letter, size in zip(axes, shape, strict=True) if size != 1}
    problem = None
    if "y" not in axes or "x" not in axes:
        problem = "needs the axes y and x"
    elif UNNAMED in long:
        problem = "needs a name for each axis"
    elif {"b", "t"} <= long:
        problem = "cannot hold both a batch and time"
    if problem:
        raise InputError(
            f"an {OME_SUFFIX} {problem}, but the result has axes {axes} and shape {tuple(shape)}; "
            "write a plain .zarr"
        )
    order = ORDER.replace("t", "b") if "b" in long else ORDER
    return "".join(letter for letter in order if letter in axes)


class OmeZarrWriter(ZarrWriter):
    """The group and its coarser levels are made by `finish`. Without axes, it is a bare array."""

    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape:
        if not self.metadata.axes:
            return super().chunks(name, shape, dtype)
        # Viewers fetch only the channels that they show.
        return chunk_shape(shape, saved_type(dtype).itemsize, self.metadata.axes, channels=1)

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        if not (axes := self.metadata.axes):
            return super().slot(name, shape, dtype)
        if dtype == TEXT:
            raise InputError(f"an {OME_SUFFIX} cannot hold strings; write a plain .zarr")
        arrange(self.metadata, shape)
        if self._names != "".join(letter for letter in ORDER if letter in self._names):
            raise InputError(f"an {OME_SUFFIX} needs its axes in the order {ORDER}, not {axes}")
        chunks = self.chunks(name, shape, dtype)
        return self._sink(self.hidden / "0", shape, dtype, chunks, self._names)

    def finish(self) -> None:
        if self.metadata.axes:
            zarr = import_zarr()
            level = zarr.open_array(self.hidden / "0", mode="r")
            count = pyramid.level_count(level.shape) if self.metadata.has_pyramid else 1
            is_nearest = self.metadata.is_labels or level.dtype == bool
            for index in range(1, count):
                level = pyramid.write_halved(level, self.hidden / str(index), is_nearest)
            (self.hidden / "zarr.json").unlink(missing_ok=True)
            attributes = {"ome": self._attributes(count, is_nearest)}
            uninterrupted(partial(zarr.create_group, self.hidden, attributes=attributes))
        super().finish()

    @property
    def _names(self) -> str:
        return self.metadata.axes.replace("b", "t")

    def _attributes(self, count: int, is_nearest: bool) -> dict[str, Any]:
        spacings = {
            name: self._spacing(letter)
            for name, letter in zip(self._names, self.metadata.axes, strict=True)
        }
        multiscale = {
            "name": self.path.name[: -len(OME_SUFFIX)],
            "axes": [
                {"name": name, "type": _TYPES[name]} | ({"unit": x.unit} if x.unit else {})
                for name, x in spacings.items()
            ],
            "datasets": [_dataset(index, spacings, is_nearest) for index in range(count)],
            "type": "nearest" if is_nearest else "mean",
        }
        labels: dict[str, Any] = {"image-label": {}} if self.metadata.is_labels else {}
        return {"version": "0.5", "multiscales": [multiscale], **labels}

    def _spacing(self, letter: str) -> Spacing:
        """A source that has no spacing counts as one with cells of size 1, the first at 0."""
        if letter == "c":
            return Spacing(1)
        grid = self.metadata.grid(letter)
        in_cells = Spacing(float(grid.step), "", float(grid.first_centre))
        return self.metadata.spacing(letter) or in_cells


def _dataset(index: int, spacings: dict[str, Spacing], is_nearest: bool) -> dict[str, Any]:
    """A level's entry, whose translation is the position of its first cell's centre.

    The first cell of level 2 is the mean of cells 0 to 3, so it lies 1.5 cells further on. With
    `is_nearest` it is cell 0 itself.
    """
    scale, translation = [], []
    for name, (size, _, origin) in spacings.items():
        factor = 1 << index if name in "yx" else 1
        scale.append(float(size * factor))
        translation.append(float(origin + (0 if is_nearest else size * (factor - 1) / 2)))
    return {
        "path": str(index),
        "coordinateTransformations": [
            {"type": "scale", "scale": scale},
            {"type": "translation", "translation": translation},
        ],
    }
