"""Each field's job as one command on an exported model, read back with that field's own reader."""

import nibabel
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import soundfile
import tifffile
import zarr
from ome_zarr_models import open_ome_zarr
from PIL import Image
from rasterio.transform import Affine

from tests.matching import assert_matches
from tests.prediction.judging import RANDOM, assert_labels, judged, noise

PLACE = Affine(10, 0, 500_000, 0, -10, 4_100_000)


@pytest.fixture
def exported(models):
    return lambda name: models / "exported" / f"{name}.onnx"


@pytest.fixture
def bands():
    """Those of scene.tif, a COG in which a block is nodata."""
    cells = RANDOM.integers(1, 10_000, (6, 150, 200), np.uint16)
    cells[:, 30:50, 100:140] = 0
    profile = {"crs": "EPSG:32633", "transform": PLACE, "nodata": 0, "dtype": "uint16"}
    with rasterio.open("plain.tif", "w", "GTiff", 200, 150, 6, **profile) as file:
        file.write(cells)
    rasterio.shutil.copy("plain.tif", "scene.tif", driver="COG", compress="LZW", blocksize=128)
    return cells


def test_a_scene_becomes_a_class_map_in_its_place(tilert, exported, bands):
    line = f"run {exported('smp_unet')} scene.tif --channels 3,2,1,5 --std 10000 --post argmax"
    tilert(f"{line} -o classes.tif")
    tilert(f"{line} -o part.tif --window y=20:90,x=110:200")
    x = bands[[3, 2, 1, 5]] / 10_000
    with rasterio.open("classes.tif") as whole, rasterio.open("part.tif") as part:
        assert (whole.crs, whole.transform, whole.dtypes) == ("EPSG:32633", PLACE, ("uint8",))
        assert whole.overviews(1)
        assert_labels(whole.read(1), judged(exported("smp_unet"), x[None])[0])
        np.testing.assert_array_equal(whole.dataset_mask() > 0, bands.any(0))
        assert part.transform == PLACE * Affine.translation(110, 20)
        np.testing.assert_array_equal(part.read(1), whole.read(1)[20:90, 110:])
        np.testing.assert_array_equal(part.dataset_mask(), whole.dataset_mask()[20:90, 110:])


def test_a_finer_scene_has_its_transform_scaled(tilert, exported, bands):
    flags = "--channels 2,1,0 --std 10000 --dtype uint16 --out-scale 10000"
    tilert(f"run {exported('nearest_x4')} scene.tif {flags} -o fine.tif")
    with rasterio.open("fine.tif") as fine:
        assert fine.transform == PLACE * Affine.scale(1 / 4)
        np.testing.assert_array_equal(fine.read(), bands[[2, 1, 0]].repeat(4, 1).repeat(4, 2))
        np.testing.assert_array_equal(fine.dataset_mask()[::4, ::4] > 0, bands.any(0))


def test_a_stack_becomes_an_ome_zarr_of_probabilities(tilert, models):
    stack = RANDOM.integers(100, 4000, (3, 2, 70, 100), np.uint16)
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2.0}
    tifffile.imwrite("stack.ome.tif", stack, metadata={"axes": "ZCYX", **sizes})
    model, flags = models / "unet2d_nuclei.onnx", "--channels 1 --percentiles 1,99.8 --post sigmoid"
    tilert(f"run {model} stack.ome.tif {flags} --any-size --pad -o nuclei.ome.zarr")
    image = open_ome_zarr(group := zarr.open_group("nuclei.ome.zarr", mode="r"))
    (scales,) = image.attributes.ome.multiscales
    assert [(x.name, x.unit) for x in scales.axes][-3:] == [(x, "micrometer") for x in "zyx"]
    assert list(scales.datasets[0].coordinateTransformations[0].scale)[-3:] == [2, 0.5, 0.25]
    low, high = np.percentile(stack[:, 1], [1, 99.8])
    x = np.pad((stack[:, 1] - low) / (high - low), [(0, 0), (0, 2), (0, 4)], "reflect")
    logits = [judged(model, plane[None, None], any_size=True)[0, 0, :70, :100] for plane in x]
    assert_matches(group["0"][:].squeeze(), 1 / (1 + np.exp(-np.array(logits))))


def test_a_volume_becomes_labels_with_its_affine(tilert, exported):
    affine = np.array([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 3, 7], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(voxels := noise(32, 16, 48), affine), "scan.nii.gz")
    tilert(f"run {exported('monai_unet')} scan.nii.gz --post argmax -o labels.nii.gz")
    labels = nibabel.load("labels.nii.gz")
    np.testing.assert_array_equal(labels.affine, affine)
    assert labels.get_data_dtype() == np.uint8
    assert_labels(np.asarray(labels.dataobj), judged(exported("monai_unet"), voxels[None, None])[0])


def test_a_recording_becomes_a_recording(tilert, exported):
    soundfile.write("noisy.wav", noise(20_224) / 8, 16_000, "PCM_16")
    tilert(f"run {exported('demucs_lstm')} noisy.wav -o clean.wav")
    clean, rate = soundfile.read("clean.wav")
    assert (rate, soundfile.info("clean.wav").subtype) == (16_000, "PCM_16")
    expected = judged(exported("demucs_lstm"), soundfile.read("noisy.wav")[0][None, None])
    np.testing.assert_allclose(clean, expected.ravel(), atol=1 / 32768)


def test_a_webp_is_upscaled_with_its_alpha(tilert, exported):
    pixels = RANDOM.integers(0, 256, (20, 30, 4), np.uint8)
    Image.fromarray(pixels).save("logo.webp", lossless=True, exact=True)
    said = tilert(f"run {exported('nearest_x4')} logo.webp --keep-alpha -o large.webp")
    assert "warning" not in said.err
    large = np.asarray(Image.open("large.webp"))
    np.testing.assert_array_equal(large[..., :3], pixels[..., :3].repeat(4, 0).repeat(4, 1))
    alpha = Image.fromarray(pixels[..., 3].astype(np.float32)).resize((120, 80), Image.BILINEAR)
    np.testing.assert_allclose(large[..., 3], alpha, atol=0.501)


def test_sixteen_bits_are_upscaled_with_nothing_lost(tilert, exported):
    pixels = RANDOM.integers(0, 65536, (20, 30, 3), np.uint16)
    tifffile.imwrite("scan.tif", pixels, resolution=(300, 300), resolutionunit="inch")
    tilert(f"run {exported('nearest_x4')} scan.tif --std 65535 --dtype uint16 -o large.tif")
    with tifffile.TiffFile("large.tif") as file:
        np.testing.assert_array_equal(file.asarray(), pixels.repeat(4, 0).repeat(4, 1), strict=True)
        assert file.pages[0].resolution == (1200, 1200)


def test_a_model_of_one_size_runs_on_patches_of_it(tilert, exported):
    Image.fromarray(pixels := RANDOM.integers(0, 256, (70, 101, 3), np.uint8)).save("photo.png")
    line = f"run {exported('swinir_fixed')} photo.png -o y.npy"
    assert "--patch model" in tilert(line, code=2).err
    assert "not the model's result for the whole" in tilert(f"{line} --patch model").err
    y, x = np.load("y.npy"), np.moveaxis(pixels, -1, 0)[None] / 255
    assert y.shape == (1, 3, 140, 202)
    first, last = (judged(exported("swinir_fixed"), z) for z in (x[..., :64, :96], x[..., 6:, 5:]))
    assert_matches(y[..., :12, :10], first[..., :12, :10])
    assert_matches(y[..., -12:, -10:], last[..., -12:, -10:])
