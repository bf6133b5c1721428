"""`tilert run` with a memory limit, Zarr and TIFF."""

import signal
import tracemalloc
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

from tests.matching import assert_matches
from tilert.runtime.context import RunContext
from tilert.storage.atomic import Replacement

GREY = "(float[1,1,H,W] x) => (float[1,1,H,W] y)"
SLIDE = np.random.default_rng(0).integers(0, 2**16, (70, 90), np.uint16)


@pytest.mark.parametrize("source", ["x.zarr", "x.zarr/", "x.TIFF", "raw.tif", "x.npz"])
def test_a_slide_is_scaled_by_its_own_statistics(tilert, model, source):
    model(GREY)
    zarr.create_array("x.zarr", data=SLIDE, chunks=(32, 32))
    tifffile.imwrite("x.TIFF", SLIDE, tile=(32, 32), compression="zlib", bigtiff=True)
    tifffile.imwrite("raw.tif", SLIDE, byteorder=">")
    np.savez_compressed("x.npz", np.asfortranarray(SLIDE))
    for _ in range(2):
        tilert(f"run model.onnx {source} --mean auto --std auto -o y.zarr/ --no-winograd")
    expected = (SLIDE - SLIDE.mean()) / SLIDE.std()
    assert_matches(zarr.load("y.zarr"), expected.astype(np.float32)[None, None])


def test_a_tiff_comes_out_as_a_tiled_picture(tilert, model, pixels):
    model("(float[1,3,H,W] x) => (float[1,3,H,W] y)")
    tifffile.imwrite("x.tif", np.moveaxis(pixels, -1, 0), photometric="rgb", compression="zlib")
    tilert("run model.onnx x.tif -o y.tif")
    np.testing.assert_array_equal(tifffile.imread("y.tif"), pixels, strict=True)


def test_pages_are_a_volume(tilert, model):
    model("(float[1,1,D,H,W] x) => (float[1,1,D,H,W] y)")
    volume = SLIDE.reshape(7, 30, 30).astype(np.uint8)
    tifffile.imwrite("x.tif", volume)
    tilert("run model.onnx x.tif --std 255 -o y.tif")
    np.testing.assert_array_equal(tifffile.imread("y.tif")[0, 0], volume, strict=True)


def test_one_tensor_can_go_to_several_files(tilert, model):
    model("(float[3] x) => (float[3] y)")
    np.save("x.npy", [1.0, 2, 3])
    tilert("run model.onnx x.npy -o y=a.npy -o y=b.npz -o y=c.zarr")
    found = np.load("a.npy"), np.load("b.npz")["y"], zarr.load("c.zarr")
    np.testing.assert_array_equal(found, [[1, 2, 3]] * 3)


def test_zarr_arrays_in_a_folder_run_one_by_one(tilert, model):
    model(GREY)
    for name in "ab":
        zarr.save(f"in/{name}.zarr", SLIDE)
    tilert("run model.onnx in --std 1 -o out --out-format zarr")
    np.testing.assert_array_equal(zarr.load("out/b.zarr")[0, 0], SLIDE)


def test_pad_keeps_the_size_and_the_statistics_of_the_picture(tilert, model):
    body = "low = MaxPool<kernel_shape=[8,8], strides=[8,8]>(x)"
    body += " f = Constant<value_floats=[1.,1.,8.,8.]>()"
    model(GREY, f'{body} high = Resize(low, "", f) y = Min(x, high)')
    tifffile.imwrite("x.tif", SLIDE)
    line = "run model.onnx x.tif --mean auto --std 1 -o y.npy"
    assert "(64, 88, 1) or (72, 96, 1). pad=True (--pad)" in tilert(line, code=2).err
    tilert(f"{line} --pad")
    assert_matches(np.load("y.npy")[0, 0], (SLIDE - SLIDE.mean()).astype(np.float32))
    assert "matches" in tilert("verify model.onnx --shape 1x1x9x13 --pad").out


def test_neither_file_is_held_in_memory(tilert, model):
    model(GREY)
    np.save("x.npy", np.ones((3000, 3000), ">f8"))
    Path("spill").mkdir()
    tracemalloc.start()
    outcome = tilert("run model.onnx x.npy -o y.npy --memory-limit 16MiB --spill-dir spill")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20
    assert "34.3 MiB of temporary disk space" in outcome.err
    assert (np.load("y.npy") == 1).all()
    assert not list(Path("spill").iterdir())


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--memory-limit 1k --kernels numpy -o y.npy", 1, "the smallest that works is"),
        ("--memory-limit much", 2, "memory_limit must be"),
        ("--spill-dir nowhere", 2, "spill_dir must be a folder"),
        ("-o x.zarr", 2, "is an input"),
        ("-o x.zarr/y.npy", 2, "is an input"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(tilert, model, flags, code, message):
    model(GREY)
    zarr.save("x.zarr", SLIDE)
    assert message in tilert(f"run model.onnx x.zarr --std 1 {flags}", code=code).err
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.zarr"]


@pytest.fixture
def signalled(model, monkeypatch):
    """Gives a signal a disposition, and has it raised twice while the command's output is open."""
    model(GREY)
    np.save("x.npy", SLIDE)
    discard = Replacement.discard
    with ExitStack() as stack:

        def arrange(name, disposition):
            if (number := getattr(signal, name, None)) is None:
                pytest.skip(f"this system has no {name}")
            stack.callback(signal.signal, number, signal.signal(number, disposition))
            send = partial(signal.raise_signal, number)
            monkeypatch.setattr(RunContext, "report", lambda *_: send())
            monkeypatch.setattr(Replacement, "discard", lambda draft: send() or discard(draft))
            return number

        yield arrange


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGUSR1"])
def test_a_signalled_command_removes_its_unfinished_output(tilert, signalled, name):
    number = signalled(name, signal.SIG_DFL)
    tilert("run model.onnx x.npy --std 1 -o y.npy --kernels numpy", code=128 + number)
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "x.npy"]
    assert signal.getsignal(number) == signal.SIG_DFL


def test_an_ignored_hangup_stays_ignored(tilert, signalled):
    signalled("SIGHUP", signal.SIG_IGN)
    tilert("run model.onnx x.npy --std 1 -o y.npy --kernels numpy")
    np.testing.assert_array_equal(np.load("y.npy")[0, 0], SLIDE)
