"""Opens a model's input files, and chooses the preprocessing that each needs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilert import storage
from tilert.dtypes import TEXT, UINT8, kind, type_name
from tilert.errors import InputError
from tilert.model.arguments import fitted_shape
from tilert.model.base import Model, Port
from tilert.predict.layout import input_layout
from tilert.predict.losses import check_statistics, warn_of_transparency
from tilert.predict.preprocessing import Preprocessing, Statistic
from tilert.runtime.ports import Input
from tilert.storage.guard import guarding
from tilert.storage.images import stretched

COLOURS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
"""What messages call an image, by its number of channels."""


class InputOptions(NamedTuple):
    """What the user asks to have done to the inputs. A value x becomes (x - mean) / std."""

    mean: tuple[float, ...] | str | None = None
    std: tuple[float, ...] | str | None = None
    resize: bool = False
    """Whether an image is stretched to the size that the model takes."""

    def statistics(self, default_std: float = 1) -> tuple[Statistic, Statistic]:
        """The mean and the deviation, with their defaults. Raises if either is invalid."""
        mean = _checked_statistic("--mean", self.mean or (0.0,))
        std = _checked_statistic("--std", self.std or (default_std,))
        if std != "auto" and 0 in std:
            raise InputError("--std may not be 0")
        return mean, std


class Feed(NamedTuple):
    """The inputs of one run, by name."""

    arrays: dict[str, Input]
    preprocessing: dict[str, Preprocessing]
    """An input that the model takes as it is has no entry."""
    notes: list[str]
    """A line for each input, which tells the user what it is and what is done to it."""


def read_files(
    model: Model, files: Mapping[str, Path], options: InputOptions, *, is_remote: bool = False
) -> Feed:
    """Opens a file for each input. If some are images, `options` apply to those alone.

    `is_remote` says that a cluster will read the files, so this process must not scan them.
    """
    pictures = {name: _picture(path) for name, path in files.items()}
    has_images = any(picture is not None for picture in pictures.values())
    if options.resize and not has_images:
        raise InputError("--resize is for images; arrays are taken as they are")
    feed, array_options = Feed({}, {}, []), InputOptions() if has_images else options
    for port in model.inputs:
        path, picture, steps = files[port.name], pictures[port.name], list[str]()
        array = stored = storage.read(path, port.name) if picture is None else picture
        source = f"{type_name(array.dtype)} {array.shape}"
        preprocessing: Preprocessing | None
        with guarding([array]):
            try:
                if picture is not None:
                    size, colours = _show_size(*array.shape[:2]), COLOURS[array.shape[2]]
                    source = f"{size} {array.dtype.name} {colours} image"
                    array, preprocessing = _for_image(port, array, options, steps)
                else:
                    preprocessing = _for_array(port, array, array_options, steps)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            warn_of_transparency(path, stored, preprocessing)
            if preprocessing and preprocessing.measures_floats:
                has_gaps = is_remote or check_statistics(path, array, preprocessing)
                preprocessing = replace(preprocessing, finite_only=has_gaps)
                steps += ["NaN and infinities left out of the statistics"] * has_gaps
        if preprocessing:
            feed.preprocessing[port.name] = preprocessing
        feed.arrays[port.name] = array
        feed.notes.append(f'input "{port.name}": {", ".join([source, *steps])}')
    return feed


def _picture(path: Path) -> Input | None:
    cells, metadata, _ = storage.describe(path) if storage.is_image(path) else (None, None, None)
    if cells is None or metadata is None or not metadata.is_picture:
        return None
    return np.moveaxis(cells, 0, -1) if metadata.axes == "cyx" else np.atleast_3d(cells)


def _for_image(
    port: Port, pixels: Input, options: InputOptions, steps: list[str]
) -> tuple[Input, Preprocessing]:
    """The pixels, perhaps stretched, and their preprocessing. Describes each step in `steps`."""
    layout, (height, width, had) = input_layout(port), pixels.shape
    dtype = pixels.dtype.newbyteorder("=")
    declared = dict(zip(layout, port.shape or (), strict=False))
    stored = dict(zip(layout, port.stored_shape or (), strict=False)) or declared
    size = (declared.get("h") or height, declared.get("w") or width)
    if options.resize and not (declared.get("h") or declared.get("w")):
        cause = ", given --any-size or --pad" * bool(stored.get("h") or stored.get("w"))
        raise InputError(
            f'--resize has no size to stretch to: input "{port.name}" takes any{cause}'
        )
    if size != (height, width):
        if not options.resize:
            raise InputError(
                f'the image is {_show_size(height, width)}, but input "{port.name}" takes '
                f"{_show_size(*size)}. Pass --resize to stretch it, --pad to mirror its edges if "
                "it is smaller, or --any-size if the network works at other sizes too."
            )
        pixels = stretched(np.asarray(pixels, dtype), *size)
        steps.append(f"stretched to {_show_size(*size)}")
    channels = stored.get("c", None if "c" in layout else 1) or (3 if had >= 3 else 1)
    if channels != had:
        if channels in (2, 4):
            raise InputError(f'input "{port.name}" takes {COLOURS[channels]}, not {COLOURS[had]}')
        steps.append(f"made {COLOURS[channels]}")
    statistics = None
    if kind(port.dtype) == "f" or options.mean or options.std:
        if dtype != UINT8 and not options.std:
            raise InputError(
                f"an image of {dtype} has no usual range: pass --std, such as --std 65535, "
                "--std 1 to leave its values as they are, or --mean auto --std auto"
            )
        statistics = options.statistics(255)
        _check_channels(statistics, [channels])
        if dtype == UINT8 and statistics[1] != "auto" and 0 < max(statistics[1]) < 1:
            warnings.warn(
                "--mean and --std are in pixel values, 0 to 255. If yours are for pixels of 0 to "
                "1, as PyTorch's are, multiply both by 255.",
                stacklevel=1,
            )
        steps.append(_describe_scaling(port, "pixel", *statistics))
    elif port.dtype == np.int8 and dtype == UINT8:
        steps.append("pixel - 128")
    elif not np.can_cast(dtype, port.dtype) or port.dtype == TEXT:
        raise InputError(f'an image of {dtype} does not fit in input "{port}"')
    steps.append(f"as {port.dtype} {layout.upper()}")
    return pixels, Preprocessing(dtype, (None, None, had), statistics, -1, layout, channels)


def _for_array(
    port: Port, array: Input, options: InputOptions, steps: list[str]
) -> Preprocessing | None:
    """An array's preprocessing, which is None unless the user asks for scaling."""
    shape = fitted_shape(port, array.shape)
    is_numeric = kind(array.dtype) != "t"
    if not (options.mean or options.std):
        if is_numeric and all(shape) and kind(port.dtype) == "f" != kind(array.dtype):
            raise InputError(
                f'it holds {array.dtype.name}, but input "{port.name}" takes {port.dtype}. '
                "Say how to scale it with --mean and --std; --std 1 only converts it."
            )
        return None
    if not is_numeric:
        raise InputError("strings cannot be scaled")
    statistics = options.statistics()
    axes = sorted({1, len(shape) - 1} & set(range(len(shape))))
    place = _check_channels(statistics, [shape[axis] for axis in axes])
    steps.append(_describe_scaling(port, "x", *statistics))
    dtype = array.dtype.newbyteorder("=")
    return Preprocessing(dtype, port.shape, statistics, -1 if place is None else axes[place])


