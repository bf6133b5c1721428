"""Awkward places to be called from."""

import http.client
import socket
import subprocess

import psutil
import pytest

from tests.hosts.programs import environment, have_ended, printed, source, start
from tests.releases import needs
from tests.systems import needs_fork, needs_proc, needs_shell, needs_signals

ONCE = "print(works(tilert.Session(g, workers=1)))"


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(source(ONCE))
    assert printed(tmp_path / "script.py") == "True"


@needs_fork
def test_a_daemonic_process_takes_a_pickled_session():
    text = """
    import multiprocessing, pickle
    pickled = pickle.dumps(tilert.Session(g, workers=1))
    target = lambda: print(works(pickle.loads(pickled)), flush=True)
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    child.join()
    """
    assert printed("-W", "ignore::DeprecationWarning", "-c", source(text)) == "True"


@needs_fork
def test_a_child_works_whatever_another_thread_was_doing_at_the_fork(tmp_path):
    text = """
    import signal, threading, time
    from tilert.jit import llvm
    from tilert.ops.custom import PicklableFunction
    from tilert.pool import group, process

    def fork_during(owner, name, **settings):
        def slowly(*arguments):
            setattr(owner, name, original)
            inside.set()
            forked.wait(0.3)  # for as long as the fork is not held up
            return original(*arguments)

        original, inside, forked = getattr(owner, name), threading.Event(), threading.Event()
        setattr(owner, name, slowly)
        session = tilert.Session(g, **settings)
        thread = threading.Thread(target=works, args=(session,))
        thread.start()
        assert inside.wait(60), name
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not works(session))
        forked.set()
        thread.join()
        print(os.waitpid(child, 0)[1], works(session))
        session.close()

    llvm.check()
    fork_during(llvm.binding, "parse_assembly", workers=0)
    fork_during(process, "_start", workers=1)
    fork_during(group.WorkerGroup, "receive", workers=1)
    fork_during(tilert.runtime.executor.Executor, "drive", workers=0, kernels="numpy")
    g = tilert.Graph()
    g.output(g.apply(tilert.custom_op(lambda x: x + 1), g.input("x", (2,))))
    fork_during(PicklableFunction._packed, "func", workers=1)
    """
    uncached = environment(TILERT_CACHE=tmp_path, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert printed("-c", source(text), env=uncached).split("\n") == ["0 True"] * 5


def test_a_jupyter_kernel_can_be_interrupted_and_leaves_no_workers(tmp_path):
    from jupyter_client import KernelManager

    def run(code, **options):
        reply = client.execute_interactive(code, timeout=60, **options)["content"]
        return reply.get("ename", reply["status"])

    def interrupt(message):
        if message["msg_type"] == "stream" and "running" in message["content"]["text"]:
            manager.interrupt_kernel()

    text = """
    import time
    slow = tilert.custom_op(lambda x: time.sleep(600 * (x.max() > 5)) or x)
    g = tilert.Graph()
    g.output(g.apply(slow, g.input("x", (2,)) + 1))
    session = tilert.Session(g, workers=1)
    assert works(session)
    once = iter(["running"])
    say = lambda *_: print(next(once, ""), flush=True)
    """
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"), ip="127.0.0.1")
    manager.start_kernel(env=environment(IPYTHONDIR=tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert run(source(text)) == "ok"
        stuck = "session.run([9.0, 9.0], progress=say)"
        assert run(stuck, output_hook=interrupt, stop_on_error=False) == "KeyboardInterrupt"
        assert run("assert works(session)") == "ok"
        workers = psutil.Process(manager.provisioner.pid).children()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len(workers) == 1
    assert have_ended(workers)


@needs_fork
def test_gunicorn_serves_a_preloaded_session(tmp_path):
    text = """
    session = tilert.Session(g, workers=1)
    assert works(session)
    def application(_, respond):
        respond("200 OK", [])
        return [str(works(session)).encode()]
    """
    (tmp_path / "served.py").write_text(source(text))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--preload --workers 2 --threads 2 --bind fd://{listener.fileno()} served"
        private = environment(HOME=tmp_path, XDG_RUNTIME_DIR=tmp_path)
        with start(
            "-m",
            "gunicorn",
            *options.split(),
            cwd=tmp_path,
            env=private,
            pass_fds=[listener.fileno()],
        ) as server:
            try:
                for _ in range(8):
                    connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
                    connection.request("GET", "/")
                    assert connection.getresponse().read() == b"True"
                    connection.close()
                family = psutil.Process(server.pid).children(recursive=True)
            finally:
                server.terminate()
            assert "Traceback" not in server.communicate(timeout=60)[1]
    assert have_ended(family)


@pytest.mark.parametrize("is_linux", [True, False])
@needs_proc
def test_a_tiny_dev_shm_and_a_read_only_home_do_no_harm(is_linux, tmp_path):
    """Also without the calls that other systems lack. The mounts are private to the test."""
    mounts = f"mount -t tmpfs -o size=4k none /dev/shm && mount -t tmpfs -o ro none '{tmp_path}'"
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    if subprocess.run(["env", *launcher, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    text = """
    import numpy as np
    g = tilert.Graph()
    g.output(g.input("x", (1 << 18,)) + 1)
    print(tilert.Session(g, workers=1).run(np.ones(1 << 18, np.float32))[0].sum())
    """
    changes = environment(HOME=tmp_path, TMPDIR="/dev/shm", XDG_CACHE_HOME=None, TILERT_CACHE=None)
    elsewhere = """
    import os, selectors, socket
    del os.memfd_create, os.posix_fallocate, os.sched_getaffinity
    del selectors.PollSelector, socket.MSG_NOSIGNAL
    """
    before = "" if is_linux else elsewhere
    assert printed("-c", source(text, before), env=changes, launcher=launcher) == "524288.0"


def test_without_llvmlite_numpy_does_the_work_after_one_warning(tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('none here')")
    text = """
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        session = tilert.Session(g, workers=2, max_tile_elements=1)
    print(works(session), *(x.message for x in caught))
    """
    output = printed("-c", source(text, f"import sys; sys.path.insert(0, {str(tmp_path)!r})"))
    assert output.startswith("True")
    assert output.count("none here") == 1


@needs_shell
def test_with_closed_standard_streams_a_stray_write_damages_nothing(tmp_path):
    text = """
    def noisy(x):
        for descriptor in 1, 2:
            os.write(descriptor, bytes(range(200)))
        return x
    g = tilert.Graph()
    g.output(g.apply(tilert.custom_op(noisy), g.input("x", (2,)) + 1))
    session = tilert.Session(g, workers=1)
    sys.exit(not (works(session) and noisy(True) and works(session)))
    """
    assert printed("-c", source(text), launcher=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]) == ""


@needs_signals
def test_a_program_s_own_defaults_do_no_harm(tmp_path):
    text = """
    import psutil, signal, socket, time
    socket.setdefaulttimeout(0.01)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    session = tilert.Session(g, workers=1)
    os.rmdir(os.getcwd())
    assert works(session)
    (worker,) = psutil.Process().children()
    time.sleep(0.05)
    assert works(session) and psutil.Process().children() == [worker]
    worker.kill()
    print(works(session))
    """
    needs(threadpoolctl="3.8")  # Earlier ones print a traceback when the current folder is gone.
    (folder := tmp_path / "doomed").mkdir()
    assert printed("-c", source(text), cwd=folder) == "True"


def test_an_operator_is_found_in_a_folder_added_after_the_workers_started(tmp_path):
    (tmp_path / "mine.py").write_text("def same(x): return x")
    text = """
    first = tilert.Session(g, workers=1)
    assert works(first)
    sys.path.append(sys.argv[1])
    import mine
    g = tilert.Graph()
    g.output(g.apply(tilert.custom_op(mine.same), g.input("x", (2,)) + 1))
    """
    assert printed("-c", source(text) + ONCE, tmp_path) == "True"
