"""The disk cache: where it lies, what a failure costs, and how it keeps to its bound."""

import os
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

import pytest

from tests.systems import needs_symlinks
from tilert.jit import disk_cache


def test_the_disk_cache_is_harmless_when_damaged_or_unwritable(monkeypatch, tmp_path):
    monkeypatch.setenv("TILERT_CACHE", str(tmp_path))
    disk_cache.write("kernel", b"code")
    assert disk_cache.read("kernel") == b"code"
    entry = tmp_path / "kernel"
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk_cache.read("kernel") is None
    monkeypatch.setenv("TILERT_CACHE", str(entry / "not a folder"))
    disk_cache.write("kernel", b"code")
    assert disk_cache.read("kernel") is None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other conventions")
@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        (["HOME"], "HOME/.cache/tilert"),
        (["HOME", "XDG_CACHE_HOME"], "XDG_CACHE_HOME/tilert"),
        (["HOME", "XDG_CACHE_HOME", "TILERT_CACHE"], "TILERT_CACHE"),
    ],
)
def test_the_most_specific_variable_names_the_folder(monkeypatch, tmp_path, variables, folder):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("TILERT_CACHE", raising=False)
    for name in variables:
        monkeypatch.setenv(name, str(tmp_path / name))
    disk_cache.write("kernel", b"code")
    assert list(tmp_path.rglob("kernel")) == [tmp_path / folder / "kernel"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other conventions")
def test_without_a_home_folder_nothing_is_written(monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "TILERT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # No user is known.
    monkeypatch.chdir(tmp_path)
    disk_cache.write("kernel", b"code")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def small(monkeypatch, tmp_path):
    """A cache of 16 blocks, which is pruned to 12."""
    monkeypatch.setenv("TILERT_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 16 * disk_cache.BLOCK_BYTES)
    monkeypatch.setattr(disk_cache, "SPARE_BYTES", 4 * disk_cache.BLOCK_BYTES)
    return tmp_path


def date_back(path, days):
    is_link = path.is_symlink()
    if not is_link or os.utime in os.supports_follow_symlinks:
        os.utime(path, (time.time() - days * 86400,) * 2, follow_symlinks=not is_link)


def entries(folder):
    return {path.name for path in folder.iterdir()} - {disk_cache.TALLY}


def test_what_was_used_longest_ago_goes_first(small, monkeypatch):
    prunings, prune = [], disk_cache._prune
    monkeypatch.setattr(disk_cache, "_prune", lambda folder: prunings.append(prune(folder)))
    for number in range(40):
        disk_cache.write(f"entry{number}", b"code")
        date_back(small / f"entry{number}", 100 - number)
        assert disk_cache.read("entry0") == b"code"
        assert len(entries(small)) <= 16
    assert entries(small) == {f"entry{number}" for number in (0, *range(25, 40))}
    assert len(prunings) == 8


@needs_symlinks
def test_only_what_some_release_wrote_is_pruned(small):
    kernel, lookalike = (f"DenseKernel_{digit * 32}" for digit in "ab")
    checksum = blake2b(kernel.encode() + b"code", digest_size=16).digest()
    disk_cache.write("killed", b"code")
    (small / "killed").rename(small / "killed.before-its-rename")
    (small / "link").symlink_to(small / "killed.before-its-rename")
    (small / "folder").mkdir()
    (small / kernel).write_bytes(checksum + b"code")
    (small / lookalike).write_bytes(checksum + b"code")
    (small / "thesis.tex").write_bytes(b"x" * 100_000)
    for path in small.iterdir():
        date_back(path, 9)
    for number in range(20):
        disk_cache.write(f"entry{number}", b"code")
    others = {name for name in entries(small) if not name.startswith("entry")}
    assert others == {"link", "folder", lookalike, "thesis.tex"}
    assert len(entries(small) - others) >= 12


def test_an_entry_that_would_fill_the_cache_is_not_stored(small):
    disk_cache.write("kernel", b"code")
    disk_cache.write("huge", bytes(disk_cache.LIMIT_BYTES))
    assert entries(small) == {"kernel"}


def test_writers_that_prune_at_once_never_show_a_wrong_entry(small):
    def churn(seed):
        for number in range(60):
            name = f"entry{(number + 7 * seed) % 30}"
            disk_cache.write(name, name.encode())
            assert disk_cache.read(name) in (None, name.encode())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    for number in range(5):
        disk_cache.write(f"last{number}", b"code")
    assert len(entries(small)) <= 16


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_a_named_folder_serves_other_users_and_needs_no_writing(monkeypatch, tmp_path):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setenv("TILERT_CACHE", str(folder := tmp_path / "cache"))
    umask = os.umask(0o022)
    try:
        disk_cache.write("kernel", b"code")
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, folder / "kernel")] == [0o755, 0o644]
    os.utime(folder / "kernel", (0, 0))
    monkeypatch.setattr(os, "utime", refuse)
    assert disk_cache.read("kernel") == b"code"


def test_what_workers_import_needs_neither_platformdirs_nor_llvmlite():
    code = """
import sys
sys.modules.update(platformdirs=None, llvmlite=None)
import tilert.ops.winograd, tilert.runtime.executor
"""
    subprocess.run([sys.executable, "-c", code], check=True)
