import gzip
import pickle
import sys
from dataclasses import replace
from fractions import Fraction

import ml_dtypes
import nibabel
import numpy as np
import pytest

from tilert import InputError, storage
from tilert.storage import nifti, piecewise
from tilert.storage.chunked import chunks_under
from tilert.storage.metadata import Grid, Metadata, Spacing

VOLUME = np.random.default_rng(0).integers(-1000, 1000, (70, 35, 6), np.int16)
TURNED = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(0.3, 0.2, 0.1) * [-0.7, 0.8, 2.5], [90.1, -126.2, -72.3]
)
SHEARED = TURNED + np.eye(4, k=1) / 10
SUFFIXES = pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
VERSIONS = pytest.mark.parametrize("version", [nibabel.Nifti1Image, nibabel.Nifti2Image])


def scan(path, cells=VOLUME, version=nibabel.Nifti1Image, **fields):
    image = version(cells, None)
    image.set_qform(TURNED, "scanner")
    image.set_sform(SHEARED, "mni")
    image.header.set_xyzt_units("mm", "msec")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note"))
    for field, value in fields.items():
        image.header[field] = value
    image.to_filename(path)
    return storage.describe(path)


def written(path, cells, metadata=None):
    with storage.Writer() as writer:
        writer.slot(path, "y", cells.shape, cells.dtype, metadata).write_from(cells)
        writer.publish()
    return nibabel.load(path, mmap=False)


@SUFFIXES
@VERSIONS
@pytest.mark.parametrize("scaling", [{}, {"scl_slope": 0.3, "scl_inter": -1024}])
def test_cells_are_those_of_nibabel(tmp_path, monkeypatch, suffix, version, scaling):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 20000)
    cells, metadata, _ = scan(path := tmp_path / f"x{suffix}", VOLUME, version, **scaling)
    np.testing.assert_array_equal(cells, np.asarray(nibabel.load(path).dataobj), strict=True)
    assert cells.dtype == (np.float64 if scaling else np.int16)
    assert (metadata.axes, metadata.is_measured) == ("xyz", True)
    assert metadata.spacings["z"] == (pytest.approx(2.5), "millimeter", 0)


@SUFFIXES
def test_the_other_byte_order_is_read(tmp_path, suffix):
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_dtype(np.int16)
    nibabel.Nifti1Image(VOLUME, TURNED, header).to_filename(tmp_path / f"x{suffix}")
    cells, metadata, _ = storage.describe(tmp_path / f"x{suffix}")
    np.testing.assert_array_equal(np.asarray(cells), VOLUME, strict=True)
    np.testing.assert_allclose(written(tmp_path / "y.nii", VOLUME, metadata).affine, TURNED, 1e-6)


@pytest.mark.parametrize("axes", ["xy", "xyzt", "xyztc", "xyztc?"])
def test_axes_are_named_by_their_position(tmp_path, axes):
    metadata = scan(tmp_path / "x.nii", np.zeros((2,) * len(axes), np.uint8)).metadata
    assert metadata.axes == axes
    assert "".join(metadata.spacings) == axes[:4]


@SUFFIXES
def test_boxes_are_read_and_written_by_pickled_copies(tmp_path, suffix):
    source = pickle.loads(pickle.dumps(scan(tmp_path / "x.nii").cells.array))
    with storage.Writer() as writer:
        array = writer.slot(tmp_path / f"y{suffix}", "y", VOLUME.shape, VOLUME.dtype).array
        assert source.is_portable
        assert array.is_portable
        whole = tuple(slice(0, size) for size in array.shape)
        for _, box in reversed(list(chunks_under(whole, array.chunks, array.shape))):
            pickle.loads(pickle.dumps(array))[box] = source[box]
        writer.publish()
    np.testing.assert_array_equal(nibabel.load(tmp_path / f"y{suffix}").dataobj, VOLUME)
    assert len(list(tmp_path.iterdir())) == 2


@SUFFIXES
def test_a_failed_run_leaves_no_file(tmp_path, suffix):
    with storage.Writer() as writer:
        writer.slot(tmp_path / f"y{suffix}", "y", VOLUME.shape, VOLUME.dtype)
    with pytest.raises(InputError, match="it takes"), storage.Writer() as writer:
        writer.slot(tmp_path / f"y{suffix}", "y", (2**17,) * 3, VOLUME.dtype)
    assert not list(tmp_path.iterdir())


