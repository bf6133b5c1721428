"""`plan()` foretells the memory and the disk that `run()` takes, for every form of port."""

from math import inf
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import zarr

import tilert
from tilert.pool.pool import POOL
from tilert.runtime.ports import LARGE_BYTES, port_specs
from tilert.runtime.program import Program

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (float[H, W] x) => (float[H, W] y) { y = Neg(x) }"""
SMALL, LARGE = (8, 8), (512, LARGE_BYTES // 2048)


def saved(x):
    np.save("x.npy", x)
    return Path("x.npy")


def archived(x):
    np.savez("x.npz", x=x)
    return Path("x.npz")


INPUTS = {
    "dense": lambda x: x,
    "strided": np.asfortranarray,
    "converted": lambda x: x.astype(np.float64),
    "memmap": lambda x: np.load(saved(x), "r"),
    "private memmap": lambda x: np.load(saved(x), "c"),
    ".npy": saved,
    ".npz": archived,
}
DESTINATIONS = {
    "none": lambda x: None,
    "dense": np.empty_like,
    "strided": lambda x: np.empty_like(x, order="F"),
    "memmap": lambda x: np.lib.format.open_memmap("y.npy", "w+", x.dtype, x.shape),
    "Zarr array": lambda x: zarr.zeros(x.shape, dtype=x.dtype),
    ".npy": lambda x: "y.npy",
    ".npz": lambda x: "y.npz",
    ".zarr": lambda x: "y.zarr",
    ".tif": lambda x: "y.tif",
}
FORMS = [
    *((given, "none") for given in INPUTS),
    *((given, into) for given in ("strided", ".npy") for into in DESTINATIONS if into != "none"),
]


@pytest.fixture(scope="module", params=[0, 2], ids="{} workers".format)
def sessions(request):
    """By memory limit. The tighter one leaves room for one large copy, but not for two."""
    model = onnx.parser.parse_model(MODEL)
    settings = {"workers": request.param, "max_tile_elements": 4096}
    with tilert.Session(model, **settings) as roomy:
        limit = roomy.plan(LARGE).peak_bytes % LARGE_BYTES + 3 * LARGE_BYTES // 2
        with tilert.Session(model, memory_limit=limit, **settings) as tight:
            yield {"roomy": roomy, "tight": tight}


@pytest.fixture
def used(monkeypatch, tmp_path):
    """The plan and the MemoryMap of every run."""
    found, memory_map = [], Program.memory_map

    def recorded(program, locations):
        found.append((program.plan, memory_map(program, locations)))
        return found[-1][1]

    monkeypatch.setattr(Program, "memory_map", recorded)
    monkeypatch.chdir(tmp_path)
    POOL.trim(inf)  # Otherwise a run may take an earlier one's layout unseen.
    return found


@pytest.mark.parametrize(("shape", "limit"), [(SMALL, "roomy"), (LARGE, "roomy"), (LARGE, "tight")])
@pytest.mark.parametrize(("given", "into"), FORMS)
def test_a_plans_figures_are_those_of_the_run(sessions, used, shape, limit, given, into):
    session, x = sessions[limit], np.ones(shape, np.float32)
    value, destination = INPUTS[given](x), DESTINATIONS[into](x)
    planned = session.plan(value, into=destination)
    result = session.run(value, into=destination)["y"]
    np.testing.assert_array_equal(np.asarray(result), -x)
    ((plan, layout),) = used
    in_memory = sum(port_specs(plan)[port].nbytes for port in layout.in_memory)
    assert planned.peak_bytes == plan.peak_bytes + in_memory
    assert planned.disk_bytes == layout.disk_bytes


def test_the_tight_limit_sends_a_second_copy_to_disk(sessions):
    strided = np.ones(LARGE, np.float32, order="F")
    assert sessions["tight"].plan(strided, into=strided.copy("F")).disk_bytes == LARGE_BYTES
