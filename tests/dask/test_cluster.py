"""`tilert run --scheduler`, and a worker's death, on two worker processes on loopback."""

import os
import shutil
import socket
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import onnx
import pytest
import zarr
from distributed import Client, LocalCluster

import tilert
import tilert.dask
from bench.workloads import WORKLOADS
from tests.matching import assert_same_bits
from tilert.cli import main
from tilert.dask.stores import read_zarr, write_zarr


@pytest.fixture(scope="module")
def address():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with unet.onnx and x.zarr, and returns the messages."""
    monkeypatch.chdir(tmp_path)
    onnx.save(WORKLOADS["unet"](), "unet.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (3, 250, 300), np.uint8)
    zarr.create_array("x.zarr", data=pixels, chunks=(1, 100, 128))

    def call(line, code=0):
        with pytest.raises(SystemExit) as exited:
            main(["run", "unet.onnx", "--pad", "--mean", "auto", "--std", "auto", *line.split()])
        messages = " ".join(capsys.readouterr().err.split())
        assert exited.value.code == code, messages
        return messages

    return call


def test_the_command_gives_the_same_bits_on_a_cluster(command, address):
    command("x.zarr -o local.zarr --workers 0")
    assert "by 2 Dask workers" in command(f"x.zarr -o y.zarr --scheduler {address}")
    assert_same_bits(zarr.open_array("y.zarr")[:], zarr.open_array("local.zarr")[:])


def test_a_failed_run_leaves_no_output(command, address):
    Path("x.zarr/c/0/1/1").write_bytes(b"damaged")
    assert "cannot read x.zarr" in command(f"x.zarr -o y.zarr --scheduler {address}", code=2)
    assert sorted(x.name for x in Path().iterdir()) == ["unet.onnx", "x.zarr"]


def test_only_zarr_goes_to_a_cluster(command, address):
    np.save("x.npy", np.zeros((3, 8, 8), np.uint8))
    assert "reads Zarr" in command(f"x.npy -o y.zarr --scheduler {address}", code=2)
    for output in ("", "-o y.npy"):
        assert "writes Zarr" in command(f"x.zarr {output} --scheduler {address}", code=2)


def test_a_killed_worker_costs_no_bits(address, tmp_path):
    mark = tmp_path / "died"

    def die_once(chunk, block_id):
        if block_id[2] == 5 and not mark.exists():
            mark.touch()
            os._exit(1)
        return chunk

    session = tilert.Session(WORKLOADS["unet"](), workers=0, memory_limit="3MiB")
    x = np.random.default_rng(0).standard_normal((1, 3, 4096, 16), np.float32)
    lazy = da.from_array(x, (1, 3, 512, 16)).map_blocks(die_once, meta=x)
    (y,) = tilert.dask.run(session, lazy).values()
    with Client(address, set_as_default=False) as client:
        write_zarr({tmp_path / "y.zarr": y}, client)
    assert mark.exists()
    assert y.npartitions > 1
    expected = tilert.Session(WORKLOADS["unet"](), workers=0).run(x)[0]
    assert_same_bits(zarr.open_array(tmp_path / "y.zarr")[:], expected)


def test_an_unreachable_scheduler_is_a_clear_error(command, monkeypatch):
    monkeypatch.setattr("tilert.dask.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        closed = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    messages = command(f"x.zarr -o y.zarr --scheduler {closed}", code=2)
    assert f"cannot reach a Dask scheduler at {closed}" in messages


def test_a_missing_extra_is_named(command, address, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    for module in ("tilert.dask", "tilert.dask.cluster"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert "tilert[dask]" in command(f"x.zarr -o y.zarr --scheduler {address}", code=2)


def test_no_two_tasks_write_one_zarr_chunk(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(zarr.Array, "__setitem__", lambda _, box, __: written.append(box))
    write_zarr({tmp_path / "y.zarr": da.ones((2000, 1500), chunks=(300, 700))}, "synchronous")
    chunks = zarr.open_array(tmp_path / "y.zarr").chunks
    assert len(written) > 1
    assert not any(x.start % n for box in written for x, n in zip(box, chunks, strict=True))


def test_a_folder_that_a_worker_cannot_see_is_not_taken_for_zeros(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=np.ones(4))
    x = read_zarr(tmp_path / "x.zarr", "x")
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(tilert.InputError, match="must share its disk"):
        x.compute(scheduler="synchronous")
