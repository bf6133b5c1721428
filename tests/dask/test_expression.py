"""Dask with `array.query-planning`, which a process can switch on only before it imports Dask."""

from tests.hosts.programs import environment, printed, source
from tests.releases import needs

PROGRAM = """
from pathlib import Path
from unittest.mock import patch
import dask, dask.array as da, numpy as np, zarr
from distributed import Client
import tilert.dask
from tilert.dask.cluster import write_zarr
from tilert.dask.layer import ChainLayer

g = tilert.Graph()
x = g.input("x", (1, 256, 256, 1))
g.output(g.conv2d(x - g.mean(x, (1, 2), keepdims=True), np.ones((2, 3, 3, 1))), "y")
session = tilert.Session(g, workers=0, any_size=True)
cells = np.random.default_rng(0).standard_normal((1, 256, 256, 1), np.float32)
expected, negated = (session.run(x)["y"] for x in (cells, -cells))

lazy = da.from_array(cells, 100).rechunk(128)
assert hasattr(lazy, "expr")
y, z = (tilert.dask.run(session, x)["y"] for x in (lazy, -lazy))
print("together", *map(np.array_equal, dask.compute(y, z), (expected, negated)))
print("sliced", np.array_equal(y[0, 120:140].compute(), expected[0, 120:140]))

huge = da.ones((1, 100_000, 100_000, 1), dtype=np.float32, chunks=1024)
with patch.object(ChainLayer, "__getitem__", side_effect=AssertionError("a task was made")):
    print("lazy", tilert.dask.run(session, huge)["y"].shape)

zarr.create_array("x.zarr", data=cells, chunks=(1, 100, 100, 1))
local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
with Client(processes=False, n_workers=1, **local) as client:
    write_zarr({Path("y.zarr"): tilert.dask.run(session, Path("x.zarr"))["y"]}, client)
print("written", np.array_equal(zarr.open_array("y.zarr")[:], expected))
"""


def test_array_expressions_stay_lazy_and_give_a_session_s_bits(tmp_path):
    needs(dask="2026.11")
    variables = environment(DASK_ARRAY__QUERY_PLANNING="True", DASK_TEMPORARY_DIRECTORY=tmp_path)
    assert printed("-c", source(PROGRAM), env=variables, cwd=tmp_path).splitlines() == [
        "together True True",
        "sliced True",
        "lazy (1, 99998, 99998, 2)",
        "written True",
    ]
