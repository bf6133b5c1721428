"""Fits the axes of a source to those of a model's input.

A source that names its axes is fitted by name. An array that names none must have the model's
layout already, and so is fitted by position. A stack that fits by position too, with nothing
against that in its names, goes in as it is: three planes may then be the three channels of a model.
"""

from contextlib import suppress
from typing import NamedTuple

from tilert.errors import InputError
from tilert.model.arguments import fitted_shape
from tilert.model.base import Port, show_sizes
from tilert.prediction.axes import layout_for_array, layout_for_source, lengths_of, picture_layouts
from tilert.prediction.options import Options
from tilert.region import Shape
from tilert.storage.metadata import UNNAMED, Metadata

_SPACE = frozenset("zyx")


class Arrangement(NamedTuple):
    """For a ZCYX stack and a model of images, it is ("zcyx", "bcyx", "z")."""

    axes: str
    """Those of the array that is fed. Both this and `model` are empty if they are not known."""
    model: str
    """The model's. A volume keeps the order of its letters, since it goes in as it is stored."""
    planes: str = ""
    """The source's axes for each index of which the model runs once."""
    is_by_position: bool = False
    """Whether the array has the model's layout. Any planes then lie along its batch."""


def arrange(
    port: Port, shape: Shape, metadata: Metadata, options: Options, *, is_array: bool
) -> tuple[Arrangement, Shape]:
    """The arrangement, and the shape that the source takes for it by adding or dropping ones.

    `is_array` says that a format's stacks count as plain arrays if their names do not fit.
    """
    if options.model_axes and port.shape is not None and len(options.model_axes) != len(port.shape):
        raise InputError(f'--model-axes {options.model_axes} does not suit input "{port}"')
    axes = metadata.axes
    if not axes and options.channels:
        axes = _axes_like_the_model(port, shape, options)
    if not axes:
        try:
            return _by_position(port, shape, UNNAMED * len(shape), options)[:2]
        except InputError as error:
            advice = "\nIf its axes are not the model's, name them with --axes, such as --axes zyx."
            raise InputError(f"{error}{advice * (len(shape) > 1)}") from None
    fallback = None
    if not (metadata.is_picture or options.axes or options.channels or options.model_axes):
        with suppress(InputError):
            arrangement, fitted, agrees = _by_position(port, shape, axes, options)
            fallback = arrangement, fitted
            if agrees:
                return fallback
    try:
        return _by_name(port, shape, axes, options, is_picture=has_colours(metadata, options))
    except InputError:
        if fallback and is_array:
            return fallback
        raise


def has_colours(metadata: Metadata, options: Options) -> bool:
    """Whether a source's channels are colours, which are converted to those of the model."""
    is_one_plane = set(metadata.axes) - {"c", UNNAMED} == {"y", "x"}
    return metadata.is_picture and is_one_plane and not options.channels


def _axes_like_the_model(port: Port, shape: Shape, options: Options) -> str:
    """The axes of a bare array of which only some channels are to be fed."""
    whole = (1,) * (len(port.shape or shape) - len(shape)) + shape
    model = options.model_axes or layout_for_array(port, whole)
    for axes in (model, model.removeprefix("b")):
        if (
            "c" in axes
            and len(axes) == len(shape)
            and shape[axes.index("c")] == min(shape[-len(axes.removeprefix("b")) :])
        ):
            return axes
    raise InputError(
        f'it has {_describe("", shape)}, and input "{port.name}" has '
        f"{_describe(model, port.shape)}. --channels needs to know its channels: "
        "name its axes with --axes, such as --axes yxc."
    )


