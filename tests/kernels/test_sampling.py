import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.problems.resampling import samplers
from tilert.kernels.sampling import Extension


@given(sampler=st.integers(1, 12).flatmap(samplers))
def test_the_reach_of_every_interval_holds_its_taps_and_little_else(sampler):
    cells = sampler.taps(np.arange(sampler.size)).cells
    starts, stops = np.triu_indices(sampler.size + 1, 1)
    mirrors = isinstance(sampler, Extension) and sampler.border in ("reflect", "symmetric")
    for start, stop, *reach in zip(starts, stops, *sampler.reach(starts, stops), strict=True):
        if mirrors:
            assert reach == [cells[start:].min(), cells[:stop].max() + 1]
        else:
            assert reach == [cells[start:stop].min(), cells[start:stop].max() + 1]
