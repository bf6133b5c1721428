"""Bytes that are kept in an unnamed file."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tilert.storage import stash as module
from tilert.storage.stash import borrowed, stash

DATA = np.random.default_rng(0).bytes(1 << 20)
ALL = [(0, DATA)], len(DATA)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(autouse=True)
def small_stashes(monkeypatch):
    monkeypatch.setattr(module, "MIN_STASH_BYTES", 1000)


def resident_bytes(mapping):
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    entry = Path("/proc/self/smaps").read_text().partition(f"\n{address:x}-")[2]
    return int(entry.partition("Rss:")[2].split()[0]) << 10


def test_each_piece_lies_at_its_offset():
    mapping = stash([(0, DATA[:3]), (64, DATA[3:7000])], 7100)
    assert mapping[:] == DATA[:3] + bytes(61) + DATA[3:7000]


def test_an_overstated_total_claims_no_room():
    assert len(stash([(0, DATA[:10])], 1 << 24)) == 10
    assert stash([], 1 << 24) is None


def test_few_bytes_are_not_stashed():
    assert stash([(0, DATA[:999])], 999) is None


def test_there_is_no_stash_without_a_folder_that_takes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "disk_backed_folder", lambda: tmp_path / "absent")
    assert stash(*ALL) is None
    monkeypatch.setattr(module, "disk_backed_folder", lambda: tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert stash(*ALL) is None


@on_linux
def test_a_stash_has_no_name_and_no_descriptor(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "disk_backed_folder", lambda: tmp_path)
    before = set(Path("/proc/self/fd").iterdir())
    mapping = stash(*ALL)
    assert set(Path("/proc/self/fd").iterdir()) <= before
    assert not list(tmp_path.iterdir())
    assert mapping[:] == DATA


@on_linux
def test_pages_are_given_back_when_the_last_view_is_dropped():
    mapping = stash(*ALL)
    view = borrowed(np.frombuffer(mapping, np.uint8)).view(np.int32)[::2]
    total = view.sum()
    assert resident_bytes(mapping) == len(DATA)
    del view
    assert resident_bytes(mapping) == 0
    assert np.frombuffer(mapping, np.int32)[::2].sum() == total
