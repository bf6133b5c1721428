"""TIFF, OME-TIFF and the files of slide scanners, as Formats."""

import warnings
from pathlib import Path

from tilert.errors import InputError
from tilert.extras import install_command
from tilert.storage import images
from tilert.storage.faults import imported
from tilert.storage.format import Format, FormatWriter
from tilert.storage.metadata import Metadata
from tilert.storage.tiff import layout, ome
from tilert.storage.tiff.geo import GeoHeader
from tilert.storage.tiff.reading import has_tifffile, read
from tilert.storage.tiff.writing import TiffWriter

_USUAL = (".tif", ".tiff", ".btf")
"""The suffixes that Pillow writes too."""
_RARE = (".tf2", ".tf8", ".gtif", ".gtiff", ".geotiff", ".ptif", ".ptiff")
_OME = (".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf2", ".ome.tf8")
_SLIDES = (".svs", ".ndpi", ".scn", ".qptiff", ".bif")


def _writer(path: Path, metadata: Metadata) -> FormatWriter:
    if has_tifffile() or path.suffix.lower() not in _USUAL:
        imported("tifffile", f"writing {path.suffix}", "large")
        return TiffWriter(path, metadata)
    if isinstance(metadata.header, GeoHeader):
        message = f"{path} keeps its source's place on Earth only after {install_command('large')}"
        warnings.warn(message, RuntimeWarning, 2)
    return images.ImageWriter(path, metadata)


def _ome_writer(path: Path, metadata: Metadata) -> FormatWriter:
    """OME cannot describe an array whose axes have no names, so that becomes a plain TIFF."""
    is_described = metadata.axes and has_tifffile()
    return ome.OmeWriter(path, metadata) if is_described else _writer(path, metadata)


def _refuse(path: Path, metadata: Metadata) -> FormatWriter:
    raise InputError(f"{path.suffix} is a scanner's format, which is only read; use .ome.tif")


FORMATS = (
    Format(
        _USUAL + _RARE,
        read,
        _writer,
        layout.arrange,
        is_for_images=True,
        has_urls=True,
        has_masks=True,
    ),
    Format(_OME, read, _ome_writer, ome.arrange, is_for_images=True, has_urls=True),
    Format(_SLIDES, read, _refuse, layout.arrange, is_for_images=True, has_urls=True),
)
