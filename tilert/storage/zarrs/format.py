"""Zarr as Formats. The first also takes a Zarr folder of any other name."""

from tilert.storage.format import Format
from tilert.storage.zarrs.arrays import OME_SUFFIX, ZarrWriter
from tilert.storage.zarrs.images import OmeZarrWriter, arrange
from tilert.storage.zarrs.reading import read

FORMATS = (
    Format((".zarr",), read, ZarrWriter, has_urls=True),
    Format((OME_SUFFIX,), read, OmeZarrWriter, arrange, has_urls=True),
)
