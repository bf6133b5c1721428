"""The Metadata of a file that tifffile has opened."""

from typing import Any

from tilert.storage.metadata import UNNAMED, Metadata
from tilert.storage.tiff import geo, series, tags
from tilert.storage.tiff.spacings import spacings_of

_LETTERS = {"T": "t", "Z": "z", "C": "c", "S": "c", "Y": "y", "X": "x"}
"""By tifffile's letter, in which S stands for the samples of a page."""


def metadata_of(file: Any, stacks: list[Any]) -> Metadata:
    page, axes, has_pyramid = stacks[0].keyframe, _axes(stacks), series.has_pyramid(file, stacks)
    with series.reopened(page):
        header, values = geo.header_of(page), page.tags.valueof
        spacings = spacings_of(file, stacks[0], has_pyramid=has_pyramid)
        return Metadata(
            axes,
            is_picture=series.is_picture(stacks),
            has_pyramid=has_pyramid,
            nodata=tags.nodata_of(values, page.dtype),
            is_georeferenced=header is not None,
            spacings={axis: spacing for axis, spacing in spacings.items() if axis in axes},
            colour_profile=tags.colour_profile(values),
            dots_per_inch=tags.dots_per_inch(values),
            header=header,
        )


def _axes(stacks: list[Any]) -> str:
    shape, page = series.shape_of(stacks), stacks[0].keyframe
    given = stacks[0].axes.upper().rjust(len(shape), UNNAMED)
    if "C" in given and "S" in given:
        given = given.replace("C" if shape[given.index("S")] > 1 else "S", UNNAMED)
    letters = [_LETTERS.get(letter, UNNAMED) for letter in given]
    if series.is_picture(stacks):
        # tifffile stores three planes as the colours of one page, whatever they were called.
        for axis, letter in zip(series.page_axes(shape, page.shaped), "czyxc", strict=True):
            if axis is not None:
                letters = [UNNAMED if x == letter else x for x in letters]
                letters[axis] = letter
    return "".join(UNNAMED if x in letters[n + 1 :] else x for n, x in enumerate(letters))
