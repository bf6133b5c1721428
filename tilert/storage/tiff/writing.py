"""Writes TIFF, BigTIFF and GeoTIFF.

Tiles are encoded by whoever writes them, and wait in a hidden folder beside the destination. At
the end they are copied into the file as they are.
"""

import json
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

from tilert.dtypes import UINT8, DType
from tilert.errors import InputError
from tilert.region import Shape
from tilert.storage.atomic import Replacement
from tilert.storage.chunked import ChunkSink
from tilert.storage.format import MASK, FormatWriter
from tilert.storage.metadata import Metadata
from tilert.storage.tiff import appearance
from tilert.storage.tiff.assembly import Image, assemble
from tilert.storage.tiff.geo import GeoHeader
from tilert.storage.tiff.layout import MOST_SAMPLES, Layout, layout_of
from tilert.storage.tiff.overviews import Level, has_missing_nans, pyramid
from tilert.storage.tiff.tags import GDAL_NODATA, IS_MASK, REDUCED
from tilert.storage.tiff.tiles import TileArray

BIG_BYTES = 1 << 31
"""A larger array is written as BigTIFF. Classic TIFF ends at 4 GiB, and edge tiles are padded."""


class TiffWriter(FormatWriter):
    is_ome = False

    def __init__(self, path: Path, metadata: Metadata) -> None:
        """A bare array takes nothing from its source, since its rows may be anything."""
        super().__init__(path, metadata if metadata.axes else Metadata())
        self._side = Replacement(path)
        self._cells: TileArray | None = None
        self._mask: TileArray | None = None
        self._geo_tags: list[tuple[Any, ...]] = []

    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape | None:
        with suppress(InputError):  # `slot` will raise it.
            layout = layout_of("", shape, UINT8) if name == MASK else self._layout(shape, dtype)
            return layout.chunks
        return None

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        if name == MASK:
            return ChunkSink(self._new_mask(shape), self.path)
        if self._cells is not None:
            raise InputError("a TIFF file holds one array; use .npz")
        layout, metadata = self._layout(shape, dtype), self.metadata
        if layout.bands > MOST_SAMPLES:
            raise InputError(f"TIFF cannot hold {layout.bands} channels; use .npy")
        if metadata.is_georeferenced and isinstance(header := metadata.header, GeoHeader):
            self._geo_tags = header.on_grid(metadata.grid("x"), metadata.grid("y")).extratags()
        self._side.hidden.mkdir()
        self._cells = TileArray(self._side.hidden / "cells", layout)
        return ChunkSink(self._cells, self.path)

    def finish(self) -> None:
        assert self._cells is not None
        levels = [(self._cells, self._mask)]
        if self.metadata.has_pyramid:
            levels = pyramid(levels[0], self._side.hidden, self.metadata)
        images = self._images(levels)
        is_big = sum(image.tiles.layout.nbytes for image in images) > BIG_BYTES
        assemble(self.hidden, images, is_big=is_big, is_ome=self.is_ome)
        self._side.discard()
        super().finish()

    def discard(self) -> None:
        try:
            self._side.discard()
        finally:
            super().discard()

    def _layout(self, shape: Shape, dtype: DType) -> Layout:
        return layout_of(self.metadata.axes, shape, dtype)

    def _new_mask(self, shape: Shape) -> TileArray:
        if self._cells is None or shape != (self._cells.layout.height, self._cells.layout.width):
            raise InputError(f"a mask of shape {shape} does not fit the result")
        self._mask = TileArray(
            self._side.hidden / "mask", layout_of("", shape, UINT8), is_mask=True
        )
        return self._mask

    def _images(self, levels: list[Level]) -> list[Image]:
        """The file's images in GDAL's order: cells, mask, their overviews, the mask's overviews.

        The overviews of several pages hang below each page instead, as SubIFDs.
        """
        cells = [Image(tiles, self._options(tiles, n)) for n, (tiles, _) in enumerate(levels)]
        masks = [
            Image(tiles, {"photometric": "mask", "subfiletype": IS_MASK | (REDUCED if n else 0)})
            for n, (_, tiles) in enumerate(levels)
            if tiles is not None
        ]
        layout = cells[0].tiles.layout
        cells[0].options["extratags"] += self._geo_tags
        if not self.metadata.axes or layout.shape != layout.page_shape:
            for image in (*cells, *masks):
                image.options["description"] = self._description(image.tiles)
        if prod(layout.pages) > 1 and len(cells) > 1:
            cells[0].options["subifds"] = len(cells) - 1
            return [*cells, *masks]
        return [cells[0], *masks[:1], *cells[1:], *masks[1:]]

    def _options(self, tiles: TileArray, level: int) -> dict[str, Any]:
        nodata = [(GDAL_NODATA, "s", 0, "nan", False)]
        return {
            **appearance.colours(self.metadata, tiles.layout),
            **appearance.resolution(self.metadata, level),
            "subfiletype": REDUCED if level else None,
            "extratags": nodata if has_missing_nans(self.metadata, tiles) else [],
        }

    def _description(self, tiles: TileArray) -> str:
        """tifffile's record of a shape. Its own would take a last axis of 1 for no page's axis."""
        if tiles.is_mask or not self.metadata.axes:
            return json.dumps({"shape": tiles.shape})
        axes = "".join(axis.upper() if axis in "tczyx" else "Q" for axis in self.metadata.axes)
        return json.dumps({"shape": tiles.shape, "axes": axes})
