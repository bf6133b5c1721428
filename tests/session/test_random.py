"""Random numbers depend on the seed, the run, the node and the cell, and on nothing else."""

import os
import pickle
import signal
from functools import partial
from itertools import combinations

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
import tilert.dask
from tests.formats.onnx.models import parse
from tests.matching import assert_matches, assert_same_bits
from tests.systems import needs_fork
from tilert.formats import loops
from tilert.pool.pool import POOL
from tilert.session import segments

NOISY = parse(
    """(float[1,1,H,W] x) => (float[1,1,H,W] y) {
        n = RandomNormalLike(x) s = Add(x, n) y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(s)
    }"""
)
NOISE = parse("(float[1,1,H,W] x) => (float[1,1,H,W] y) { n = RandomNormalLike(x) y = Add(x, n) }")
LOOP = parse(
    """(float[5] x) => (float[3,2,5] y) <int64 three = {3}, int64 two = {2}> {
        y = Loop(three, "") <body = outer (int64 i, bool c) => (bool d, float[2,5] rows) {
            d = Identity(c)
            rows = Loop(two, "") <body = inner (int64 j, bool e) => (bool f, float[5] row) {
                f = Identity(e) row = RandomUniformLike(x)
            }>
        }>
    }"""
)
X = np.zeros((1, 1, 9, 11), np.float32)

Session = partial(tilert.Session, workers=0, kernels="numpy")


def runs(model, x=X, count=2, **settings):
    with Session(model, **settings) as session:
        return [session.run(x)[0] for _ in range(count)]


def assert_distinct(*arrays):
    """No two share more than a stray number."""
    for a, b in combinations(arrays, 2):
        assert len(np.intersect1d(a, b)) < 2


@settings(max_examples=settings.default.max_examples // 8)
@given(
    seed=st.integers(0, 2**64 - 1),
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=2, max_size=3),
    cap=st.integers(20, 200),
)
def test_the_nth_run_has_the_same_bits_however_it_is_cut(seed, sizes, cap):
    cut = Session(NOISY, seed=seed, kernels="native", max_tile_elements=cap)
    whole = Session(NOISY, seed=seed)
    for size in sizes:
        x = np.zeros((1, 1, *size), np.float32)
        assert_same_bits(cut.run(x)[0], whole.run(x)[0])


def test_workers_in_chains_give_those_bits_even_if_one_is_killed():
    x = np.zeros((1, 1, 500, 600), np.float32)
    model = parse(
        """(float[1,1,500,600] x) => (float[1,1,500,600] y) {
            n = RandomNormalLike(x) y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(n)
        }"""
    )
    first, second = runs(model, x, seed=1)
    with tilert.Session(model, workers=2, memory_limit="4MiB", seed=1) as session:
        assert_same_bits(session.run(x)[0], first)
        os.kill(min(POOL.pids), signal.SIGKILL)
        assert_same_bits(session.run(x)[0], second)


def test_runs_and_seeds_differ_and_the_reference_draws_the_first_run():
    first, second = runs(NOISE, seed=1)
    assert_distinct(first, second, *runs(NOISE, seed=2), *runs(NOISE), *runs(NOISE))
    assert_matches(tilert.reference.run(NOISE, X, seed=1)[0], first)


def test_a_new_run_is_not_traced_and_plans_and_profiles_are_no_runs(monkeypatch):
    expected = runs(NOISE, seed=1)
    with Session(NOISE, seed=1) as session:
        session.plan(X)
        monkeypatch.setattr(segments, "_SegmentTracer", None)
        assert_same_bits(session.run(X)[0], expected[0])
        session.profile(X, runs=1)
        assert_same_bits(session.run(X)[0], expected[1])


def test_an_unpickled_copy_starts_again_with_a_seed_and_differs_without():
    seeded, unseeded = Session(NOISE, seed=1), Session(NOISE)
    first = seeded.run(X)[0]
    assert_same_bits(pickle.loads(pickle.dumps(seeded)).run(X)[0], first)
    pickled = pickle.dumps(unseeded)
    assert_distinct(unseeded.run(X)[0], *(pickle.loads(pickled).run(X)[0] for _ in range(2)))


@needs_fork
def test_a_forked_child_draws_other_numbers(tmp_path):
    session = Session(NOISE)
    session.run(X)
    if not (child := os.fork()):
        try:
            np.save(tmp_path / "y.npy", session.run(X)[0])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert_distinct(session.run(X)[0], np.load(tmp_path / "y.npy"))


