"""An OME-Zarr's levels are sorted by scales that may be damaged."""

import pytest

from tilert.storage.zarrs.multiscales import Level, _finest_first


@pytest.mark.parametrize("scale", [["x", 10**15], [[1], 10**15], [10**400, 1]])
def test_levels_whose_scales_are_no_numbers_keep_their_order(scale):
    datasets = [{"coordinateTransformations": [{"scale": x}]} for x in (scale, [1, 1])]
    levels = [Level({}, {}, dataset) for dataset in datasets]
    assert _finest_first(levels) == levels
