"""A setting of the wrong kind is an InputError that names it."""

from pathlib import Path

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse

DOUBLE = tilert.custom_op(lambda x: 2 * x)


class BytesPath:
    """A path as `os.scandir` gives for a folder that is named in bytes."""

    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return bytes(self.path)


def relu():
    g = tilert.Graph()
    g.output(g.relu(g.input("x", (2,))))
    return g


@pytest.mark.parametrize("opener", [tilert.load, tilert.Session])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("custom_ops", x) for x in ([1], 5, "text", DOUBLE, [DOUBLE], np.ones(2))),
        *(("custom_ops", x) for x in ({1: DOUBLE}, {"my::Double": abs})),
        *(("any_size", x) for x in ("false", (224, 224), np.ones(2))),
    ],
)
def test_a_bad_option_for_reading_a_model_is_named(opener, name, value):
    with pytest.raises(tilert.InputError, match=name):
        opener(relu(), **{name: value})


@pytest.mark.parametrize("opener", [tilert.load, tilert.Session])
@pytest.mark.parametrize("path", ["a\0", Path("a\0.onnx"), BytesPath(b"\0")])
def test_a_model_path_with_a_nul_is_named(opener, path):
    with pytest.raises(tilert.InputError, match=r"the model is not a valid path: .*NUL"):
        opener(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("spill_dir", x) for x in ("a\0", "\ud800", "a" * 5000, 3, __file__)),
        *(("winograd", x) for x in ("no", np.ones(2))),
        *(("memory_limit", x) for x in (10**400, float("nan"), "1e999", np.ones(2))),
    ],
    ids=lambda x: f"{x!a:.12}",
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(tilert.InputError, match=name):
        tilert.Session(relu(), **{name: value})


def test_a_relative_spill_dir_in_a_deleted_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(tilert.InputError, match="spill_dir"):
        tilert.Session(relu(), spill_dir="spill")


def test_unusual_but_sound_settings_work(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = my.Double(x) }")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    session = tilert.Session(
        BytesPath(tmp_path / "model.onnx"),
        workers=np.int8(0),
        memory_limit=np.int32(1 << 30),
        winograd=0,
        max_tile_elements=10**30,
        any_size=np.True_,
        custom_ops=[("my::Double", DOUBLE)],
        spill_dir=BytesPath(tmp_path),
    )
    assert session.run([1.0, 2.0, 3.0])["y"].tolist() == [2, 4, 6]
