"""Weights in files beside the model."""

import pickle

import numpy as np
import onnx
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.running import run_everywhere

WEIGHTS = np.arange(5000, dtype="float32")
ONE = np.float32([1])


def save(folder, location="weights.bin", **entries):
    """The weights follow 8 other bytes in `weights.bin`, whatever the model says."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(bytes(8) + WEIGHTS.tobytes())
    model = parse("(float[1] x) => (float[5000] y) { y = Add(x, w) }", w=WEIGHTS)
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": 8, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_weights_are_found_after_pickling_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "model").parent)
    pickled = pickle.dumps(tilert.load("model.onnx"))
    monkeypatch.chdir(tmp_path)
    (y,) = run_everywhere(pickle.loads(pickled), ONE, max_tile_elements=1000)
    assert_matches(y, WEIGHTS + 1)


def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    blobs = save(tmp_path / "blobs", "model.onnx_data").parent
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blobs / "model.onnx")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/weights.bin")
    assert_matches(tilert.reference.run(snapshot / "model.onnx", ONE)[0], WEIGHTS + 1)


@pytest.mark.parametrize("location", ["../other/weights.bin", "{other}/weights.bin", "link"])
def test_nothing_outside_the_models_folder_is_read(tmp_path, location):
    other = save(tmp_path / "other").parent
    path = save(tmp_path / "model", location.format(other=other))
    (path.parent / "link").symlink_to(other / "weights.bin")
    with pytest.raises(tilert.ModelError, match="inside the model's folder"):
        tilert.load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "cannot read"),
        ({"location": ""}, "not a file"),
        ({"offset": 12}, "cut off"),
        ({"offset": -1}, "cut off"),
        ({"offset": "eight"}, "cannot read"),
        ({"length": 16}, "its shape needs 20000"),
    ],
)
def test_a_wrong_reference_is_refused_at_load(tmp_path, entries, message):
    with pytest.raises(tilert.ModelError, match=message):
        tilert.load(save(tmp_path, **entries))


def test_a_model_without_a_path_cannot_have_external_weights(tmp_path):
    with pytest.raises(tilert.ModelError, match="by its path"):
        tilert.load(save(tmp_path).read_bytes())


def test_a_file_that_shrinks_after_loading_is_noticed(tmp_path):
    model = tilert.load(save(tmp_path))
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(tilert.ModelError, match="cut off since"):
        tilert.reference.run(model, ONE)
