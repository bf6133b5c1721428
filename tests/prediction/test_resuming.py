import multiprocessing
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

from tests.matching import assert_same_bits
from tests.prediction.judging import convolutions, network, noise
from tilert import InputError, predict
from tilert.storage.handles import OpenArray

MODEL, X = convolutions(made=1), noise(1, 1, 1100, 1400)
"""Its result has 3x3 chunks."""


class Killed(BaseException):
    pass


@pytest.fixture
def writes(monkeypatch):
    """The cells of each write. A run is killed at its next write once there are `writes.most`."""

    class Writes(list):
        most = None

    def write(self, tile):
        if log.most is not None and len(log) >= log.most:
            raise Killed
        log.append(tile.data.size)
        original(self, tile)

    log, original = Writes(), OpenArray.write
    monkeypatch.setattr(OpenArray, "write", write)
    return log


def resumed(destination="y.zarr", model=MODEL, x=X, **options):
    return predict(model, x, destination, resume=True, workers=0, **options)[0]


def killed(writes, *arguments, **options):
    """Returns the cells that were written."""
    writes.most = 2
    with pytest.raises(Killed):
        resumed(*arguments, **options)
    cells, writes.most, writes[:] = sum(writes), None, []
    return cells


@pytest.mark.parametrize("destination", ["y.zarr", "y.ome.zarr"])
def test_a_resumed_run_writes_only_what_is_missing(writes, destination, monkeypatch):
    monkeypatch.setattr("tilert.session.plans.PLANNING_SECONDS", 0)
    monkeypatch.setattr("tilert.session.plans.NODE_PLANNING_SECONDS", 0)
    kept = killed(writes, destination)
    assert [x.name for x in Path().iterdir()] == [f"{destination}.partial"]
    y = resumed(destination, memory_limit="64MiB")
    assert sum(writes) == X.size - kept < X.size
    assert_same_bits(y[:].squeeze(), predict(MODEL, X, workers=0)[0].squeeze())
    assert [x.name for x in Path().iterdir()] == [destination]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_finished_chunk_that_is_lost_is_written_again(writes, damage):
    killed(writes)
    damage(Path("y.zarr.partial/result/c/0/0/0/0"))
    assert_same_bits(resumed()[:], predict(MODEL, X, workers=0)[0])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": convolutions(made=1, sizes="N,{},H,W")}, "model"),
        ({"x": X + 1}, "source"),
        ({"std": 2}, "choice of options"),
        ({"winograd": False}, "arithmetic"),
    ],
    ids=["model", "source", "options", "settings"],
)
def test_other_work_says_why_it_starts_again(writes, change, named):
    killed(writes)
    with pytest.warns(RuntimeWarning, match=f"since the {named}.* has changed"):
        resumed(**change)
    assert sum(writes) == X.size


def test_a_changed_zarr_source_is_noticed(writes):
    source = zarr.create_array("x.zarr", data=X)
    killed(writes, x="x.zarr")
    source[0, 0, 0, 0] = 7
    with pytest.warns(RuntimeWarning, match="the source has changed"):
        resumed(x="x.zarr")


def test_a_folder_of_that_name_is_not_touched():
    Path("y.zarr.partial").mkdir()
    np.save("y.zarr.partial/precious.npy", 1)
    with pytest.raises(InputError, match="move it away"):
        resumed()
    assert Path("y.zarr.partial/precious.npy").exists()


def test_only_zarr_is_resumed():
    with pytest.raises(InputError, match="--resume is for"):
        resumed("y.tif")


def test_a_process_that_is_killed_outright_is_resumed():
    np.save("x.npy", X)
    options = {"resume": True, "workers": 2}
    run = multiprocessing.get_context("spawn").Process(
        target=predict, args=(MODEL, "x.npy", "y.zarr"), kwargs=options
    )
    run.start()
    while run.is_alive() and not Path("y.zarr.partial/result/c").exists():
        time.sleep(0.001)
    run.kill()
    run.join()
    y = predict(MODEL, "x.npy", "y.zarr", **options)[0]
    assert_same_bits(y[:], predict(MODEL, X, workers=0)[0])


def test_a_random_model_is_resumed_with_its_seed_and_refused_without(writes):
    nodes = "h = Conv(x, a) n = RandomUniformLike(h) s = Add(h, n) y = Conv<pads=[1,1,1,1]>(s, b)"
    ports = "(float[1,1,H,W] x) => (float[1,1,H,W] y)"
    model = network(ports, nodes, a=(8, 1, 1, 1), b=(1, 8, 3, 3))
    with pytest.raises(InputError, match="--resume needs --seed"):
        resumed(model=model)
    kept = killed(writes, model=model, seed=1)
    y = resumed(model=model, seed=1)
    assert sum(writes) == X.size - kept < X.size
    assert_same_bits(y[...].reshape(X.shape), predict(model, X, workers=0, seed=1)[0])
