"""TIFF as a Format."""

from pathlib import Path

from tilert.storage import images
from tilert.storage.format import Format, FormatWriter
from tilert.storage.metadata import Metadata
from tilert.storage.tiff.reading import has_tifffile, read
from tilert.storage.tiff.writing import TiffWriter


def writer(path: Path, metadata: Metadata) -> FormatWriter:
    return (TiffWriter if has_tifffile() else images.ImageWriter)(path, metadata)


FORMATS = (Format((".tif", ".tiff", ".btf"), read, writer, images.arrange, True, has_urls=True),)
