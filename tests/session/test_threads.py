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

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (float[N] x) => (float[N] y, float[1] top) {
    s = Shape(x) f = Cast<to=1>(s) y = Div(x, f) one = Constant<value_float=1.0>()
    peak = ReduceMax(x) top = Mul(peak, one)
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
