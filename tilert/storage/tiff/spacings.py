"""The sizes of a file's cells, from OME-XML, ImageJ's description or a slide scanner's tags."""

import re
from collections.abc import Iterator
from math import inf
from typing import Any, TypeAlias

from tilert.storage.metadata import Spacing
from tilert.storage.tiff import series, tags
from tilert.storage.tiff.units import unit_name

OME_ATTRIBUTES = {
    "x": "PhysicalSizeX",
    "y": "PhysicalSizeY",
    "z": "PhysicalSizeZ",
    "t": "TimeIncrement",
}
"""The attribute of OME's Pixels for each axis. That of its unit has "Unit" appended."""
_MICROMETRES_IN_AN_INCH = 25400
_SCANNED_SIZE = re.compile(r"""(?:\|\s*MPP\s*=\s*|\bScanRes=["'])([\d.,]+)""")
"""A pixel's size in micrometres, as Aperio and Ventana give it."""

_Sizes: TypeAlias = Iterator[tuple[str, Any, str]]
"""An axis, its size as the file has it or None, and the file's spelling of the unit."""


def spacings_of(file: Any, stack: Any, *, has_pyramid: bool) -> dict[str, Spacing]:
    """A size that is no positive number is left out."""
    if file.is_ome:
        sizes = _of_ome(file.ome_metadata, stack.name)
    elif file.is_imagej:
        sizes = _of_imagej(file.imagej_metadata or {}, stack.keyframe)
    elif has_pyramid or stack.kind in series.SLIDES:
        sizes = _of_slide(stack.keyframe)
    else:
        return {}
    spacings = {}
    for axis, given, unit in sizes:
        try:
            size = float(str(given).replace(",", "."))
        except ValueError:
            continue
        if 0 < size < inf:
            spacings[axis] = Spacing(size, unit_name(unit))
    return spacings


def _of_ome(xml: str, name: str) -> _Sizes:
    from xml.etree import ElementTree

    try:
        images = ElementTree.fromstring(xml).findall("{*}Image")
    except ElementTree.ParseError:
        return
    named = [image for image in images if image.get("Name") == name]
    for image in (named or images)[:1]:
        for pixels in image.findall("{*}Pixels"):
            for axis, key in OME_ATTRIBUTES.items():
                yield axis, pixels.get(key), pixels.get(f"{key}Unit", "s" if axis == "t" else "um")


def _of_imagej(described: dict[str, Any], page: Any) -> _Sizes:
    unit, dots = str(described.get("unit", "")), tags.resolution(page.tags.valueof)
    if dots and (unit or dots != (1, 1)):
        yield "x", 1 / dots[0], unit
        yield "y", 1 / dots[1], str(described.get("yunit", unit))
    # ImageJ leaves out a spacing of one unit.
    yield "z", described.get("spacing", 1 if unit else None), str(described.get("zunit", unit))
    yield "t", described.get("finterval"), str(described.get("tunit", "s"))


def _of_slide(page: Any) -> _Sizes:
    """A resolution in inches is taken for that of a print, and not for the specimen's."""
    packet = page.tags.valueof("XMP")
    text = page.description + (packet.decode(errors="replace") if isinstance(packet, bytes) else "")
    dots = tags.dots_per_inch(page.tags.valueof)
    if match := _SCANNED_SIZE.search(text):
        yield from ((axis, match[1], "um") for axis in "xy")
    elif dots and page.tags.valueof(tags.RESOLUTION_UNIT, tags.INCH) != tags.INCH:
        for axis, count in zip("xy", dots, strict=True):
            yield axis, _MICROMETRES_IN_AN_INCH / count, "um"
