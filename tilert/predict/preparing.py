"""Deciding what a file's array needs before a model can take it."""

import warnings
from collections.abc import Sequence
from math import isfinite

import numpy as np

from tilert.cli.options import Scaling
from tilert.dtypes import TEXT, UINT8, kind
from tilert.errors import InputError
from tilert.model.arguments import fitted_shape
from tilert.model.base import Port
from tilert.predict.adapted import Preparation, Statistic
from tilert.predict.layout import input_layout
from tilert.runtime.ports import Input
from tilert.storage.images import stretched

COLOURS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}


def check_scaling(scaling: Scaling) -> None:
    _statistics(scaling, 1)


def prepare_image(
    port: Port, pixels: Input, scaling: Scaling, steps: list[str]
) -> tuple[Input, Preparation]:
    """The pixels, perhaps stretched, and what remains to do. Adds words for it all to `steps`."""
    layout, (height, width, had) = input_layout(port), pixels.shape
    dtype = pixels.dtype.newbyteorder("=")
    declared = dict(zip(layout, port.shape or (), strict=False))
    stored = dict(zip(layout, port.stored_shape or (), strict=False)) or declared
    size = (declared.get("h") or height, declared.get("w") or width)
    if scaling.resize and not (declared.get("h") or declared.get("w")):
        cause = ", given --any-size or --pad" * bool(stored.get("h") or stored.get("w"))
        raise InputError(
            f'--resize has no size to stretch to: input "{port.name}" takes any{cause}'
        )
    if size != (height, width):
        if not scaling.resize:
            raise InputError(
                f'the image is {show_size(height, width)}, but input "{port.name}" takes '
                f"{show_size(*size)}. Pass --resize to stretch it, --pad to mirror its edges if it "
                "is smaller, or --any-size if the network works at other sizes too."
            )
        pixels = stretched(np.asarray(pixels, dtype), *size)
        steps.append(f"stretched to {show_size(*size)}")
    channels = stored.get("c", None if "c" in layout else 1) or (3 if had >= 3 else 1)
    if channels != had:
        if channels in (2, 4):
            raise InputError(f'input "{port.name}" takes {COLOURS[channels]}, not {COLOURS[had]}')
        steps.append(f"made {COLOURS[channels]}")
    statistics = None
    if kind(port.dtype) == "f" or scaling.mean or scaling.std:
        if dtype != UINT8 and not scaling.std:
            raise InputError(
                f"an image of {dtype} has no usual range: pass --std, such as --std 65535, "
                "--std 1 to leave its values as they are, or --mean auto --std auto"
            )
        statistics = _statistics(scaling, 255)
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
    return pixels, Preparation(dtype, (None, None, had), statistics, -1, layout, channels)


def prepare_array(
    port: Port, array: Input, scaling: Scaling, steps: list[str]
) -> Preparation | None:
    """An array is scaled only when the user asks."""
    shape = fitted_shape(port, array.shape)
    is_numeric = kind(array.dtype) != "t"
    if not (scaling.mean or scaling.std):
        if is_numeric and all(shape) and kind(port.dtype) == "f" != kind(array.dtype):
            raise InputError(
                f'it holds {array.dtype.name}, but input "{port.name}" takes {port.dtype}. '
                "Say how to scale it with --mean and --std; --std 1 only converts it."
            )
        return None
    if not is_numeric:
        raise InputError("strings cannot be scaled")
    statistics = _statistics(scaling, 1)
    axes = sorted({1, len(shape) - 1} & set(range(len(shape))))
    place = _check_channels(statistics, [shape[axis] for axis in axes])
    steps.append(_describe_scaling(port, "x", *statistics))
    dtype = array.dtype.newbyteorder("=")
    return Preparation(dtype, port.shape, statistics, -1 if place is None else axes[place])


def _statistics(scaling: Scaling, default_std: float) -> tuple[Statistic, Statistic]:
    mean, std = _parse("--mean", scaling.mean or "0"), _parse("--std", scaling.std or default_std)
    if std != "auto" and 0 in std:
        raise InputError("--std may not be 0")
    return mean, std


def _parse(flag: str, text: object) -> Statistic:
    if text == "auto":
        return "auto"
    try:
        if all(map(isfinite, numbers := tuple(map(float, str(text).split(","))))):
            return numbers
    except ValueError:
        pass
    raise InputError(f'{flag} takes a number, one for each channel (1,2,3) or "auto", not {text}')


def _check_channels(statistics: Sequence[Statistic], candidates: Sequence[int]) -> int | None:
    """Which of the candidate channel counts the statistics are for, unless they suit any."""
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


def show_size(height: int, width: int) -> str:
    return f"{width}x{height}"
