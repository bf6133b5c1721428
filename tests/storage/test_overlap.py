import os
import sys
import zipfile
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import tilert
from tests.systems import needs_symlinks
from tilert import InputError
from tilert.session.destinations import Destinations, FileDestination
from tilert.storage.overlap import find_overlap


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def random_view(random, block):
    cuts = []
    for size in block.shape:
        start, length, step = random.integers((0, 1, 1), (size, 5, 4))
        cuts.append(slice(start, start + length * step, step))
    view = block[tuple(cuts)][:: random.choice([1, -1])]
    return view.transpose(random.permutation(view.ndim))


@pytest.mark.parametrize("is_mapped", [False, True])
def test_views_overlap_exactly_when_numpy_says_so(is_mapped):
    random, verdicts = np.random.default_rng(0), set()
    block = np.memmap("x.bin", "u2", "w+", shape=(6, 8, 10)) if is_mapped else np.empty((6, 8, 10))
    blocks = [block, block, block, block.reshape(8, 12, 5), block.view("u1")]
    for _ in range(400):
        views = [random_view(random, blocks[random.integers(5)]) for _ in range(5)]
        pairs = [(i, j) for i, j in combinations(range(5), 2) if i < 3]
        shared = [(i, j) for i, j in pairs if np.shares_memory(views[i], views[j])]
        assert find_overlap(views[:3], views[3:]) in (shared or [None])
        verdicts.add(bool(shared))
    assert verdicts == {False, True}


@needs_symlinks
def test_files_overlap_through_links_folders_and_mappings():
    Path("folder").mkdir()
    Path("folder/x.bin").write_bytes(bytes(16))
    os.link("folder/x.bin", "hard.bin")
    Path("soft").symlink_to("folder")
    head, tail = (np.memmap("hard.bin", "u1", "r+", offset, 8) for offset in (0, 8))
    middle = np.memmap("soft/x.bin", "u1", "r", 4, 8)
    assert find_overlap([head, tail, Path("other.bin")], []) is None
    assert find_overlap([Path("other.bin")], [head, middle, Path("soft"), Path("folder")]) is None
    for pair in [(head, middle), (tail, Path("folder/x.bin")), (Path("soft/new"), Path("folder"))]:
        assert find_overlap(pair[:1], pair[1:]) == find_overlap(pair[::-1], []) == (0, 1)


def test_an_archive_takes_each_name_once():
    into = {
        "a": FileDestination(Path("y.npz"), "x"),
        "b": "y.npz",
        "c": FileDestination(Path("y.npz"), "b"),
    }
    with pytest.raises(InputError, match="the same place"):
        Destinations(into, list(into), {})


def test_an_archive_of_many_outputs_is_opened_only_a_few_times(monkeypatch):
    g, openings, start = tilert.Graph(), [], zipfile.ZipFile.__init__
    x = g.input("x", (2,), "int32")
    for number in range(20):
        g.output(x + number, f"y{number}")
    monkeypatch.setattr(zipfile.ZipFile, "__init__", lambda *a: openings.append(start(*a)))
    results = tilert.Session(g, workers=0, kernels="numpy").run([1, 2], into="y.npz")
    assert len(openings) <= 3
    np.testing.assert_array_equal(results["y7"], [8, 9])


def tiles(count):
    return [x for band in np.empty((2, 3, count)) for x in np.split(band, count // 2, axis=1)]


def mappings(count):
    Path("x.bin").write_bytes(bytes(count))
    return [np.memmap("x.bin", "u1", "r+", offset, 1) for offset in range(count)]


PLACES = {
    "arrays": lambda count: [np.empty(4) for _ in range(count)],
    "columns": lambda count: list(np.empty((4, count)).T),
    "tiles": tiles,
    "mappings": mappings,
    "paths": lambda count: [Path(f"{number}.npy") for number in range(count)],
    "archives": lambda count: [Path("y.npz"), Path("x.npz")] * (count // 2),
}


@pytest.mark.parametrize("make", PLACES.values(), ids=PLACES)
def test_four_times_the_places_take_about_four_times_the_calls(make):
    def calls(count):
        places, events = {str(number): x for number, x in enumerate(make(count))}, []
        into = {name: places.pop(name) for name in list(places)[::2]}
        sys.setprofile(lambda *_: events.append(None))
        try:
            Destinations(into, tuple(into), places)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(128) < 5 * calls(32)
