import numpy as np

from tilert.graph.constant import Literal


def test_the_key_of_strings_tells_their_order_and_shape_and_costs_nothing_for_none():
    words = np.array([["a", "b"], ["c", "d"]], object)
    arrays = words, words.T, words.ravel(), np.empty((2**40, 0), object)
    assert len({Literal(x).key for x in arrays}) == len(arrays)
    assert Literal(words.T).key == Literal(words.T.copy()).key
