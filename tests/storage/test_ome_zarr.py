"""OME-Zarr images as sources and as results, and the chunks of new arrays."""

import pickle
from fractions import Fraction
from math import prod
from pathlib import Path

import numpy as np
import pytest
import zarr
from ome_zarr_models.v05 import Image

from tilert import InputError, storage
from tilert.storage.metadata import Grid, Metadata, Spacing
from tilert.storage.zarrs import chunking, pyramid
from tilert.storage.zarrs.arrays import is_replaceable, open_array
from tilert.storage.zarrs.dimensions import letter_of
from tilert.storage.zarrs.images import arrange
from tilert.storage.zarrs.multiscales import Level, _finest_first

CELLS = np.random.default_rng(0).integers(1, 256, (2, 9, 14), np.uint8)
AXES = [
    {"name": "stain", "type": "channel"},
    {"name": "Y", "type": "space", "unit": "micron"},
    {"name": "x", "type": "space", "unit": "micrometer"},
]


def transformations(scale, translation):
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
    return {"coordinateTransformations": steps}


def make_group(path, attributes, version=3):
    attributes = {"ome": attributes} if version == 3 else attributes
    return zarr.create_group(path, zarr_format=version, attributes=attributes)


def make_image(path, cells=CELLS, version=3, paths=("0", "1"), more=None, **multiscale):
    multiscale.setdefault("datasets", [{"path": name} for name in paths])
    group = make_group(path, {"multiscales": [multiscale], **(more or {})}, version)
    for index, name in enumerate(paths):
        level = cells[..., :: 2**index, :: 2**index]
        group.create_array(name, shape=level.shape, dtype=level.dtype)[:] = level
    return path


def write(path, cells, metadata):
    storage.check_destination(path)
    with storage.Writer() as writer:
        writer.slot(path, "y", cells.shape, cells.dtype, metadata).write_from(cells)
        writer.publish()
    return path


@pytest.mark.parametrize("version", [2, 3])
def test_an_image_gives_its_finest_level_and_a_level_itself(tmp_path, monkeypatch, version):
    monkeypatch.chdir(tmp_path)
    datasets = [
        {"path": "s1/image", **transformations([1, 4, 6], [0, 2, 3.5])},
        {"path": "0", **transformations([1, 2, 3], [0, 1, 2])},
    ]
    whole = transformations([1, 10, 1], [0, 5, 0])
    paths = ("0", "s1/image")
    path = make_image(Path("in"), CELLS, version, paths, axes=AXES, datasets=datasets, **whole)
    cells, metadata, _ = storage.describe(path, "x")
    spacings = {"y": Spacing(20, "micrometer", 15), "x": Spacing(3, "micrometer", 2)}
    assert metadata == Metadata("cyx", has_pyramid=True, spacings=spacings)
    level = storage.describe(path / "s1/image")
    np.testing.assert_array_equal(level.cells, CELLS[:, ::2, ::2])
    assert (level.metadata.axes, level.metadata.spacings["y"].size) == ("cyx", 40)
    assert open_array(path, "x").shape == CELLS.shape
    monkeypatch.chdir(path)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(cells.array)), CELLS)


@pytest.mark.parametrize(
    ("given", "axes"),
    [
        (None, "tczyx"),
        (list("tzcyx"), "tzcyx"),
        ([{"name": name} for name in ("angle", "c", "z", "y", "x")], "?czyx"),
        (
            [{"name": "c"}, {"name": "band"}, *({"name": x, "type": "space"} for x in "ijk")],
            "??zyx",
        ),
    ],
)
def test_an_old_or_loose_image_has_axes(tmp_path, given, axes):
    path = make_image(tmp_path / "a.zarr", CELLS[None, None], 2, ["0"], axes=given)
    assert storage.describe(path).metadata == Metadata(axes)


def test_metadata_that_does_not_fit_is_ignored_with_a_warning(tmp_path):
    with pytest.warns(RuntimeWarning, match="names 2 axes, but has 3"):
        assert not storage.describe(make_image(tmp_path / "a", axes=AXES[1:])).metadata.axes
    path = make_image(tmp_path / "b", axes=AXES, **transformations([1, 2], [0, 0]))
    with pytest.warns(RuntimeWarning, match="transformations that cannot be used"):
        assert storage.describe(path).metadata == Metadata("cyx", has_pyramid=True)


def test_an_image_without_its_level_is_an_error(tmp_path):
    with pytest.raises(InputError, match='it lacks its array "7"'):
        storage.describe(make_image(tmp_path / "a", datasets=[{"path": "7"}]))
    with pytest.raises(InputError, match="lack the paths of levels"):
        storage.describe(make_image(tmp_path / "b", datasets=[]))
    assert storage.describe(tmp_path / "b/0").metadata == Metadata()