def test_a_nodes_own_seed_replaces_the_sessions():
    def model(seed):
        return parse(
            f"(float[1,1,H,W] x) => (float[] y) {{ y = RandomNormalLike<seed={seed}>(x) }}"
        )

    expected = runs(model(0.0))
    np.testing.assert_array_equal(runs(model(0.0), seed=5, kernels="native"), expected)
    assert_distinct(*expected, *runs(model(0.5)))


def test_equal_nodes_and_calls_differ_and_are_neither_folded_nor_merged():
    model = parse(
        """() => (float[9] a, float[9] b, float[9] c, float[9] d) {
            [same] a = RandomNormal<shape=[9], seed=1.0>()
            [same] b = RandomNormal<shape=[9], seed=1.0>()
            c = my.noise() d = my.noise()
        }""",
        functions="""<domain: "my", opset_import: ["" : 21]>
            noise () => (y) { y = RandomNormal<shape=[9]>() }""",
    )
    session = Session(model)
    assert_distinct(*session.run({}).values(), *session.run({}).values())


def test_a_model_inside_a_built_graph_is_random_too():
    g = tilert.Graph()
    x = g.input("x", X.shape)
    g.output(g.concat([g.call(tilert.load(NOISE), x)[0] for _ in range(2)], 0))
    first, second = runs(g, seed=1)
    assert_distinct(*first, *second)


def test_each_step_of_a_loop_differs_and_unrolling_changes_nothing(monkeypatch):
    x = np.zeros(5, np.float32)
    unrolled = np.stack(runs(LOOP, x, seed=1))
    assert_distinct(*unrolled.reshape(-1, 5))
    monkeypatch.setattr(loops, "_is_better_unrolled", lambda *_: False)
    assert not Session(LOOP).plan().complete
    assert_same_bits(np.stack(runs(LOOP, x, seed=1)), unrolled)
    assert_matches(tilert.reference.run(LOOP, x, seed=1)[0], unrolled[0])


def test_noise_that_decides_a_shape_is_the_same_before_and_after_the_pause():
    """New lengths trace the second segment again, after the first has run from the cache."""
    model = parse(
        """(float[3] x) => (float[3] n, float[?] kept, float[?] more) <float half = {0.5}> {
            n = RandomUniformLike(x) big = Greater(n, half) kept = Compress(n, big)
            more = RandomUniformLike(kept)
        }"""
    )
    session, lengths = Session(model, seed=1), set()
    for _ in range(20):
        n, kept, more = session.run(np.zeros(3)).values()
        assert_same_bits(kept, n[n > 0.5])
        assert more.shape == kept.shape
        assert not np.isin(more, n).any()
        lengths.add(len(kept))
    assert len(lengths) > 2


def test_padding_keeps_the_numbers_of_the_padded_input():
    model = parse("(float[1,1,12,12] x) => (float[1,1,12,12] y) { y = RandomNormalLike(x) }")
    (whole,) = runs(model, np.zeros((1, 1, 12, 12)), 1, seed=1)
    assert_same_bits(Session(model, seed=1).run(X, pad=True)[0], whole[..., :9, :11])


def test_any_size_follows_noise_that_is_like_a_tensor_and_refuses_a_stored_shape():
    def session(node):
        model = parse(f"(float[1,8] x) => (float[1,8] y) {{ n = {node} y = Add(x, n) }}")
        return Session(model, any_size=True)

    assert session("RandomNormalLike(x)").run(np.zeros((1, 1)))[0].shape == (1, 1)
    with pytest.raises(tilert.InputError, match="its size 8 is stored"):
        session("RandomNormal<shape=[1,8]>()").run(np.zeros((1, 1)))


@pytest.mark.parametrize(("model", "x"), [(NOISY, X), (LOOP, np.zeros(5, np.float32))])
def test_dask_gives_the_bits_of_a_local_run_each_time_that_it_computes(model, x):
    session = Session(model, seed=1, memory_limit="1MiB")
    for expected in runs(model, x, seed=1):
        lazy = tilert.dask.run(session, da.from_array(x, 4))["y"]
        assert_same_bits(lazy.compute(scheduler="synchronous"), expected)
    lazy = tilert.dask.run(Session(model), da.from_array(x, 4))["y"]
    assert_same_bits(*(lazy.compute(scheduler="synchronous") for _ in range(2)))


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1", True])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(tilert.InputError, match="seed must be"):
        Session(NOISE, seed=seed)
