"""A thread that prepares a new plan holds up no other run of its Session."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import tilert
from tilert.graph.constant import Literal
from tilert.jit import compiler
from tilert.runtime.program import Program

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (float[N] x) => (float[N] y, float[1] top) {
    s = Shape(x) f = Cast<to=1>(s) y = Div(x, f) top = ReduceMax(x)
}"""


def stall(monkeypatch, owner, name, when=lambda *_: True):
    """Makes a function wait for the second event, once it has set the first."""
    entered, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def stalled(*arguments):
        if when(*arguments):
            entered.set()
            assert released.wait(60)
        return original(*arguments)

    monkeypatch.setattr(owner, name, stalled)
    return entered, released


def making_a_constant(_):
    """Tracing reads constants too, but not beneath a Program."""
    return any(frame.function == "_make" for frame in inspect.stack(0))


@pytest.mark.parametrize("work", ["compiling", "making constants"])
def test_a_planned_shape_runs_and_a_waiting_one_times_out(work, monkeypatch):
    session = tilert.Session(onnx.parser.parse_model(MODEL), workers=0, kernels="native")
    planned, new = np.full(4, 8, np.float32), np.full(5, 10, np.float32)
    session.run(planned, outputs=["y"])
    if work == "compiling":
        monkeypatch.setattr(compiler, "_compiled", {})
        entered, released = stall(monkeypatch, compiler, "_compile")
    else:
        entered, released = stall(monkeypatch, Literal, "array", making_a_constant)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(session.run, new)
        try:
            assert entered.wait(60)
            assert session.run(planned, outputs=["y"])[0].tolist() == [2] * 4
            with pytest.raises(tilert.RunTimeout):
                session.run(new, timeout=0.2)
        finally:
            released.set()
        assert slow.result()["y"].tolist() == [2] * 5
    assert session.run(new)["top"].tolist() == [10]


def test_progress_walks_the_plan_once_however_often_it_reports(monkeypatch):
    g = tilert.Graph()
    x = g.input("x", (4,))
    for n in range(50):
        g.output(g.softmax(x + n), f"y{n}")
    session, reports, walks = tilert.Session(g, workers=0, kernels="numpy"), [], []
    session.run(np.ones(4))
    plan_type, numbered = type(session.plan()), type(session.plan()).numbered
    monkeypatch.setattr(plan_type, "numbered", lambda plan: walks.append(plan) or numbered(plan))
    session.run(np.ones(4), progress=lambda *report: reports.append(report))
    done = [report[0] for report in reports]
    assert len(set(done)) >= 50
    assert done == sorted(done)
    assert done[-1] == reports[-1][1]
    assert len(walks) == 1


def test_the_work_that_is_done_counts_each_tile_at_its_jobs_estimate():
    g = tilert.Graph()
    g.output(g.softmax(g.softmax(g.input("x", (64, 64)), 0), 1), "y")
    plan = tilert.Session(g, workers=0, kernels="numpy", max_tile_elements=512).plan()
    program = Program(plan, {}, tilert.runtime.program.ConstantStore(), None)
    each = [job.tile_microseconds for job, _, _ in plan.numbered() for _ in range(job.tiles)]
    expected = [(sum(each[:n]), sum(each)) for n in range(len(each) + 1)]
    assert [program.work_done(n) for n in range(len(each) + 1)] == expected
