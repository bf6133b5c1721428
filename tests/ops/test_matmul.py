import numpy as np
import pytest

import tilert
from tests.matching import assert_same_bits


@pytest.mark.parametrize("shape", [(301, 257), (1, 257), (3, 65, 257)])
def test_a_float64_product_has_the_same_bits_in_every_cut(shape):
    random = np.random.default_rng(0)
    a, b = random.standard_normal(shape), random.standard_normal((257, 193))
    g = tilert.Graph()
    g.output(g.input("a", a.shape, a.dtype) @ b, "y")
    sessions = [tilert.Session(g, workers=0, max_tile_elements=most) for most in (None, 9000, 7)]
    assert sessions[0].plan().tiles < sessions[-1].plan().tiles
    whole, *others = (session.run(a)["y"] for session in sessions)
    np.testing.assert_allclose(whole, a @ b, rtol=0, atol=1e-11)
    for other in others:
        assert_same_bits(other, whole)
