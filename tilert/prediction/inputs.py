"""Opens a model's sources, and chooses the preprocessing that each needs."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import prod
from typing import Any

import numpy as np

from tilert.dtypes import FLOAT64, INT8, TEXT, UINT8, DType, kind, type_name
from tilert.errors import InputError
from tilert.model.base import Model, Port
from tilert.model.wrappers import with_free_lengths
from tilert.prediction import scans
from tilert.prediction.arrangement import Arrangement, arrange, has_colours
from tilert.prediction.axes import lengths_of
from tilert.prediction.options import Options, Statistic
from tilert.prediction.preprocessing import MASK, PERCENTILES, Preprocessing
from tilert.prediction.sources import Opened, open_source
from tilert.runtime.ports import Input
from tilert.storage.guard import guarding
from tilert.storage.images import stretched

COLOURS = {1: "grey", 2: "grey with alpha", 3: "RGB", 4: "RGBA"}
"""What messages call a picture, by its number of channels."""


@dataclass
class Feed:
    """The inputs of one run, by name."""

    arrays: dict[str, Input] = field(default_factory=dict)
    preprocessing: dict[str, Preprocessing] = field(default_factory=dict)
    sources: dict[str, Opened] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """A line for each input, which tells the user what it is and what is done to it."""
    lead: str | None = None
    """The input whose axes and metadata results follow: the first with named axes, or any."""
    is_named: bool = False
    """Whether the file or the user has named that input's axes, or the model's."""

    def stretch(self, axis: str) -> Fraction:
        """The cells of the lead's source for each one that is fed, which `resize` changes."""
        assert self.lead is not None
        source, fed = self.sources[self.lead], self.preprocessing[self.lead].arrangement.axes
        if not (source.metadata.is_picture and axis in "yx" and axis in fed):
            return Fraction(1)
        given = source.cells.shape[source.metadata.axes.index(axis)]
        return Fraction(given, self.arrays[self.lead].shape[fed.index(axis)])

    @property
    def traits(self) -> tuple[Any, ...]:
        """What results depend on beside the preprocessing: the last fields of an Origin."""
        if self.lead is None:
            return ()
        source = self.sources[self.lead]
        return self.single_axes, self.is_named, source.restored, source.metadata

    @property
    def single_axes(self) -> str:
        """The lead's axes of time and depth that have one cell."""
        if self.lead is None:
            return ""
        cells, metadata, *_ = self.sources[self.lead]
        sizes = zip(metadata.axes, cells.shape, strict=False)
        return "".join(axis for axis, size in sizes if axis in "tz" and size == 1)


def extra_name(name: str, extra: str) -> str:
    return f"{name}, its {extra}"


def read_sources(
    model: Model,
    sources: Mapping[str, Any],
    options: Options,
    *,
    is_remote: bool = False,
    writes_mask: bool = False,
) -> Feed:
    """Opens a source for each input. If some are pictures, the scaling applies to those alone.

    `is_remote` says that a cluster will read them, so this process scans them only if it must.
    `writes_mask` says that a destination can hold the mask of a georeferenced source.
    """
    feed = Feed(sources={x.name: open_source(sources[x.name], x.name) for x in model.inputs})
    has_pictures = any(source.metadata.is_picture for source in feed.sources.values())
    if options.resize and not has_pictures:
        raise InputError("--resize is for images; arrays are taken as they are")
    if options.patch and len(model.inputs) != 1:
        raise InputError(f"--patch is for a model with one input, not {len(model.inputs)}")
    for port in model.inputs:
        source = feed.sources[port.name]
        own = options if source.metadata.is_picture or not has_pictures else Options()
        with guarding([source.cells]):
            try:
                source = feed.sources[port.name] = source.with_axes(own.axes)
                reader = _Reader(with_free_lengths(port) if options.patch else port, source, own)
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
            reader.scan(is_remote=is_remote, writes_mask=writes_mask)
        feed.arrays[port.name], feed.preprocessing[port.name] = reader.cells, reader.steps
        feed.arrays |= {extra_name(port.name, name): x for name, x in reader.extras.items()}
        feed.notes.append(f'input "{port.name}": {", ".join(reader.notes)}')
        is_named = bool(source.metadata.axes or own.model_axes)
        if reader.steps.arrangement.model and (feed.lead is None or is_named > feed.is_named):
            feed.lead, feed.is_named = port.name, is_named
    _check_planes(feed)
    return feed