def test_a_label_image_is_known_by_its_attributes_or_its_place(tmp_path):
    marked = make_image(tmp_path / "a.zarr", axes=AXES, more={"image-label": {}})
    make_group(tmp_path / "labels", {"labels": ["cells"]})
    placed = make_image(tmp_path / "labels/cells", axes=AXES)
    for path in marked, placed, placed.parent, placed / "1":
        assert storage.describe(path).metadata.is_labels


def test_one_series_opens_and_several_or_a_plate_say_what_to_name(tmp_path):
    make_group(path := tmp_path / "a.zarr", {"bioformats2raw.layout": 3}, 2)
    make_image(path / "0", version=2, axes=AXES)
    assert storage.describe(path).metadata.axes == "cyx"
    make_group(path / "1", {}, 2)
    with pytest.raises(InputError, match=r"several images; name one, such as .*a\.zarr[/\\]0$"):
        storage.describe(path)
    make_group(path := tmp_path / "p.zarr", {"plate": {"wells": [{"path": "B/3"}]}})
    make_group(path / "B/3", {"well": {"images": [{"path": "f1"}]}})
    with pytest.raises(InputError, match=r"a plate; name one .*p\.zarr[/\\]B[/\\]3[/\\]f1$"):
        storage.describe(path)


@pytest.mark.parametrize(
    ("names", "axes"),
    [(["band", "Lat", "lon"], "cyx"), (["member", "y", "x"], ""), (["row", "y", "x"], "")],
)
def test_a_bare_array_has_axes_if_all_its_names_are_known(tmp_path, names, axes):
    layout = {"shape": CELLS.shape, "dtype": "u1"}
    zarr.create_array(tmp_path / "a", dimension_names=names, **layout)
    group = zarr.create_group(tmp_path / "b", zarr_format=2)
    group.create_array("v", attributes={"_ARRAY_DIMENSIONS": names}, **layout)
    assert [storage.describe(tmp_path / name).metadata.axes for name in "ab"] == [axes, axes]
    assert "".join(map(letter_of, ["time", "channel", None, 3])) == "tc??"


@pytest.mark.parametrize(
    ("shape", "itemsize", "axes", "chunks"),
    [
        ((8, 3, 9000, 9000), 1, "", (1, 3, 512, 512)),
        ((9000, 9000, 3), 4, "", (256, 512, 3)),
        ((4096, 4096, 200), 4, "", (512, 512, 2)),
        ((1000, 600, 600), 2, "", (1, 512, 512)),
        ((1, 1, 200, 200, 200), 4, "", (1, 1, 64, 64, 64)),
        ((1, 2, 10**7), 4, "", (1, 2, 1 << 18)),
        ((10**6, 10), 4, "bc", (1 << 18, 2)),
        ((50, 40, 100, 100), 4, "tcyx", (1, 4, 100, 100)),
        ((5, 10**7, 2), 2, "btc", (1, 1 << 18, 2)),
        ((0, 5), 4, "", (1, 5)),
        ((), 4, "", ()),
    ],
)
def test_chunks_suit_the_axes(shape, itemsize, axes, chunks):
    assert chunking.chunk_shape(shape, itemsize, axes) == chunks


def test_no_chunk_is_too_large_or_longer_than_its_array():
    random = np.random.default_rng(0)
    for _ in range(1000):
        shape = tuple(int(2**x) for x in random.uniform(0, 14, random.integers(1, 7)))
        axes = "".join(random.permutation(list("btczyx"))[: len(shape) * random.integers(2)])
        itemsize = 1 << int(random.integers(5))
        chunks = chunking.chunk_shape(shape, itemsize, axes)
        assert prod(chunks) * itemsize <= 2 << 20
        assert all(1 <= chunk <= size for chunk, size in zip(chunks, shape, strict=True))


def test_axes_are_arranged_or_refused():
    assert arrange(Metadata("b?yxc"), (1, 1, 5, 5, 1)) == "cyx"
    assert arrange(Metadata("tzbyx"), (1, 2, 3, 5, 5)) == "bzyx"
    for axes, problem in ("btyx", "both"), ("?cyx", "a name for each"), ("tczx", "y and x"):
        with pytest.raises(InputError, match=problem):
            arrange(Metadata(axes), (2, 2, 2, 2))


def test_a_result_is_a_valid_image_with_a_pyramid(tmp_path, monkeypatch):
    monkeypatch.setattr(pyramid, "COARSEST_SIDE", 4)
    monkeypatch.setattr(chunking, "SPACE_CELLS", 32)
    grids = {"y": Grid(Fraction(10), Fraction(2)), "x": Grid(Fraction(4), Fraction(1, 2))}
    spacings = {"y": Spacing(0.5, "micrometer", 100)}
    metadata = Metadata("byx", has_pyramid=True, spacings=spacings, grids=grids)
    path = write(tmp_path / "y.ome.zarr", CELLS, metadata)
    Image.from_zarr(group := zarr.open_group(path, mode="r"))
    assert [group[name].shape for name in sorted(group)] == [(2, 9, 14), (2, 5, 7), (2, 3, 4)]
    means = np.concatenate([CELLS, CELLS[:, -1:]], 1).reshape(2, 5, 2, 7, 2).mean((2, 4))
    np.testing.assert_array_equal(group["1"], np.floor(means + 0.5))
    cells, finest, _ = storage.describe(path)
    np.testing.assert_array_equal(cells, CELLS)
    assert (finest.axes, finest.spacings["x"]) == ("tyx", Spacing(0.5, "", 3.75))
    assert finest.spacings["y"] == Spacing(1, "micrometer", 105.25)
    assert storage.describe(path / "2").metadata.spacings["y"] == Spacing(4, "micrometer", 106.75)


