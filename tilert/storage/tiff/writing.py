"""Writes TIFF and BigTIFF through tifffile, a tile at a time."""

from tilert.dtypes import BOOL, UINT8, DType, kind, type_name
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage.arrays import saved_type
from tilert.storage.faults import failing_to
from tilert.storage.format import FormatWriter
from tilert.storage.piecewise import Sink

TILE = 256
"""The side of a tile, in pixels."""
BIG_BYTES = 1 << 31
"""A larger array is written as BigTIFF. Classic TIFF ends at 4 GiB, and edge tiles are padded."""


class TiffWriter(FormatWriter, Sink):
    """A TIFF file holds one array, so its writer is also the Sink for that array."""

    def slot(self, name: str, shape: Shape, dtype: DType) -> Sink:
        if kind(dtype) == "t" or len(shape) < 2 or not all(shape):
            raise InputError(f"TIFF cannot hold {type_name(dtype)} {shape}; use .npy")
        return self

    def write_from(self, source: Array) -> None:
        """The last two axes are a page's, or the last three if the last looks like channels."""
        import tifffile

        shape, dtype = source.shape, UINT8 if source.dtype == BOOL else saved_type(source.dtype)
        has_samples = len(shape) > 2 and (shape[-1] <= 4 or shape[-1] < min(shape[-3:-1]))
        height, width, samples = shape[-3:] if has_samples else (*shape[-2:], 1)
        pages = source.reshape(-1, height, width, samples)
        tile = [min(TILE, size + -size % 16) for size in (height, width)]  # as the format demands
        tiles = (
            self._shown(page[top : top + tile[0], left : left + tile[1]]).astype(dtype)
            for page in pages
            for top in range(0, height, tile[0])
            for left in range(0, width, tile[1])
        )
        with failing_to("write", self.path):
            tifffile.imwrite(
                self.hidden,
                tiles,
                shape=shape,
                dtype=dtype,
                bigtiff=source.size * dtype.itemsize > BIG_BYTES,
                photometric="rgb" if samples in (3, 4) else "minisblack",
                planarconfig="contig" if samples > 1 else None,
                tile=tile,
                compression=None if kind(dtype) == "f" else "zlib",  # floats would hardly shrink
                compressionargs={"level": 1},
                maxworkers=1,
            )
