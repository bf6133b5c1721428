"""Zarr arrays that change while they are read, and writes that are interrupted."""

import asyncio
import shutil
import signal
import threading

import numpy as np
import pytest
import zarr

import tilert
from tests.writing import write
from tilert import InputError, storage
from tilert.storage import faults, piecewise

CELLS = np.random.default_rng(0).integers(1, 256, (64, 64), np.uint8)

CHANGES = {
    "rewritten": lambda path: zarr.open_array(path).__setitem__(np.s_[32:], CELLS[:32]),
    "chunk removed": lambda path: (path / "c/1/1").unlink(),
    "array removed": shutil.rmtree,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_array_that_changes_while_it_is_read_is_an_error(tmp_path, monkeypatch, change):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 4096)
    zarr.create_array(path := tmp_path / "x.zarr", data=CELLS, chunks=(32, 32))
    pieces = storage.read(path).pieces()
    next(pieces)
    change(path)
    with pytest.raises(InputError, match=r"cannot read .*x\.zarr: (it changed|No such file)"):
        list(pieces)


def test_a_second_read_gives_the_cells_of_the_first_or_an_error(tmp_path):
    zarr.create_array(path := tmp_path / "x.zarr", data=CELLS, chunks=(32, 32))
    source = storage.read(path)
    np.testing.assert_array_equal(source.reshape((1, 64, 64)), CELLS[None])
    np.testing.assert_array_equal(source, CELLS)
    CHANGES["chunk removed"](path)
    with pytest.raises(InputError, match="it changed"):
        np.asarray(source)


def test_the_shards_of_a_destination_count_against_the_limit():
    g, x = tilert.Graph(), np.tile(CELLS, (64, 16))
    g.output(g.input("x", x.shape, "uint8") + 1, "y")
    y = zarr.create_array({}, shape=x.shape, dtype="u1", chunks=(512, 512), shards=x.shape)

    def session(limit):
        return tilert.Session(g, workers=0, kernels="numpy", memory_limit=limit)

    with pytest.raises(tilert.MemoryLimitError, match="smaller shards") as refusal:
        session("6MiB").run(x, into=y)
    assert y.nchunks_initialized == 0
    smallest = refusal.value.smallest_limit
    assert smallest > 2 * x.nbytes
    with pytest.raises(tilert.MemoryLimitError):
        session(smallest - 1).plan(x, into=y)
    session(smallest).run(x, into=y)
    np.testing.assert_array_equal(y, x + 1)


def test_huge_chunks_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "NOTABLE_BYTES", CELLS.nbytes)
    zarr.create_array(tmp_path / "x.zarr", data=CELLS, chunks=CELLS.shape)
    with pytest.warns(RuntimeWarning, match="use smaller chunks"):
        np.testing.assert_array_equal(storage.read(tmp_path / "x.zarr"), CELLS)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize("key", ["zarr.json", "c/0/0"])
def test_ctrl_c_while_zarr_writes_leaves_nothing(tmp_path, monkeypatch, key):
    store, is_stored = zarr.storage.LocalStore, threading.Event()

    def interrupting(method):
        async def slow(self, name, *rest):
            if name == key:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.sleep(0.1)
            await method(self, name, *rest)
            if name == key:
                is_stored.set()

        return slow

    monkeypatch.setattr(store, "set", interrupting(store.set))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write({tmp_path / "y.zarr": {"y": CELLS}})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert is_stored.wait(10)
    assert not list(tmp_path.iterdir())
