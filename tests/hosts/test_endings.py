"""However the caller ends, nothing is left."""

import os
import signal

import psutil
import pytest

from tests.hosts.programs import environment, have_ended, printed, source, start
from tests.systems import needs_proc, needs_signals

STUCK = """
    import ctypes, numpy as np
    def stuck(x):
        if x.max() > 5:
            os.write(1, b"stuck\\n")
            if sys.platform == "win32":
                ctypes.PyDLL("kernel32").Sleep(600_000)  # PyDLL keeps the GIL.
            ctypes.PyDLL(None).sleep(600)
        return x
    g = tilert.Graph()
    g.output(g.apply(tilert.custom_op(stuck), g.input("x", (2,)) + 1))
    session = tilert.Session(g, workers=2)
"""


def test_workers_end_with_a_killed_caller_even_in_a_kernel_that_holds_the_gil():
    with start("-c", source(STUCK + "    session.run([9.0, 9.0])")) as caller:
        assert caller.stdout.readline() == "stuck\n"
        workers = psutil.Process(caller.pid).children()
        caller.kill()
        assert len(workers) == 2
        assert have_ended(workers)


@needs_signals
def test_ctrl_c_reaches_the_caller_alone_and_the_session_runs_again():
    text = """
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        session.run([9.0, 9.0])
    except KeyboardInterrupt:
        print(works(session))
    """
    with start("-c", source(STUCK + text), process_group=0) as caller:
        assert caller.stdout.readline() == "stuck\n"
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.communicate(timeout=60) == ("True\n", "")


@needs_signals
def test_an_interrupt_at_any_moment_leaves_the_session_fit():
    text = """
    import random, signal
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    session = tilert.Session(g, workers=1)
    for seed in range(8):
        assert works(session)
        try:
            signal.setitimer(signal.ITIMER_REAL, random.Random(seed).uniform(1e-5, 2e-3))
            while works(session):
                pass
        except KeyboardInterrupt:
            continue
    print(works(session))
    """
    assert printed("-c", source(text)) == "True"


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "import threading\n"
        "runs = iter(lambda: works(session), None)\n"
        "threading.Thread(target=all, args=(runs,), daemon=True).start()",
    ],
    ids=["open", "running"],
)
def test_nothing_is_printed_at_exit(ending):
    text = f"session = tilert.Session(g, workers=1)\nprint(works(session))\n{ending}"
    strict = environment(PYTHONDEVMODE=1, PYTHONWARNINGS="error")
    assert printed("-c", source(text), env=strict) == "True"


@needs_proc
def test_no_file_has_a_name_even_in_the_middle_of_a_run_that_spills(tmp_path):
    text = """
    import numpy as np
    def look(*_):
        maps = [line.split(maxsplit=5)[-1] for line in open("/proc/self/maps")]
        shared = [path for path in maps if "tilert-" in path or sys.argv[1] in path]
        print(bool(shared), os.listdir(sys.argv[1]), any("/dev/shm" in path for path in maps))
        sys.stdout.flush()
        os._exit(0)
    g = tilert.Graph()
    g.output(g.input("x", (1 << 23,)) + 1)
    session = tilert.Session(g, workers=1, memory_limit="24MiB", spill_dir=sys.argv[1])
    session.run(np.ones(1 << 23, np.float32), progress=look)
    """
    assert printed("-c", source(text, ""), tmp_path) == "True [] False"
