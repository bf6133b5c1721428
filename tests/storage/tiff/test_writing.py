"""Workers write tiles in any order, and the file holds all that its format can."""

import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import tifffile

from tests.storage.tiff.workers import chunk_boxes, noise, portable, save
from tilert import InputError, storage
from tilert.storage.metadata import Grid, Metadata, Spacing
from tilert.storage.tiff import layout, overviews, writing

PROFILE = bytes(16) + b"RGB " + bytes(108)


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(layout, "TILE", 16)
    monkeypatch.setattr(overviews, "TILE", 16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "y.tif"


@pytest.mark.parametrize(
    ("axes", "shape", "page"),
    [
        ("", (20, 30), (20, 30)),
        ("", (1, 1), (1, 1)),
        ("", (1, 3, 20, 30), (20, 30)),
        ("", (2, 20, 30, 1), (20, 30)),
        ("", (2, 20, 1, 1), (20, 1)),
        ("", (20, 30, 7), (20, 30, 7)),
        ("yx", (20, 3), (20, 3)),
        ("yxc", (20, 30, 2), (20, 30, 2)),
        ("cyx", (6, 20, 30), (6, 20, 30)),
        ("zyx", (3, 20, 4), (20, 4)),
        ("t?cyx", (2, 3, 5, 20, 30), (5, 20, 30)),
    ],
)
@pytest.mark.parametrize("has_pyramid", [False, True])
def test_an_array_keeps_its_shape_and_axes(path, axes, shape, page, has_pyramid):
    cells = noise(*shape)
    save(path, cells, Metadata(axes, has_pyramid=has_pyramid))
    with tifffile.TiffFile(path) as file:
        assert file.pages[0].shape == page
        np.testing.assert_array_equal(file.asarray(), cells, strict=True)
    found, metadata, _ = storage.describe(path)
    np.testing.assert_array_equal(found, cells)
    assert not axes or (metadata.axes, metadata.has_pyramid) == (axes, has_pyramid)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"])
def test_any_numbers_are_held_and_averaged_without_overflow(path, dtype):
    largest = 1 if dtype == "?" else (np.finfo if dtype[0] == "f" else np.iinfo)(dtype).max
    save(path, np.full((20, 30), largest, dtype), Metadata("yx", has_pyramid=True))
    fine, coarse = (tifffile.imread(path, key=key) for key in (0, 1))
    assert fine.dtype == ("u1" if dtype == "?" else dtype)
    assert (fine == largest).all()
    np.testing.assert_allclose(coarse.astype(float), float(largest))


@pytest.mark.parametrize(
    ("name", "axes", "shape", "is_picture", "order"),
    [
        ("y.tif", "bcyx", (1, 1, 9, 1), False, "yx"),
        ("y.tif", "bcyx", (1, 4, 9, 9), False, "yxc"),
        ("y.tif", "bczyx", (2, 5, 3, 9, 9), False, "bzcyx"),
        ("y.ome.tif", "bzcyx", (1, 2, 3, 9, 9), False, "czyx"),
        ("y.ome.tif", "bcyx", (1, 3, 9, 9), True, "yxc"),
        ("y.ome.tif", "bcyx", (2, 3, 9, 9), False, None),
        ("y.tif", "bc", (2, 9), False, None),
    ],
)
def test_axes_are_arranged_or_refused(path, name, axes, shape, is_picture, order):
    arrange, metadata = storage.format_of(path.with_name(name)).arrange, Metadata(axes, is_picture)
    if order:
        assert arrange(metadata, shape) == order
    else:
        with pytest.raises(InputError, match="axes"):
            arrange(metadata, shape)


def test_a_writer_tells_its_chunks_and_makes_no_file(path):
    writer = storage.format_of(path).writer(path, Metadata("cyx"))
    chunks = writer.chunks("y", (5, 9, 40), np.dtype("f4"))
    assert not list(path.parent.iterdir())
    assert chunks == portable(writer.slot("y", (5, 9, 40), np.dtype("f4"))).chunks == (1, 9, 16)
    writer.discard()
    assert not list(path.parent.iterdir())


def test_a_tile_may_be_written_again_after_a_torn_write(path):
    cells = noise(40, 50)
    with storage.Writer() as writer:
        sink = writer.slot(path, "y", cells.shape, cells.dtype)
        (array := portable(sink))[0:16, 0:50] = 0
        for data in path.parent.glob(".*/*/*"):
            if data.name != "index":
                data.write_bytes(data.read_bytes() + b"half of a tile")
        array[0:16, 0:50] = cells[:16]
        portable(sink)[16:40, 0:50] = cells[16:]
        writer.publish()
    np.testing.assert_array_equal(tifffile.imread(path), cells)


def test_threads_share_one_copy_and_few_files(path):
    cells = noise(200, 200)
    with storage.Writer() as writer, ThreadPoolExecutor(4) as pool:
        array = portable(writer.slot(path, "y", cells.shape, cells.dtype))
        list(pool.map(lambda box: array.__setitem__(box, cells[box]), chunk_boxes(array) * 2))
        assert len(list(path.parent.glob(".*/*/*"))) <= 5
        writer.publish()
    np.testing.assert_array_equal(tifffile.imread(path), cells)


def test_a_missing_or_partial_tile_is_an_error_and_leaves_nothing(path):
    with storage.Writer() as writer:
        array = portable(writer.slot(path, "y", (20, 30), np.dtype("u1")))
        array[0:16, 0:30] = 1
        with pytest.raises(ValueError, match="whole tiles"):
            array[16:20, 0:9] = 1
        with pytest.raises(InputError, match="never written"):
            writer.publish()
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("is_labels", [False, True])
def test_a_pyramid_averages_all_but_labels(path, monkeypatch, is_labels):
    monkeypatch.setattr(writing, "BIG_BYTES", 0)
    cells = noise(5, 37, 50)
    save(path, cells, Metadata("cyx", has_pyramid=True, is_labels=is_labels))
    mean = np.pad(cells, [(0, 0), (0, 1), (0, 0)], "edge").reshape(5, 19, 2, 25, 2).mean((2, 4))
    with tifffile.TiffFile(path) as file:
        assert [page.shape[1:] for page in file.pages] == [(37, 50), (19, 25), (10, 13)]
        expected = cells[:, ::2, ::2] if is_labels else np.floor(mean + 0.5)
        np.testing.assert_array_equal(file.pages[1].asarray(), expected)


@pytest.mark.parametrize(("channels", "is_kept"), [(1, False), (3, True), (4, True)])
def test_a_picture_keeps_its_physical_size_and_a_profile_that_suits(path, channels, is_kept):
    grids = {"x": Grid(step=Fraction(1, 4)), "y": Grid(step=Fraction(2))}
    given = Metadata("yxc", True, colour_profile=PROFILE, dots_per_inch=(300, 72), grids=grids)
    metadata = storage.describe(save(path, noise(9, 9, channels), given)).metadata
    assert metadata.dots_per_inch == (1200, 36)
    assert metadata.colour_profile == (PROFILE if is_kept else None)


@pytest.mark.parametrize(
    ("axes", "shape"), [("tczyx", (2, 3, 2, 20, 40)), ("yxc", (20, 40, 3)), ("yx", (20, 40))]
)
@pytest.mark.parametrize("has_pyramid", [False, True])
def test_ome_has_axes_sizes_and_levels(tmp_path, axes, shape, has_pyramid):
    spacings = {"x": Spacing(2, "micrometer"), "y": Spacing(3, '"<'), "t": Spacing(5, "minute")}
    grids = {"x": Grid(step=Fraction(1, 4))}
    given = Metadata(axes, axes == "yxc", has_pyramid=has_pyramid, spacings=spacings, grids=grids)
    path = save(tmp_path / "y.ome.tif", cells := noise(*shape, dtype="u2"), given)
    with tifffile.TiffFile(path) as file:
        [series] = file.series
        assert series.kind == "ome"
        assert [x.asarray().shape[axes.index("x")] for x in series.levels[1:]] == (
            [20, 10] if has_pyramid else []
        )
    found, metadata, _ = storage.describe(path)
    np.testing.assert_array_equal(found, cells)
    assert (metadata.axes, metadata.has_pyramid) == (axes, has_pyramid)
    expected = spacings | {"x": Spacing(0.5, "micrometer"), "y": Spacing(3)}
    assert metadata.spacings == {axis: x for axis, x in expected.items() if axis in axes}


def test_ome_widens_half_floats_and_refuses_long_integers(tmp_path):
    path = save(tmp_path / "y.ome.tif", cells := noise(9, 9, dtype="f2"), Metadata("yx"))
    np.testing.assert_array_equal(tifffile.imread(path), cells.astype("f4"), strict=True)
    with pytest.raises(InputError, match="OME-TIFF cannot hold int64"):
        save(path, noise(9, 9, dtype="i8"), Metadata("yx"))


def test_without_tifffile_a_rare_suffix_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(InputError, match=r"pip install imagecodecs tifffile zarr"):
        save(tmp_path / "y.tf8", noise(9, 9))
