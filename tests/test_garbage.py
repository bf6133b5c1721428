import gc

import pytest

from tilert.garbage import YOUNG_OBJECTS, rarely_collected


@pytest.mark.parametrize(("own", "inside"), [(700, YOUNG_OBJECTS), (0, 0), (10**6, 10**6)])
def test_the_programs_own_threshold_comes_back(own, inside):
    before = gc.get_threshold()
    try:
        gc.set_threshold(own)
        with rarely_collected():
            with rarely_collected():
                assert gc.get_threshold()[0] == inside
            assert gc.get_threshold()[0] == inside
        assert gc.get_threshold()[0] == own
    finally:
        gc.set_threshold(*before)
