"""The scheduler's caches save work, and keep no custom operator alive."""

import gc
import os
import time
import weakref
from unittest.mock import patch

import dask.array as da
import numpy as np
import pytest

import tilert
import tilert.dask
from tests.formats.onnx.models import parse
from tilert.scheduler import node_cuts

X = np.arange(6, dtype=np.float32)
ALIVE = weakref.WeakSet()


class Doubler:
    """A custom function whose instances, unpickled ones too, are listed in ALIVE."""

    def __new__(cls):
        ALIVE.add(doubler := super().__new__(cls))
        return doubler

    def __call__(self, x, factor=2.0):
        return factor * x


def built(op, layers=1, **settings):
    g = tilert.Graph()
    x = g.input("x", X.shape)
    for _ in range(layers):
        x = g.apply(op, g.relu(x))
    g.output(x, "y")
    return tilert.Session(g, any_size=True, **settings)


def imported(op, **settings):
    model = parse("(float[n] x) => (float[n] y) { y = my.Scale<factor = 2.0>(x) }")
    return tilert.Session(model, custom_ops={"my::Scale": op}, **settings)


def on_dask(session, x):
    return {"y": tilert.dask.run(session, da.from_array(x, 3))["y"].compute(scheduler="threads")}


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("run", [tilert.Session.run, on_dask])
@pytest.mark.parametrize("make", [built, imported])
def test_a_custom_function_is_freed_with_its_session(make, run, is_closed):
    session = make(tilert.custom_op(Doubler(), halo=0), workers=0)
    assert run(session, X)["y"].tolist() == (2 * X).tolist()
    assert ALIVE
    if is_closed:
        session.close()
    del session
    gc.collect()
    gc.collect()  # the first collection runs the finalizer that lets go of Dask's copy
    assert not ALIVE


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_worker_that_serves_another_session_frees_its_copy_too(is_closed, tmp_path):
    caller, mark = os.getpid(), tmp_path / "freed"

    class Marking:
        def __call__(self, x):
            return 2 * x

        def __del__(self):
            if os.getpid() != caller:
                mark.touch()

    with built(tilert.custom_op(np.negative), workers=1) as other:
        other.run(X)
        session = built(tilert.custom_op(Marking()), workers=1)
        assert session.run(X)["y"].tolist() == (2 * X).tolist()
        assert not mark.exists()
        if is_closed:
            session.close()
        else:
            del session
            gc.collect()
        deadline = time.monotonic() + 10
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert mark.exists()


def test_repeated_layers_are_worked_out_once_even_if_they_are_custom():
    def searches(layers, size):
        session = built(tilert.custom_op(np.negative, halo=0), layers, workers=2)
        with patch.object(node_cuts, "_CutSearch", wraps=node_cuts._CutSearch) as search:
            session.plan((size,))
        return search.call_count

    assert 0 < searches(24, 1013) <= searches(3, 1019)
