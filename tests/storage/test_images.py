import struct
import sys
import warnings
import zlib
from contextlib import ExitStack
from fractions import Fraction

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from tests.releases import needs
from tests.writing import write
from tilert import InputError, storage
from tilert.storage import images, piecewise
from tilert.storage.images import reading, writing
from tilert.storage.metadata import Grid, Metadata

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 2**16, (5, 7, 4), np.uint16)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 256)
    monkeypatch.setattr(writing, "TILE_SIDE", 4)


def picture(path):
    pixels = storage.read(path)
    return np.atleast_3d(np.asarray(pixels, pixels.dtype.newbyteorder("=")))


def save(path, pixels, metadata):
    writer = images.ImageWriter(path, metadata)
    sink = writer.slot("y", pixels.shape, pixels.dtype)
    assert sink.array.shape == pixels.shape
    assert sink.array.chunks == writer.chunks("y", pixels.shape, pixels.dtype)
    sink.write_from(pixels)
    writer.finish()
    writer.publish()


def png_of_16_bits(pixels, size=None):
    """Pillow cannot write these in colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", *(size or (width, height)), 16, colour, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + header, b"IDAT" + rows, b"IEND"]))


@pytest.mark.parametrize(
    ("suffix", "pixels"),
    [
        *((suffix, RGB[..., :n]) for suffix in (".png", ".BMP", ".tiff") for n in (1, 3)),
        *((suffix, DEEP.astype(np.uint8)[..., :n]) for suffix in (".PNG", ".tif") for n in (2, 4)),
        *((suffix, DEEP[..., :1]) for suffix in (".png", ".jp2")),
        *((".png", DEEP[..., :n]) for n in (2, 3, 4)),
        *((x, DEEP.astype(np.uint8)[..., :n]) for x in (".tga", ".jp2") for n in (1, 2, 3, 4)),
        *((suffix, RGB) for suffix in (".webp", ".ppm", ".pnm", ".j2k")),
        (".webp", np.dstack([RGB, RGB[..., 0] // 128 * 255])),
        (".pgm", RGB[..., :1]),
        (".pfm", DEEP[..., :1].astype(np.float32) / 7),
        (".tif", DEEP[..., :1]),
        (".tif", DEEP[..., :1].astype(np.float32) / 7),
    ],
)
def test_a_lossless_image_comes_back_as_it_was_written(tmp_path, suffix, pixels):
    write({tmp_path / f"x{suffix}": {"x": pixels}})
    np.testing.assert_array_equal(picture(tmp_path / f"x{suffix}"), pixels, strict=True)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_of_16_bits_keeps_them_all(tmp_path, channels):
    (tmp_path / "x.png").write_bytes(png_of_16_bits(DEEP[..., :channels]))
    pixels = picture(tmp_path / "x.png")
    np.testing.assert_array_equal(pixels, DEEP[..., :channels], strict=True)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [1, 8], ids=["raw", "deflate"])
def test_a_colour_tiff_of_16_bits_keeps_them_all(tmp_path, order, compression):
    strip = DEEP[..., :3].astype(f"{order}u2").tobytes()
    strip = strip if compression == 1 else zlib.compress(strip)
    tags = {256: 7, 257: 5, 258: 16, 259: compression, 262: 2, 273: 110, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    (tmp_path / "x.tif").write_bytes(start + entries + bytes(4) + strip)
    np.testing.assert_array_equal(picture(tmp_path / "x.tif"), DEEP[..., :3], strict=True)


@pytest.mark.parametrize(("mode", "suffix"), [("P", ".png"), ("P", ".bmp"), ("CMYK", ".tif")])
def test_other_colour_modes_become_rgb(tmp_path, mode, suffix):
    Image.fromarray(RGB).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"x{suffix}")
    np.testing.assert_array_equal(picture(tmp_path / f"x{suffix}"), RGB, strict=True)


def test_a_cmyk_jpeg_has_its_colours(tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 20)).convert("CMYK").save(tmp_path / "x.JPG", quality=95)
    np.testing.assert_allclose(picture(tmp_path / "x.JPG")[3, 3], (200, 100, 20), atol=2)


def test_one_bit_is_black_and_white(tmp_path):
    Image.fromarray(RGB[..., 0] > 127).save(tmp_path / "x.png")
    np.testing.assert_array_equal(picture(tmp_path / "x.png"), (RGB[..., :1] > 127) * 255)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / f"x{suffix}", exif=exif)
    np.testing.assert_array_equal(picture(tmp_path / f"x{suffix}"), RGB)


def test_only_memory_bounds_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    Image.fromarray(RGB).save(tmp_path / "x.png")
    assert picture(tmp_path / "x.png").shape == RGB.shape
    assert Image.MAX_IMAGE_PIXELS == 4
    (tmp_path / "x.png").write_bytes(png_of_16_bits(DEEP, size=(2**30, 2**30)))
    with pytest.raises(InputError, match="does not fit in memory"):
        picture(tmp_path / "x.png")


def test_reads_that_overlap_leave_pillow_s_limit_and_the_warnings_as_they_were(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "x.png")
    before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    with ExitStack() as first, ExitStack() as second:  # They stand for two threads.
        first.enter_context(reading._opened(tmp_path / "x.png"))
        second.enter_context(reading._opened(tmp_path / "x.png"))
        first.close()
        assert Image.MAX_IMAGE_PIXELS is None
    assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)


def test_pages_are_never_dropped_in_silence(tmp_path):
    page = Image.fromarray(RGB)
    page.save(tmp_path / "x.tif", save_all=True, append_images=[page, page])
    assert not storage.describe(tmp_path / "x.tif").metadata.is_picture
    np.testing.assert_array_equal(storage.read(tmp_path / "x.tif"), [RGB] * 3)
    page.save(tmp_path / "x.tif", save_all=True, append_images=[page.resize((3, 3))])
    with pytest.raises(InputError, match="its pages differ in size"):
        storage.read(tmp_path / "x.tif")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tif"])
def test_a_cut_off_or_false_image_is_an_input_error(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    write({path: {"x": np.tile(RGB, (9, 9, 1))}})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="damaged or cut off"):
        picture(path)
    path.write_text("<html>")
    with pytest.raises(InputError, match="not a picture that Pillow can read"):
        picture(path)


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp"])
def test_further_frames_are_never_dropped_in_silence(tmp_path, suffix):
    first, second = (Image.fromarray(x) for x in (RGB, ~RGB))
    first.save(
        path := tmp_path / f"x{suffix}", save_all=True, append_images=[second], lossless=True
    )
    with pytest.warns(RuntimeWarning, match="only its first frame"):
        np.testing.assert_array_equal(picture(path), RGB)


def test_jpeg_refuses_alpha(tmp_path):
    with pytest.raises(InputError, match="JPEG has no alpha"):
        write({tmp_path / "x.jpg": {"x": DEEP.astype(np.uint8)}})


@pytest.mark.parametrize(
    "suffix", [".gif", ".pcx", ".qoi", ".dds", ".sgi", ".dib", ".ico", ".avif"]
)
def test_other_formats_are_read_but_not_written(tmp_path, suffix):
    if suffix in (".qoi", ".avif"):
        needs(pillow="11.3")
    Image.fromarray(RGB).save(path := tmp_path / f"x{suffix}", sizes=[(7, 5)])
    cells, metadata, mask = storage.describe(path)
    with Image.open(path) as image:
        np.testing.assert_array_equal(cells, np.asarray(image.convert("RGB")), strict=True)
    assert (metadata.axes, metadata.is_picture, mask) == ("yxc", True, None)
    with pytest.raises(InputError, match="only read"):
        images.FORMAT.writer(path, Metadata())


def test_the_content_decides_among_common_formats_but_is_never_postscript(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "x.jpg", "WEBP", lossless=True)
    np.testing.assert_array_equal(picture(path), RGB)
    Image.fromarray(RGB).save(path, "EPS")
    with pytest.raises(InputError, match="not a picture"):
        picture(path)


@pytest.mark.parametrize("bits", [12, 16])
def test_deep_samples_are_read_as_they_are_stored(tmp_path, bits):
    colour, grey = DEEP[..., :3] >> 16 - bits, DEEP[..., :1] >> 16 - bits
    size = b" 7 5 %d\n" % (2**bits - 1)
    for name, data, pixels in [
        ("x.ppm", b"P6" + size + colour.astype(">u2").tobytes(), colour),
        ("x.pgm", b"P5" + size + grey.astype(">u2").tobytes(), grey),
        ("x.pgm", b"P2" + size + b" ".join(b"%d" % x for x in grey.flat), grey),
        ("x.jp2", imagecodecs.jpeg2k_encode(grey[..., 0], bitspersample=bits), grey),
    ]:
        (tmp_path / name).write_bytes(data)
        np.testing.assert_array_equal(picture(tmp_path / name), pixels, strict=True)


def test_bits_are_never_lost_in_silence(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "x.sgi", bpc=2)
    (tmp_path / "x.ppm").write_text("P3 1 1 65535 1 2 3")
    (tmp_path / "x.jp2").write_bytes(imagecodecs.jpeg2k_encode(DEEP))
    (tmp_path / "y.jp2").write_bytes(imagecodecs.jpeg2k_encode(DEEP[..., 0].astype(np.int16)))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"Pillow would (cut|shift)"):
            picture(path)
    needs(pillow="11.3")
    (tmp_path / "x.avif").write_bytes(imagecodecs.avif_encode(DEEP >> 6, bitspersample=10))
    with pytest.warns(RuntimeWarning, match="10-bit samples"):
        picture(tmp_path / "x.avif")


@pytest.mark.parametrize("pixels", [RGB, RGB[..., 0], DEEP[..., 0], RGB[..., 0] > 127])
def test_a_colour_key_is_a_mask(tmp_path, pixels):
    key = pixels[2, 3].tolist()
    Image.fromarray(pixels).save(tmp_path / "x.png", transparency=key)
    shown = np.atleast_3d(pixels != key).any(-1)
    np.testing.assert_array_equal(storage.describe(tmp_path / "x.png").mask, shown)


def test_a_transparent_palette_is_alpha(tmp_path):
    Image.fromarray(RGB).quantize().save(tmp_path / "x.png", transparency=0)
    cells, _, mask = storage.describe(tmp_path / "x.png")
    assert ((cells[..., 3] == 0).sum(), mask) == (1, None)


@pytest.mark.parametrize(
    ("suffix", "pixels"), [(".png", RGB), (".png", DEEP), (".jpg", RGB), (".webp", RGB)]
)
def test_a_result_keeps_its_profile_and_its_physical_size(tmp_path, suffix, pixels):
    path, grids = tmp_path / f"x{suffix}", {"x": Grid(step=Fraction(1, 4))}
    metadata = Metadata(colour_profile=SRGB, dots_per_inch=(100, 150), grids=grids)
    save(path, pixels, metadata)
    with Image.open(path) as image:
        assert image.info["icc_profile"] == SRGB
    found = storage.describe(path).metadata
    assert (found.colour_profile, found.dots_per_inch) == (SRGB, pytest.approx((400, 150), 1e-3))
    save(path, pixels[..., 0], metadata)
    with Image.open(path) as image:
        assert not image.info.get("icc_profile")


def test_tags_describe_the_pixels_as_they_are_given(tmp_path):
    exif, path = Image.Exif(), tmp_path / "x.jpg"
    exif[ExifTags.Base.Orientation] = 6
    inks = SRGB[:16] + b"CMYK" + SRGB[20:]
    Image.new("CMYK", (8, 4)).save(path, exif=exif, dpi=(100, 200), icc_profile=inks)
    metadata = storage.describe(path).metadata
    assert (metadata.colour_profile, metadata.dots_per_inch) == (None, (200, 100))
    Image.new("RGB", (8, 4)).save(path, exif=exif)
    assert storage.describe(path).metadata.dots_per_inch is None


@pytest.mark.parametrize(
    ("suffix", "pixels", "axes"),
    [
        (".png", RGB[None, None], ""),
        (".png", RGB[None, ..., 0], ""),
        (".png", RGB[:1, :3, 0], "yx"),
        (".tif", DEEP[..., 0].astype(np.int32), "yx"),
        (".tif", DEEP[..., 0], "yx"),
        (".tif", RGB, "yxc"),
    ],
)
def test_tiles_are_pasted_in_their_places(tmp_path, suffix, pixels, axes):
    save(path := tmp_path / f"x{suffix}", pixels, Metadata(axes))
    np.testing.assert_array_equal(images.read(path).squeeze(), pixels.squeeze(), strict=True)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "axes", "message"),
    [
        ("x.webp", (1, 16384), "u1", "", "at most 16,383 pixels"),
        ("x.jpg", (65501, 1), "u1", "", "at most 65,500 pixels"),
        ("x.bmp", (40000, 40000, 3), "u1", "", "at most 4 GiB"),
        ("x.png", (2**30, 2**30), "u1", "", "does not fit in memory"),
        ("x.pgm", (5, 7, 3), "u1", "", "cannot hold"),
        ("x.webp", (5, 7), "u2", "", "cannot hold"),
        ("x.png", (5, 7, 3), "u2", "", r"pip install imagecodecs tifffile zarr.*TIFF"),
        ("x.png", (1, 5, 7), "u1", "yxc", "an image is"),
        ("x.tif", (3, 5, 4), "u1", "zyx", "an image is"),
    ],
)
def test_limits_are_errors_before_the_work(
    tmp_path, monkeypatch, name, shape, dtype, axes, message
):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(InputError, match=message):
        images.ImageWriter(tmp_path / name, Metadata(axes)).slot("y", shape, np.dtype(dtype))


def test_only_one_plane_of_a_few_channels_is_arranged():
    assert images.arrange(Metadata("bcyx"), (1, 3, 5, 7)) == "yxc"
    assert images.arrange(Metadata("bczyx"), (1, 1, 1, 5, 7)) == "yx"
    for axes, shape in {"bc": (1, 3), "zyx": (2, 5, 7), "cyx": (5, 5, 7)}.items():
        with pytest.raises(InputError, match=r"an image .*; use \."):
            images.arrange(Metadata(axes), shape)
