"""A file that changes during a run gives the old answer or an InputError, and never a crash."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

import tilert
from tests.systems import IS_WINDOWS, needs_signals
from tests.writing import write
from tilert import InputError

X = np.random.default_rng(0).standard_normal((600, 600)).astype(np.float32)

changes_an_open_file = pytest.mark.skipif(
    IS_WINDOWS, reason="Windows lets no program cut off or replace an open file"
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def doubler(**settings):
    """NumPy's kernels report progress after each tile, so a callback runs in mid-run."""
    g = tilert.Graph()
    x = g.input("x", X.shape)
    g.output(x + x, "y")
    return tilert.Session(g, **{"workers": 0, "kernels": "numpy", **settings})


def once(action):
    """A progress callback that does `action` the first time that it is called."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


def saved(path, array=X):
    """Dated long ago, so that writing it again shows on a file system with a coarse clock."""
    (np.save if path.suffix == ".npy" else tifffile.imwrite)(path, array)
    os.utime(path, (0, 0))
    return path


def in_a_process(script):
    """For what would end the test's own process, should it go wrong."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", f"from tests.session.test_changing_files import *\n{script}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("form", [Path, lambda name: np.load(name, mmap_mode="r")])
@pytest.mark.parametrize("workers", [0, 2])
@changes_an_open_file
def test_an_input_that_is_saved_again_is_refused_and_nothing_is_written(form, workers):
    x = form(saved(Path("x.npy")))
    with doubler(workers=workers, max_tile_elements=9999) as session:
        with pytest.raises(InputError, match=r"x\.npy changed while it was in use"):
            session.run(x, into=Path("y.npy"), progress=once(lambda: np.save("x.npy", -X)))
        assert list(Path().iterdir()) == [Path("x.npy")]
        np.testing.assert_array_equal(session.run(x)[0], -2 * X)


@pytest.mark.parametrize("suffix", [pytest.param(".npz", marks=changes_an_open_file), ".tif"])
def test_an_input_that_is_saved_again_while_it_is_staged_is_refused(suffix):
    path = Path(f"x{suffix}")
    write({path: {"x": X}})
    source = tilert.storage.read(path).watched(once(lambda: write({path: {"x": -X}})))
    with pytest.raises(InputError, match=f"x{suffix} changed while it was in use"):
        doubler().run(source)
    np.testing.assert_array_equal(doubler().run(path)[0], -2 * X)


@pytest.mark.parametrize("change", [Path.unlink, lambda path: Path("new.npy").replace(path)])
@changes_an_open_file
def test_a_mapped_input_that_is_removed_or_replaced_gives_the_old_answer(change):
    path, _ = saved(Path("x.npy")), saved(Path("new.npy"), -X)
    y = doubler(max_tile_elements=9999).run(path, progress=once(lambda: change(path)))[0]
    np.testing.assert_array_equal(y, 2 * X)


def test_other_parts_of_a_callers_file_may_be_written_meanwhile():
    path = saved(Path("frames.npy"), np.stack([X, X]))
    reader, writer = np.load(path, mmap_mode="r"), np.load(path, mmap_mode="r+")
    y = doubler().run(reader[0], progress=once(lambda: writer[1].fill(0)))[0]
    np.testing.assert_array_equal(y, 2 * X)


def cut_off_in_every_way():
    """Prints a line for each run that was refused."""

    def attempt(session, x, **arguments):
        with pytest.raises(InputError, match="changed while it was in use") as refusal:
            session.run(x, **arguments)
        print(refusal.value)

    def cutting(name):
        return once(lambda: os.truncate(name, 0))

    inline, pooled = doubler(max_tile_elements=9999), doubler(workers=2)
    for name in "x.npy", "x.tif":
        attempt(inline, saved(Path(name)), progress=cutting(name))
    for dtype in np.float32, np.float64:  # mapped by the workers, and staged by the caller
        x = tilert.storage.read(saved(Path("x.npy"), X.astype(dtype)))
        os.truncate("x.npy", 0)
        attempt(pooled, x)
    y = np.lib.format.open_memmap("y.npy", "w+", X.dtype, X.shape)
    attempt(inline, X, into=y, progress=cutting("y.npy"))

    own = np.load(saved(Path("own.npy")), mmap_mode="r")
    attempt(inline, own, progress=cutting("own.npy"))
    saved(Path("own.npy"), -X)
    np.testing.assert_array_equal(own, -X)  # the caller's array shows its file again, not zeros


@changes_an_open_file
def test_a_file_that_is_cut_off_does_not_end_the_caller():
    result = in_a_process("cut_off_in_every_way()")
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 6), result.stderr


@needs_signals
def test_a_bus_error_of_the_programs_own_reaches_its_handler():
    result = in_a_process(
        "import faulthandler; faulthandler.enable()\n"
        "other = np.load(saved(Path('other.npy')), mmap_mode='r'); os.truncate('other.npy', 0)\n"
        "doubler().run(saved(Path('x.npy')), progress=lambda *_: other.sum())"
    )
    assert result.returncode == -signal.SIGBUS
    assert "Bus error" in result.stderr
