"""Finds the tensors of a chain of which a few tiles need far more than the others.

A chain is weighed by one typical tile. But where a roll or circular padding wraps around, a tile
needs both ends of an axis, and a box that holds both is the whole axis. So a row of probes, which
covers each axis of the output, is carried backward too. For a roll by 4 of 640 rows:

    probe    rows of the output    rows of the input
    0        0-21                  4-25
    ...
    31       620-640               0-640
"""

from collections.abc import Sequence

import numpy as np

from tilert.graph.core import Value
from tilert.scheduler.bounds import BoundsInference, Interval
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.grid import GridAxis

PROBES = 32
"""The most probes along an axis."""
MIN_PROBED_GRAINS = 8
"""An axis of fewer grains gets no probes, since a tile of it is not much less than the whole."""
EDGE_PROBES = 2
"""So many probes may be cut short by the ends of an axis. The next smallest is a usual one."""
UNEVEN = 3
"""At a seam, a probe needs this many times what a usual one does, and half of the axis or more."""


class Seams:
    """The probes of one chain. Call `add` for each of its nodes, from the last one backward."""

    def __init__(self, root: Value, axes: Sequence[GridAxis], rolling_axis: int) -> None:
        probes = []
        for number, axis in enumerate(axes):
            edges = axis.edges(min(PROBES, axis.max_tiles))
            # Probes overlap, so that a seam cannot lie between two of them.
            each = Interval(number, edges[:-1], np.minimum(edges[1:] + 1, axis.extent))
            is_probed = axis.max_tiles >= MIN_PROBED_GRAINS
            probes.append(each if is_probed else Interval(None, 0, axis.extent))
        self._bounds, self._rolling_axis = BoundsInference(root, probes), rolling_axis

    def add(self, value: Value, info: NodeInfo) -> list[int]:
        """The axes of `value` that some tile needs whole.

        So does a strip whose steps go backward through the axis, since buffers only roll forward.
        """
        bounds, whole = self._bounds.visit(value, info.grains, value.shape), []
        for axis, (interval, extent) in enumerate(zip(bounds, value.shape, strict=True)):
            if interval.axis is not None and self._is_uneven(interval, extent):
                bounds[axis] = Interval(None, 0, extent)
                whole.append(axis)
        inputs = zip(value.inputs, info.footprints, strict=True)
        self._bounds.read(bounds, [(x, each, x.shape) for x, each in inputs if x.is_computed])
        return whole

    def _is_uneven(self, interval: Interval, extent: int) -> bool:
        ends = zip(interval.low.tolist(), interval.high.tolist(), strict=True)
        used = [(low, high) for low, high in ends if low < high]
        if len(used) <= EDGE_PROBES:
            return False
        sizes = sorted([high - low for low, high in used])
        is_backward = interval.axis == self._rolling_axis and used[-1][1] <= used[0][0]
        return bool(is_backward or sizes[-1] >= max(extent / 2, UNEVEN * sizes[EDGE_PROBES]))
