"""Models that draw random numbers, in windows, planes and patches."""

from functools import partial

import numpy as np
import pytest

import tilert
from tests.matching import assert_same_bits
from tests.prediction.judging import network

NOISE = network("(float[1,1,H,W] x) => (float[1,1,H,W] y)", "n = RandomNormalLike(x) y = Add(x, n)")
FIXED = network(
    "(float[1,1,8,8] x) => (float[1,1,8,8] y)", "n = RandomNormal<shape=[1,1,8,8]>() y = Add(x, n)"
)

predict = partial(tilert.predict, workers=0, kernels="numpy", seed=1)


def test_a_window_is_that_part_of_the_whole_result():
    x, window = np.zeros((1, 1, 20, 30), "f"), {"y": slice(3, 9), "x": slice(11, 30)}
    assert_same_bits(predict(NOISE, x, window=window)[0], predict(NOISE, x)[0][..., 3:9, 11:])


@pytest.mark.parametrize(
    ("model", "shape", "options"),
    [
        (NOISE, (3, 8, 8), {"axes": "zyx"}),
        (FIXED, (3, 8, 8), {"axes": "zyx"}),
        (FIXED, (2, 16, 24), {"axes": "zyx", "patch": "model", "overlap": 0}),
    ],
)
def test_each_plane_and_patch_has_numbers_of_its_own_in_any_cut(model, shape, options):
    x = np.zeros(shape, "f")
    y = predict(model, x, **options)[0]
    assert len(np.unique(y)) == x.size
    assert_same_bits(predict(model, x, max_tile_elements=64, **options)[0], y)
    assert not np.isin(predict(model, x, seed=2, **options)[0], y).any()
