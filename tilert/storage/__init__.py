"""Arrays in files. The names here are those of `access.py`, which imports every format.

They load on first use, since workers and most Sessions need only a few small modules.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilert.storage.access import (
        USUAL_SUFFIXES,
        Writer,
        check_destination,
        check_members,
        describe,
        files_in,
        format_of,
        is_archive,
        is_folder,
        is_tiff,
        is_zarr,
        read,
        reopen,
        suffix_of,
    )

__all__ = [
    "USUAL_SUFFIXES",
    "Writer",
    "check_destination",
    "check_members",
    "describe",
    "files_in",
    "format_of",
    "is_archive",
    "is_folder",
    "is_tiff",
    "is_zarr",
    "read",
    "reopen",
    "suffix_of",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("tilert.storage.access"), name)
    raise AttributeError(f"module 'tilert.storage' has no attribute {name!r}")
