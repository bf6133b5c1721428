"""Turns `[NAME=]FILE` and `--shape` arguments into a model's inputs, from files or random."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilert import storage
from tilert.cli.console import counted, say
from tilert.cli.options import Files, Loading, ModelPath, Scaling, Shapes
from tilert.dtypes import TEXT, kind, type_name
from tilert.errors import InputError
from tilert.model.arguments import by_port, fitted_shape, quoted, renamed
from tilert.model.base import Model, Port
from tilert.prediction.inputs import Feed, read_sources
from tilert.prediction.options import Options
from tilert.prediction.pipeline import Pipeline
from tilert.region import Array, Shape
from tilert.runtime.ports import Input
from tilert.storage.urls import Location, Url, location

_SIZE = re.compile(r"\d{1,100}")
"""Python refuses to convert a number of thousands of digits."""


@dataclass(frozen=True)
class Workload:
    """The arguments of a command that takes files, or else makes random inputs."""

    model: ModelPath
    files: Files = None
    shapes: Shapes = None

    def open(self, loading: Loading, scaling: Scaling) -> tuple[Model, dict[str, Input]]:
        """The model with its preprocessing, and its inputs. Tells the user what those are."""
        model = loading.open(self.model)
        if self.files and self.shapes:
            raise InputError("--shape is for random inputs; a file has a shape of its own")
        options = Options.checked(**scaling.given())
        if self.files:
            feed = read_sources(model, assign_files(model.inputs, self.files), options)
        elif scaling != Scaling():
            raise InputError(
                "--mean, --std, --resize and their like are for files, and none was given"
            )
        else:
            feed = _random_feed(input_shapes(model.inputs, self.shapes or ()))
        for note in feed.notes:
            say(note)
        return Pipeline(model, feed, options), feed.arrays


def split_name(argument: str, is_whole: Callable[[Path], bool]) -> tuple[str | None, Path]:
    """The name and the path of `[NAME=]FILE`. `is_whole` recognises a path with "=" in it."""
    name, equals, rest = argument.partition("=")
    is_named = bool(equals) and not is_whole(Path(argument))
    if not (rest if is_named else argument):
        raise InputError(f'the argument "{argument}" names no file')
    # A shell leaves a "~" alone after most names.
    return (name, Path(os.path.expanduser(rest))) if is_named else (None, Path(argument))  # noqa: PTH111


def _source(argument: str) -> tuple[str | None, Location]:
    """The name and the place of `[NAME=]FILE` or `[NAME=]URL`."""
    name, _, rest = argument.partition("=")
    for own, text in ((None, argument), (name, rest)):
        if isinstance(place := location(text), Url):
            return own, place
    return split_name(argument, os.path.exists)


def assign_files(ports: Sequence[Port], arguments: Sequence[str]) -> dict[str, Location]:
    """Files without a name go to the remaining inputs in order. One .npz may serve them all."""
    pairs = list(map(_source, arguments))
    unnamed = [path for name, path in pairs if name is None]
    files = {name: path for name, path in pairs if name is not None}
    if len(files) + len(unnamed) < len(pairs):
        raise InputError("an input is given twice")
    files = renamed(files, [port.name for port in ports], ports)
    remaining = [port.name for port in ports if port.name not in files]
    if len(unnamed) == 1 and isinstance(unnamed[0], Path) and storage.is_archive(unnamed[0]):
        if len(remaining) > 1:
            storage.check_members(unnamed[0], remaining)
        unnamed *= max(1, len(remaining))
    if len(unnamed) > len(remaining):
        names = [port.name for port in ports]
        raise InputError(f"{counted(len(pairs), 'file')} are too many for inputs {quoted(names)}")
    files |= dict(zip(remaining, unnamed, strict=False))
    return {port.name: path for port, path in zip(ports, by_port(ports, files), strict=True)}


def input_shapes(
    ports: Sequence[Port], arguments: Sequence[str], free: int | None = None
) -> list[tuple[Port, Shape]]:
    """Each input's shape, from `[NAME=]1x3x512x512` or else from the model.

    Where the model leaves a size open, the batch is 1, and any other size is `free`.
    """
    given: dict[str, Shape] = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        sizes = text.lower().replace(",", "x").split("x") if text else []
        if not all(map(_SIZE.fullmatch, sizes)) or not (name or len(ports) == 1):
            raise InputError(f"--shape takes NAME=1x3x512x512, not {argument}")
        given[name or ports[0].name] = tuple(map(int, sizes))
    unset = dict.fromkeys(port.name for port in ports)
    shapes = by_port(ports, unset | renamed(given, unset, ports))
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


def _random_feed(shapes: Sequence[tuple[Port, Shape]]) -> Feed:
    """Seeded random inputs. Wide integers are 0 or 1, which suits both indices and masks."""
    random, feed = np.random.default_rng(0), Feed()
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
