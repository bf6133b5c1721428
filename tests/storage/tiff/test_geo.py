"""GDAL finds a result where its source lies, with the same cells missing."""

import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import rasterio
import tifffile
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer

from tests.storage.tiff.workers import noise, portable, save
from tilert import storage
from tilert.storage.metadata import Grid

# Older releases of affine have no `@`, and newer ones warn of `*`.
pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul")

NORTH_UP = Affine(10, 0, 500_000, 0, -20, 4_000_000)
GRIDS = {"x": Grid(Fraction(8), Fraction(1, 4)), "y": Grid(Fraction(3), Fraction(2))}
TO_SOURCE = Affine(0.25, 0, 8, 0, 2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "y.tif"


def scene(path, raster_type="Area", mask=None, **place):
    """Has GDAL write a scene beside `path`, and describes it."""
    sizes = {"width": 40, "height": 30, "count": 1, "dtype": "uint8", "crs": "EPSG:32633"}
    source = path.with_name("x.tif")
    with rasterio.open(source, "w", **sizes, **(place or {"transform": NORTH_UP})) as file:
        file.update_tags(AREA_OR_POINT=raster_type)
        file.write(noise(1, 30, 40))
        if mask is not None:
            file.write_mask(mask)
    return storage.describe(source)


def geo_tags(path):
    with tifffile.TiffFile(path) as file:
        return {tag.code: tag.astuple() for tag in file.pages[0].tags if tag.code > 33000}


@pytest.mark.parametrize("raster_type", ["Area", "Point"])
@pytest.mark.parametrize("transform", [NORTH_UP, Affine(8, 6, 500_000, 3, -4, 4_000_000)])
def test_the_transform_follows_the_grid(path, transform, raster_type):
    metadata = scene(path, raster_type, transform=transform).metadata
    assert metadata.is_georeferenced
    assert geo_tags(save(path, noise(30, 40), metadata)) == geo_tags(path.with_name("x.tif"))
    with rasterio.open(save(path, noise(9, 9), replace(metadata, grids=GRIDS))) as file:
        assert file.crs == "EPSG:32633"
        assert file.transform.almost_equals(transform * TO_SOURCE)


@pytest.mark.parametrize("raster_type", ["Area", "Point"])
def test_control_points_follow_the_grid(path, raster_type):
    points = [GroundControlPoint(row, col, col, -row) for row, col in [(0, 0), (5, 30), (20, 9)]]
    metadata = replace(scene(path, raster_type, gcps=points).metadata, grids=GRIDS)
    with rasterio.open(path.with_name("x.tif")) as before:
        with rasterio.open(save(path, noise(9, 9), metadata)) as after:
            for old, new in zip(before.gcps[0], after.gcps[0], strict=True):
                assert (*TO_SOURCE * (new.col, new.row), new.x) == (old.col, old.row, old.x)


def test_a_sensor_model_follows_the_grid(path):
    one, east, north = np.eye(20)[:3].tolist()
    model = RPC(0, 1, 45, 1, one, north, 15, 15, 7, 1, one, east, 20, 20)
    metadata = replace(scene(path, rpcs=model).metadata, grids=GRIDS)
    with rasterio.open(save(path, noise(9, 9), metadata)) as file:
        with RPCTransformer(model) as before, RPCTransformer(file.rpcs) as after:
            old, new = (x.rowcol(7.3, 45.2, op=float)[::-1] for x in (before, after))
    assert TO_SOURCE * new == pytest.approx(old)


@pytest.mark.parametrize(
    ("axes", "shape"), [("yxc", (9, 9, 2)), ("yxc", (9, 9, 4)), ("cyx", (7, 9, 9))]
)
@pytest.mark.parametrize("is_picture", [False, True])
def test_channels_are_bands_and_only_a_picture_has_alpha(path, axes, shape, is_picture):
    metadata = replace(scene(path).metadata, axes=axes, is_picture=is_picture, nodata=0)
    with rasterio.open(save(path, cells := noise(*shape), metadata)) as file:
        np.testing.assert_array_equal(file.read(), np.moveaxis(cells, axes.index("c"), 0))
        assert (ColorInterp.alpha in file.colorinterp) == (is_picture and axes == "yxc")
        assert file.nodata is None


def test_an_internal_mask_is_read(path):
    mask = noise(30, 40) > 99
    np.testing.assert_array_equal(portable(scene(path, mask=mask).mask)[3:9, 5:40], mask[3:9, 5:])


@pytest.mark.parametrize("pages", [(), (2,)])
def test_missing_cells_are_masked_at_every_level_and_spoil_no_mean(path, pages):
    cells, mask = np.full((*pages, 300, 600), 7, "f4"), (noise(300, 600) > 99).astype("u1")
    cells[..., mask == 0], cells[..., 1::4, 1::4] = 1000, np.nan
    axes = "t" * len(pages) + "yx"
    metadata = replace(scene(path).metadata, axes=axes, nodata=np.nan, has_pyramid=True)
    with rasterio.open(save(path, cells, metadata, mask)) as file:
        assert (file.overviews(1), file.transform) == ([2, 4], NORTH_UP)
        assert np.isnan(file.nodata)
        np.testing.assert_array_equal(file.read_masks(1), mask * 255)
    with rasterio.open(path, overview_level=0) as file:
        np.testing.assert_array_equal(file.read_masks(1), mask[::2, ::2] * 255)
        assert (file.read(1, masked=True) == 7).all()
    found = storage.describe(path)
    np.testing.assert_array_equal(found.cells, cells)
    np.testing.assert_array_equal(found.mask, mask)
    assert found.metadata.has_pyramid


def test_headers_come_first_and_then_tiles_from_coarse_to_fine(path):
    metadata = replace(scene(path).metadata, has_pyramid=True)
    with tifffile.TiffFile(save(path, noise(300, 600), metadata)) as file:
        starts = [page.dataoffsets[0] for page in reversed(file.pages)]
        assert file.pages[-1].offset < starts[0] < starts[1] < starts[2]


def test_without_tifffile_a_warning_says_that_the_place_is_lost(path, monkeypatch):
    scene(path)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    metadata = storage.describe(path.with_name("x.tif")).metadata
    assert not metadata.is_georeferenced
    with pytest.warns(RuntimeWarning, match="place on Earth"):
        storage.format_of(path).writer(path, metadata)
