"""All formats, by the endings of their files' names."""

from tilert.storage import arrays, images, nifti, sound
from tilert.storage.tiff import format as tiff
from tilert.storage.zarrs import format as zarrs

_FORMATS = (
    arrays.NPY,
    arrays.NPZ,
    *zarrs.FORMATS,
    *tiff.FORMATS,
    images.FORMAT,
    nifti.FORMAT,
    sound.FORMAT,
)
SUFFIXES = {suffix: each for each in _FORMATS for suffix in each.suffixes}