def test_damage_is_an_input_error(tmp_path):
    scan(tmp_path / "x.nii")
    packed = gzip.compress(plain := (tmp_path / "x.nii").read_bytes())
    for name, data, message in [
        ("x.nii", plain[:-1], "cut off"),
        ("x.nii", plain[:200], "whole NIfTI"),
        ("x.nii", b"<html>" * 200, "whole NIfTI"),
        ("x.nii.gz", packed[:-9], "cut off"),
        ("x.nii.gz", gzip.compress(plain[:-1]), "cut off"),
        ("x.nii.gz", packed[:-8] + bytes(4) + packed[-4:], "CRC"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(InputError, match=message):
            np.asarray(storage.read(tmp_path / name))


@pytest.mark.parametrize("dtype", ["complex64", [(colour, "u1") for colour in "RGB"]])
def test_complex_and_rgb_voxels_are_refused(tmp_path, dtype):
    with pytest.raises(InputError, match=r"its voxels are (complex64|RGB)"):
        scan(tmp_path / "x.nii", np.zeros((2, 2, 2), dtype))


@SUFFIXES
@VERSIONS
def test_a_result_has_the_very_geometry_of_its_source_and_nothing_else(tmp_path, suffix, version):
    private = {"scl_slope": 2, "scl_inter": 1, "intent_code": 3, "cal_max": 9, "descrip": b"CT"}
    metadata = scan(tmp_path / "x.nii", VOLUME, version, **private).metadata
    source = nibabel.load(tmp_path / "x.nii").header
    result = written(tmp_path / f"y{suffix}", VOLUME, metadata)
    assert type(result) is version
    np.testing.assert_array_equal(np.asarray(result.dataobj), VOLUME, strict=True)
    np.testing.assert_equal(result.header.get_qform(coded=True), source.get_qform(coded=True))
    np.testing.assert_equal(result.header.get_sform(coded=True), source.get_sform(coded=True))
    assert result.header.get_xyzt_units()[0] == "mm"
    assert [result.header[x] for x in ("intent_code", "cal_max", "descrip")] == [0, 0, b""]


def test_scale_and_window_keep_voxels_in_their_place(tmp_path):
    metadata = scan(tmp_path / "x.nii", VOLUME[..., None], toffset=5).metadata
    half, two = Fraction(1, 2), Fraction(2)
    grids = {"x": Grid(Fraction(10), half), "z": Grid(two, two), "t": Grid(two, two)}
    header = written(tmp_path / "y.nii", VOLUME[..., None], replace(metadata, grids=grids)).header
    for affine, source in (header.get_qform(), TURNED), (header.get_sform(), SHEARED):
        np.testing.assert_allclose(affine @ [4, 3, 1, 1], source @ [11.75, 3, 4.5, 1], atol=1e-4)
    assert (header.get_zooms()[3], header["toffset"]) == (2, 7.5)
    assert header.get_xyzt_units() == ("mm", "msec")


def test_a_window_of_a_source_without_an_affine_stays_in_place(tmp_path):
    nibabel.Nifti1Image(VOLUME, None).to_filename(tmp_path / "x.nii")
    metadata = storage.describe(tmp_path / "x.nii").metadata
    assert written(tmp_path / "y.nii", VOLUME, metadata).header["sform_code"] == 0
    window = written(tmp_path / "y.nii", VOLUME[:8].copy(), metadata)
    np.testing.assert_array_equal(window.affine, nibabel.load(tmp_path / "x.nii").affine)


def test_spacings_of_another_format_become_the_affine(tmp_path):
    spacings = {
        "x": Spacing(500, "nanometer", 2000),
        "y": Spacing(0.25, "micrometer"),
        "z": Spacing(0.002, "millimeter"),
        "t": Spacing(2, "minute"),
    }
    metadata = Metadata("xyzt", spacings=spacings, grids={"y": Grid(step=Fraction(2))})
    result = written(tmp_path / "y.nii", VOLUME[..., None], metadata)
    expected = nibabel.affines.from_matvec(np.diag([0.5, 0.5, 2]), [2, 0.125, 0])
    np.testing.assert_allclose(result.affine, expected)
    assert result.header.get_zooms() == (0.5, 0.5, 2, 120)
    assert result.header.get_xyzt_units() == ("micron", "sec")
    assert storage.describe(tmp_path / "y.nii").metadata.spacings["x"] == (0.5, "micrometer", 2)


@pytest.mark.parametrize(
    ("axes", "shape", "order"),
    [
        ("bcxyz", (1, 1, 5, 6, 7), "xyz"),
        ("tczyx", (1, 3, 5, 6, 7), "xyzc"),
        ("tczyx", (2, 3, 5, 6, 7), "xyztc"),
        ("bcyx", (1, 1, 6, 7), "xy"),
        ("yxc", (6, 7, 3), "xyzc"),
    ],
)
def test_space_comes_first(axes, shape, order):
    assert nifti.FORMAT.arrange(Metadata(axes), shape) == order


@pytest.mark.parametrize(("axes", "shape"), [("bc", (1, 10)), ("byx", (2, 6, 7))])
def test_what_is_no_volume_is_refused(axes, shape):
    with pytest.raises(InputError, match="NIfTI holds axes of space"):
        nifti.FORMAT.arrange(Metadata(axes), shape)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(bool, "u1"), ("f2", "f4"), (ml_dtypes.bfloat16, "f4"), ("i8", "i8"), ("i1", "i1")],
)
def test_a_bare_tensor_loses_its_leading_ones_and_may_be_widened(tmp_path, dtype, stored):
    result = written(tmp_path / "y.nii", VOLUME[None, None].astype(dtype))
    expected = VOLUME.astype(dtype).astype(stored)
    np.testing.assert_array_equal(np.asarray(result.dataobj), expected, strict=True)


def test_a_scalar_is_one_voxel_and_a_long_axis_makes_nifti_2(tmp_path):
    assert written(tmp_path / "y.nii", np.array(3.0)).get_fdata().tolist() == [3]
    assert type(written(tmp_path / "y.nii", np.zeros((40000, 1, 1), "u1"))) is nibabel.Nifti2Image


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(InputError, match=r"pip install nibabel"):
        nifti.FORMAT.writer(tmp_path / "y.nii", Metadata())
