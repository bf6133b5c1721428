import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.writing import write
from tilert import InputError, storage

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 2**16, (5, 7, 4), np.uint16)


def picture(path):
    pixels = storage.read_picture(path)
    return np.asarray(pixels, pixels.dtype.newbyteorder("="))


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
        (".png", DEEP[..., :1]),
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


def test_pages_are_never_dropped_in_silence(tmp_path):
    page = Image.fromarray(RGB)
    page.save(tmp_path / "x.tif", save_all=True, append_images=[page, page])
    assert storage.read_picture(tmp_path / "x.tif") is None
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
    with pytest.raises(InputError, match="not a PNG, JPEG, BMP or TIFF"):
        picture(path)


def test_further_frames_are_never_dropped_in_silence(tmp_path):
    frames = [Image.fromarray(x) for x in (RGB, ~RGB)]
    frames[0].save(tmp_path / "x.png", save_all=True, append_images=frames[1:])
    with pytest.warns(RuntimeWarning, match="only its first frame"):
        np.testing.assert_array_equal(picture(tmp_path / "x.png"), RGB)


def test_jpeg_refuses_alpha(tmp_path):
    with pytest.raises(InputError, match="JPEG has no alpha"):
        write({tmp_path / "x.jpg": {"x": DEEP.astype(np.uint8)}})
