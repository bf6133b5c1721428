"""The file of one result, which takes from its source all the metadata that it can hold."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import nan, prod

import numpy as np

from tilert import storage
from tilert.dtypes import finite_range, kind
from tilert.ops.base import TensorSpec
from tilert.prediction import geometry
from tilert.prediction.inputs import Feed
from tilert.prediction.results import Layout
from tilert.prediction.scans import warn_of_loss
from tilert.region import Array, Shape
from tilert.runtime.ports import FutureSlot, Output
from tilert.session.destinations import FileDestination
from tilert.storage.chunked import ChunkSink
from tilert.storage.flags import Unflagging
from tilert.storage.metadata import Grid, Metadata
from tilert.storage.served import Served

NOTABLE_SHARE = 0.05
"""Clipping this share of an image's values is worth a warning. Less is usual at sharp edges."""


@dataclass(frozen=True, kw_only=True)
class ResultFile(FileDestination):
    layout: Callable[[], Layout]
    """It can be called once the model has been traced."""
    feed: Feed = field(compare=False)
    is_labels: bool
    _tally: dict[Shape, Array] = field(default_factory=dict, compare=False)
    """The counts of clipped values and of NaN, by the corner of the box in which they lay."""
    _cells: list[int] = field(default_factory=list, compare=False)
    """The number of values in the file. It is a list so that `slot` can set it."""

    def slot(self, writer: storage.Writer, spec: TensorSpec) -> Output:
        plain, stored = self._plain(spec)
        slot = plain.slot(writer, stored)
        if stored == spec:
            return slot
        assert isinstance(slot, ChunkSink)
        self._cells[:] = [prod(spec.shape)]
        tally = writer.enter_context(Served(self._tally))
        return ChunkSink(Unflagging(slot.array, tally), slot.place)

    def future_slot(self, spec: TensorSpec) -> FutureSlot:
        plain, stored = self._plain(spec)
        return plain.future_slot(stored)

    def warn_of_losses(self) -> None:
        """Warns of clipped values and NaN. They are known only once the file is written."""
        if (dtype := self.layout().stored) is None:
            return
        (cells,), (clipped, lost) = self._cells, sum(self._tally.values(), np.zeros(2, int))
        if (share := clipped / cells) >= NOTABLE_SHARE:
            low, high = finite_range(dtype)
            warn_of_loss(
                f"{share:.0%} of the values in {self.path} lay outside {low} to {high} and were "
                "clipped. Pass another --out-scale (1 if the model gives pixel values), or write "
                ".npy or .zarr to keep the values."
            )
        if lost:
            warn_of_loss(
                f"{lost:,} of the {cells:,} values in {self.path} were NaN and became 0. "
                "Write .npy or .zarr to keep them."
            )

    def _plain(self, spec: TensorSpec) -> tuple[FileDestination, TensorSpec]:
        """The same file with its metadata, and what it stores."""
        stored = spec._replace(dtype=self.layout().stored or spec.dtype)
        return FileDestination(self.path, self.name, self._metadata(stored), self.identity), stored

    def _metadata(self, spec: TensorSpec) -> Metadata:
        feed, layout = self.feed, self.layout()
        if not layout.axes or feed.lead is None:
            return Metadata(layout.axes)
        source, steps = feed.sources[feed.lead], feed.preprocessing[feed.lead]
        made = dict(zip(layout.axes, spec.shape, strict=True))
        fed = dict(zip(steps.arrangement.axes, feed.arrays[feed.lead].shape, strict=True))
        grids, given = {}, {old: new for new, old in source.restored}
        for axis, grid in layout.grids.items():
            own = given.get(axis, axis)
            grid = grid or geometry.spanning(fed[own], made.get(axis, 1))
            stretch = feed.stretch(own)
            grids[axis] = Grid(grid.start * stretch, grid.step * stretch)
        channels, metadata = made.get("c", 1), source.metadata
        has_plain_bands = metadata.is_georeferenced and channels in (2, 4) and not layout.has_alpha
        is_picture = channels <= 4 and not has_plain_bands and not (self.is_labels and channels > 1)
        return replace(
            metadata,
            axes=layout.axes,
            grids=grids,
            is_picture=is_picture,
            is_labels=self.is_labels,
            nodata=nan if steps.is_nan_missing and kind(spec.dtype) == "f" else None,
            colour_profile=None if self.is_labels else metadata.colour_profile,
        )
