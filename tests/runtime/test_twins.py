"""Sessions hold equal weights once."""

import os

import numpy as np
import pytest

import tilert

X = np.ones((1, 256), np.float32)


def layers(*seeds, changed=None):
    g = tilert.Graph()
    x = g.input("x", X.shape)
    for seed in seeds:
        weights = np.random.default_rng(seed).standard_normal((256, 256), np.float32) / 16
        if seed == changed:
            weights[3, 5] += 1
        x = g.tanh(x @ weights)
    g.output(x)
    return g


def ran(graph, workers=0):
    session = tilert.Session(graph, workers=workers)
    np.testing.assert_allclose(session.run(X)[0], tilert.reference.run(graph, X)[0], atol=1e-4)
    return session


def blocks(session):
    return {x.block for x in session._engine.store._stored.values()}


@pytest.mark.parametrize("workers", [0, 1])
def test_sessions_of_one_model_share_its_weights_and_outlive_each_other(workers):
    with ran(layers(1, 2), workers) as first, ran(layers(1, 2), workers) as second:
        assert blocks(first) == blocks(second)
        expected = first.run(X)[0]
        first.close()
        assert np.array_equal(second.run(X)[0], expected)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux frees part of a block")
def test_a_weight_that_differs_in_one_cell_is_the_only_one_held_twice():
    with ran(layers(3, 4, 5)) as first, ran(layers(3, 4, 5, changed=4)) as second:
        (own,) = blocks(second) - blocks(first)
        with own.shared() as descriptor:
            assert os.fstat(descriptor).st_blocks * 512 == 256 * 256 * 4


def test_a_small_model_does_not_keep_a_large_ones_block_alive():
    with ran(layers(6, 7, 8)) as large, ran(layers(6)) as small:
        assert not blocks(large) & blocks(small)
