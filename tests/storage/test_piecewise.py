"""Files that are read and written piece by piece."""

import os
import sys
from collections import Counter

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.writing import write
from tilert import InputError, storage
from tilert.storage import piecewise
from tilert.storage.chunked import Chunks, ChunkSink
from tilert.storage.tiff import writing

CELLS = np.random.default_rng(0).integers(0, 2**16, (5, 3, 40, 50), np.uint16)
RGB = np.moveaxis(CELLS[0], 0, -1)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 4096)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), max_size=3))
def test_pieces_are_small_and_hold_each_cell_once_in_whole_chunks(axes):
    shape, chunk = tuple(size for size, _ in axes), tuple(step for _, step in axes)
    seen = np.zeros(shape, np.int64)
    for box in piecewise.boxes(shape, 8, chunk):
        seen[box] += 1
        assert all(cut.start % step == 0 for cut, step in zip(box, chunk, strict=True))
        assert seen[box].size <= max(4096 // piecewise.PIECE_COPIES // 8, np.prod(chunk))
    assert (seen == 1).all()


class Counting(zarr.storage.WrapperStore):
    def __init__(self):
        super().__init__(zarr.storage.MemoryStore())
        self.reads, self.writes = Counter(), Counter()

    async def get(self, key, *rest, **more):
        self.reads[key] += 1
        return await super().get(key, *rest, **more)

    async def set(self, key, value):
        self.writes[key] += 1
        return await super().set(key, value)


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_each_chunk_is_written_once_and_read_once(shards):
    store, cells = Counting(), CELLS[0, 0]
    array = zarr.create_array(store, shape=(40, 50), dtype="u2", chunks=(16, 16), shards=shards)
    store.writes.clear()
    ChunkSink(array, "x").write_from(cells)
    assert list(store.writes.values()) == [1] * (4 if shards else 12)
    store.reads.clear()
    np.testing.assert_array_equal(Chunks(array), cells)
    assert shards or list(store.reads.values()) == [1] * 12


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_read_in_pieces(tmp_path, save, order):
    save(tmp_path / "x.npz", x=CELLS.astype(">u2", order))
    sizes = []
    source = storage.read(tmp_path / "x.npz").watched(lambda piece: sizes.append(piece.nbytes))
    np.testing.assert_array_equal(source, CELLS, strict=True)
    assert max(sizes) <= 4096


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_group_gives_the_array_of_that_name(tmp_path, version):
    group = zarr.open_group(tmp_path / "x.zarr", zarr_format=version)
    group["a"], group["b"] = CELLS, RGB
    np.testing.assert_array_equal(storage.read(tmp_path / "x.zarr", "b"), RGB)
    np.testing.assert_array_equal(storage.read(tmp_path / "x.zarr" / "a"), CELLS)
    with pytest.raises(InputError, match='no array called "c"; it holds "a", "b"'):
        storage.read(tmp_path / "x.zarr", "c")
    with pytest.raises(InputError, match="not a single Zarr array"):
        storage.check_destination(tmp_path / "x.zarr")


def test_a_folder_of_other_things_is_neither_read_nor_replaced(tmp_path):
    (tmp_path / "x.zarr").mkdir()
    (tmp_path / "x.zarr" / "notes.txt").touch()
    with pytest.raises(InputError, match="not a Zarr array"):
        storage.read(tmp_path / "x.zarr")
    with pytest.raises(InputError, match="not a single Zarr array"):
        storage.check_destination(tmp_path / "x.zarr")


def test_a_damaged_chunk_is_named_with_its_file(tmp_path):
    write({tmp_path / "x.zarr": {"x": CELLS[0, 0]}})
    os.truncate(tmp_path / "x.zarr/c/0/0", 9)
    with pytest.raises(InputError, match=r"cannot read .*x\.zarr.* damaged"):
        np.asarray(storage.read(tmp_path / "x.zarr"))


LAYOUTS = [
    {},
    {"byteorder": ">"},
    {"tile": (16, 32)},
    {"tile": (16, 16), "compression": "zlib", "predictor": True, "bigtiff": True},
    {"rowsperstrip": 7, "compression": "zlib", "byteorder": ">", "metadata": None},
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("cells", "colours", "is_picture"),
    [
        (CELLS[0, 0], {}, True),
        (RGB, {"photometric": "rgb"}, True),
        (CELLS[0], {"photometric": "rgb", "planarconfig": "separate"}, True),
        (CELLS[:, 0], {}, False),
        (CELLS, {"photometric": "rgb", "planarconfig": "separate"}, False),
    ],
    ids=["grey", "rgb", "planes", "pages", "pages of planes"],
)
def test_a_tiff_is_read_however_it_is_laid_out(tmp_path, layout, cells, colours, is_picture):
    tifffile.imwrite(tmp_path / "x.TIF", cells, **colours, **layout)
    found = storage.read(tmp_path / "x.TIF")
    assert isinstance(found, np.memmap | piecewise.Source)
    np.testing.assert_array_equal(found, cells)
    assert storage.describe(tmp_path / "x.TIF").metadata.is_picture == is_picture


def test_pages_added_one_by_one_are_a_stack(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for page in CELLS[:, 0]:
            file.write(page)
    np.testing.assert_array_equal(storage.read(tmp_path / "x.tif"), CELLS[:, 0])


def test_a_pyramid_gives_its_finest_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        file.write(RGB, tile=(16, 16))
        file.write(RGB[::2, ::2], tile=(16, 16), subfiletype=1)
    np.testing.assert_array_equal(storage.read(tmp_path / "x.tif"), RGB)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cut_off_stack_is_never_taken_for_a_shorter_one(tmp_path, layout):
    tifffile.imwrite(path := tmp_path / "x.tif", CELLS[:, 0], **layout)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=r"cannot read .*x\.tif"):
        np.asarray(storage.read(path))


def test_lzw_is_read(tmp_path):
    Image.fromarray(CELLS[0, 0]).save(tmp_path / "x.tif", compression="tiff_lzw")
    np.testing.assert_array_equal(storage.read(tmp_path / "x.tif"), CELLS[0, 0])


@pytest.mark.parametrize(
    "shape", [(300, 270), (1, 1, 9, 300), (1, 20, 30, 3), (2, 5, 20, 30), (9, 9, 7)]
)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_tiff_is_written_in_tiles_and_keeps_its_shape(tmp_path, shape, dtype, monkeypatch):
    monkeypatch.setattr(writing, "BIG_BYTES", 100_000)
    cells = np.resize(CELLS, shape).astype(dtype)
    write({tmp_path / "x.tif": {"x": cells}})
    with tifffile.TiffFile(tmp_path / "x.tif") as file:
        assert file.pages[0].is_tiled
        assert file.is_bigtiff == (cells.nbytes > 100_000)
        np.testing.assert_array_equal(file.asarray(), cells, strict=True)
    np.testing.assert_array_equal(storage.read(tmp_path / "x.tif"), cells, strict=True)


def test_without_the_extra_pillow_does_what_it_can(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "stack.tif", CELLS[:, 0])
    monkeypatch.setitem(sys.modules, "tifffile", None)
    monkeypatch.setitem(sys.modules, "zarr", None)
    write({tmp_path / "x.tif": {"x": CELLS[0, 0]}})
    np.testing.assert_array_equal(storage.read(tmp_path / "x.tif"), CELLS[0, 0], strict=True)
    with pytest.raises(InputError, match=r"5 pages.*pip install imagecodecs tifffile zarr"):
        storage.read(tmp_path / "stack.tif")
    with pytest.raises(InputError, match=r"pip install imagecodecs tifffile zarr"):
        storage.check_destination(tmp_path / "x.zarr")
