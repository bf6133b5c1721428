"""Runs through real worker processes."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from select import select

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
from tests.matching import assert_matches, assert_same_bits
from tests.networks import networks
from tests.systems import needs_fork
from tilert.jit import compiler
from tilert.pool.pool import POOL

X = np.arange(64, dtype=np.float32)


def model(function=None):
    g = tilert.Graph()
    x = g.input("x", X.shape) + 1
    g.output(g.apply(tilert.custom_op(function, halo=(0,)), x, name="mine") if function else x)
    return g


def script(text, **options):
    prelude = "import tilert\ng = tilert.Graph()\ng.output(g.input('x', (2,)) + 1)\n"
    return subprocess.Popen([sys.executable, "-c", prelude + text], text=True, **options)


class TestResults:
    @pytest.mark.usefixtures("warm_pool")
    @pytest.mark.parametrize("kernels", ["native", "numpy"])
    @settings(max_examples=settings.default.max_examples // 2)
    @given(networks(), st.sampled_from([1, 2, 5]), st.sampled_from([None, 50, 1000]))
    def test_workers_give_the_reference_s_answer(self, kernels, network, workers, cap):
        with tilert.Session(
            network.graph, workers=workers, kernels=kernels, max_tile_elements=cap
        ) as s:
            actual = s.run(network.input)
        for name, expected in tilert.reference.run(network.graph, network.input).items():
            assert_matches(actual[name], expected)
        if kernels == "native":
            for name, expected in (
                tilert.Session(network.graph, workers=0).run(network.input).items()
            ):
                assert_same_bits(actual[name], expected)

    @pytest.mark.usefixtures("warm_pool")
    @settings(max_examples=8)
    @given(networks(), st.sampled_from([0, 3]))
    def test_without_llvmlite_tiles_are_dealt_out_a_stage_at_a_time(self, network, workers):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(compiler, "_why_not", lambda: "llvmlite is missing")
            with pytest.raises(tilert.UnsupportedError, match="llvmlite is missing"):
                tilert.Session(network.graph, kernels="native")
            with pytest.warns(RuntimeWarning, match="llvmlite is missing"):
                session = tilert.Session(network.graph, workers=workers, max_tile_elements=200)
        with session:
            expected = tilert.reference.run(network.graph, network.input)["y"]
            assert_matches(session.run(network.input)["y"], expected)

    def test_tiles_are_computed_in_every_worker_and_never_in_the_caller(self):
        def whoami(x):
            time.sleep(0.02)
            return np.full_like(x, os.getpid() % 2**20)

        with tilert.Session(model(whoami), workers=2, max_tile_elements=4) as session:
            assert set(session.run(X)[0].tolist()) == {pid % 2**20 for pid in POOL.pids[:2]}

    def test_outputs_outlive_the_next_run_and_the_session(self):
        with tilert.Session(model(), workers=2) as session:
            first, second = session.run(X)[0], session.run(-X)[0]
        assert (first.tolist(), second.tolist()) == ((X + 1).tolist(), (1 - X).tolist())

    @pytest.mark.parametrize("workers", [0, 2])
    def test_threads_take_turns_or_run_side_by_side(self, workers):
        with tilert.Session(model(), workers=workers) as session, ThreadPoolExecutor(8) as threads:
            results = list(threads.map(lambda n: session.run(X * n)[0], range(200)))
        assert all((result == X * n + 1).all() for n, result in enumerate(results))

    def test_a_session_survives_pickling(self):
        with pickle.loads(pickle.dumps(tilert.Session(model(), workers=1))) as session:
            assert (session.run(X)[0] == X + 1).all()


class TestFailure:
    def test_a_worker_that_dies_while_idle_is_replaced(self):
        with tilert.Session(model(), workers=2) as session:
            session.run(X)
            (victim := POOL.workers[0]).process.kill()
            select([victim.channel.socket], [], [])  # It becomes readable when the process ends.
            assert (session.run(X)[0] == X + 1).all()

    @pytest.mark.parametrize("workers", [0, 2])
    def test_a_kernel_s_exception_arrives_with_its_traceback(self, workers):
        def picky(x):
            return x * (1 // int(x.min() > 0))

        with tilert.Session(model(picky), workers=workers, max_tile_elements=8) as session:
            with pytest.raises(
                tilert.WorkerError, match=r'(?s)"mine".*in picky.*ZeroDivisionError'
            ):
                session.run(X - 9)
            assert (session.run(X)[0] == X + 1).all()

    def test_a_timeout_and_ctrl_c_end_an_endless_kernel(self, request):
        # A shell starts its background jobs with SIGINT ignored.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

        def endless(x):
            while x.min() < 0:
                pass
            return x

        with tilert.Session(model(endless)) as session:
            session.run(X)
            with pytest.raises(tilert.RunTimeout):
                session.run(X - 9, timeout=0.3)
            threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                session.run(X - 9)
            assert (session.run(X)[0] == X + 1).all()


class TestLifetime:
    def test_sessions_share_workers_which_end_with_the_last_one(self):
        text = (
            "import psutil\n"
            "a, b = tilert.Session(g, workers=2), tilert.Session(g, workers=1)\n"
            "a.run([1., 2.]), b.run([1., 2.])\n"
            "print(len(psutil.Process().children()))\n"
            "a.close()\n"
            "print(b.run([1., 2.])[0].tolist())\n"
            "del b\n"
            "print(len(psutil.Process().children()))\n"
        )
        output = script(text, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).communicate()[0]
        assert output == "2\n[2.0, 3.0]\n0\n"

    def test_workers_end_when_the_caller_is_killed(self):
        text = "s = tilert.Session(g, workers=2)\ns.run([1., 2.])\nprint(flush=True)\ninput()"
        with script(text, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
            caller.stdout.readline()
            workers = psutil.Process(caller.pid).children()
            caller.kill()
            assert len(workers) == 2
            assert caller.stdout.read() == ""  # returns once every worker has let go of the pipe

    @needs_fork
    def test_a_forked_child_starts_workers_of_its_own(self):
        text = (
            "import os\n"
            "s = tilert.Session(g, workers=2)\n"
            "s.run([1., 2.])\n"
            "if os.fork():\n"
            "    os.wait()\n"
            "print(s.run([3., 4.])[0].tolist(), flush=True)\n"
        )
        assert script(text, stdout=subprocess.PIPE).communicate()[0] == "[4.0, 5.0]\n" * 2

    def test_a_worker_imports_neither_onnx_nor_the_graph(self):
        def count(x):
            return np.full_like(x, sum(name in sys.modules for name in ("onnx", "tilert.graph")))

        with tilert.Session(model(count), workers=1) as session:
            assert not session.run(X)[0].any()
