"""Arrays in files. A file's suffix says its format, and every failure is an InputError."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from tilert.dtypes import DType
from tilert.errors import InputError
from tilert.region import Array, Shape
from tilert.storage import arrays, chunked, images
from tilert.storage.atomic import FormatWriter
from tilert.storage.faults import failing_to
from tilert.storage.guard import unchanged
from tilert.storage.mapping import Mapping, memmap_of
from tilert.storage.piecewise import Sink, Source
from tilert.storage.stamps import Stamp
from tilert.storage.tiff.reading import has_masked_pixels, has_tifffile, read_tiff
from tilert.storage.tiff.writing import TiffWriter

SUFFIXES = (".npy", ".npz", ".zarr", *images.FORMATS)

Cells = TypeVar("Cells", bound=Array | Source | None)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in images.FORMATS and not is_zarr(path)


def is_tiff(path: Path) -> bool:
    return images.FORMATS.get(path.suffix.lower()) == "TIFF"


def is_archive(path: Path) -> bool:
    """Whether the file takes any number of arrays, by name."""
    return path.suffix.lower() == ".npz"


def is_zarr(path: Path) -> bool:
    with suppress(OSError):
        return path.suffix.lower() == ".zarr" or chunked.is_store(path)
    return False


def is_folder(path: Path) -> bool:
    """Whether it is a plain folder. The folder of a Zarr array counts as a file."""
    return path.is_dir() and not is_zarr(path)


def is_mapped(path: Path, dtype: DType) -> bool:
    """Whether a Writer's slot for this file is a mapping, with cells of this very type."""
    return path.suffix.lower() == ".npy" and arrays.saved_type(dtype) == dtype


def files_in(path: Path) -> list[Path]:
    """The arrays and images in a folder, by name, hidden ones aside. A file stands for itself."""
    with failing_to("read", path):
        if not is_folder(path):
            return [path]
        found = [x for x in path.iterdir() if x.suffix.lower() in SUFFIXES and x.name[0] != "."]
        if not found:
            raise InputError(f"the folder has no file that ends in {', '.join(SUFFIXES)}")
        return sorted(found)


def read(path: Path, name: str | None = None) -> Array | Source:
    """An array in the shape that it was saved in; it may be mapped, and of either byte order.

    Only pictures that Pillow decodes are held whole. Of several arrays, `name` picks one.
    """
    return _stamped(path, partial(_read, path, name))


def _read(path: Path, name: str | None) -> Array | Source:
    if is_zarr(path):
        return chunked.Chunks(chunked.open_array(path, name))
    if is_tiff(path) and (cells := read_tiff(path, as_picture=False)) is not None:
        return cells
    if is_image(path):
        return images.as_saved(images.read(path))
    return arrays.read_members(path, [name])[0] if is_archive(path) else arrays.read_npy(path)


def _stamped(path: Path, opener: Callable[[], Cells]) -> Cells:
    """Checks the file, calls `opener`, and stamps the result so that a later change is noticed.

    A Zarr array gets no stamp, since `Chunks` watches its own folder.
    """
    with failing_to("read", path):
        size = path.stat().st_size
        if is_zarr(path):
            return opener()
        _check_regular(path)
        _check_suffix(path)
        if size == 0:
            raise InputError("the file is empty")
        stamps = [(path.absolute(), stamp := Stamp.of(path))]
        with unchanged(stamps):
            cells = opener()
        if isinstance(cells, Source):
            cells.stamps = (*stamps, *((other, Stamp.of(other)) for other in cells.other_files))
        elif cells is not None and (memmap := memmap_of(cells)) is not None:
            cast(Mapping, memmap.base).stamp = stamp
        return cells


def check_members(path: Path, names: Sequence[str]) -> None:
    """Raises unless an archive has an array of each name. `read` would take a lone one for any."""
    _stamped(path, partial(arrays.check_members, path, names))


def read_picture(path: Path) -> Array | Source | None:
    """The pixels as (height, width, channels). None for an array, or for a stack of pictures."""
    if not is_image(path):
        return None
    reader = partial(read_tiff, as_picture=True) if is_tiff(path) else images.read
    return _stamped(path, partial(reader, path))


def masks_pixels(path: Path, cells: Array | Source) -> bool:
    """Whether a TIFF mask or a PNG colour key hides some of the `cells` that were read from it."""
    if not is_image(path):
        return False
    with failing_to("read", path):
        return has_masked_pixels(path) if is_tiff(path) else images.has_keyed_pixels(path, cells)


def reopen(path: Path, names: Sequence[str]) -> Sequence[Any]:
    """Like `read` for each name, but a Zarr array is given as one."""
    if is_zarr(path):
        return [chunked.open_array(path, name) for name in names]
    with failing_to("read", path):
        if is_archive(path):
            return arrays.read_members(path, names)
        return [_read(path, name) for name in names]


def check_destination(path: Path) -> None:
    """Raises if no array could be written to `path`, whatever its shape and type."""
    with failing_to("write", path):
        if is_zarr(path):
            chunked.import_zarr()
            if path.exists() and not (path.is_dir() and chunked.is_replaceable(path)):
                raise InputError("it exists, and is not a single Zarr array; choose another name")
        else:
            _check_suffix(path)
            if path.exists():
                _check_regular(path)
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent}")


class Writer(ExitStack):
    """Writes several files, of which none appears until `publish`. Leaving it removes the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Path, FormatWriter] = {}

    def slot(self, path: Path, name: str, shape: Shape, dtype: DType) -> Array | Sink:
        """Where to put an array for a checked destination. Only an archive takes several."""
        with failing_to("write", path):
            if (file := self._files.get(key := path.resolve())) is None:
                file = self._files[key] = _format_writer(path)
                self.callback(file.discard)
            return file.slot(name, shape, dtype)

    def publish(self) -> None:
        for file in self._files.values():
            with failing_to("write", file.path):
                file.finish()
        for file in self._files.values():
            with failing_to("write", file.path):
                file.publish()


def _format_writer(path: Path) -> FormatWriter:
    if is_zarr(path):
        return chunked.ZarrWriter(path)
    if is_tiff(path) and has_tifffile():
        return TiffWriter(path)
    if is_image(path):
        return images.ImageWriter(path)
    return arrays.NpzWriter(path) if is_archive(path) else arrays.NpyWriter(path)


def _check_regular(path: Path) -> None:
    if not path.is_file():
        raise InputError("it is a folder" if path.is_dir() else "it is not a regular file")


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"its name must end in one of {', '.join(SUFFIXES)}")
