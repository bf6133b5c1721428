"""Turns the `-o [NAME=]FILE` arguments of `tilert run` into the files to write."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from tilert import storage
from tilert.cli.console import counted
from tilert.cli.inputs import split_name
from tilert.errors import InputError
from tilert.model.arguments import output_names, quoted
from tilert.model.base import Model
from tilert.storage.registry import SUFFIXES
from tilert.storage.urls import Location

OutputFiles = dict[Path, tuple[str, ...]]
"""The tensors that go into each file."""


def wants_folder(arguments: Sequence[str]) -> bool:
    """Whether some argument names a folder. A Zarr array counts as a file."""
    paths = [(x, _split(x)[1]) for x in arguments]
    folders = (path for text, path in paths if text.endswith(("/", os.sep)) or path.is_dir())
    return not all(map(storage.is_zarr, folders))


def for_one_run(
    model: Model, arguments: Sequence[str], sources: Collection[Location]
) -> OutputFiles:
    """Files without a name take the outputs in order. One .npz takes them all.

    None may be one of the `sources`, or lie inside one.
    """
    pairs = list(map(_split, arguments))
    declared = output_names(model, None)
    unnamed = [path for name, path in pairs if name is None]
    if len(unnamed) == 1 and storage.is_archive(unnamed[0]):
        unnamed *= len(declared)
    if unnamed and len(unnamed) != len(declared):
        raise InputError(
            f"the model has {counted(len(declared), 'output')} ({quoted(declared)}). "
            "Give -o NAME=FILE for those that you want, or one .npz file for all."
        )
    found: OutputFiles = {}
    named = ((name, path) for name, path in pairs if name is not None)
    for name, path in (*zip(declared, unnamed, strict=False), *named):
        storage.check_destination(path)
        if path in found and not storage.is_archive(path):
            raise InputError(f"{path} is given twice; only a .npz file holds several arrays")
        found[path] = found.get(path, ()) + output_names(model, name)
    _refuse_overwriting(sources, [found])
    return found


def for_many_runs(
    model: Model, arguments: Sequence[str], suffix: str | None, sources: Sequence[Location]
) -> list[OutputFiles]:
    """For each source, a file of its stem in each folder. Makes the folders."""
    stems = Counter(map(_stem, sources))
    bases = [_stem(source) if stems[_stem(source)] == 1 else source.name for source in sources]
    if arguments and (repeated := [base for base, count in Counter(bases).items() if count > 1]):
        raise InputError(f"several inputs are called {repeated[0]}, so their outputs would collide")
    folders: OutputFiles = {}
    for name, folder in map(_split, arguments):
        has_file_name = storage.suffix_of(folder) and not folder.is_dir()
        if has_file_name or storage.is_zarr(folder):
            raise InputError(f"with several inputs, -o is a folder, not a file such as {folder}")
        folders[folder] = folders.get(folder, ()) + output_names(model, name)
    found: list[OutputFiles] = [{} for _ in sources]
    for folder, names in folders.items():
        ending = f".{suffix.lstrip('.')}" if suffix else ".npy" if len(names) == 1 else ".npz"
        if ending.lower() not in SUFFIXES:
            raise InputError(f"--out-format must be {storage.USUAL_SUFFIXES}")
        if len(names) > 1 and not storage.is_archive(Path(f"x{ending}")):
            raise InputError(f"a {ending} file holds one of {quoted(names)}: give -o NAME=FOLDER")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
        for destinations, base in zip(found, bases, strict=True):
            stem = base.removesuffix(".ome") if ending.startswith(".ome.") else base
            stem = base if stem in bases else stem
            destinations[folder / f"{stem}{ending}"] = names
    _refuse_overwriting(sources, found)
    return found


def _stem(source: Location) -> str:
    return Path(source.name.removesuffix(".gz")).stem


def _refuse_overwriting(sources: Collection[Location], destinations: Sequence[OutputFiles]) -> None:
    read = {Path(os.path.realpath(source)) for source in sources if isinstance(source, Path)}
    for path in (path for files in destinations for path in files):
        real = Path(os.path.realpath(path))
        if not read.isdisjoint([real, *real.parents]):
            raise InputError(f"{path} is an input; write the output somewhere else")


def _split(argument: str) -> tuple[str | None, Path]:
    """Splits `[NAME=]FILE`. An "=" in the name of a folder that exists belongs to the path."""
    return split_name(argument, lambda path: "=" in str(path.parent) and path.parent.is_dir())
