import errno
import os

import ml_dtypes
import numpy as np
import pytest

from tests.systems import IS_WINDOWS, needs_symlinks
from tests.writing import write
from tilert import InputError, storage

CELLS = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".NPY", ".zarr"])
@pytest.mark.parametrize(
    "array",
    [CELLS, np.asfortranarray(CELLS), CELLS.astype(">f8"), CELLS[:0], np.array(3), CELLS[:, ::-2]],
    ids=["plain", "fortran", "big-endian", "empty", "scalar", "strided"],
)
def test_an_array_comes_back_as_it_was_written(tmp_path, array, suffix):
    path = tmp_path / f"x{suffix}"
    write({path: {"x": array}})
    expected = array.astype(array.dtype.newbyteorder("="))
    np.testing.assert_array_equal(storage.read(path), expected, strict=True)
    assert list(tmp_path.iterdir()) == [path]


def test_npy_is_mapped_read_only(tmp_path):
    np.save(tmp_path / "x.npy", CELLS)
    array = storage.read(tmp_path / "x.npy")
    assert isinstance(array, np.memmap)
    assert not array.flags.writeable


def test_an_archive_takes_any_name_and_numpy_reads_it(tmp_path):
    named = {"file": CELLS, "a/b:0": CELLS + 1}
    write({tmp_path / "x.npz": named})
    with np.load(tmp_path / "x.npz") as archive:
        assert list(archive) == list(named)
    np.testing.assert_array_equal(storage.read(tmp_path / "x.npz", "a/b:0"), CELLS + 1)
    with pytest.raises(InputError, match='no array called "y"; it holds "file", "a/b:0"'):
        storage.read(tmp_path / "x.npz", "y")


@pytest.mark.parametrize(
    "array", [np.array([["é", "bc"]], object), np.array([1.5, -2], ml_dtypes.bfloat16)]
)
def test_types_that_npy_lacks_keep_their_values_without_pickle(tmp_path, array):
    write({tmp_path / "x.npy": {"x": array}})
    assert np.load(tmp_path / "x.npy").tolist() == array.tolist()


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("x.npy", lambda path: None, "No such file"),
        ("x.npy", lambda path: path.mkdir(), "it is a folder"),
        ("x.npy", lambda path: path.touch(), "the file is empty"),
        ("x.csv", lambda path: path.write_text("1,2"), "must end in .npy"),
        ("x.npy", lambda path: path.write_text("1,2"), "not a NumPy array"),
        ("x.npz", lambda path: path.write_text("1,2"), "not a .npz archive"),
        ("x.npy", lambda path: np.save(path, np.array([{}])), "pickled objects"),
        ("x.npz", lambda path: np.savez(path, np.array([{}])), "pickled objects"),
        ("x.npy", lambda path: np.save(path, np.array([1j])), "holds complex128"),
        ("x.npy", lambda path: (np.save(path, CELLS), os.truncate(path, 150)), "cut off: shape"),
        ("x.npy", lambda path: (np.save(path, CELLS), os.truncate(path, 20)), "damaged or cut"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, make, cause):
    make(tmp_path / name)
    with pytest.raises(InputError, match=f"^cannot read .*{name}: .*{cause}"):
        storage.read(tmp_path / name)


def test_a_failed_write_leaves_every_file_as_it_was(tmp_path):
    first, second = tmp_path / "first.npy", tmp_path / "second.png"
    first.write_bytes(b"old")
    with pytest.raises(InputError, match=r"^cannot write \S*second.png: PNG cannot hold float32"):
        write({first: {"x": CELLS}, second: {"x": CELLS}})
    assert list(tmp_path.iterdir()) == [first]
    assert first.read_bytes() == b"old"


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match=r"x\.npy: No space left"):
        write({tmp_path / "x.npy": {"x": CELLS}})
    assert not list(tmp_path.iterdir())


@needs_symlinks
def test_replacing_a_file_keeps_its_permissions_and_links(tmp_path):
    target, link = tmp_path / "target.npy", tmp_path / "link.npy"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write({link: {"x": CELLS}})
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == (0o666 if IS_WINDOWS else 0o600)
    np.testing.assert_array_equal(np.load(target), CELLS)


def test_a_file_that_is_still_mapped_can_be_replaced(tmp_path):
    write({(path := tmp_path / "x.npy"): {"x": CELLS}})
    old = storage.read(path)
    write({path: {"x": -CELLS}})
    np.testing.assert_array_equal([old, np.load(path)], [CELLS, -CELLS])
    del old
    assert list(tmp_path.iterdir()) == [path]
