"""Arrays in files. A file's suffix says its format, and every fault is an InputError."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tilert.errors import InputError
from tilert.region import Array
from tilert.storage import arrays, images
from tilert.storage.atomic import replacing

SUFFIXES = (".npy", ".npz", *images.FORMATS)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in images.FORMATS


def is_archive(path: Path) -> bool:
    """Whether the file holds any number of arrays, by name."""
    return path.suffix.lower() == ".npz"


def files_in(path: Path) -> list[Path]:
    """The arrays and images in a folder, by name, hidden ones aside. A file stands for itself."""
    with _failing_to("read", path):
        if not path.is_dir():
            return [path]
        found = [x for x in path.iterdir() if x.suffix.lower() in SUFFIXES and x.name[0] != "."]
        if not found:
            raise InputError(f"the folder has no file that ends in {', '.join(SUFFIXES)}")
        return sorted(found)


def read(path: Path, name: str | None = None) -> Array:
    """An array, which may be memory-mapped and of either byte order.

    An image is (height, width, channels). From an archive of several arrays, `name` picks one.
    """
    with _failing_to("read", path):
        _check_source(path)
        if is_image(path):
            return images.read(path)
        return arrays.read_npz(path, name) if is_archive(path) else arrays.read_npy(path)


def check_destination(path: Path) -> None:
    """Raises what can be known before the work that `write` would raise after it."""
    with _failing_to("write", path):
        _check_suffix(path)
        if path.is_dir():
            raise InputError("it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"there is no folder {path.parent}")


def write(files: Mapping[Path, Mapping[str, Array]]) -> None:
    """Writes files, of which none appears until all are whole. Only .npz takes several arrays."""
    with ExitStack() as pending:
        for path, named in files.items():
            check_destination(path)
            pending.enter_context(_failing_to("write", path, only=OSError))
            file = pending.enter_context(replacing(path))
            with _failing_to("write", path):
                if is_archive(path):
                    arrays.write_npz(file, named)
                elif len(named) != 1:
                    raise InputError(f"it holds one array, not {len(named)}; use .npz")
                elif is_image(path):
                    images.write(file, next(iter(named.values())), path.suffix.lower())
                else:
                    arrays.write_npy(file, next(iter(named.values())))
                file.flush()


def _check_source(path: Path) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise InputError("it is a folder" if path.is_dir() else "it is not a regular file")
    _check_suffix(path)
    if size == 0:
        raise InputError("the file is empty")


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"its name must end in one of {', '.join(SUFFIXES)}")


@contextmanager
def _failing_to(verb: str, path: Path, only: type[Exception] = Exception) -> Iterator[None]:
    """Decoders have no common error type: a damaged file can make them raise nearly any."""
    try:
        yield
    except only as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if verb == "read" and not isinstance(error, InputError) and not getattr(error, "errno", 0):
            cause = f"the file is damaged or cut off ({cause})"
        raise InputError(f"cannot {verb} {path}: {cause}") from error
