"""Which TIFF files Pillow reads faithfully.

Pillow maps a file onto one of its few image modes, and says nothing where that loses pages or bands
or garbles samples. Such files are recognised here by their tags, and refused.
"""

import re
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.storage.tiff.tags import IS_MASK, REDUCED

_NEW_SUBFILE_TYPE, _BITS_PER_SAMPLE, _COMPRESSION, _PHOTOMETRIC = 254, 258, 259, 262
_DESCRIPTION, _SAMPLES_PER_PIXEL, _PLANAR_CONFIGURATION = 270, 277, 284
_EXTRA_SAMPLES, _SAMPLE_FORMAT, _IMAGE_DEPTH, _METAMORPH_PLANES = 338, 339, 32997, 33629
_TILE_WIDTH, _TILE_LENGTH = 322, 323

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE = 0, 1, 2, 3
"""Values of the Photometric tag."""
_PREMULTIPLIED_ALPHA = 1
"""A value of the ExtraSamples tag."""
_SAMPLE_KINDS = {1: "u", 2: "i", 3: "f"}

_DESCRIBES_MICROSCOPY = re.compile(r"^ImageJ=|OME>\s*$")
_DESCRIBES_A_STACK = re.compile(
    r"^ImageJ=.*\bimages=(?!1\b)"  # ImageJ
    r'|"truncated": true'  # tifffile
    r"|<(\w+:)?TiffData\b.*<(\w+:)?TiffData\b|<(\w+:)?BinaryOnly\b",  # OME-TIFF in several files
    re.DOTALL,
)


def check_single_picture(path: Path) -> None:
    """Raises unless the file's first page is all that it holds, overviews aside."""
    first, *others = _directories(path)
    kinds = [tags.get(_NEW_SUBFILE_TYPE, 0) for tags in others]
    if any(kind & IS_MASK for kind in kinds):
        raise InputError("it has a mask, which Pillow cannot read")
    if further := sum(not kind & REDUCED for kind in kinds):
        raise InputError(f"it has {further + 1} pages, and Pillow gives only one")
    is_volume = first.get(_IMAGE_DEPTH, 1) != 1 or _METAMORPH_PLANES in first
    if is_volume or _DESCRIBES_A_STACK.search(str(first.get(_DESCRIPTION, ""))):
        raise InputError("it is a stack of planes, and Pillow gives only one")


def first_tags(path: Path) -> dict[int, Any]:
    """The tags of the first page, by their codes."""
    with closing(_directories(path)) as directories:
        return dict(next(directories))


def is_direct(tags: dict[int, Any]) -> bool:
    """Whether Pillow gives a page's samples as they are stored, and not as colours."""
    return tags.get(_PHOTOMETRIC) in (_BLACK_IS_ZERO, _RGB) and _first(tags, _BITS_PER_SAMPLE) >= 8


def tile_size(image: Any) -> tuple[int, int]:
    """The width and height of an opened TIFF's tiles, or zeros. They may exceed the picture's."""
    return int(image.tag_v2.get(_TILE_WIDTH, 0)), int(image.tag_v2.get(_TILE_LENGTH, 0))


def checked_type(image: Any) -> DType | None:
    """Raises if Pillow would change the samples of an opened TIFF. Else gives their stored type.

    Pillow has no modes for int8, int16 and uint32, but a cast to those gives back the values. The
    type is None for unsigned samples of up to 16 bits, which need no cast.
    """
    tags = image.tag_v2
    bits, bands = _first(tags, _BITS_PER_SAMPLE), tags.get(_SAMPLES_PER_PIXEL, 1)
    kind = _SAMPLE_KINDS[_first(tags, _SAMPLE_FORMAT)]
    is_compressed = tags.get(_COMPRESSION, 1) != 1
    if not is_compressed:
        _check_coverage(image, bands if tags.get(_PLANAR_CONFIGURATION) == 2 else 1)
    if len(image.getbands()) < bands:
        raise InputError(f"Pillow would give only {len(image.getbands())} of its {bands} bands")
    if bits > 8 and bands > 1 and image.mode not in ("RGB", "RGBA"):
        raise InputError(f"Pillow would cut its {bits}-bit {image.mode} samples to 8 bits")
    if bits > 8 and kind != "u" and is_compressed and tags.prefix == b"MM":
        raise InputError("Pillow would swap the bytes of its big-endian samples")
    is_mapped = bits == 8 and tags.get(_PHOTOMETRIC) in (_WHITE_IS_ZERO, _PALETTE)
    if is_mapped and _DESCRIBES_MICROSCOPY.search(str(tags.get(_DESCRIPTION, ""))):
        raise InputError("Pillow would give the colours of its lookup table, and not its values")
    if image.mode == "RGB" and not is_compressed and image.tile[0].args[0] == "RGBX":
        # Older releases of Pillow expect a fourth byte in each pixel of YCbCr.
        raise InputError("Pillow would garble its uncompressed YCbCr samples")
    if tags.get(_PLANAR_CONFIGURATION) == 2 and (bands > 1 or not is_compressed):
        is_plain = bits == 8 and image.mode in ("L", "P", "RGB", "RGBA", "CMYK")
        is_inverted = tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        is_native_word = bits == 32 and tags.prefix == b"II"
        if (is_inverted or not is_plain) and not is_native_word:
            raise InputError(f"Pillow would garble its separate planes of {bits}-bit samples")
    if _is_taken_for_premultiplied(image) and (bits > 8 or np.asarray(image)[..., -1].min() < 255):
        raise InputError("Pillow would divide its colours by its last band")
    return np.dtype(f"{kind}{bits // 8}") if kind != "u" or bits > 16 else None


def _check_coverage(image: Any, planes: int) -> None:
    """Pillow leaves blank whatever no tile or strip holds, however large the picture is."""
    boxes = (tile.extents for tile in image.tile)
    held = sum((right - left) * (bottom - top) for left, top, right, bottom in boxes)
    if held < (needed := planes * image.width * image.height):
        raise InputError(f"its tiles or strips hold only {held:,} of {needed:,} pixels")


def _is_taken_for_premultiplied(image: Any) -> bool:
    """Pillow also takes a fourth plane that the tags do not explain for premultiplied alpha."""
    tags = image.tag_v2
    if _EXTRA_SAMPLES in tags:
        return _PREMULTIPLIED_ALPHA in tags[_EXTRA_SAMPLES]
    return bool(image.mode == "RGBA" and tags.get(_PLANAR_CONFIGURATION) == 2)


def _first(tags: Any, tag: int) -> int:
    """The first of a tag's values for each band. The default is 1."""
    return int(tags.get(tag, (1,))[0])


def _directories(path: Path) -> Generator[Any, None, None]:
    """The tags of each page. `Image.seek` would fail on a page that Pillow has no mode for."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    with path.open("rb") as file:
        header = file.read(16)
        header = header if header[2:3] == b"+" else header[:8]  # a BigTIFF's header is longer
        offset, seen = ImageFileDirectory_v2(header).next, {0}
        while offset not in seen:
            seen.add(offset)
            file.seek(offset)
            tags = ImageFileDirectory_v2(header)
            tags.load(file)
            yield tags
            offset = tags.next