def _by_position(
    port: Port, shape: Shape, axes: str, options: Options
) -> tuple[Arrangement, Shape, bool]:
    """Also tells whether the source's names agree with the axes of the model that they land on.

    A "zcyx" stack for a "bcyx" model agrees, and its planes are "z". So does a "zyx" stack of three
    planes, which become the channels. An image in "yxc" does not: its rows would be the channels.
    """
    fitted = fitted_shape(port, shape)
    model = options.model_axes or layout_for_array(port, fitted)
    if len(model) != len(fitted):
        return Arrangement("", "", "", True), fitted, False
    own = [letter for letter, size in zip(axes, shape, strict=True) if size != 1]
    theirs = [letter for letter, size in zip(model, fitted, strict=True) if size != 1]
    landed = dict(zip(theirs, own, strict=True))
    if {landed.get(letter) for letter in _SPACE} == _SPACE:
        model = "".join(landed[letter] if letter in _SPACE else letter for letter in model)
        landed |= {letter: letter for letter in _SPACE}
    placed = "cyx" + "t" * ("t" in model)
    agrees = all(letter == place or letter not in placed for place, letter in landed.items())
    if "c" in model and (channels := port.sizes(len(fitted))[model.index("c")]):
        agrees &= channels == fitted[model.index("c")]
    planes = landed.get("b", "")
    planes = "b" if planes and (planes not in "tz" or planes in model) else planes
    return Arrangement(model, model, planes, True), fitted, agrees


def _by_name(
    port: Port, shape: Shape, axes: str, options: Options, *, is_picture: bool
) -> tuple[Arrangement, Shape]:
    sizes = {letter: size for letter, size in zip(axes, shape, strict=True) if letter != UNNAMED}
    channels = len(options.channels) if options.channels else sizes.get("c", 1)
    stored = port.stored_shape or port.shape
    pictures = picture_layouts(port.shape or stored, stored) if is_picture and stored else []
    model = options.model_axes or next(iter(pictures), layout_for_source(port, axes, channels))

    def mismatch(problem: str) -> InputError:
        taken = f'input "{port.name}" has {_describe(model, stored)}'
        return InputError(f"it has {_describe(axes, shape)}, and {taken}. {problem}")

    if any(letter == UNNAMED and size > 1 for letter, size in zip(axes, shape, strict=True)):
        spare = (letter for letter in "ztbc" if letter not in axes)
        guess = "".join(next(spare, x) if x == UNNAMED else x for x in axes)
        raise mismatch(f"Name the file's axes with --axes, such as --axes {guess}.")
    if not model:
        what = "That is no image. " * is_picture
        raise mismatch(f"{what}Name the model's axes with --model-axes, or the file's with --axes.")
    if not options.model_axes and (lacking := set(lengths_of(model)) - set(sizes)):
        raise mismatch(f"The file has no axis {min(lacking)}: correct --axes, or --model-axes.")
    if max(options.channels or [0]) >= sizes.get("c", 1):
        raise mismatch(f"--channels counts from 0, and the file has {sizes.get('c', 1)}.")
    wanted = dict(zip(model, port.sizes(len(model)), strict=True)).get("c")
    if wanted not in (None, channels) and not (is_picture and wanted <= 4):
        example = ",".join(str(n % sizes.get("c", 1)) for n in range(min(wanted, 8)))
        each = f", or run on each with --axes {axes.replace('c', 'b')}" * (
            wanted == 1 and "b" not in axes
        )
        raise mismatch(
            f"The model takes {wanted} channel{'s' * (wanted != 1)}, not {channels}: "
            f"choose with --channels, such as --channels {example}{each}."
        )
    if set(sizes) >= _SPACE:
        order = (letter for letter in axes if letter in _SPACE and letter in model)
        model = "".join(next(order) if letter in _SPACE else letter for letter in model)
    counts = sizes | {"c": 1 if is_picture else channels}
    planes = "".join(x for x in sizes if (x == "b" or x not in model) and counts[x] > 1)
    kept = {x: size for x, size in sizes.items() if x in planes + lengths_of(model) + "c"}
    kept |= {x: 1 for x in lengths_of(model) + "c" if x not in kept}
    return Arrangement("".join(kept), model, planes), tuple(kept.values())


def _describe(axes: str, shape: tuple[int | None, ...] | None) -> str:
    sizes = "any shape" if shape is None else f"shape {show_sizes(shape)}"
    return f"axes {axes} and {sizes}" if axes else sizes
