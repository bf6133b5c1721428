"""What the pool takes, and when it gives it back."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf

import numpy as np
import psutil
import pytest

import tilert
from bench import soak
from tests.pool.test_pool import X, model
from tilert.pool import shared_arena
from tilert.pool.pool import POOL


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells whether a process sleeps")
def test_idle_workers_are_never_woken():
    def switches():
        return [sum(psutil.Process(pid).num_ctx_switches()) for pid in POOL.pids]

    with tilert.Session(model(), workers=2) as session:
        session.run(X)
        POOL._idle.do_or_stop(POOL._idle.park)
        while any(psutil.Process(pid).status() != psutil.STATUS_SLEEPING for pid in POOL.pids):
            time.sleep(0.01)
        before = switches()
        time.sleep(0.3)
        assert switches() == before


def test_the_memory_of_a_large_run_is_given_back(monkeypatch):
    monkeypatch.setattr(shared_arena, "HUGE_BYTES", 32 << 20)
    with tilert.Session(soak.network(2), workers=2, any_size=True) as session:
        session.run(soak.image(8, 8))
        large = np.ones((1, 1024, 1024, 16), np.float32)
        before = soak.Footprint.now()
        session.run(large)
        assert soak.Footprint.now().memory < before.memory + large.nbytes // 2


def test_a_run_with_much_scratch_memory_counts_as_large(monkeypatch):
    with tilert.Session(soak.network(4), workers=2, any_size=True) as session:
        x = soak.image(256, 256)
        POOL.trim(inf)
        session.run(x)
        scratch = session.plan(x).scratch_bytes
        assert scratch
        monkeypatch.setattr(shared_arena, "HUGE_BYTES", POOL._runners[0].arena.nbytes + scratch)
        session.run(x)
        assert [worker.binding for worker in POOL._idle.workers[:2]] == [None, None]


@pytest.mark.parametrize("trial", [lambda: soak.shapes(400), lambda: soak.cycles(4)])
def test_memory_descriptors_and_processes_stay_flat(trial):
    verdict = trial()
    assert verdict.holds, verdict.figures


@pytest.mark.parametrize("ending", ["close", "close another", "collect another"])
def test_a_session_may_end_while_a_thread_is_in_a_run(ending):
    gc.collect()
    others = set(POOL._users)
    inside, ended = threading.Event(), threading.Event()
    session, another = (tilert.Session(model(), workers=2) for _ in range(2))
    another.run(X)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(session.run, X, progress=lambda *_: (inside.set(), ended.wait()))
        inside.wait()
        if ending != "collect another":
            another.close()
        if ending == "close":
            session.close()
        del another
        gc.collect()
        ended.set()
        assert (result.result()[0] == X + 1).all()
    if ending != "close":
        session.close()
    assert POOL._users == others
    assert others or not POOL.pids


def test_a_timeout_shorter_than_a_worker_s_start_does_not_stop_the_start():
    POOL._idle.stop()
    with tilert.Session(model(), workers=1) as session:
        started = set()
        for _ in range(1000):
            with suppress(tilert.RunTimeout):
                session.run(X, timeout=0.03)
                break
            started.update(POOL.pids)
        assert started == set(POOL.pids)


def test_an_endless_timeout_is_none():
    with tilert.Session(model(), workers=1) as session:
        assert (session.run(X, timeout=float("inf"))[0] == X + 1).all()


def test_a_run_inside_a_callback_raises_and_does_not_hang():
    with tilert.Session(model(), workers=1) as session:
        with pytest.raises(tilert.InputError, match="inside another"):
            session.run(X, progress=lambda *_: session.run(X))
        assert (session.run(X)[0] == X + 1).all()
