"""`tilert run --scheduler`, and a worker's death, on two worker processes on loopback."""

import os
import re
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import dask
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
from tests.planning import FUSING_HERE
from tilert.cli import main
from tilert.dask.cluster import write_zarr
from tilert.dask.stores import read_zarr, writing_zarr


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
    monkeypatch.setattr("tilert.dask.stores.READ_BYTES", 0)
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


@pytest.mark.skipif(len(FUSING_HERE) < 2, reason="this CPU runs only one such instruction set")
def test_a_cluster_of_mixed_cpus_gives_one_answer(command, address):
    def pretend(name):
        os.environ["TILERT_ISA"] = name

    command("x.zarr -o local.zarr --workers 0")
    with Client(address) as client:
        for worker, name in zip(client.nthreads(), (FUSING_HERE[0], FUSING_HERE[-1]), strict=True):
            client.run(pretend, name, workers=[worker])
        try:
            command(f"x.zarr -o y.zarr --scheduler {address}")
        finally:
            client.run(pretend, "")
    assert_same_bits(zarr.open_array("y.zarr")[:], zarr.open_array("local.zarr")[:])


def test_the_steps_around_the_model_run_on_a_cluster_too(command, address):
    steps = "--axes cyx --channels 2,1,0 --percentiles 1,99 --post sigmoid --dtype uint16"
    line = f"x.zarr {steps} --window y=30:200,x=100:"
    Path("local").mkdir()
    command(f"{line} -o local/y.ome.zarr --workers 0")
    command(f"{line} -o y.ome.zarr --scheduler {address}")
    ours, local = (zarr.open_group(f"{name}.ome.zarr") for name in ("y", "local/y"))
    assert ours.attrs["ome"] == local.attrs["ome"]
    assert_same_bits(ours["0"][:], local["0"][:])


def test_a_cluster_resumes_what_a_local_run_began(command, address, monkeypatch):
    def fail(_):
        raise tilert.InputError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr("tilert.storage.resuming.ResumingWriter.finish", fail)
        command("x.zarr -o y.zarr --resume --workers 0", code=2)
    (chunk,) = (x for x in Path("y.zarr.partial/result/c").rglob("*") if x.is_file())
    written = chunk.stat().st_mtime_ns, chunk.relative_to("y.zarr.partial/result")
    command(f"x.zarr -o y.zarr --resume --scheduler {address}")
    assert ("y.zarr" / written[1]).stat().st_mtime_ns == written[0]
    assert not Path("y.zarr.partial").exists()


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
    mark, reports = tmp_path / "died", []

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
        write_zarr({tmp_path / "y.zarr": y}, client, lambda *report: reports.append(report))
    assert mark.exists()
    assert y.npartitions > 1
    assert reports == [(done + 1, len(reports)) for done in range(max(len(reports), 1))]
    expected = tilert.Session(WORKLOADS["unet"](), workers=0).run(x)[0]
    assert_same_bits(zarr.open_array(tmp_path / "y.zarr")[:], expected)


@pytest.mark.parametrize(("scheme", "listens"), [("tcp", False), ("tcp", True), ("http", True)])
def test_an_unreachable_scheduler_is_a_clear_error(command, monkeypatch, scheme, listens):
    monkeypatch.setattr("tilert.dask.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        wrong = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        messages = command(f"x.zarr -o y.zarr --scheduler {wrong}", code=2)
    assert f"cannot reach a Dask scheduler at {wrong}" in messages


def test_a_worker_with_another_tilert_is_named(command, address, monkeypatch):
    monkeypatch.setattr(tilert, "__version__", "9.0")  # the scheduler is in this process
    monkeypatch.setattr("tilert.dask.cluster.__version__", "9.0")
    messages = command(f"x.zarr -o y.zarr --scheduler {address}", code=2)
    assert re.search(r"worker tcp://\S+ has tilert .*install the client's tilert 9.0", messages)


def test_a_missing_extra_is_named(command, address, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    for module in ("tilert.dask", "tilert.dask.cluster"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    assert 'pip install "dask[array]" distributed' in command(
        f"x.zarr -o y.zarr --scheduler {address}", code=2
    )


def test_no_two_tasks_write_one_zarr_chunk(tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr(zarr.Array, "__setitem__", lambda _, box, __: written.append(box))
    with writing_zarr({tmp_path / "y.zarr": da.ones((2000, 1500), chunks=(300, 700))}) as writes:
        dask.compute(writes, scheduler="synchronous")
    chunks = zarr.open_array(tmp_path / "y.zarr").chunks
    assert len(written) > 1
    assert not any(x.start % n for box in written for x, n in zip(box, chunks, strict=True))


def test_a_task_that_outlives_a_failed_run_leaves_nothing(tmp_path, monkeypatch):
    run, write = ExitStack(), zarr.Array.__setitem__
    writes = run.enter_context(writing_zarr({tmp_path / "y.zarr": da.ones(4)}))

    def fail_and_write(*arguments):
        run.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        write(*arguments)

    monkeypatch.setattr(zarr.Array, "__setitem__", fail_and_write)
    dask.compute(writes, scheduler="synchronous")
    assert list(tmp_path.iterdir()) == []


def test_small_chunks_are_read_several_to_a_task(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(3, 9000, 9000), dtype="u2", chunks=(1, 100, 100))
    assert read_zarr(tmp_path / "x.zarr", "x").chunksize == (3, 800, 800)


@pytest.mark.parametrize("is_opened", [False, True])
def test_a_folder_that_a_worker_cannot_see_is_not_taken_for_zeros(tmp_path, is_opened):
    opened = zarr.create_array(path := tmp_path / "x.zarr", data=np.ones(4))
    g = tilert.Graph()
    g.output(g.relu(g.input("x", (4,))), "y")
    y = tilert.dask.run(tilert.Session(g), opened if is_opened else path)["y"]
    shutil.rmtree(path)
    with pytest.raises(tilert.InputError, match="must share its disk"):
        y.compute(scheduler="synchronous")
