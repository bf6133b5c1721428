"""Opens a NIfTI file. Its cells have nibabel's shape and order, and are real values."""

import gzip
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from tilert.errors import InputError
from tilert.storage.boxes import sizes
from tilert.storage.chunked import Chunks
from tilert.storage.faults import failing_to, imported
from tilert.storage.metadata import UNNAMED, Described, Metadata
from tilert.storage.nifti.geometry import NiftiHeader, spacings_of
from tilert.storage.nifti.voxels import Voxels
from tilert.storage.piecewise import Pieces, Source, boxes

_GZIP_SIGNATURE = b"\x1f\x8b"
_LONGEST_HEADER_BYTES = 540


def import_nibabel() -> Any:
    return imported("nibabel", "NIfTI", "nifti")


def read(path: Path, name: str | None) -> Described:
    with path.open("rb") as file:
        is_compressed = file.read(2) == _GZIP_SIGNATURE
    with gzip.open(path) if is_compressed else path.open("rb") as stream:
        header = _parsed(stream.read(_LONGEST_HEADER_BYTES))
    voxels = _voxels(path.absolute(), header)
    if not is_compressed and (size := path.stat().st_size) < voxels.end:
        raise ValueError(f"it has {size:,} of {voxels.end:,} bytes")
    axes = ("xyztc" + UNNAMED * 2)[: len(voxels.shape)]
    spacings = spacings_of(header, axes)
    metadata = Metadata(axes, is_measured=True, spacings=spacings, header=NiftiHeader(header))
    return Described(_Compressed(voxels) if is_compressed else Chunks(voxels, path), metadata)


def _parsed(start: bytes) -> Any:
    nibabel = import_nibabel()
    for version in (nibabel.Nifti2Header, nibabel.Nifti1Header):
        block = start[: version.sizeof_hdr]
        is_whole = len(block) == version.sizeof_hdr
        if is_whole and version(block, check=False)["magic"] == version.single_magic:
            return version(block)
    raise InputError("it does not start with a whole NIfTI-1 or NIfTI-2 header")


def _voxels(path: Path, header: Any) -> Voxels:
    dtype, shape = header.get_data_dtype(), header.get_data_shape()
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise InputError(
            f"its voxels are {header.get_value_label('datatype')}, and only real numbers of up to "
            "64 bits are read; save their parts along a fourth axis"
        )
    if min(shape) < 1:
        raise ValueError(f"its header gives the shape {shape}")
    slope, intercept = header.get_slope_inter()
    scaling = None if slope is None or (slope, intercept) == (1, 0) else (slope, intercept)
    return Voxels(
        path, max(header.get_data_offset(), header.single_vox_offset), shape, dtype, scaling
    )


class _Compressed(Source):
    """The voxels of a .nii.gz file, which can only be read from start to end."""

    def __init__(self, voxels: Voxels) -> None:
        super().__init__(voxels.shape, voxels.dtype)
        self.path, self._voxels = voxels.path, voxels

    def pieces(self) -> Pieces:
        voxels, stored_type = self._voxels, self._voxels.stored_type
        with failing_to("read", self.path), gzip.open(voxels.path) as file:
            file.seek(voxels.offset)
            for box in boxes(voxels.shape[::-1], self.dtype.itemsize):
                shape = sizes(box)
                data = file.read(nbytes := prod(shape) * stored_type.itemsize)
                if len(data) < nbytes:
                    raise ValueError(f"it has {file.tell():,} of {voxels.end:,} bytes")
                yield box[::-1], voxels.real(np.ndarray(shape, stored_type, data)).T
            while file.read(1 << 20):  # gzip compares the checksum only at the end of the file.
                pass
