"""Any box of a TIFF is read from the tiles under it, by a copy that parses the file once."""

import io
import os

import numpy as np
import psutil
import pytest
import rasterio
import tifffile

from tests.storage.tiff.workers import noise, portable
from tilert import InputError, storage
from tilert.storage.tiff import fetching, segments, series
from tilert.storage.urls import Url

TILED = {"tile": (16, 16), "compression": "zlib"}
PLANAR = {"photometric": "minisblack", "planarconfig": "separate"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tif"


@pytest.fixture
def reads(monkeypatch):
    """Serves each URL from the local file that follows its scheme, and lists the reads' sizes."""
    sizes = []
    monkeypatch.setattr(fetching, "READ_BYTES", 1 << 20)

    class Counting(io.BytesIO):
        def read(self, size=-1):
            sizes.append(size)
            return super().read(size)

    def opened(url, mode="rb"):
        return Counting(np.fromfile(url.text.removeprefix("mock://"), "u1").tobytes())

    monkeypatch.setattr(Url, "open", opened)
    return sizes


def assert_any_box_is_right(source, cells):
    array, rng = portable(source), np.random.default_rng(1)
    assert (array.shape, array.dtype) == (cells.shape, cells.dtype)
    for _ in range(12):
        box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in cells.shape)
        np.testing.assert_array_equal(array[box], cells[box], strict=True)
    assert array[tuple(slice(0, 0) for _ in cells.shape)].size == 0
    np.testing.assert_array_equal(source, cells)


@pytest.mark.parametrize(
    ("shape", "layout", "chunks"),
    [
        ((40, 50), TILED, (16, 16)),
        ((40, 50, 3), {"tile": (16, 32), "byteorder": ">"}, (16, 32, 3)),
        ((6, 40, 50), TILED | PLANAR, (1, 16, 16)),
        ((2, 1, 5, 40, 50, 1), TILED, (1, 1, 1, 16, 16, 1)),
        ((5, 40, 50), {"rowsperstrip": 7, "compression": "lzw", "predictor": True}, (1, 7, 50)),
        ((20, 40, 50), TILED | {"tile": (16, 16, 16), "volumetric": True}, (16, 16, 16)),
    ],
)
def test_any_box_is_read(path, shape, layout, chunks):
    cells = noise(*shape, dtype="u2")
    tifffile.imwrite(path, cells, **layout)
    assert portable(storage.read(path)).chunks == chunks
    assert_any_box_is_right(storage.read(path), cells)


def test_uncompressed_strips_that_lie_apart_are_read_in_rows(path, monkeypatch):
    monkeypatch.setattr(segments, "ROWS_BYTES", 150)
    tifffile.imwrite(path, cells := noise(40, 50), rowsperstrip=20)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["StripOffsets"].overwrite(file.pages[0].dataoffsets[::-1])
    assert portable(storage.read(path)).chunks == (3, 50)
    assert_any_box_is_right(storage.read(path), np.roll(cells, 20, 0))


def test_a_copy_parses_the_file_once_and_keeps_it_closed(path, monkeypatch):
    tifffile.imwrite(path, cells := noise(30, 40, 50), **TILED)
    array, parses, opened = portable(storage.read(path)), [], series.opened
    monkeypatch.setattr(series, "opened", lambda place: parses.append(place) or opened(place))
    for z in range(30):
        assert (array[z : z + 1, 0:9, 0:9] == cells[z, :9, :9]).all()
    assert parses == [path]
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_copy_notices_another_file_in_its_place(path):
    tifffile.imwrite(path, noise(40, 50), **TILED)
    array = portable(storage.read(path))
    tifffile.imwrite(path, noise(50, 40), **TILED)
    with pytest.raises(InputError, match="changed"):
        array[0:9, 0:9]


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_only_a_box_with_a_cut_off_tile_fails(path, compression):
    tifffile.imwrite(path, cells := noise(40, 50), tile=(16, 16), compression=compression)
    os.truncate(path, path.stat().st_size - 5)
    np.testing.assert_array_equal(portable(storage.read(path))[0:32, 0:50], cells[:32])
    with pytest.raises(InputError, match="cut off"):
        np.asarray(storage.read(path))


@pytest.mark.parametrize("tag", ["TileOffsets", "TileByteCounts"])
@pytest.mark.parametrize("spoil", [lambda x: x[:-1], lambda x: (*x[:-1], x[-1] // 2)])
def test_a_damaged_table_of_tiles_is_refused(path, tag, spoil):
    tifffile.imwrite(path, noise(48, 48), **TILED)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags[tag].overwrite(spoil(file.pages[0].tags[tag].value))
    with pytest.raises(InputError, match="damaged"):
        np.asarray(storage.read(path))


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("layout", [{"tiled": True, "blockxsize": 16, "blockysize": 16}, {}])
@pytest.mark.parametrize("nodata", [None, -9999, float(np.finfo("f4").min)])
def test_segments_that_are_left_out_hold_nodata(path, layout, nodata):
    sizes = {"width": 40, "height": 20, "count": 1, "dtype": "float32"}
    rasterio.open(path, "w", nodata=nodata, sparse_ok=True, **sizes, **layout).close()
    assert (np.asarray(storage.read(path)) == (nodata or 0)).all()


def test_by_url_a_row_of_tiles_is_one_read(path, reads):
    tifffile.imwrite(path, cells := noise(512, 2048), tile=(64, 64))
    array = portable(storage.describe(Url(f"mock://{path}")).cells)
    array[0:1, 0:1]
    reads.clear()
    np.testing.assert_array_equal(array[100:140, 70:200], cells[100:140, 70:200])
    assert reads == [3 * 64 * 64] * 2


@pytest.mark.parametrize("layout", [{}, {"imagej": True, "truncate": True}, {"byteorder": ">"}])
def test_by_url_an_uncompressed_stack_is_read_in_rows(path, reads, layout):
    tifffile.imwrite(path, cells := noise(5, 40, 50, dtype="u2"), **layout)
    assert_any_box_is_right(storage.describe(Url(f"mock://{path}")).cells, cells)


def test_by_url_a_palette_gives_colours(path, reads):
    tifffile.imwrite(path, noise(9, 9), colormap=np.full((3, 256), 257, "u2"))
    assert np.array_equal(storage.describe(Url(f"mock://{path}")).cells, np.ones((9, 9, 3)))
