"""Writes a picture: tiles are pasted into one image in memory, which is saved at the end."""

import struct
import zlib
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tilert.dtypes import UINT8, DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.boxes import Box
from tilert.storage.chunked import ChunkSink
from tilert.storage.faults import imported
from tilert.storage.format import FormatWriter
from tilert.storage.images.kinds import KINDS, kind_of
from tilert.storage.images.pixels import as_saved
from tilert.storage.images.tags import save_settings
from tilert.storage.metadata import Metadata

TILE_SIDE = 512
"""In pixels. A tile of four 8-bit channels is 1 MiB."""
LARGEST_PLAIN_BYTES = 2**32 - 2**20
"""BMP and Pillow's TIFF count their bytes in 32 bits, headers and padding included."""
_PNG_HEADER_BYTES = 33
"""The signature and the chunk IHDR, after which other chunks may stand."""


def arrange(metadata: Metadata, shape: Shape) -> str:
    axes = list(zip(metadata.axes, shape, strict=True))
    found = f'axes "{metadata.axes}" and shape {shape}'
    if not {"y", "x"} <= set(metadata.axes):
        raise InputError(f"an image has rows and columns, but the result has {found}; use .npy")
    if any(size != 1 and axis not in "yxc" for axis, size in axes):
        raise InputError(f"an image is one plane, but the result has {found}; use .tif or .zarr")
    if (channels := dict(axes).get("c", 1)) > 4:
        raise InputError(
            f"an image is of 1 to 4 channels, but the result has {channels}; "
            "use .tif or .zarr, or make class numbers of them with argmax"
        )
    return "yxc" if channels > 1 else "yx"


class _Layout(NamedTuple):
    """Where a picture lies in a shape whose other axes have size 1."""

    shape: Shape
    row_axis: int
    """The columns and the channels follow it."""

    @classmethod
    def of(cls, shape: Shape, axes: str) -> "_Layout":
        """Without named axes, a last axis of up to 4 cells holds the channels."""
        rank = 3 if len(shape) > 2 and shape[-1] <= 4 else 2
        start = axes.find("yx") if axes else len(shape) - rank
        if start >= 0 and prod(shape[:start]) == 1 and all(shape):
            layout = cls(shape, start)
            channels = dict(zip(axes, shape, strict=True)).get("c", 1) if axes else layout.sizes[2]
            if layout.sizes[2] == channels <= 4:
                return layout
        raise InputError(f"an image is (height, width, 1 to 4 channels), not {shape}")

    @property
    def sizes(self) -> tuple[int, int, int]:
        height, width, *rest = self.shape[self.row_axis :]
        return height, width, prod(rest)

    @property
    def chunks(self) -> Shape:
        return tuple(min(size, TILE_SIDE) for size in self.shape)


class _Canvas:
    """A chunked array that pastes what it is given into a Pillow image."""

    def __init__(self, layout: _Layout, dtype: DType) -> None:
        self.shape, self.chunks, self.dtype = layout.shape, layout.chunks, dtype
        self._layout = layout
        self._picture = self._blank(*layout.sizes)

    def __setitem__(self, box: Box, cells: Array) -> None:
        rows, columns = (
            slice(*box[axis].indices(self.shape[axis])[:2])
            for axis in (self._layout.row_axis, self._layout.row_axis + 1)
        )
        shape = rows.stop - rows.start, columns.stop - columns.start, self._layout.sizes[2]
        self._paste(rows, columns, np.asarray(cells, self.dtype).reshape(shape))

    def save(self, file: IO[bytes], plugin: str, settings: dict[str, Any]) -> None:
        """The pixels are let go, since the caller may read the file back while it has the slot."""
        self._picture.save(file, plugin, **settings)
        del self._picture

    def _blank(self, height: int, width: int, channels: int) -> Any:
        from PIL import Image

        mode = Image.fromarray(as_saved(np.zeros((1, 1, channels), self.dtype))).mode
        return Image.new(mode, (width, height), None)

    def _paste(self, rows: slice, columns: slice, pixels: Array) -> None:
        from PIL import Image

        self._picture.paste(Image.fromarray(as_saved(pixels)), (columns.start, rows.start))


