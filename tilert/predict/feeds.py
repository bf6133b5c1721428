"""A command's inputs: from files, prepared as the model wants them, or random."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilert import storage
from tilert.cli.console import counted, say
from tilert.cli.options import Scaling
from tilert.dtypes import TEXT, kind, type_name
from tilert.errors import InputError
from tilert.model.arguments import by_port, fitted_shape, quoted
from tilert.model.base import Model, Port
from tilert.predict.adapted import Adapted, Preparation, Product
from tilert.predict.losses import check_statistics, warn_of_transparency
from tilert.predict.preparing import COLOURS, prepare_array, prepare_image, show_size
from tilert.region import Array, Shape
from tilert.runtime.ports import Input
from tilert.storage.guard import guarding


class Feed(NamedTuple):
    arrays: dict[str, Input]
    preparations: dict[str, Preparation]
    notes: list[str]
    """What was done to each input."""

    def adapt(self, model: Model, products: Sequence[Product] = ()) -> Model:
        """The model that takes `arrays`."""
        return Adapted(model, self.preparations, products)


def gather(
    model: Model, files: Sequence[str] | None, scaling: Scaling, shapes: Sequence[str] | None
) -> tuple[Model, dict[str, Input]]:
    """For commands whose files are optional: the model to run, and its inputs. Says what it did."""
    if files and shapes:
        raise InputError("--shape is for random inputs; a file has a shape of its own")
    if not files and scaling != Scaling():
        raise InputError("--mean, --std and --resize are for files, and none was given")
    if files:
        feed = read_files(model, assign_files(model.inputs, files), scaling)
    else:
        feed = random_feed(input_shapes(model.inputs, shapes or ()))
    for note in feed.notes:
        say(note)
    return feed.adapt(model), feed.arrays


def split_name(argument: str, is_whole: Callable[[Path], bool]) -> tuple[str | None, Path]:
    """From `[NAME=]FILE`. `is_whole` recognises a path that has "=" in it."""
    name, equals, rest = argument.partition("=")
    is_named = bool(equals) and not is_whole(Path(argument))
    if not (rest if is_named else argument):
        raise InputError(f'the argument "{argument}" names no file')
    # A shell leaves a "~" alone after most names.
    return (name, Path(os.path.expanduser(rest))) if is_named else (None, Path(argument))  # noqa: PTH111


def assign_files(ports: Sequence[Port], arguments: Sequence[str]) -> dict[str, Path]:
    """Files without a name go to the remaining inputs in order. One .npz may serve them all."""
    pairs = [split_name(argument, os.path.exists) for argument in arguments]
    unnamed = [path for name, path in pairs if name is None]
    files = {name: path for name, path in pairs if name is not None}
    if len(files) + len(unnamed) < len(pairs):
        raise InputError("an input is given twice")
    remaining = [port.name for port in ports if port.name not in files]
    if len(unnamed) == 1 and storage.is_archive(unnamed[0]):
        if len(remaining) > 1:
            storage.check_members(unnamed[0], remaining)
        unnamed *= max(1, len(remaining))
    if len(unnamed) > len(remaining):
        names = [port.name for port in ports]
        raise InputError(f"{counted(len(pairs), 'file')} are too many for inputs {quoted(names)}")
    files |= dict(zip(remaining, unnamed, strict=False))
    return {port.name: path for port, path in zip(ports, by_port(ports, files), strict=True)}


def read_files(
    model: Model, files: Mapping[str, Path], scaling: Scaling, *, is_remote: bool = False
) -> Feed:
    """If some are images, the scaling is for those alone.

    `is_remote` says that a cluster will read the files, so this process must not scan them.
    """
    pictures = {name: storage.read_picture(path) for name, path in files.items()}
    has_images = any(picture is not None for picture in pictures.values())
    if scaling.resize and not has_images:
        raise InputError("--resize is for images; arrays are taken as they are")
    feed = Feed({}, {}, [])
    for port in model.inputs:
        path, picture, steps = files[port.name], pictures[port.name], list[str]()
        array = stored = storage.read(path, port.name) if picture is None else picture
        source = f"{type_name(array.dtype)} {array.shape}"
        preparation: Preparation | None
        with guarding([array]):
            try:
                if picture is not None:
                    size, colours = show_size(*array.shape[:2]), COLOURS[array.shape[2]]
                    source = f"{size} {array.dtype.name} {colours} image"
                    array, preparation = prepare_image(port, array, scaling, steps)
                else:
                    preparation = prepare_array(
                        port, array, Scaling() if has_images else scaling, steps
                    )
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            warn_of_transparency(path, stored, preparation)
            if preparation and preparation.measures_floats:
                has_gaps = is_remote or check_statistics(path, array, preparation)
                preparation = replace(preparation, finite_only=has_gaps)
                steps += ["NaN and infinities left out of the statistics"] * has_gaps
        if preparation:
            feed.preparations[port.name] = preparation
        feed.arrays[port.name] = array
        feed.notes.append(f'input "{port.name}": {", ".join([source, *steps])}')
    return feed


def input_shapes(
    ports: Sequence[Port], arguments: Sequence[str], free: int | None = None
) -> list[tuple[Port, Shape]]:
    """From `[NAME=]1x3x512x512`, or else as saved: a free batch is 1, and other sizes `free`."""
    given: dict[str, Shape] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = text.lower().replace(",", "x").split("x") if text else []
        if not all(map(str.isdecimal, sizes)) or not (name or len(ports) == 1):
            raise InputError(f"--shape takes NAME=1x3x512x512, not {argument}")
        given[name or ports[0].name] = tuple(map(int, sizes))
    shapes = by_port(ports, {port.name: None for port in ports} | given)
    return [
        (port, _saved_shape(port, free) if shape is None else fitted_shape(port, shape))
        for port, shape in zip(ports, shapes, strict=True)
    ]


def _saved_shape(port: Port, free: int | None) -> Shape:
    saved = port.stored_shape or port.shape
    sizes = [(free if axis else 1) if n is None else n for axis, n in enumerate(saved or ())]
    if saved is None or None in sizes:
        pattern = "x".join("N" if n is None else str(n) for n in sizes) or "1x3x512x512"
        raise InputError(f'input "{port}" has free sizes: pass --shape {port.name}={pattern}')
    return tuple(size or 0 for size in sizes)


def random_feed(shapes: Sequence[tuple[Port, Shape]]) -> Feed:
    """Seeded. Wide integers are 0 or 1, which suits both indices and masks."""
    random, feed = np.random.default_rng(0), Feed({}, {}, [])
    for port, shape in shapes:
        array: Array
        try:
            if kind(port.dtype) == "f":
                array = random.standard_normal(shape, np.float32)
            elif port.dtype == TEXT:
                array = random.integers(10**6, size=shape).astype(str)
            else:
                is_bytes = port.dtype in (np.int8, np.uint8)
                array = random.integers(256 if is_bytes else 2, size=shape, dtype=np.uint8)
        except ValueError as error:
            raise InputError(f'input "{port.name}" cannot have shape {shape}: {error}') from None
        feed.arrays[port.name] = array.astype(port.dtype, copy=False)
        feed.notes.append(f'input "{port.name}": random {type_name(port.dtype)} {shape}')
    return feed
