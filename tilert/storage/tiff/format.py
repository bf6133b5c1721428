"""TIFF as a Format."""

from pathlib import Path

from tilert.storage import images
from tilert.storage.format import Format, FormatWriter
from tilert.storage.metadata import Described, Metadata
from tilert.storage.tiff.reading import has_tifffile, read_tiff
from tilert.storage.tiff.writing import TiffWriter


def read(path: Path, name: str | None) -> Described:
    cells, picture = read_tiff(path, as_picture=False), read_tiff(path, as_picture=True)
    assert cells is not None
    if picture is None:
        return Described(cells)
    axes = "yxc"[: len(cells.shape)] if cells.shape[:2] == picture.shape[:2] else "cyx"
    return Described(cells, Metadata(axes, is_picture=True))


def writer(path: Path, metadata: Metadata) -> FormatWriter:
    return (TiffWriter if has_tifffile() else images.ImageWriter)(path, metadata)


FORMATS = (Format((".tif", ".tiff", ".btf"), read, writer, images.arrange, is_for_images=True),)
