"""The interface of a file format. Each format's module has one `FORMAT`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tilert.dtypes import DType
from tilert.region import Array, Shape
from tilert.storage.atomic import Replacement
from tilert.storage.metadata import Described, Metadata
from tilert.storage.piecewise import Sink

MASK = "\0mask"
"""The name of the slot for a result's mask: uint8 rows by columns, where 0 is a missing pixel."""


class FormatWriter(Replacement, ABC):
    """Writes arrays in one format, to a file that stays hidden until it is published.

    Making one creates no file. If `metadata.axes` is not empty, it names the axes of the array, in
    the order that `Format.arrange` has chosen.
    """

    def __init__(self, path: Path, metadata: Metadata) -> None:
        super().__init__(path)
        self.metadata = metadata

    def chunks(self, name: str, shape: Shape, dtype: DType) -> Shape | None:
        """The chunks of the ChunkSink that `slot` will give, or None if it gives something else."""
        return None

    def is_mapped(self, dtype: DType) -> bool:
        """Whether `slot` will give a dense mapping of the file, with cells of this very type."""
        return False

    @abstractmethod
    def slot(self, name: str, shape: Shape, dtype: DType) -> Array | Sink:
        """Where an array is to be put. Raises if the format cannot hold it."""


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    """In lower case. Of all formats, the one with the longest suffix that fits takes a file."""
    read: Callable[[Any, str | None], Described]
    """Opens a Path, or a Url if `has_urls`. Of several arrays in it, the name picks one."""
    writer: Callable[[Path, Metadata], FormatWriter]
    arrange: Callable[[Metadata, Shape], str] | None = None
    """Given a result's named axes and their sizes, the order in which the file wants them.

    It may leave out axes of size 1, and add such. It raises InputError if the file cannot hold the
    result. A format for bare arrays has None.
    """
    is_for_images: bool = False
    """Whether a result is stored in 8 bits, unless the user asks for another type."""
    has_urls: bool = False
    has_masks: bool = False
    """Whether its writer has a slot called MASK, for a result that is georeferenced."""
