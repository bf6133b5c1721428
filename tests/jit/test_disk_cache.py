"""The disk cache: where it lies, and what a failure costs."""

import subprocess
import sys

import pytest

from tilert.jit import disk_cache


def test_the_disk_cache_is_harmless_when_damaged_or_unwritable(monkeypatch, tmp_path):
    monkeypatch.setenv("TILERT_CACHE", str(tmp_path))
    disk_cache.write("kernel", b"code")
    assert disk_cache.read("kernel") == b"code"
    (entry,) = tmp_path.iterdir()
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


def test_what_workers_import_needs_neither_platformdirs_nor_llvmlite():
    code = """
import sys
sys.modules.update(platformdirs=None, llvmlite=None)
import tilert.ops.winograd, tilert.runtime.executor
"""
    subprocess.run([sys.executable, "-c", code], check=True)
