"""Chunked arrays that workers read and write themselves."""

import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tilert
from bench.workloads import unet
from tests.matching import assert_same_bits
from tests.networks import networks
from tilert.ops.files import Read, Write
from tilert.session import files

CELLS = np.random.default_rng(0).integers(0, 256, (1, 300, 400, 2), np.uint8)


@pytest.fixture(autouse=True)
def _streaming_all(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "STAGED_BYTES", 0)


class Sliced:
    """An array that cannot be pickled, and has nothing but a shape, a type and slicing."""

    def __init__(self, cells, chunks=None):
        self.cells, self.chunks, self._lock = cells, chunks, threading.Lock()
        self.shape, self.dtype, self.writes = (
            cells.shape,
            cells.dtype.name,
            np.zeros(cells.shape, int),
        )

    def __getitem__(self, box):
        return self.cells[box]

    def __setitem__(self, box, cells):
        assert all(x.start % n == 0 for x, n in zip(box, self.chunks or (), strict=False))
        self.cells[box] = cells
        self.writes[box] += 1


def blur():
    g = tilert.Graph()
    x = g.cast(g.input("x", CELLS.shape, "uint8"), "float32")
    g.output(g.average_pool2d(x, 5, stride=1, padding="same"), "y")
    return g


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(networks(), st.data())
def test_any_chunks_give_the_same_bits_and_each_is_written_once(network, data):
    def chunked(cells):
        return Sliced(cells, tuple(data.draw(st.integers(-(-n // 4), n)) for n in cells.shape))

    x, limit = network.input, data.draw(st.sampled_from([None, "16MiB"]))
    expected = tilert.Session(network.graph, workers=0).run(x)
    into = {name: chunked(np.empty_like(y)) for name, y in expected.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilert.session.settings.cache_sizes", lambda: (256, 4096))  # for chains
        tilert.Session(network.graph, workers=0, memory_limit=limit).run(chunked(x), into=into)
    for name, y in into.items():
        assert_same_bits(y.cells, expected[name])
        assert (y.writes == 1).all()


def test_workers_reach_zarr_arrays_and_those_that_stay_with_the_caller():
    source = zarr.create_array("x.zarr", data=CELLS[0], chunks=(64, 96, 2))
    target = zarr.create_array(
        "y.zarr", shape=CELLS.shape, dtype="f4", chunks=(1, 50, 50, 1), shards=(1, 100, 100, 2)
    )
    held = Sliced(np.empty(CELLS.shape, np.float32), (1, 100, 128, 2))
    with tilert.Session(blur(), workers=2) as session:
        expected = session.run(CELLS)[0]
        for x, y in ((source, held), (Sliced(CELLS, (1, 99, 99, 2)), target)):
            assert {Read, Write} <= {type(x.op) for x in session.plan(x, into=y).calls()}
            assert_same_bits(session.run(x, into=y)[0][:], expected)

        Path("x.zarr/c/2/2/0").write_bytes(b"damaged")
        with pytest.raises(tilert.InputError, match=r"cannot read .*x\.zarr.*damaged"):
            session.run(Path("x.zarr"), into=Path("y.zarr"))
        held.cells = None
        with pytest.raises(tilert.InputError, match=r'cannot write output "y".*NoneType'):
            session.run(CELLS, into=held)
    assert_same_bits(target[:], expected)
    assert sorted(x.name for x in Path().iterdir()) == ["x.zarr", "y.zarr"]
    assert "tilert-array" not in [thread.name for thread in threading.enumerate()]


def test_a_source_that_changes_during_the_run_is_an_error():
    source = zarr.create_array("x.zarr", data=CELLS, chunks=(1, 64, 96, 2))
    with pytest.raises(tilert.InputError, match="it changed while it was read"):
        tilert.Session(blur(), workers=0).run(
            source, progress=lambda *_: source.__setitem__((0, 0, 0), 1)
        )


def test_integers_are_checked_as_they_are_read():
    with pytest.raises(tilert.InputError, match="too wide for uint8"):
        tilert.Session(blur(), workers=0).run(Sliced(CELLS + np.int16([1]), (1, 99, 99, 2)))


def test_a_slide_needs_no_disk():
    slide = zarr.create_array(
        "x.zarr", shape=(3, 80_000, 100_000), dtype="f4", chunks=(3, 512, 512)
    )
    session = tilert.Session(unet(), workers=2, memory_limit="256MiB")
    plan = session.plan(slide, into=Path("y.zarr"))
    assert (plan.disk_bytes, plan.outputs["y"].shape) == (0, (1, 1, 80_000, 100_000))
    assert plan.peak_bytes <= 256 << 20
    assert plan.recomputed < 0.25
