"""Chooses the preprocessing that fits one source to its input, and says what that does."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilert.dtypes import FLOAT64, INT8, TEXT, UINT8, DType, kind, type_name
from tilert.errors import InputError
from tilert.model.base import Port
from tilert.prediction import scans
from tilert.prediction.arrangement import Arrangement, arrange, has_colours
from tilert.prediction.axes import lengths_of
from tilert.prediction.options import Options, Statistic
from tilert.prediction.preprocessing import MASK, PERCENTILES, Preprocessing
from tilert.prediction.sources import Opened
from tilert.region import Sizes
from tilert.runtime.ports import Input
from tilert.storage.images import stretched

COLOURS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
"""What messages call a picture, by its number of channels."""


class Fitting:
    """Fits one source to its input. `notes` describe the source and then each step."""

    def __init__(self, port: Port, source: Opened, options: Options) -> None:
        self._port, self._source, self._options = port, source, options
        cells, metadata = source.cells, source.metadata
        dtype = cells.dtype.newbyteorder("=")
        arrangement, shape = arrange(port, cells.shape, metadata, options, is_array=source.is_array)
        axes, model, planes, is_by_position = arrangement
        if options.patch and not model:
            raise InputError(f'--patch needs the axes of input "{port}": pass --model-axes')
        self.cells: Input = cells.reshape(shape)
        self.extras: dict[str, Input] = {}
        named = metadata.axes
        self.notes = [f"{type_name(dtype)} {cells.shape}" + f" {named.upper()}" * bool(named)]
        given_channels = shape[axes.index("c")] if "c" in axes else 1
        if is_coloured := has_colours(metadata, options):
            size = f"{shape[axes.index('x')]}x{shape[axes.index('y')]}"
            self.notes = [f"{size} {dtype.name} {COLOURS[given_channels]} image"]
        if not is_by_position:
            self._fit_lengths(arrangement, dtype)
        colours = self._colours(model, given_channels) if is_coloured else 0
        if options.channels:
            self.notes.append(f"channels {','.join(map(str, options.channels))}")
        count = colours or len(options.channels or range(given_channels))
        statistics, axis = self._statistics(dtype, arrangement, count)
        if not is_by_position:
            self.notes.append(f"as {port.dtype} {_layout_name(model)}")
        if planes and (named or not is_by_position):
            self.notes.append(f"once for each {' and '.join(planes)}")
        nodata = _nodata_text(metadata.nodata, dtype)
        shifts = metadata.is_picture and not statistics and (dtype, port.dtype) == (UINT8, INT8)
        self.steps = Preprocessing(
            arrangement,
            dtype if statistics or nodata else self._type_as_fed(dtype, arrangement),
            self._sizes_as_fed(arrangement),
            channel_axis=axis,
            channels=options.channels,
            colours=colours,
            statistics=statistics,
            nodata=nodata,
            shifts=shifts,
        )

    def scan(self, *, is_remote: bool, writes_mask: bool) -> None:
        """Adds the extras, and warns of what is lost. Either may take a pass over the source."""
        source, options, steps = self._source, self._options, self.steps
        mask = source.mask if {"y", "x"} <= set(steps.arrangement.axes) else None
        writes_mask = writes_mask and source.metadata.is_georeferenced
        measures = "auto" in (steps.statistics or ())
        if mask is not None and options.resize:
            height, width = (self.cells.shape[steps.arrangement.axes.index(x)] for x in "yx")
            levels = np.atleast_3d(np.asarray(mask, bool)).astype(UINT8)
            mask = stretched(levels, height, width)[..., 0]
        if not is_remote:
            scans.warn_of_transparency(
                source, self.cells, steps, options, None if writes_mask else mask
            )
        if mask is not None and (measures or writes_mask):
            self.extras[MASK] = mask
        if options.percentiles:
            self.extras[PERCENTILES] = scans.channel_percentiles(
                source, self.cells, mask, steps, options.percentiles
            )
        if measures and kind(steps.dtype) == "f" and not steps.is_nan_missing:
            has_gaps = is_remote or scans.check_statistics(source, self.cells, steps)
            steps = replace(steps, finite_only=has_gaps)
            self.notes += ["NaN and infinities left out of the statistics"] * has_gaps
        self.notes += ["the mean in place of NaN"] * steps.is_nan_missing
        ports = (
            Port(name, x.shape if name == PERCENTILES else (None, None), x.dtype.newbyteorder("="))
            for name, x in self.extras.items()
        )
        self.steps = replace(steps, extras=tuple(ports))

    def _type_as_fed(self, dtype: DType, arrangement: Arrangement) -> DType:
        """For values that are not scaled. Given the model's type, a Session converts and checks."""
        metadata = self._source.metadata
        if metadata.is_picture or (metadata.is_measured and kind(self._port.dtype) == "f"):
            return dtype
        return dtype if kind(dtype) == "f" and not arrangement.is_by_position else self._port.dtype

    def _sizes_as_fed(self, arrangement: Arrangement) -> Sizes | None:
        if arrangement.is_by_position:
            return self._port.shape
        sizes = zip(arrangement.axes, self.cells.shape, strict=True)
        return tuple(None if axis in lengths_of(arrangement.model) else n for axis, n in sizes)

    def _fit_lengths(self, arrangement: Arrangement, dtype: DType) -> None:
        """Stretches a picture to the size that the model takes, or raises if the sizes differ."""
        port, options, (axes, model, *_) = self._port, self._options, arrangement
        sizes, lengths = dict(zip(axes, self.cells.shape, strict=True)), lengths_of(model)
        declared = dict(zip(model, port.shape or (), strict=False))
        wanted = {axis: declared.get(axis) or sizes[axis] for axis in lengths}
        if options.resize and not any(map(declared.get, lengths)):
            stored = dict(zip(model, port.stored_shape or (), strict=False))
            cause = ", given --any-size or --pad" * any(map(stored.get, lengths))
            raise InputError(
                f'--resize has no size to stretch to: input "{port.name}" takes any{cause}'
            )
        if all(sizes[axis] == size for axis, size in wanted.items()):
            return
        own, theirs = (
            "x".join(str(x[axis]) for axis in reversed(lengths)) for x in (sizes, wanted)
        )
        may_stretch = (
            self._source.metadata.is_picture and set(lengths) == {"y", "x"} and len(axes) == 3
        )
        if not (options.resize and may_stretch):
            stretch = "--resize to stretch it, " if may_stretch else ""
            raise InputError(
                f"it has axes {self._source.metadata.axes or axes} and is {own}, but input "
                f'"{port.name}" has axes {model} and takes {theirs}. Pass {stretch}--pad to mirror '
                "its edges if it is smaller, --any-size if the network works at other sizes too, "
                "or --patch model to run it on patches."
            )
        pixels = np.asarray(self.cells, dtype).transpose([axes.index(x) for x in "yxc"])
        pixels = stretched(pixels, wanted["y"], wanted["x"])
        self.cells = pixels.transpose(["yxc".index(x) for x in axes])
        self.notes.append(f"stretched to {theirs}")

    def _colours(self, model: str, given_channels: int) -> int:
        """The number of channels that the model takes of a picture."""
        port = self._port
        stored = dict(zip(model, port.sizes(len(model)), strict=True))
        colours = stored.get("c", 1) or (3 if given_channels >= 3 else 1)
        if colours != given_channels:
            if colours in (2, 4):
                raise InputError(
                    f'input "{port.name}" takes {COLOURS[colours]}, not {COLOURS[given_channels]}'
                )
            self.notes.append(f"made {COLOURS[colours]}")
        return colours

    def _statistics(
        self, dtype: DType, arrangement: Arrangement, channels: int
    ) -> tuple[tuple[Statistic, Statistic] | None, int]:
        """The mean and the deviation, if the values are scaled, and the axis of the channels."""
        port, options, metadata = self._port, self._options, self._source.metadata
        axis = arrangement.axes.find("c")
        if not (options.scales or (metadata.is_picture and kind(port.dtype) == "f")):
            self._check_unscaled(dtype)
            return None, axis
        if kind(dtype) == "t":
            raise InputError("strings cannot be scaled")
        if kind(port.dtype) != "f" and port.scale is None:
            raise InputError(f'--mean and --std need a float or quantised input, not "{port}"')
        is_pixels = metadata.is_picture and not options.percentiles
        if is_pixels and dtype != UINT8 and not options.std:
            raise InputError(
                f"an image of {dtype} has no usual range: pass --std, such as --std 65535, "
                "--std 1 to leave its values as they are, --mean auto --std auto, or --percentiles"
            )
        statistics = options.mean or (0.0,), options.std or (255.0 if is_pixels else 1.0,)
        if is_pixels and dtype == UINT8 and statistics[1] != "auto" and 0 < max(statistics[1]) < 1:
            warnings.warn(
                "--mean and --std are in pixel values, 0 to 255. If yours are for pixels of 0 to "
                "1, as PyTorch's are, multiply both by 255.",
                stacklevel=1,
            )
        shape = self.cells.shape
        if arrangement.is_by_position and not (options.model_axes or options.percentiles):
            places = sorted({1, len(shape) - 1} & set(range(len(shape))))
            place = _check_channels(statistics, [shape[axis] for axis in places])
            axis = axis if place is None else places[place]
        else:
            _check_channels(statistics, [channels])
        if options.percentiles:
            self.notes.append("percentiles {:g} and {:g} to 0 and 1".format(*options.percentiles))
        if options.mean or options.std or not options.percentiles:
            self.notes.append(_describe_scaling(port, "pixel" if is_pixels else "x", *statistics))
        return statistics, axis

    def _check_unscaled(self, dtype: DType) -> None:
        port, metadata = self._port, self._source.metadata
        if metadata.is_picture:
            if port.dtype == np.int8 and dtype == UINT8:
                self.notes.append("pixel - 128")
            elif not np.can_cast(dtype, port.dtype) or port.dtype == TEXT:
                raise InputError(f'an image of {dtype} does not fit in input "{port}"')
        elif (
            kind(port.dtype) == "f"
            and kind(dtype) not in "ft"
            and all(self.cells.shape)
            and not metadata.is_measured
        ):
            raise InputError(
                f'it holds {dtype.name}, but input "{port.name}" takes {port.dtype}. '
                "Say how to scale it with --mean and --std, or with --percentiles; "
                "--std 1 only converts it."
            )
        elif kind(dtype) == "f" != kind(port.dtype) and all(self.cells.shape):
            raise InputError(
                f'it is {dtype.name}, but input "{port.name}" takes {type_name(port.dtype)}'
            )


def _nodata_text(nodata: float | None, dtype: DType) -> str | None:
    """A nodata value as the type holds it, or None if no cell can have it."""
    if nodata is None or kind(dtype) not in "fiu":
        return None
    with np.errstate(all="ignore"):
        held = float(np.array(nodata, FLOAT64).astype(dtype))
    return repr(held) if kind(dtype) == "f" or held == nodata else None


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
    def shown(numbers: Statistic, name: str) -> str:
        return f"its {name}" if numbers == "auto" else ",".join(f"{x:g}" for x in numbers)

    quantised = ", quantised" * (kind(port.dtype) != "f")
    return f"({symbol} - {shown(mean, 'mean')}) / {shown(std, 'deviation')}{quantised}"


def _layout_name(axes: str) -> str:
    """An image's layout as frameworks spell it, such as NCHW."""
    return (axes if "z" in axes else axes.translate(str.maketrans("byx", "nhw"))).upper()