def _checked_statistic(flag: str, given: tuple[float, ...] | str) -> Statistic:
    if isinstance(given, str) and given != "auto":
        raise InputError(
            f'{flag} takes a number, one for each channel (1,2,3) or "auto", not {given}'
        )
    return "auto" if isinstance(given, str) else given


def _check_channels(statistics: Sequence[Statistic], candidates: Sequence[int]) -> int | None:
    """The position of the channel count that the statistics fit. None if they fit any count."""
    counts = {len(numbers) for numbers in statistics if numbers != "auto"} - {1}
    fitting = [place for place, count in enumerate(candidates) if counts == {count}]
    if counts and len(fitting) != 1:
        possible = " or ".join(map(str, candidates)) or "no"
        problem = "it is not clear which axis has" if fitting else f"the input has {possible}"
        raise InputError(f"--mean or --std has {max(counts)} numbers, but {problem} channels")
    return fitting[0] if counts else None


def _describe_scaling(port: Port, symbol: str, mean: Statistic, std: Statistic) -> str:
    if kind(port.dtype) != "f" and port.scale is None:
        raise InputError(f'--mean and --std need a float or quantised input, not "{port}"')

    def shown(numbers: Statistic, name: str) -> str:
        return f"its {name}" if numbers == "auto" else ",".join(f"{x:g}" for x in numbers)

    quantised = ", quantised" * (kind(port.dtype) != "f")
    return f"({symbol} - {shown(mean, 'mean')}) / {shown(std, 'deviation')}{quantised}"


def _show_size(height: int, width: int) -> str:
    return f"{width}x{height}"
