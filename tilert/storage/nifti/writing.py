"""Writes a NIfTI file in place, a box at a time."""

import gzip
import shutil
from pathlib import Path
from typing import Any

from tilert.dtypes import BOOL, FLOAT16, FLOAT32, UINT8, DType, kind, type_name
from tilert.errors import InputError
from tilert.region import Shape
from tilert.storage.arrays import saved_type
from tilert.storage.atomic import Replacement, remove_file
from tilert.storage.chunked import ChunkSink
from tilert.storage.format import FormatWriter
from tilert.storage.metadata import Metadata
from tilert.storage.nifti.geometry import NiftiHeader, place
from tilert.storage.nifti.reading import import_nibabel
from tilert.storage.nifti.voxels import Voxels, chunks_for
from tilert.storage.space import claim

GZIP_LEVEL = 1
"""This is nibabel's default. Higher levels take several times as long, and gain little on scans."""
_LONGEST_NIFTI_1_AXIS = 32767
_MOST_AXES = 7


def arrange(metadata: Metadata, shape: Shape) -> str:
    """Space comes first, then time, then channels. Missing axes of space are added before those."""
    axes = list(zip(metadata.axes, shape, strict=True))
    sizes = dict(axes)
    if not sizes.keys() & set("xyz") or any(n != 1 and axis not in "xyztc" for axis, n in axes):
        raise InputError(
            "NIfTI holds axes of space, and perhaps time and channels, but the result has "
            f'axes "{metadata.axes}" and shape {shape}; use .zarr or .npy'
        )
    keeps_time = "t" in sizes and (sizes["t"] > 1 or isinstance(metadata.header, NiftiHeader))
    further = "t" * keeps_time + "c" * (sizes.get("c", 1) > 1)
    return "xyz" + further if further or "z" in sizes else "xy" if "y" in sizes else "x"


class NiftiWriter(FormatWriter):
    """A .nii.gz is first written uncompressed to a second hidden file, which `finish` compresses.

    gzip takes voxels only in the file's order, which is the reverse of a C-order array's. Taking
    them from such an array would pass over all of its pages once for every few slices.
    """

    def __init__(self, path: Path, metadata: Metadata) -> None:
        super().__init__(path, metadata)
        self._nibabel = import_nibabel()
        is_compressed = path.name.lower().endswith(".gz")
        self._plain = Replacement(path).hidden if is_compressed else self.hidden

    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape:
        return chunks_for(shape)

    def slot(self, name: str, shape: Shape, dtype: DType) -> ChunkSink:
        header = self._header(shape, dtype)
        with self._plain.open("xb") as file:
            header.write_to(file)
        voxels = Voxels(self._plain, header.get_data_offset(), shape, header.get_data_dtype())
        claim(self._plain, voxels.end)
        return ChunkSink(voxels, self.path)

    def finish(self) -> None:
        if self._plain != self.hidden:
            with self._plain.open("rb") as plain, self.hidden.open("xb") as file:
                with gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0) as compressed:
                    shutil.copyfileobj(plain, compressed, 1 << 20)
            remove_file(self._plain)
        super().finish()

    def discard(self) -> None:
        remove_file(self._plain)
        super().discard()

    def _header(self, shape: Shape, dtype: DType) -> Any:
        """A new header, so that nothing but the geometry comes from the source."""
        metadata, sizes = self.metadata, shape or (1,)
        while not metadata.axes and len(sizes) > 1 and sizes[0] == 1:
            sizes = sizes[1:]
        if kind(dtype) == "t" or len(sizes) > _MOST_AXES or not all(sizes):
            raise InputError(f"NIfTI cannot hold {type_name(dtype)} {shape}; use .npy")
        nibabel, source = self._nibabel, metadata.header
        was_second = isinstance(source, NiftiHeader) and source.fields["magic"] == b"n+2"
        is_second = was_second or max(sizes) > _LONGEST_NIFTI_1_AXIS
        header = nibabel.Nifti2Header() if is_second else nibabel.Nifti1Header()
        header.set_data_shape(sizes)
        header.set_data_dtype({BOOL: UINT8, FLOAT16: FLOAT32}.get(dtype, saved_type(dtype)))
        header.set_slope_inter(1, 0)
        place(header, metadata if metadata.axes else Metadata())
        return header
