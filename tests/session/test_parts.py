from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tilert.session.parts import covering, divided


def seconds(border, planning):
    return lambda box: prod(high - low + border for low, high in box) + planning


def counts(boxes, shape):
    found = np.zeros(shape, int)
    for box in boxes:
        found[*(slice(*ends) for ends in box), ...] += 1
    return found


@given(npst.arrays(bool, npst.array_shapes(min_dims=0, max_dims=3, max_side=6)), st.integers(0, 9))
def test_each_missing_chunk_is_in_one_box(missing, planning):
    covered = counts(covering(missing, seconds(0, planning)), missing.shape)
    assert covered.max() <= 1
    assert covered[missing].all()


def test_finished_chunks_are_left_out_where_that_pays():
    missing = np.array([[0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]], bool)
    assert counts(covering(missing, seconds(0, 1)), missing.shape).sum() == 6
    assert covering(missing, seconds(0, 3)) == [((1, 3), (0, 4))]


def test_a_box_is_halved_while_its_overlap_stays_small():
    boxes = divided(((0, 100), (0, 100)), seconds(1, 0))
    assert 8 <= len(boxes) <= 64
    assert (counts(boxes, (100, 100)) == 1).all()
    assert divided(((0, 100), (0, 100)), seconds(50, 0)) == [((0, 100), (0, 100))]
