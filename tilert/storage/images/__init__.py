"""Pictures, through Pillow, which is imported only when it is needed.

A picture's channels are grey or RGB, perhaps followed by alpha.
"""

from tilert.storage.format import Format
from tilert.storage.images.kinds import KINDS
from tilert.storage.images.pixels import as_saved, stretched
from tilert.storage.images.reading import described, read
from tilert.storage.images.writing import ImageWriter, arrange

__all__ = ["FORMAT", "ImageWriter", "arrange", "as_saved", "read", "stretched"]

_SUFFIXES = tuple(suffix for suffix, kind in KINDS.items() if kind.name != "TIFF")
FORMAT = Format(_SUFFIXES, described, ImageWriter, arrange, is_for_images=True)
