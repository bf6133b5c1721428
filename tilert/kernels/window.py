"""The geometry of a sliding window, an axis at a time."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilert.region import Array, ceil_div


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        """The cells from the window's first tap to its last."""
        return (self.size - 1) * self.dilation + 1

    def outputs(self, extent: int) -> int:
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def same(self, extent: int, *, odd_first: bool = False) -> "Slide":
        """Padded so that there are ceil(extent / stride) outputs."""
        total = max(0, (ceil_div(extent, self.stride) - 1) * self.stride + self.span - extent)
        before = ceil_div(total, 2) if odd_first else total // 2
        return self._replace(before=before, after=total - before)

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """The input cells under outputs `start` to `stop`, padding included."""
        return start * self.stride - self.before, (stop - 1) * self.stride - self.before + self.span

    def taps_within(self, low: int, high: int, start: int, stop: int) -> Array:
        """For outputs `start` to `stop`, how many taps fall on cells `low` to `high`."""
        first = np.arange(start, stop) * self.stride - self.before
        skipped = np.clip(-((first - low) // self.dilation), 0, self.size)
        reached = np.clip(-((first - high) // self.dilation), 0, self.size)
        taps: Array = reached - skipped
        return taps


Window: TypeAlias = tuple[Slide, ...]
"""A Slide for each spatial axis of a tensor laid out as (batch, *spatial, channels)."""
