"""Descriptors do not grow with plans, Sessions or results, and results are the caller's alone."""

import os
from contextlib import ExitStack

import numpy as np
import onnx.parser
import psutil
import pytest

import tilert
from tilert.pool.pool import POOL
from tilert.runtime import memory

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has handles to spare")

MANY = memory.KEPT_DESCRIPTORS + 20
LARGE = np.ones((512, 600), np.float32)
"""It does not fit beside the arena under a limit of 1 MiB."""


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')


def divider():
    """Each length has a constant of its own."""
    body = "{ s = Shape(x) f = Cast<to=1>(s) y = Div(x, f) }"
    return parsed(f"(float[N] x) => (float[N] y) {body}")


def negator(**settings):
    model = parsed("(float[H,W] x) => (float[H,W] y) { y = Neg(x) }")
    return tilert.Session(model, memory_limit="1MiB", **settings)


def descriptors():
    return [psutil.Process(pid).num_fds() for pid in (os.getpid(), *POOL.pids)]


def assert_divides(session, length):
    assert session.run(np.full(length, 3 * length, np.float32))[0].tolist() == [3] * length


@pytest.mark.parametrize("workers", [0, 2])
def test_plans_and_sessions_hold_a_bounded_number(workers):
    counts = []
    with ExitStack() as stack:
        for _ in range(3):
            session = tilert.Session(divider(), workers=workers, kernels="numpy")
            stack.enter_context(session)
            for length in range(2, 2 + MANY):
                assert_divides(session, length)
            counts.append(descriptors())
    assert all(last <= first for first, last in zip(counts[0], counts[-1], strict=True)), counts


def test_new_workers_get_the_constants_whose_descriptors_were_given_up():
    with tilert.Session(divider(), workers=2, kernels="numpy") as session:
        for _ in range(2):
            for length in range(2, 2 + MANY):
                assert_divides(session, length)
            POOL._idle.stop()


@pytest.mark.parametrize("to_files", [False, True])
def test_kept_results_hold_none(to_files, tmp_path):
    with negator(workers=2) as session:
        session.run(LARGE)
        before = descriptors()
        places = [tmp_path / f"{n}.npy" if to_files else None for n in range(8)]
        results = [session.run(LARGE * n, into=place)[0] for n, place in enumerate(places)]
        assert descriptors()[0] <= before[0]
    assert [(y.min(), y.max()) for y in results] == [(-n, -n) for n in range(8)]


def test_many_large_outputs_of_one_run_take_few(tmp_path):
    names = [f"y{n}" for n in range(24)]
    ports = ", ".join(f"float[H,W] {name}" for name in names)
    body = " ".join(f"{name} = Neg(x)" for name in names)
    model, seen = parsed(f"(float[H,W] x) => ({ports}) {{ {body} }}"), []
    with tilert.Session(model, workers=2, memory_limit="2MiB") as session:
        session.run(LARGE[:1])
        before = descriptors()[0]
        into = {name: tmp_path / f"{name}.npy" for name in names[::2]}
        results = session.run(LARGE, into=into, progress=lambda *_: seen.append(descriptors()[0]))
    assert max(seen) < before + 6
    assert all((y == -1).all() for y in results.values())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_cannot_change_a_large_result():
    with negator(workers=2) as session:
        y = session.run(LARGE)[0]
    if not (child := os.fork()):
        y *= 7
        os._exit(0)
    os.waitpid(child, 0)
    assert y.flags.owndata
    assert (y == -1).all()
