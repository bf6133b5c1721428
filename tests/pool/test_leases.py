"""Several runs at once, in real workers."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import inf

import numpy as np
import psutil
import pytest

import tilert
from bench import soak
from bench.soak import KILL
from tests.pool.test_pool import X, model
from tilert.pool import admission
from tilert.pool.group import WorkerGroup
from tilert.pool.pool import POOL
from tilert.runtime import idling
from tilert.runtime.context import RunCancelled, cancelled_when
from tilert.runtime.inline import RUNNERS

pytestmark = pytest.mark.usefixtures("warm_pool")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(POOL, "_cores", 2)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def long_run(folder):
    """A run that keeps two workers in their tiles until the block ends. Gives their pids."""

    def wait(x):
        (folder / f"{os.getpid()}.pid").touch()
        while not (folder / "go").exists():
            time.sleep(0.005)
        return x

    session = tilert.Session(model(wait), workers=2, max_tile_elements=32)
    with session, ThreadPoolExecutor(1) as thread:
        result = thread.submit(session.run, X)
        try:
            until(lambda: len(list(folder.glob("*.pid"))) == 2)
            yield {int(x.stem) for x in folder.glob("*.pid")}
        finally:
            (folder / "go").touch()
        assert (result.result()[0] == X + 1).all()


def test_a_short_run_a_timeout_and_a_death_leave_a_long_run_alone(tmp_path):
    def fragile(x):
        if x[0] == -8:
            time.sleep(600)
        if x[0] == 0:
            os.kill(os.getpid(), KILL)
        return x

    with long_run(tmp_path) as pids, tilert.Session(model(fragile), workers=1) as short:
        assert (short.run(X, timeout=60)[0] == X + 1).all()
        with pytest.raises(tilert.RunTimeout):
            short.run(X - 9, timeout=0.1)
        with pytest.raises(tilert.WorkerError, match="3 workers"):
            short.run(X - 1)
        assert pids <= set(POOL.pids)
    assert len(list(tmp_path.glob("*.pid"))) == 2


def test_waiting_runs_begin_in_order_and_a_timeout_includes_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "GRACE", inf)
    order = []

    def run(number):
        return session.run(X, progress=lambda *_: number in order or order.append(number))

    session = tilert.Session(model(lambda x: x), workers=2)
    with session, ThreadPoolExecutor(5) as threads:
        session.run(X)
        with long_run(tmp_path):
            with pytest.raises(tilert.RunTimeout):
                session.run(X, timeout=0.05)
            results = []
            for number in range(5):
                results.append(threads.submit(run, number))
                until(lambda: len(POOL._leases) == len(results) + 1)
        assert all((result.result()[0] == X + 1).all() for result in results)
    assert order == [0, 1, 2, 3, 4]


def test_workers_that_were_started_under_load_are_retired(tmp_path, monkeypatch):
    with tilert.Session(model(), workers=2) as short:
        with long_run(tmp_path):
            short.run(X)
            assert len(POOL.pids) > 2
        monkeypatch.setattr(POOL, "_widest", 2)
        POOL.trim(-inf)
        assert len(POOL.pids) > 2
        POOL.trim(inf)
        assert len(POOL.pids) == 2
        assert (short.run(X)[0] == X + 1).all()


@pytest.mark.parametrize(
    ("settings", "timeout", "in_workers"),
    [({}, None, False), ({}, 60, True), ({"workers": 1}, None, True)],
)
def test_only_a_run_that_leaves_it_open_is_done_in_the_caller_while_workers_start(
    settings, timeout, in_workers, monkeypatch
):
    received, receive = [], WorkerGroup.receive
    monkeypatch.setattr(WorkerGroup, "are_ready", lambda *_: False)
    monkeypatch.setattr(WorkerGroup, "receive", lambda *x: received.append(1) or receive(*x))
    x = soak.image(128, 128)
    with tilert.Session(soak.network(4), any_size=True, **settings) as session:
        if not session.plan(x).workers:
            pytest.skip("on one core there are no workers")
        y = session.run(x, timeout=timeout)[0]
        assert bool(received) == in_workers
    assert (
        y.tobytes() == tilert.Session(soak.network(4), any_size=True, workers=0).run(x)[0].tobytes()
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_can_be_cancelled_from_another_thread(workers):
    def slow(x):
        time.sleep(0.05 * (x[0] < 0))
        return x

    stop = threading.Event()
    with tilert.Session(model(slow), workers=workers, max_tile_elements=1) as session:
        with cancelled_when(stop.is_set), pytest.raises(RunCancelled):
            session.run(X - 99, progress=lambda *_: stop.set())
        assert (session.run(X)[0] == X + 1).all()


@pytest.mark.parametrize("workers", [0, 2])
def test_memory_that_no_run_uses_is_given_back(workers, monkeypatch):
    def kept():
        return [x.arena for x in POOL._runners] if workers else RUNNERS._idle

    with tilert.Session(soak.network(2), workers=workers, any_size=True) as session:
        x = soak.image(512, 512)
        expected = session.run(x)[0]
        assert any(each.nbytes for each in kept())
        POOL._timer.stop(), RUNNERS._timer.stop()
        monkeypatch.setattr(idling, "IDLE_SECONDS", 0.02)
        monkeypatch.setattr(idling, "NOTICEABLE_BYTES", 1)
        session.run(x)
        until(lambda: not kept() and not any(worker.binding for worker in POOL.workers))
        assert np.array_equal(session.run(x)[0], expected)


def test_a_worker_unmaps_a_closed_sessions_weights_when_its_run_is_over(tmp_path):
    def blocks():
        return {name for worker in POOL.workers for name in worker.blocks}

    session = tilert.Session(soak.network(1), workers=2, any_size=True)
    session.run(soak.image(8, 8))
    weights = {x.block.name for x in session._engine.store._stored.values()}
    with long_run(tmp_path) as pids:
        session.close()
        assert weights & blocks()
    assert not weights & blocks()
    assert all(map(psutil.pid_exists, pids))


def test_threads_sessions_shapes_and_kills_together():
    verdict = soak.server(6)
    assert verdict.holds, verdict.figures
