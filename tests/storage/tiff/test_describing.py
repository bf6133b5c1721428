"""What a TIFF says of its axes, its cells' sizes and its missing cells."""

import sys

import numpy as np
import pytest
import tifffile

from tests.storage.tiff.workers import noise, save
from tilert import InputError, storage
from tilert.storage.metadata import Spacing

GREY = {"photometric": "minisblack"}
PROFILE = bytes(16) + b"RGB " + bytes(108)


def described(path, cells, **layout):
    tifffile.imwrite(path, cells, **layout)
    return storage.describe(path).metadata


@pytest.mark.parametrize(
    ("shape", "layout", "axes", "is_picture"),
    [
        ((8, 9), {}, "yx", True),
        ((1, 8, 9, 3), {}, "?yxc", True),
        ((8, 9, 6), GREY | {"planarconfig": "contig"}, "yxc", False),
        ((6, 8, 9), GREY | {"planarconfig": "separate", "metadata": None}, "cyx", False),
        ((5, 8, 9), {"metadata": None}, "?yx", False),
        ((2, 5, 2, 8, 9), {"imagej": True}, "tzcyx", False),
        ((2, 8, 9, 3), {"ome": True, "metadata": {"axes": "CYXS"}}, "?yxc", False),
        ((3, 8, 9), {"photometric": "rgb", "metadata": {"axes": "ZYX"}}, "cyx", True),
    ],
)
def test_axes_are_named(tmp_path, shape, layout, axes, is_picture):
    metadata = described(tmp_path / "x.tif", noise(*shape), **layout)
    assert (metadata.axes, metadata.is_picture) == (axes, is_picture)
    assert not any([metadata.has_pyramid, metadata.is_georeferenced, metadata.spacings])


@pytest.mark.parametrize(
    ("dtype", "text", "nodata"),
    [
        ("f4", "nan", np.nan),
        ("f4", "-3.4028234e+38", float(np.finfo("f4").min)),
        ("i2", "-9999.0", -9999),
        ("u1", "0", 0),
        ("u1", "-1", None),
        ("u1", "none", None),
    ],
)
def test_nodata_is_a_value_of_the_cells(tmp_path, dtype, text, nodata):
    tags = [(42113, "s", 0, text)]
    metadata = described(tmp_path / "x.tif", noise(8, 9, dtype=dtype), extratags=tags)
    np.testing.assert_equal(metadata.nodata, nodata)


def test_imagej_gives_sizes_of_cells(tmp_path):
    given = {"axes": "TZYX", "unit": "\\u00B5m", "spacing": 3, "finterval": 2, "tunit": "min"}
    layout = {"imagej": True, "resolution": (4, 2), "metadata": given}
    metadata = described(tmp_path / "x.tif", noise(2, 5, 8, 9), **layout)
    lengths = {a: Spacing(n, "micrometer") for a, n in zip("xyz", (0.25, 0.5, 3), strict=True)}
    assert metadata.spacings == lengths | {"t": Spacing(2, "minute")}


def test_ome_sizes_have_default_units_and_must_be_numbers(tmp_path):
    given = {"axes": "TZYX", "PhysicalSizeX": 2, "PhysicalSizeY": "wide", "TimeIncrement": 5}
    given |= {"PhysicalSizeZ": 7, "PhysicalSizeZUnit": "nm"}
    metadata = described(tmp_path / "x.ome.tif", noise(2, 5, 8, 9), metadata=given)
    expected = Spacing(2, "micrometer"), Spacing(7, "nanometer"), Spacing(5, "second")
    assert metadata.spacings == dict(zip("xzt", expected, strict=True))


@pytest.mark.parametrize("has_tifffile", [True, False])
def test_a_picture_has_its_profile_and_resolution(tmp_path, monkeypatch, has_tifffile):
    layout = {"iccprofile": PROFILE, "resolution": (100, 50), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "x.tif", noise(8, 9, 3), **layout)
    if not has_tifffile:
        monkeypatch.setitem(sys.modules, "tifffile", None)
    metadata = storage.describe(tmp_path / "x.tif").metadata
    assert (metadata.colour_profile, metadata.dots_per_inch) == (PROFILE, (254, 127))


def test_a_slide_is_read_but_not_written(tmp_path):
    cells, text = noise(64, 96, 3), "Aperio Image Library v1\n96x64|AppMag = 20|MPP = 0.499"
    with tifffile.TiffWriter(path := tmp_path / "x.svs") as file:
        file.write(cells, tile=(16, 16), description=text, metadata=None)
        file.write(cells[::7, ::7], description=text, metadata=None)
        file.write(cells[::4, ::4], tile=(16, 16), description=text, metadata=None)
        file.write(cells[:9, :9], subfiletype=1, description="Aperio\nlabel", metadata=None)
    found, metadata, _ = storage.describe(path)
    np.testing.assert_array_equal(found, cells)
    assert (metadata.axes, metadata.has_pyramid) == ("yxc", True)
    assert metadata.spacings == dict.fromkeys("xy", Spacing(0.499, "micrometer"))
    with pytest.raises(InputError, match=r"only read; use \.ome\.tif"):
        save(tmp_path / "y.svs", cells, metadata)
    again = storage.describe(save(tmp_path / "y.tif", cells, metadata)).metadata
    assert again.spacings["x"].size == pytest.approx(0.499)
