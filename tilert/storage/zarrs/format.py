"""Zarr as Formats. The first also takes a Zarr folder of any other name."""

from tilert.storage.format import Format
from tilert.storage.zarrs.arrays import ZarrWriter, read

FORMATS = (Format((".zarr",), read, ZarrWriter),)
