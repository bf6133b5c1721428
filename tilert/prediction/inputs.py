"""Opens a model's sources, and gathers them with their preprocessing into the inputs of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod
from typing import Any

from tilert.errors import InputError
from tilert.model.base import Model
from tilert.model.wrappers import with_free_lengths
from tilert.prediction.fitting import Fitting
from tilert.prediction.options import Options
from tilert.prediction.preprocessing import Preprocessing
from tilert.prediction.sources import Opened, open_source
from tilert.runtime.ports import Input
from tilert.storage.guard import guarding
from tilert.storage.metadata import Metadata


@dataclass(frozen=True)
class LeadTraits:
    """What results take from the lead, beside its cells. Equal ones can share a Session."""

    single_axes: str
    """Its axes of time and depth that have one cell, and that the model does not see."""
    is_named: bool
    restored: tuple[tuple[str, str], ...]
    """See `Opened.restored`."""
    metadata: Metadata = field(compare=False)
    """A trace takes only the order of a file's axes from it."""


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
    def traits(self) -> LeadTraits:
        if self.lead is None:
            return LeadTraits("", False, (), Metadata())
        source = self.sources[self.lead]
        sizes = zip(source.metadata.axes, source.cells.shape, strict=False)
        single_axes = "".join(axis for axis, size in sizes if axis in "tz" and size == 1)
        return LeadTraits(single_axes, self.is_named, source.restored, source.metadata)


def extra_name(name: str, extra: str) -> str:
    """The name of the graph's input for an extra, such as the mask, of the input `name`."""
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
                fitting = Fitting(with_free_lengths(port) if options.patch else port, source, own)
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
            fitting.scan(is_remote=is_remote, writes_mask=writes_mask)
        feed.arrays[port.name], feed.preprocessing[port.name] = fitting.cells, fitting.steps
        feed.arrays |= {extra_name(port.name, name): x for name, x in fitting.extras.items()}
        feed.notes.append(f'input "{port.name}": {", ".join(fitting.notes)}')
        is_named = bool(source.metadata.axes or own.model_axes)
        if fitting.steps.arrangement.model and (feed.lead is None or is_named > feed.is_named):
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