@pytest.mark.parametrize(
    ("row", "is_labels", "halved"),
    [
        (np.uint8([1, 9, 4]), True, [1, 4]),
        (np.bool_([1, 0, 0]), False, [True, False]),
        (np.int8([-128, -128, 127, 127, -3, -1]), False, [-128, 127, -2]),
        (np.uint64([2**64 - 1] * 2), False, [2**64 - 1]),
        (np.float16([np.nan, 3, np.nan, np.nan, 6e4, 6e4]), False, [3, np.nan, 6e4]),
    ],
)
def test_a_pyramid_keeps_labels_and_extremes(tmp_path, row, is_labels, halved):
    metadata = Metadata("yx", has_pyramid=True, is_labels=is_labels)
    path = write(tmp_path / "y.ome.zarr", row[None], metadata)
    Image.from_zarr(zarr.open_group(path, mode="r"))
    cells, level, _ = storage.describe(path / "1")
    np.testing.assert_array_equal(cells, np.array([halved], row.dtype), strict=True)
    assert level.is_labels == is_labels


def test_a_result_without_axes_or_with_a_plain_suffix_is_a_bare_array(tmp_path):
    for name, axes in ("a.ome.zarr", ""), ("b.zarr", "cyx"):
        path = write(tmp_path / name, CELLS, Metadata(axes, has_pyramid=True))
        np.testing.assert_array_equal(zarr.open_array(path), CELLS)
    with pytest.raises(InputError, match="in the order tczyx, not yxc"):
        write(tmp_path / "c.ome.zarr", CELLS, Metadata("yxc"))


@pytest.mark.parametrize("version", [2, 3])
def test_an_image_is_replaced_only_if_nothing_else_is_lost(tmp_path, version):
    path = make_image(tmp_path / "y.ome.zarr", version=version, axes=AXES)
    assert is_replaceable(path)
    plain = path.rename(tmp_path / "y.zarr")
    assert not is_replaceable(plain)
    write(plain.rename(path), CELLS + 1, Metadata("cyx"))
    assert sorted(x.name for x in path.iterdir()) == ["0", "zarr.json"]
    make_group(path / "labels", {"labels": []})
    with pytest.raises(InputError, match="it exists"):
        storage.check_destination(path)


@pytest.mark.parametrize("name", ["y.zarr", "y.ome.zarr"])
def test_a_writer_goes_on_from_a_killed_one(tmp_path, name):
    path, hidden = tmp_path / name, tmp_path / "y.partial"

    def resumed(shape=CELLS.shape):
        writer = storage.format_of(path).writer(path, Metadata("cyx", has_pyramid=True))
        writer.hidden = hidden
        return writer, writer.slot("y", shape, CELLS.dtype).array

    writer, array = resumed()
    array[0] = CELLS[0]
    writer.finish()
    for document in hidden.glob("1/zarr.json"):
        document.write_text("{")
    (hidden / f"zarr.{'0a' * 16}.partial").touch()
    with pytest.raises(InputError, match="part of another result"):
        resumed((2, 9, 15))
    writer, array = resumed()
    array[1] = CELLS[1]
    writer.finish()
    writer.publish()
    np.testing.assert_array_equal(storage.read(path), CELLS)
    assert not list(tmp_path.rglob("*.partial"))
    if name == "y.ome.zarr":
        assert np.asarray(storage.read(path / "1")).all()


@pytest.mark.parametrize("path", ["", ".", "../other.zarr", "{folder}/other.zarr"])
def test_a_well_s_image_must_lie_below_it(tmp_path, path):
    make_image(tmp_path / "other.zarr")
    make_group(tmp_path / "x.zarr", {"well": {"images": [{"path": path.format(folder=tmp_path)}]}})
    with pytest.raises(InputError, match="it lacks its image"):
        storage.describe(tmp_path / "x.zarr")


@pytest.mark.parametrize("scale", [["x", 10**15], [[1], 10**15], [10**400, 1]])
def test_levels_whose_scales_are_no_numbers_keep_their_order(scale):
    datasets = [{"coordinateTransformations": [{"scale": x}]} for x in (scale, [1, 1])]
    levels = [Level({}, {}, dataset) for dataset in datasets]
    assert _finest_first(levels) == levels
