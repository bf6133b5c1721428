"""The definition of rounding in blocks."""

from typing import Any

import numpy as np

from tilert.ops.blocks import RoundBlocks
from tilert.reference.define import define
from tilert.region import Array


@define.register
def _round_blocks(op: RoundBlocks, x: Array) -> Any:
    """The steps are found in float32, since a wider type would break some ties the other way."""
    blocks = []
    for cells in np.split(x.astype(np.float32), x.shape[-1] // op.block, -1):
        peak = np.abs(cells).max(-1, keepdims=True)
        steps = np.where(peak < 2.0**-120, 0, np.round(cells * (127 / peak)))
        blocks.append(np.where(np.isfinite(peak), steps * peak.astype(float) / 127, np.nan))
    return np.concatenate(blocks, -1)
