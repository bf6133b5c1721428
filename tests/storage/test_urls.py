"""Files and Zarr folders that are read by URL, from a server that may misbehave."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr

from tests.serving import serving
from tilert import InputError, storage
from tilert.storage import urls
from tilert.storage.metadata import Metadata, Spacing
from tilert.storage.urls import Url

CELLS = np.random.default_rng(0).integers(1, 256, (32, 32), np.uint8)
LAYOUTS = {"v2": {"zarr_format": 2}, "v3": {}, "sharded": {"shards": (32, 16)}}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "RETRY_SECONDS", (0,))
    with serving(tmp_path) as running:
        yield running


def served_array(server, **layout):
    zarr.create_array(server.folder / "x.zarr", data=CELLS, chunks=(16, 16), **layout)
    return Url(f"{server.url}/x.zarr")


def cells_at(url, name=None):
    return np.asarray(storage.describe(url, name).cells)


def test_secrets_hide_no_format_and_are_not_shown():
    url = Url("https://me:secret@host/a/my%20x.ome.zarr/?sig=a/b.png#c")
    assert (url.name, storage.suffix_of(url)) == ("my x.ome.zarr", ".ome.zarr")
    assert str(url) == "https://host/a/my%20x.ome.zarr/"
    assert "secret" not in repr(url)
    assert (url / "0").text == "https://me:secret@host/a/my%20x.ome.zarr/0?sig=a/b.png#c"
    assert url.parent.text == "https://me:secret@host/a?sig=a/b.png#c"


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_array_is_read_with_a_signed_query_and_a_missing_chunk_is_filled(server, layout):
    url, expected = served_array(server, **layout), CELLS.copy()
    zarr.open_array(server.folder / "x.zarr")[:, 16:] = expected[:, 16:] = 0
    cells = storage.describe(Url(f"{url}/?sig=a%2Fb%3D")).cells
    np.testing.assert_array_equal(cells, expected)
    np.testing.assert_array_equal(cells.array[16:20], expected[16:20])
    assert {served.query for served in server.log} == {"sig=a%2Fb%3D"}
    assert not any((server.folder / served.path).is_dir() for served in server.log)


def test_an_array_is_read_in_another_process(server):
    array = storage.describe(served_array(server, shards=(32, 32))).cells.array
    assert isinstance(array, zarr.Array)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[16:, :16].sum())"
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(array), capture_output=True, check=True
    )
    assert (int(done.stdout), done.stderr) == (CELLS[16:, :16].sum(), b"")


def test_an_image_and_its_level_have_their_metadata(server):
    metadata = Metadata("yx", has_pyramid=True, spacings={"x": Spacing(3, "meter")})
    with storage.Writer() as writer:
        path = server.folder / "a b.ome.zarr"
        writer.slot(path, "", CELLS.shape, CELLS.dtype, metadata).write_from(CELLS)
        writer.publish()
    np.testing.assert_array_equal(cells_at(Url(f"{server.url}/a b.ome.zarr")), CELLS)
    level = storage.describe(Url(f"{server.url}/a%20b.ome.zarr/1")).metadata
    assert (level.axes, level.spacings["x"]) == ("yx", Spacing(6, "meter", 1.5))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_a_plain_group_is_not_listed(server, version):
    path, url = server.folder / "g.zarr", Url(f"{server.url}/g.zarr")
    zarr.open_group(path, zarr_format=version).create_array("a", shape=(2,), dtype="u1")[:] = 7
    assert cells_at(url, "a").tolist() == [7, 7]
    with pytest.raises(InputError, match=r"name one of its arrays, as in http.*g\.zarr/NAME"):
        cells_at(url, "x")
    zarr.consolidate_metadata(path)
    assert cells_at(url, "x").tolist() == [7, 7]


def test_nested_chunks_are_found_although_the_metadata_does_not_say_so(server):
    url = served_array(server, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"})
    document = json.loads((path := server.folder / "x.zarr/.zarray").read_text())
    del document["dimension_separator"]
    path.write_text(json.dumps(document))
    for place in url, path.parent:
        np.testing.assert_array_equal(cells_at(place), CELLS)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (403, "the server answered 403 Forbidden"),
        (503, "the server answered 503 Service Unavailable"),
        (204, "the server answered 204 No Content"),
        ("cut", "the server's answer broke off"),
        ("silent", "the server sent nothing for 0.05 seconds"),
    ],
)
def test_a_chunk_that_is_not_delivered_is_an_error(server, monkeypatch, fault, cause):
    cells = storage.describe(served_array(server)).cells
    if fault == "silent":
        monkeypatch.setattr(urls, "SILENCE_SECONDS", 0.05)
    server.fault = lambda path: fault if path.endswith("c/1/1") else None
    with pytest.raises(InputError, match=rf"^cannot read http.*x\.zarr: {cause}$"):
        np.asarray(cells)


def test_a_busy_server_is_asked_again(server):
    url, faults = served_array(server), iter([503])
    server.fault = lambda path: next(faults, None)
    np.testing.assert_array_equal(cells_at(url), CELLS)


def test_a_bucket_may_refuse_the_documents_that_it_lacks(server):
    url = served_array(server, zarr_format=2)
    server.fault = lambda path: None if (server.folder / path).exists() else 403
    np.testing.assert_array_equal(cells_at(url), CELLS)
    with pytest.raises(InputError, match="403 Forbidden"):
        cells_at(url / "other")


def test_an_array_that_is_gone_is_an_error(tmp_path):
    with serving(tmp_path) as server:
        cells = storage.describe(url := served_array(server)).cells
        shutil.rmtree(tmp_path / "x.zarr")
        with pytest.raises(InputError, match="it was removed while it was read"):
            np.asarray(cells)
        with pytest.raises(InputError, match="it is not a Zarr array"):
            cells_at(url)
    with pytest.raises(InputError, match=r"zarr: the server cannot be reached: .* refused$"):
        cells_at(url)


def test_an_empty_shard_is_an_error(server):
    url = served_array(server, shards=(32, 32))
    (server.folder / "x.zarr/c/0/0").write_bytes(b"")
    with pytest.raises(InputError, match="cut off"):
        cells_at(url)


def test_a_few_tiles_of_a_tiff_fetch_little(server):
    cells = np.random.default_rng(0).integers(0, 256, (2048, 2048), np.uint8)
    tifffile.imwrite(server.folder / "a.tif", cells, tile=(256, 256))
    with Url(f"{server.url}/a.tif").open() as file, tifffile.TiffFile(file) as tiff:
        page = tiff.pages[0]
        for index, tile in (9, cells[256:512, 256:512]), (63, cells[-256:, -256:]):
            file.seek(page.dataoffsets[index])
            assert file.read(tile.size) == tile.tobytes()
        assert len(server.log) == 3
        assert server.bytes_sent == urls.BLOCK_BYTES + (2 << 16)
        np.testing.assert_array_equal(page.asarray(), cells)


def test_a_server_without_ranges_serves_only_small_files(server, monkeypatch):
    server.has_ranges, data = False, os.urandom(100_000)
    (server.folder / "a.tif").write_bytes(data)
    with (url := Url(f"{server.url}/a.tif")).open() as file:
        file.seek(-9, os.SEEK_END)
        assert (file.read(), len(server.log)) == (data[-9:], 1)
    array = storage.describe(served_array(server, shards=(32, 32))).cells.array
    np.testing.assert_array_equal(array[16:, 16:], CELLS[16:, 16:])
    monkeypatch.setattr(urls, "WHOLE_BYTES", 50_000)
    with pytest.raises(OSError, match="does not answer range requests"):
        url.open()


def test_a_wrong_range_or_a_changed_file_is_an_error(server):
    (path := server.folder / "a.tif").write_bytes(bytes(100_000))
    with Url(f"{server.url}/a.tif").open() as file:
        server.fault = lambda path: "shifted"
        with pytest.raises(OSError, match="other bytes than the range"):
            file.read()
        server.fault = lambda path: None
        os.utime(path, (1, 1))
        with pytest.raises(OSError, match="it changed"):
            file.read()


@pytest.mark.parametrize("is_http", [True, False])
def test_a_stamp_changes_with_the_file(server, is_http):
    served_array(server, shards=(32, 32))
    root = Url(server.url if is_http else server.folder.as_uri())
    np.testing.assert_array_equal(storage.describe(root / "x.zarr").cells.array[3], CELLS[3])
    (server.folder / "a.tif").write_bytes(b"abc")
    with (root / "a.tif").open() as file:
        assert file.read() == b"abc"
    for name, changed in ("a.tif", "a.tif"), ("x.zarr", "x.zarr/zarr.json"):
        stamp = (root / name).stamp()
        assert (root / name).stamp() == stamp
        os.utime(server.folder / changed, (1, 1))
        assert (root / name).stamp() != stamp
    with pytest.raises(FileNotFoundError):
        (root / "b.tif").stamp()


def test_an_unknown_scheme_is_named():
    with pytest.raises(InputError, match=r"x\.zarr: Protocol not known: nosuch"):
        cells_at(Url("nosuch://a/x.zarr"))


@pytest.mark.parametrize("package", ["fsspec", "aiohttp"])
def test_a_missing_package_is_named(server, monkeypatch, package):
    url = served_array(server)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf'{package}: pip install "fsspec\[http\]"'):
        cells_at(url)
