"""Opens a node, which is Zarr's word for an array or a group, by its path or its URL."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilert.errors import InputError
from tilert.storage.faults import imported
from tilert.storage.urls import ZARR_DOCUMENTS, Location, Url


def import_zarr() -> Any:
    return imported("zarr", "Zarr", "large")


def is_store(path: Path) -> bool:
    """Whether it is the folder of a Zarr array or group, whatever its name."""
    return path.is_dir() and any((path / name).is_file() for name in ZARR_DOCUMENTS)


def is_group(node: Any) -> bool:
    return isinstance(node, import_zarr().Group)


def open_node(place: Location) -> Any:
    """The array or group, for reading, or None if there is none."""
    if isinstance(place, Url):
        return _open_url(place)
    if not is_store(place):
        return None
    node = import_zarr().open(place.absolute(), mode="r")
    return _nested(node) if _is_flat(node) and (place / "0").is_dir() else node


def optional_node(place: Location) -> Any:
    """As `open_node`, for a node that need not exist, and that one may have no right to read."""
    with suppress(PermissionError):
        return open_node(place)
    return None


def _open_url(url: Url) -> Any:
    """Asks for one document at a time, since a bucket may answer 403 for those that it lacks."""
    zarr = import_zarr()
    from tilert.storage.zarrs.remote import UrlStore

    if (found := _first_document(url)) is None:
        return None
    name, document = found
    store, version = UrlStore(url, name), 3 if name == "zarr.json" else 2
    if name == ".zgroup" or document.get("node_type") == "group":
        return zarr.open_group(store, mode="r", zarr_format=version, use_consolidated=False)
    array = zarr.open_array(store, mode="r", zarr_format=version)
    if _is_flat(array) and "dimension_separator" not in document:
        with suppress(FileNotFoundError, PermissionError):
            (url / "/".join("0" * array.ndim)).read_bytes()
            return _nested(array)
    return array


def _first_document(url: Url) -> tuple[str, dict[str, Any]] | None:
    """The name and the contents of the file that describes a node."""
    refusal = None
    for name in ZARR_DOCUMENTS:
        try:
            return name, dict(json.loads((url / name).read_bytes()))
        except FileNotFoundError:
            continue
        except PermissionError as error:
            refusal = error
        except (json.JSONDecodeError, UnicodeDecodeError, TypeError):
            raise InputError(f"it is not a Zarr array: its {name} is not valid JSON") from None
    if refusal:
        raise refusal
    return None


def _is_flat(node: Any) -> bool:
    """Whether it is an array of version 2 that claims to have chunks with names such as `0.0`."""
    return getattr(node.metadata, "dimension_separator", None) == "." and node.ndim > 1


def _nested(array: Any) -> Any:
    """The array with chunks named as `0/0`, which early OME-Zarr writers used without saying so.

    Zarr would find none of those chunks, and read the whole array as fill values.
    """
    zarr, metadata = import_zarr(), replace(array.metadata, dimension_separator="/")
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))