class _DeepPngCanvas(_Canvas):
    """Pillow has no mode for several channels of 16 bits, so imagecodecs encodes an array."""

    def save(self, file: IO[bytes], plugin: str, settings: dict[str, Any]) -> None:
        from PIL.PngImagePlugin import putchunk

        encoded = memoryview(self._encode(self._picture))
        del self._picture
        file.write(encoded[:_PNG_HEADER_BYTES])
        if profile := settings.get("icc_profile"):
            putchunk(file, b"iCCP", b"ICC Profile\0\0", zlib.compress(profile))
        if dots := settings.get("dpi"):
            putchunk(file, b"pHYs", struct.pack(">IIB", *(round(x / 0.0254) for x in dots), 1))
        file.write(encoded[_PNG_HEADER_BYTES:])

    def _blank(self, height: int, width: int, channels: int) -> Any:
        try:
            self._encode = imported("imagecodecs", "a colour PNG of 16 bits", "large").png_encode
        except InputError as error:
            raise InputError(f"{error}; TIFF is the usual format for it") from None
        return np.empty((height, width, channels), self.dtype)

    def _paste(self, rows: slice, columns: slice, pixels: Array) -> None:
        self._picture[rows, columns] = pixels


class ImageWriter(FormatWriter):
    """Holds one copy of the picture in memory until `finish`."""

    def __init__(self, path: Path, metadata: Metadata) -> None:
        super().__init__(path, metadata)
        if not ((kind := kind_of(path)) and kind.is_written):
            written = ", ".join(suffix for suffix, x in KINDS.items() if x.is_written)
            raise InputError(f"{path.suffix} files are only read; a picture may be {written}")
        self._kind = kind

    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape:
        return self._checked_layout(shape, dtype).chunks

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        import psutil

        layout = self._checked_layout(shape, dtype)
        height, width, channels = layout.sizes
        padded_channels = 4 if channels > 1 else 1
        if height * width * padded_channels * dtype.itemsize > psutil.virtual_memory().available:
            size = f"{width}x{height}"
            raise InputError(f"an image of {size} does not fit in memory; use .tif or .zarr")
        self._settings = save_settings(self._kind, self.metadata, channels)
        canvas = _DeepPngCanvas if dtype != UINT8 and channels > 1 else _Canvas
        self._canvas = canvas(layout, dtype)
        return ChunkSink(self._canvas, self.path)

    def finish(self) -> None:
        with self.hidden.open("x+b") as file:
            self._canvas.save(file, self._kind.name, self._settings)
        super().finish()

    def _checked_layout(self, shape: Shape, dtype: DType) -> _Layout:
        kind, layout = self._kind, _Layout.of(shape, self.metadata.axes)
        height, width, channels = layout.sizes
        if channels in (2, 4) and channels not in kind.channels:
            raise InputError(f"{kind.name} has no alpha channel; use .png")
        if dtype == UINT8:
            is_held = channels in kind.channels
        else:
            is_held = dtype.name in kind.deep_greys and (channels == 1 or kind.name == "PNG")
        if not is_held:
            name = self.path.suffix if kind.name == "PPM" else kind.name
            advice = ".png" if dtype == UINT8 else ".npy" if name == "TIFF" else ".tif or .npy"
            raise InputError(f"{name} cannot hold {dtype} {shape}; use {advice}")
        if max(height, width) > kind.longest_side:
            raise InputError(
                f"{kind.name} has at most {kind.longest_side:,} pixels a side, "
                f"and the result is {width}x{height}; use .png or .tif"
            )
        if kind.name in ("BMP", "TIFF") and prod(shape) * dtype.itemsize > LARGEST_PLAIN_BYTES:
            raise InputError(f"Pillow's {kind.name} holds at most 4 GiB; use .png or .npy")
        return layout
