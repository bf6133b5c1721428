import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.matching import assert_matches, assert_same_bits
from tests.prediction.judging import convolutions, judged, network, noise
from tilert import InputError, predict
from tilert.kernels.patches import Blend, Patches

NORMALISES = network(
    "(float[1,2,8,12] x) => (float[1,3,8,12] y)",
    "m = ReduceMean(x) d = Sub(x, m) y = Conv<pads=[1,1,1,1]>(d, w)",
    w=(3, 2, 3, 3),
)


@given(st.integers(1, 9), st.integers(0, 30), st.data())
def test_a_blend_reads_each_cell_from_all_patches_over_it_and_within_its_reach(size, more, data):
    patches = Patches(size + more, size, data.draw(st.integers(1, size)))
    starts = patches.start(np.arange(patches.count))
    blend, origins = (
        Blend(patches.count * size, patches.extent, patches),
        (starts[:, None] + np.arange(size)).ravel(),
    )
    cells, weights = blend.taps(np.arange(patches.extent))
    for cell in range(patches.extent):
        assert set(cells[cell][weights[cell] > 0]) == set(np.flatnonzero(origins == cell))
    np.testing.assert_allclose(weights.sum(1), 1)
    start = data.draw(st.integers(0, patches.extent - 1))
    stop = data.draw(st.integers(start + 1, patches.extent))
    assert blend.reach(start, stop) == (cells[start:stop].min(), cells[start:stop].max() + 1)


def test_patches_are_blended_by_their_distance_from_the_edge_in_any_cut():
    x = noise(1, 2, 21, 29)
    sums, weights = np.zeros((1, 3, 21, 29)), np.zeros((21, 29))
    weight = np.outer(*(np.minimum(np.arange(n), np.arange(n)[::-1]) + 0.5 for n in (8, 12)))
    for top in (0, 6, 12, 13):
        for left in (0, 9, 17):
            box = np.s_[..., top : top + 8, left : left + 12]
            sums[box] += weight * judged(NORMALISES, x[box])
            weights[box] += weight
    y = predict(NORMALISES, x, patch="model", workers=0)[0]
    assert_matches(y, (sums / weights).astype(np.float32))
    assert_same_bits(predict(NORMALISES, x, patch=(8, 12), workers=2, max_tile_elements=99)[0], y)


def test_a_source_that_is_smaller_than_a_patch_is_mirrored():
    x = noise(1, 2, 5, 12)
    expected = judged(NORMALISES, np.pad(x, [(0, 0), (0, 0), (0, 3), (0, 0)], "reflect"))
    assert_matches(predict(NORMALISES, x, patch="model", workers=0)[0], expected[:, :, :5])


HALVES = network(
    "(float[1,1,H,W] x) => (float[1,1,A,B] y)", "y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"
)


@pytest.mark.parametrize(
    ("model", "shape", "patch"),
    [
        (convolutions(pad=0), (1, 1, 30, 41), 12),
        (convolutions(pad=0, sizes="1,{},D,H,W", rank=3), (1, 1, 11, 9, 12), (8, 9, 7)),
        (convolutions(pad=0, sizes="1,{},T", rank=1), (1, 1, 100), 30),
        (HALVES, (1, 1, 70, 90), 34),
    ],
    ids=["border", "volume", "signal", "halves"],
)
def test_a_model_that_needs_no_more_than_its_patch_gives_the_whole_result(model, shape, patch):
    x = noise(*shape)
    assert_matches(predict(model, x, patch=patch, workers=0, kernels="numpy")[0], judged(model, x))


def test_a_result_that_does_not_follow_the_patches_is_refused():
    model = network(
        "(float[1,3,8,8] x) => (float[1,3] y)", "p = GlobalAveragePool(x) y = Flatten(p)"
    )
    with pytest.raises(InputError, match="does not follow those axes"):
        predict(model, noise(1, 3, 20, 20), patch="model", workers=0)
