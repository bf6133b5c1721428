"""The geometry of a sliding window, an axis at a time."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilert.region import Array, ceil_div


class Slide(NamedTuple):
    """How the window of a convolution or a pool moves along one axis.

    The window has `size` taps, `dilation` cells apart, and advances `stride` cells for each output.
    `before` and `after` count the cells of padding. Under Slide(size=3, stride=2, before=1), output
    0 reads cells -1, 0 and 1, and output 1 reads cells 1, 2 and 3.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        """The number of cells from the window's first tap to its last, both included."""
        return (self.size - 1) * self.dilation + 1

    def outputs(self, extent: int) -> int:
        """The number of outputs for an input of `extent` cells."""
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def same(self, extent: int, *, odd_first: bool = False) -> "Slide":
        """This slide with "same" padding, which gives ceil(extent / stride) outputs.

        An odd cell of padding goes after the input, or before it if `odd_first`.
        """
        total = max(0, (ceil_div(extent, self.stride) - 1) * self.stride + self.span - extent)
        before = ceil_div(total, 2) if odd_first else total // 2
        return self._replace(before=before, after=total - before)

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """The interval of input cells under outputs `start` to `stop`, padding included."""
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
