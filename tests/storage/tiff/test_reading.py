"""A TIFF gives the values that were saved, or is refused, whichever packages are installed."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tilert import InputError, storage
from tilert.storage import faults, piecewise
from tilert.storage.overlap import find_overlap
from tilert.storage.tiff import segments, series

BYTES = np.random.default_rng(0).integers(0, 256, (5, 20, 24), np.uint8)
TABLE = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16) * 257
ADVICE = "pip install imagecodecs"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tif"


@pytest.fixture(params=["", "imagecodecs", "tifffile"], ids=["all", "no codecs", "no tifffile"])
def uninstall(request, monkeypatch):
    """A function that hides a package, once the test has written its file, and names it."""

    def hide():
        if request.param:
            monkeypatch.setitem(sys.modules, request.param, None)
        return request.param

    return hide


def samples(dtype, bands):
    values = np.random.default_rng(2).integers(0, 2**32, (20, 24, bands))
    return (values / 7 if dtype[0] == "f" else values).astype(dtype)


def assert_reads(path, expected):
    found = storage.read(path)
    native = np.asarray(found, found.dtype.newbyteorder("="))
    np.testing.assert_array_equal(native, expected, strict=True)


RGB, PLANAR = {"photometric": "rgb"}, {"planarconfig": "separate"}


@pytest.mark.parametrize(
    ("dtype", "bands", "layout", "suits_pillow"),
    [
        *((dtype, 1, {}, True) for dtype in ("u1", "i1", "u2", "i2", "u4", "i4", "f4")),
        ("u2", 1, {"byteorder": ">"}, True),
        ("u2", 1, {"photometric": "miniswhite"}, True),
        ("u1", 3, RGB | PLANAR, True),
        ("u2", 3, RGB | {"predictor": True}, True),
        ("u2", 4, RGB | {"byteorder": ">"}, True),
        ("f8", 1, {}, False),
        ("f4", 1, {"byteorder": ">"}, False),
        ("i2", 1, {"byteorder": ">"}, False),
        ("u2", 3, RGB | PLANAR, False),
        ("u2", 4, {"photometric": "minisblack"} | PLANAR, False),
        ("u1", 4, RGB | {"extrasamples": ["unspecified"]}, False),
        ("u1", 4, RGB | {"extrasamples": ["assocalpha"]}, False),
    ],
)
def test_a_picture_is_right_or_refused(path, uninstall, dtype, bands, layout, suits_pillow):
    pixels = samples(dtype, bands)
    stored = np.moveaxis(pixels, -1, 0) if "planarconfig" in layout else pixels.squeeze()
    tifffile.imwrite(path, stored, metadata=None, **{"compression": "lzw"} | layout)
    if uninstall() and not suits_pillow:
        with pytest.raises(InputError, match=ADVICE):
            storage.read(path)
    else:
        cells, metadata, _ = storage.describe(path)
        order = [metadata.axes.index(axis) for axis in "yxc" if axis in metadata.axes]
        found = np.atleast_3d(np.asarray(cells).transpose(order))
        np.testing.assert_array_equal(found, pixels, strict=True)
        assert metadata.is_picture


def one_directory(path):
    tifffile.imwrite(path, BYTES, imagej=True, truncate=True, metadata={"axes": "ZYX"})
    return BYTES


def truncated(path):
    tifffile.imwrite(path, BYTES, truncate=True)
    return BYTES


def lookup_table(path):
    tifffile.imwrite(path, BYTES, imagej=True, colormap=TABLE, metadata={"axes": "ZYX"})
    return BYTES


def one_palette(path):
    tifffile.imwrite(path, BYTES, colormap=TABLE, metadata=None)
    return BYTES


def inverted(path):
    tifffile.imwrite(path, deep := BYTES * np.uint16([99]), photometric="miniswhite", metadata=None)
    return deep


def several_files(path, **layout):
    names = [path.name, *(f"z{z}.ome.tif" for z in range(1, len(BYTES)))]
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{name}">urn:{z}</UUID></TiffData>'
        for z, name in enumerate(names)
    )
    sizes = 'SizeX="24" SizeY="20" SizeZ="5" SizeC="1" SizeT="1"'
    pixels = f'<Pixels DimensionOrder="XYZCT" Type="uint8" {sizes}>{planes}</Pixels>'
    for z, name in enumerate(names):
        xml = f'<OME UUID="urn:{z}"><Image>{pixels}</Image></OME>'
        tifffile.imwrite(path.with_name(name), BYTES[z], description=xml, metadata=None, **layout)
    return BYTES


def several_tiled_files(path):
    return several_files(path, tile=(16, 16), compression="zlib")


STACKS = one_directory, truncated, lookup_table, one_palette, inverted


@pytest.mark.parametrize("save", [*STACKS, several_files, several_tiled_files])
def test_a_stack_gives_all_its_planes(path, uninstall, save):
    planes = save(path)
    if uninstall() == "tifffile":
        with pytest.raises(InputError, match=f"Pillow gives only one.*{ADVICE}"):
            storage.read(path)
    else:
        assert not storage.describe(path).metadata.is_picture
        assert_reads(path, planes)


def test_all_files_of_an_ome_tiff_are_inputs_and_none_may_be_missing(path):
    several_files(path)
    source, last = storage.read(path), path.with_name("z4.ome.tif")
    assert set(source.files) == set(path.parent.iterdir())
    assert find_overlap([last], [source]) == (0, 1)
    assert_reads(last, BYTES)
    last.unlink()
    with pytest.raises(InputError, match=r"z4\.ome\.tif"):
        storage.read(path)


def test_a_missing_file_is_noticed_while_another_thread_has_a_tiff_open(path):
    several_files(path)
    path.with_name("z4.ome.tif").unlink()
    tifffile.imwrite(other := path.with_name("other.tif"), BYTES[0])
    with series.opened(other), ThreadPoolExecutor(1) as thread:
        with pytest.raises(InputError, match=r"z4\.ome\.tif"):
            thread.submit(storage.read, path).result()


def test_a_part_of_an_ome_data_set_gets_a_warning(path):
    xml = '<OME><BinaryOnly MetadataFile="x.companion.ome"/></OME>'
    tifffile.imwrite(path, BYTES[0], description=xml, metadata=None)
    with pytest.warns(RuntimeWarning, match="only its own pages"):
        assert_reads(path, BYTES[0])


def test_a_palette_gives_colours_but_a_lookup_table_does_not(path, uninstall):
    tifffile.imwrite(path, BYTES[0], colormap=TABLE)
    tifffile.imwrite(plane := path.with_name("plane.tif"), BYTES[0], colormap=TABLE, imagej=True)
    absent = uninstall()
    assert_reads(path, (TABLE.T[BYTES[0]] >> 8).astype(np.uint8))
    if absent == "tifffile":
        with pytest.raises(InputError, match=f"lookup table.*{ADVICE}"):
            storage.read(plane)
    else:
        assert_reads(plane, BYTES[0])


def test_pages_with_palettes_of_their_own_are_refused(path):
    for table in (TABLE, ~TABLE):
        tifffile.imwrite(path, BYTES[0], colormap=table, metadata=None, append=True)
    with pytest.raises(InputError, match="PALETTE"):
        storage.read(path)


@pytest.mark.parametrize("has_mask", [False, True])
def test_overviews_and_masks_are_no_planes(path, uninstall, has_mask):
    with tifffile.TiffWriter(path) as file:
        for reduced, level in enumerate([BYTES[0], BYTES[0, ::2, ::2]]):
            file.write(level, subfiletype=reduced, compression="lzw", metadata=None)
            if has_mask:
                file.write(level > 9, subfiletype=reduced | 4, photometric="mask", metadata=None)
    if uninstall() == "tifffile" and has_mask:
        with pytest.raises(InputError, match=f"mask.*{ADVICE}"):
            storage.read(path)
    else:
        assert_reads(path, BYTES[0])
        mask = storage.describe(path).mask
        assert np.array_equal(mask, BYTES[0] > 9) if has_mask else mask is None


def test_jpeg_tiles_give_rgb(path, uninstall):
    colour = np.full((32, 32, 3), (200, 100, 20), np.uint8)
    tifffile.imwrite(path, colour, compression="jpeg", tile=(16, 16))
    uninstall()
    np.testing.assert_allclose(np.asarray(storage.read(path), int), colour, atol=2)


def test_uncompressed_ycbcr_is_right_or_refused(path):
    Image.new("RGB", (16, 16), (200, 100, 20)).convert("YCbCr").save(path)
    path.write_bytes(path.read_bytes() + bytes(256))  # so that reading too far does not fail
    if Image.open(io.BytesIO(path.read_bytes())).convert("RGB").getcolors()[0][0] < 256:
        with pytest.raises(InputError, match="YCbCr"):
            storage.read(path)
    else:
        np.testing.assert_allclose(storage.read(path), np.full((16, 16, 3), (200, 100, 20)), atol=2)


def test_cmyk_of_16_bits_is_not_cut_to_8(path):
    tifffile.imwrite(path, samples("u2", 4), photometric="separated")
    with pytest.raises(InputError, match="cut its 16-bit CMYK"):
        storage.read(path)


def test_a_turned_picture_keeps_its_sign(path):
    pixels = samples("i1", 1)[..., 0]
    tifffile.imwrite(path, pixels, extratags=[(ExifTags.Base.Orientation, "H", 1, 3)])
    assert_reads(path, pixels[::-1, ::-1])


def test_a_huge_strip_is_read_in_rows_or_with_a_warning(path, monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 400)
    monkeypatch.setattr(segments, "ROWS_BYTES", 100)
    monkeypatch.setattr(faults, "NOTABLE_BYTES", BYTES[0].nbytes)
    for plane in BYTES:
        tifffile.imwrite(path, plane, append=True)
    assert max(piece.nbytes for _, piece in storage.read(path).pieces()) <= 100
    assert_reads(path, BYTES)
    tifffile.imwrite(path, BYTES, compression="zlib")
    with pytest.warns(RuntimeWarning, match="each is decoded whole"):
        storage.read(path)


@pytest.mark.parametrize("layout", [{"tile": (16, 16)}, {"rowsperstrip": 4}], ids=str)
@pytest.mark.parametrize("height", [40, 65_536_000])
def test_a_picture_that_its_segments_do_not_cover_is_refused(path, layout, height):
    tifffile.imwrite(path, BYTES[0], photometric="miniswhite", metadata=None, **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["ImageLength"].overwrite(height)
    with pytest.raises(InputError, match=r"hold only|damaged"):
        storage.read(path)


@pytest.mark.parametrize("follows_damage", [False, True])
def test_a_tile_that_pillow_could_not_hold_is_refused(path, follows_damage):
    layout = {"tile": (16, 16), "compression": "deflate", "metadata": None}
    tifffile.imwrite(path, BYTES[0], photometric="miniswhite", **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in "TileWidth", "TileLength":
            file.pages[0].tags[name].overwrite(1 << 24)
        if follows_damage:
            file.filehandle.seek(file.pages[0].tags["Software"].offset + 8)
            file.filehandle.write(b"\x7f" * 4)
    with pytest.raises(InputError, match="a tile of 16777216x16777216 does not fit"):
        storage.read(path)


@pytest.mark.parametrize("layout", [{}, {"compression": "deflate"}], ids=str)
def test_a_negative_offset_is_refused(path, layout):
    tifffile.imwrite(path, BYTES[0, :4], metadata=None, **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["StripOffsets"].overwrite(-16, dtype="i")
    with pytest.raises(InputError, match="negative offset"):
        storage.read(path)


@pytest.mark.parametrize("pages", [2, 100, 128, 300])
def test_pages_that_form_a_loop_are_refused(path, pages):
    with tifffile.TiffWriter(path, byteorder="<") as writer:
        for page in range(pages):
            writer.write(BYTES[0, : 4 + page % 2], metadata=None)
    with tifffile.TiffFile(path) as file:
        first, link = file.pages[0].offset, file.pages.next_page_offset
    with path.open("r+b") as file:
        file.seek(link)
        file.write(first.to_bytes(4, "little"))
    with pytest.raises(InputError, match="circular"):
        storage.read(path)