def _check_planes(feed: Feed) -> None:
    """A model that runs once for each plane needs the same planes in every input."""
    stacks = {}
    for name, steps in feed.preprocessing.items():
        axes, _, planes, is_by_position = steps.arrangement
        sizes = (feed.arrays[name].shape[axes.index(x)] for x in planes if not is_by_position)
        stacks[name] = prod(sizes)
    if len(set(stacks.values())) > 1:
        counts = ", ".join(f'"{name}" has {count}' for name, count in stacks.items())
        raise InputError(
            f"the model runs once for each plane, but its inputs differ in them: {counts}"
        )


class _Reader:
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
        had, colours = shape[axes.index("c")] if "c" in axes else 1, 0
        if has_colours(metadata, options):
            size = f"{shape[axes.index('x')]}x{shape[axes.index('y')]}"
            self.notes, colours = [f"{size} {dtype.name} {COLOURS[had]} image"], had
        if not is_by_position:
            self._fit_lengths(arrangement, dtype)
        if colours:
            colours = self._colours(model, had)
        if options.channels:
            self.notes.append(f"channels {','.join(map(str, options.channels))}")
        count = colours or len(options.channels or range(had))
        statistics, axis = self._statistics(dtype, arrangement, count)
        if not is_by_position:
            self.notes.append(f"as {port.dtype} {_customary(model)}")
        if planes and (named or not is_by_position):
            self.notes.append(f"once for each {' and '.join(planes)}")
        nodata = _held(metadata.nodata, dtype)
        shifts = metadata.is_picture and not statistics and (dtype, port.dtype) == (UINT8, INT8)
        is_converted = not (statistics or metadata.is_picture or nodata) and (
            is_by_position or kind(dtype) != "f"
        )
        free = (
            port.shape
            if is_by_position
            else tuple(
                None if x in lengths_of(model) else n
                for x, n in zip(axes, self.cells.shape, strict=True)
            )
        )
        if is_converted and not (metadata.is_measured and kind(port.dtype) == "f"):
            dtype = port.dtype  # The Session converts it, and checks that it can.
        self.steps = Preprocessing(
            arrangement,
            dtype,
            free,
            axis,
            options.channels,
            colours,
            statistics,
            (),
            nodata,
            shifts,
        )

    def scan(self, *, is_remote: bool, writes_mask: bool) -> None:
        """Adds the extras, and warns of what is lost. Any of that may take a pass over the source."""
        source, options, steps = self._source, self._options, self.steps
        mask = source.mask if {"y", "x"} <= set(steps.arrangement.axes) else None
        writes_mask = writes_mask and source.metadata.is_georeferenced
        measures = "auto" in (steps.statistics or ())
        if mask is not None and options.resize:
            mask = stretched(
                np.asarray(mask, bool)[..., None].astype(UINT8),
                *(self.cells.shape[steps.arrangement.axes.index(x)] for x in "yx"),
            )[..., 0]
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
            raise InputError(
                f"it has axes {self._source.metadata.axes or axes} and is {own}, but input "
                f'"{port.name}" has axes {model} and takes {theirs}. Pass '
                + "--resize to stretch it, "
                * may_stretch
                + "--pad to mirror its edges if it is smaller, --any-size if the network works at "
                "other sizes too, or --patch model to run it on patches."
            )
        pixels = np.asarray(self.cells, dtype).transpose([axes.index(x) for x in "yxc"])
        pixels = stretched(pixels, wanted["y"], wanted["x"])
        self.cells = pixels.transpose(["yxc".index(x) for x in axes])
        self.notes.append(f"stretched to {theirs}")

    def _colours(self, model: str, had: int) -> int:
        port = self._port
        stored = dict(zip(model, port.sizes(len(model)), strict=True))
        colours = stored.get("c", 1) or (3 if had >= 3 else 1)
        if colours != had:
            if colours in (2, 4):
                raise InputError(
                    f'input "{port.name}" takes {COLOURS[colours]}, not {COLOURS[had]}'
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
                "Say how to scale it with --mean and --std, or --percentiles; --std 1 only converts it."
            )
        elif kind(dtype) == "f" != kind(port.dtype) and all(self.cells.shape):
            raise InputError(
                f'it is {dtype.name}, but input "{port.name}" takes {type_name(port.dtype)}'
            )


def _held(nodata: float | None, dtype: DType) -> str | None:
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


def _customary(axes: str) -> str:
    """An image's layout as frameworks spell it, such as NCHW."""
    return (axes if "z" in axes else axes.translate(str.maketrans("byx", "nhw"))).upper()
