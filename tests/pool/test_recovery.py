"""A catalogue of ways for a worker to die."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
from bench import soak
from bench.soak import KILL, KILLED
from tests.matching import assert_same_bits
from tests.networks import networks
from tests.pool.test_pool import X, model
from tests.systems import needs_fork, needs_signals
from tilert.jit import compiler
from tilert.pool.pool import POOL
from tilert.pool.process import describe_exit
from tilert.runtime.context import RunContext
from tilert.runtime.executor import Executor

pytestmark = pytest.mark.filterwarnings("ignore:.*llvmlite is missing")


@pytest.fixture(params=["claims", "shares"])
def either_way(request, monkeypatch):
    if request.param == "shares":
        monkeypatch.setattr(compiler, "_why_not", lambda: "llvmlite is missing")
    return request.param


@pytest.fixture
def doom(tmp_path, monkeypatch):
    """Makes workers die at some moments. Every one of those must have come by the test's end."""
    mortal = Path(__file__).with_name("mortal.py"), tmp_path, str(int(KILL))
    monkeypatch.setattr("tilert.pool.process.WORKER_PROGRAM", mortal)

    def issue(*moments):
        for number, moment in enumerate(moments):
            (tmp_path / f"{moment}-{number}").touch()

    POOL._idle.stop()
    yield issue
    POOL._idle.stop()
    assert not list(tmp_path.glob("*-*"))


def stages():
    """Three stages of NumPy tiles, each of which needs all of the one before."""
    g = tilert.Graph()
    x = g.input("x", X.shape)
    g.output(g.softmax(x / 64) + x)
    return tilert.Session(g, workers=2, kernels="numpy", max_tile_elements=4)


def test_a_death_at_any_moment_leaves_the_bits_as_they_are(doom, either_way):
    moments = ["claimed", "computed", "answering", "claimed Park"]
    moments += ["int", "uncounted"] if either_way == "claims" else ["Share"]
    with stages() as session:
        expected = [session.run(X * n)[0].tobytes() for n in range(len(moments))]
        for n, moment in enumerate(moments):
            doom(*moment.split())
            if moment == "int":
                doom("int", "int")  # or else the run may be over before the doomed one wakes
            before = POOL.pids
            assert session.run(X * n, timeout=60)[0].tobytes() == expected[n], moment
            assert POOL.pids != before, moment


@pytest.mark.parametrize("moment", ["starting", "Attach", "Load", "Bind"])
def test_a_worker_that_dies_before_its_first_tile_is_replaced(doom, moment):
    doom(moment, moment)
    with tilert.Session(model(), workers=1) as session:
        assert (session.run(X)[0] == X + 1).all()


def test_workers_that_keep_dying_before_their_first_tile_raise(doom):
    doom(*["starting"] * 3)
    with tilert.Session(model(), workers=1) as session:
        with pytest.raises(tilert.WorkerError, match=f"3 times in a row.*{KILLED}"):
            session.run(X)
        assert (session.run(X)[0] == X + 1).all()


def test_a_profile_has_every_tile_though_a_worker_dies(doom):
    with stages() as session:
        plan, timed_plans = session.plan(), []
        doom("computed")
        session._run_segments([X], (session.outputs[0].name,), RunContext(timed_plans=timed_plans))
    (observation,) = timed_plans
    assert {x.tile for lane in observation.timings for x in lane} == set(range(plan.tiles))


@settings(max_examples=12)
@given(networks(), st.sampled_from([None, 200]))
def test_any_tile_can_be_computed_twice(network, cap):
    def twice(executor, tile, pause=None):
        once(executor, tile, pause)
        once(executor, tile, pause)

    once, x = Executor.compute, network.input
    with tilert.Session(network.graph, workers=0, max_tile_elements=cap) as session:
        expected = session.run(x)["y"]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Executor, "compute", twice)
            actual = session._run_segments([x], ("y",), RunContext(timed_plans=[]))[
                "y"
            ]  # a tile at a time
    assert_same_bits(actual, expected)


def test_only_lost_tiles_are_computed_again_and_each_may_kill_twice(either_way, tmp_path):
    def logged(x):
        with (tmp_path / str(int(x[0]))).open("a") as log:
            log.write("x")
            attempts = log.tell()
        if x[0] in (9, 33) and attempts < 3:
            os.kill(os.getpid(), KILL)
        return x

    with tilert.Session(model(logged), workers=2, max_tile_elements=8) as session:
        assert (session.run(X)[0] == X + 1).all()
    attempts = {int(log.name): len(log.read_text()) for log in tmp_path.iterdir()}
    assert attempts == dict.fromkeys(range(1, 64, 8), 1) | {9: 3, 33: 3}


def test_a_tile_that_kills_three_workers_raises(either_way, tmp_path):
    def fragile(x):
        if x.min() == -1:
            (tmp_path / str(os.getpid())).touch()
            os.kill(os.getpid(), KILL)
        return x

    with tilert.Session(model(fragile), workers=2, max_tile_elements=8) as session:
        with pytest.raises(tilert.WorkerError, match=f'"mine".*3 workers.*{KILLED}'):
            session.run(X - 2)
        assert len(list(tmp_path.iterdir())) == 3
        assert (session.run(X)[0] == X + 1).all()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (-signal.SIGSEGV, "was killed by SIGSEGV"),
        (-50, "was killed by signal 50"),
        (3, "exited with code 3"),
        (0xC0000005, "exited with code 0xc0000005"),
    ],
)
def test_an_exit_is_put_in_words(code, words):
    assert describe_exit(code) == words


@needs_signals
def test_a_sigkill_is_put_down_to_memory():
    assert "SIGKILL (the system does that when memory runs out" in describe_exit(-signal.SIGKILL)


@needs_fork
def test_a_death_is_noticed_though_a_child_keeps_the_socket_open(tmp_path):
    def forks(x):
        if not (note := tmp_path / "child").exists():
            if not (child := os.fork()):
                time.sleep(60)
                os._exit(0)
            note.write_text(str(child))
            os._exit(1)
        return x

    with tilert.Session(model(forks), workers=1) as session:
        assert (session.run(X, timeout=30)[0] == X + 1).all()
    psutil.Process(int((tmp_path / "child").read_text())).kill()


def test_a_timeout_holds_while_a_survivor_is_being_parked():
    def split(x):
        if x[0] == -8:
            time.sleep(600)
        elif x[0] == 0:
            os.kill(os.getpid(), KILL)
        return x

    with tilert.Session(model(split), workers=2, max_tile_elements=8) as session:
        session.run(X)
        with pytest.raises(tilert.RunTimeout):
            session.run(X - 9, timeout=0.3)
        assert np.array_equal(session.run(X)[0], X + 1)


def test_runs_of_native_kernels_survive_kills_at_random_moments():
    verdict = soak.kills(10)
    assert verdict.holds, verdict.figures
