"""Where overlapping patches lie along an axis, and how their results are blended."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilert.kernels.sampling import Sampler, Taps
from tilert.region import Array, ceil_div


class Patches(NamedTuple):
    """Patches of `size` cells, `stride` apart, of which the last is moved back to end at `extent`.

    With 10 cells, a size of 4 and a stride of 3, they start at 0, 3 and 6. With 11, also at 7.
    """

    extent: int
    size: int
    stride: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.extent - self.size, self.stride) + 1

    def start(self, number: Any) -> Any:
        return np.minimum(number * self.stride, self.extent - self.size)

    def first_over(self, cell: Any) -> Any:
        return np.clip((cell - self.size) // self.stride + 1, 0, self.count - 1)

    def last_over(self, cell: Any) -> Any:
        return np.where(cell >= self.extent - self.size, self.count - 1, cell // self.stride)


@dataclass(frozen=True)
class Blend(Sampler):
    """Makes one axis of the results of patches that lie side by side, by a weighted mean.

    A cell's weight is its distance from the nearer edge of its patch, where the network has seen
    the least, so one patch fades into the next. With patches of 4 cells, 2 apart:

        first     .5  1.5  1.5   .5
        second              .5  1.5  1.5  .5
    """

    copies: ClassVar[bool] = False

    patches: Patches

    @property
    def width(self) -> int:
        _, size, stride = self.patches
        is_moved_back = (self.size - size) % stride > 0
        return min(ceil_div(size, stride) + is_moved_back, self.patches.count)

    def taps(self, positions: Array) -> Taps:
        patches, cells = self.patches, positions[:, None]
        numbers, last = patches.first_over(cells) + np.arange(self.width), patches.last_over(cells)
        within = cells - patches.start(np.minimum(numbers, last))
        weights = (np.minimum(within, patches.size - 1 - within) + 0.5) * (numbers <= last)
        sources = np.minimum(numbers, last) * patches.size + within
        return Taps(sources, weights / weights.sum(1, keepdims=True))

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        patches = self.patches
        first, last = patches.first_over(start), patches.last_over(stop - 1)
        low = first * patches.size + start - patches.start(first)
        return low, last * patches.size + stop - patches.start(last)
