"""Reads and writes any file. Its suffix says the format, and every failure is an InputError."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage import arrays
from tilert.storage.faults import failing_to
from tilert.storage.format import Format, FormatWriter
from tilert.storage.guard import unchanged
from tilert.storage.mapping import Mapping, memmap_of
from tilert.storage.metadata import Described, Metadata
from tilert.storage.piecewise import Sink, Source
from tilert.storage.registry import SUFFIXES
from tilert.storage.resuming import Identity, ResumingWriter
from tilert.storage.stamps import Stamp
from tilert.storage.tiff import format as tiff
from tilert.storage.urls import Location, Url
from tilert.storage.zarrs import arrays as zarrs

USUAL_SUFFIXES = ".npy, .npz, .zarr, .tif, .nii, .nii.gz, .wav, .flac, .png, .jpg or their like"


def suffix_of(place: Location) -> str:
    """The longest ending of its name that is a format's, in lower case, or else the empty text."""
    return max(filter(place.name.lower().endswith, SUFFIXES), key=len, default="")


def format_of(place: Location) -> Format:
    """A Zarr folder may have any name, and so may the part of a group that a URL names."""
    suffix = suffix_of(place)
    if is_zarr(place) and not suffix.endswith(".zarr"):
        return SUFFIXES[".zarr"]
    if not suffix:
        raise InputError(f"its name must end in {USUAL_SUFFIXES}")
    return SUFFIXES[suffix]


def is_tiff(place: Location) -> bool:
    return SUFFIXES.get(suffix_of(place)) in tiff.FORMATS


def is_archive(path: Location) -> bool:
    """Whether the file takes any number of arrays, by name."""
    return suffix_of(path) == ".npz"


def is_zarr(place: Location) -> bool:
    if suffix_of(place).endswith(".zarr"):
        return True
    if isinstance(place, Url):
        return not suffix_of(place)
    with suppress(OSError):
        return zarrs.is_store(place)
    return False


def is_folder(place: Location) -> bool:
    """Whether it is a plain folder. The folder of a Zarr array counts as a file."""
    return isinstance(place, Path) and place.is_dir() and not is_zarr(place)


def files_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's files of a known format, and the rest: by name, and without hidden ones."""
    with failing_to("read", folder):
        entries = sorted(x for x in folder.iterdir() if x.name[0] != ".")
        if not (found := [x for x in entries if suffix_of(x)]):
            raise InputError(f"the folder has no file that ends in {USUAL_SUFFIXES}")
        return found, [x for x in entries if not suffix_of(x)]


def read(path: Path, name: str | None = None) -> Array | Source:
    """An array in the shape that it was saved in; it may be mapped, and of either byte order.

    Only pictures that Pillow decodes are held whole. Of several arrays, `name` picks one.
    """
    return describe(path, name).cells


def describe(place: Location, name: str | None = None) -> Described:
    """As `read`, with the file's metadata. The cells are stamped, so that a change is noticed.

    A Zarr array gets no stamp, since `Chunks` watches its own folder.
    """
    with failing_to("read", place):
        if isinstance(place, Url) and not format_of(place).has_urls:
            raise InputError("only Zarr and TIFF are read by URL; download it first")
        if isinstance(place, Url) or (place.stat() and is_zarr(place)):
            return format_of(place).read(place, name)
        stamps = [(place.absolute(), stamp := _checked_stamp(place))]
        with unchanged(stamps):
            described = format_of(place).read(place, name)
        for cells in (described.cells, described.mask):
            if isinstance(cells, Source):
                cells.stamps = (*stamps, *((x, Stamp.of(x)) for x in cells.other_files))
            elif cells is not None and (memmap := memmap_of(cells)) is not None:
                cast(Mapping, memmap.base).stamp = stamp
        return described


def _checked_stamp(path: Path) -> Stamp:
    stamp = Stamp.of(path)
    _check_regular(path)
    format_of(path)
    if stamp.size == 0:
        raise InputError("the file is empty")
    return stamp


def check_members(path: Path, names: Sequence[str]) -> None:
    """Raises unless an archive has an array of each name. `read` would take a lone one for any."""
    with failing_to("read", path):
        _checked_stamp(path)
        arrays.check_members(path, names)


def reopen(path: Path, names: Sequence[str]) -> Sequence[Any]:
    """Like `read` for each name, but a Zarr array is given as one."""
    if is_zarr(path):
        return [zarrs.open_array(path, name) for name in names]
    with failing_to("read", path):
        if is_archive(path):
            return arrays.read_members(path, names)
        return [format_of(path).read(path, name).cells for name in names]


def check_destination(path: Path) -> None:
    """Raises if no array could be written to `path`, whatever its shape and type."""
    with failing_to("write", path):
        if is_zarr(path):
            zarrs.import_zarr()
            if path.exists() and not (path.is_dir() and zarrs.is_replaceable(path)):
                raise InputError(
                    "it exists, and is not a single Zarr array or image; choose another name"
                )
        else:
            format_of(path).writer(path, Metadata())
            if path.exists():
                _check_regular(path)
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent}")


class Writer(ExitStack):
    """Writes several files, of which none appears until `publish`. Leaving it removes the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Path, FormatWriter] = {}

    def slot(
        self,
        path: Path,
        name: str,
        shape: Shape,
        dtype: DType,
        metadata: Metadata | None = None,
        identity: Identity | None = None,
    ) -> Array | Sink:
        """Where to put an array for a checked destination. Only an archive takes several.

        With an `identity`, a Zarr array keeps its unfinished work. See `resuming.py`.
        """
        with failing_to("write", path):
            if (file := self._files.get(key := path.resolve())) is None:
                file = format_of(path).writer(path, metadata or Metadata())
                file = self._files[key] = ResumingWriter(file, identity) if identity else file
                self.callback(file.discard)
            return file.slot(name, shape, dtype)

    def publish(self) -> None:
        for file in self._files.values():
            with failing_to("write", file.path):
                file.finish()
        for file in self._files.values():
            with failing_to("write", file.path):
                file.publish()


def _check_regular(path: Path) -> None:
    if not path.is_file():
        raise InputError("it is a folder" if path.is_dir() else "it is not a regular file")
