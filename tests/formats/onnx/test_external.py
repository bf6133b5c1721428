"""Weights in files beside the model."""

import io
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.running import run_everywhere
from tests.systems import needs_symlinks
from tilert.formats.onnx.model import OnnxModel
from tilert.model.base import Options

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


@needs_symlinks
def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path):
    blobs = save(tmp_path / "blobs", "model.onnx_data").parent
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blobs / "model.onnx")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/weights.bin")
    assert_matches(tilert.reference.run(snapshot / "model.onnx", ONE)[0], WEIGHTS + 1)


@pytest.mark.parametrize(
    "location",
    ["../other/weights.bin", "{other}/weights.bin", pytest.param("link", marks=needs_symlinks)],
)
def test_nothing_outside_the_models_folder_is_read(tmp_path, location):
    other = save(tmp_path / "other").parent
    path = save(tmp_path / "model", location.format(other=other))
    if location == "link":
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


def hugging_face_cache(cache, shared):
    """The path of a cached model. The files named in `shared` are blobs of the whole cache."""
    snapshot, blobs = cache / "models--a--b/snapshots/main", cache / "models--a--b/blobs"
    save(snapshot)
    blobs.mkdir()
    (cache / "blobs").mkdir()
    (cache / "blobs/.huggingface-shared-blobs").write_text("1\n")
    for name, digest in ("model.onnx", "a" * 64), ("weights.bin", "b" * 64):
        (snapshot / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
        if name in shared:
            (cache / "blobs" / digest[:2]).mkdir()
            (blobs / digest).rename(cache / "blobs" / digest[:2] / digest)
            (blobs / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", ["model.onnx", "weights.bin", "model.onnx weights.bin"])
@needs_symlinks
def test_the_shared_blobs_of_the_hugging_face_cache_are_followed(tmp_path, shared):
    path = hugging_face_cache(tmp_path, shared.split())
    assert_matches(tilert.reference.run(path, ONE)[0], WEIGHTS + 1)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("snapshots/main/weights.bin", "other/bb/weights.bin"),
        ("snapshots/main/weights.bin", "blobs/bb/" + "b" * 64),
        ("blobs/" + "b" * 64, "other/bb/weights.bin"),
    ],
    ids=["elsewhere", "past the repository", "from its blob"],
)
@needs_symlinks
def test_a_cached_model_reads_only_the_blobs_of_its_repository(tmp_path, link, target):
    path = hugging_face_cache(tmp_path, ["weights.bin"])
    save(tmp_path / "other/bb")
    (tmp_path / "models--a--b" / link).unlink()
    (tmp_path / "models--a--b" / link).symlink_to(tmp_path / target)
    with pytest.raises(tilert.ModelError, match="inside the model's folder"):
        tilert.load(path)


@needs_symlinks
def test_a_folder_of_blobs_is_shared_only_if_hugging_face_marked_it(tmp_path):
    path = hugging_face_cache(tmp_path, ["weights.bin"])
    (tmp_path / "blobs/.huggingface-shared-blobs").unlink()
    with pytest.raises(tilert.ModelError, match="inside the model's folder"):
        tilert.load(path)


def rewrite(folder):
    """Other weights of the same size, in the same file."""
    with (folder / "weights.bin").open("r+b") as file:
        file.write(bytes(8) + (-WEIGHTS).tobytes())


def replace(folder):
    """Other weights in a new file, which even has the old one's time."""
    (folder / "new.bin").write_bytes(bytes(8) + (-WEIGHTS).tobytes())
    shutil.copystat(folder / "weights.bin", folder / "new.bin")
    (folder / "new.bin").replace(folder / "weights.bin")


@pytest.mark.parametrize("export", [rewrite, replace])
@pytest.mark.parametrize(
    "use",
    [
        lambda model: tilert.Session(model, workers=0, kernels="numpy").run(ONE),
        lambda model: tilert.reference.run(tilert.load(model, any_size=True), ONE),
        pickle.dumps,
    ],
    ids=["run", "read with other options", "pickle"],
)
def test_weights_that_are_exported_again_after_loading_are_noticed(tmp_path, export, use):
    model = tilert.load(save(tmp_path))
    export(tmp_path)
    with pytest.raises(tilert.ModelError, match="changed since the model was loaded"):
        use(model)


def test_a_change_during_the_read_is_noticed(tmp_path, monkeypatch):
    class Interrupted(io.FileIO):
        def read(self, size):
            start = super().read(size // 2)
            with io.FileIO(self.name, "r+") as writer:
                writer.write(bytes(8 + size))
            return start + super().read(size - len(start))

    model = tilert.load(save(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", lambda path, _: Interrupted(path))
        with pytest.raises(tilert.ModelError, match="changed since"):
            tilert.reference.run(model, ONE)


@pytest.mark.parametrize("export", [rewrite, replace])
def test_a_pickle_refuses_weights_that_were_exported_after_it(tmp_path, export):
    pickled = pickle.dumps(tilert.Session(save(tmp_path), workers=0))
    export(tmp_path)
    with pytest.raises(tilert.ModelError, match="when it was pickled"):
        pickle.loads(pickled)


def test_a_pickle_accepts_a_copy_of_its_weights(tmp_path):
    folder = save(tmp_path / "model").parent
    pickled = pickle.dumps(tilert.load(folder / "model.onnx"))
    shutil.copytree(folder.rename(tmp_path / "moved"), folder, copy_function=shutil.copy)
    again = pickle.dumps(pickle.loads(pickled))
    assert_matches(tilert.reference.run(pickle.loads(again), ONE)[0], WEIGHTS + 1)


def test_a_pickle_without_fingerprints_still_loads(tmp_path):
    path = save(tmp_path)

    class Earlier:
        def __reduce__(self):
            return OnnxModel.from_bytes, (path.read_bytes(), path, Options())

    model = pickle.loads(pickle.dumps(Earlier()))
    assert_matches(tilert.reference.run(model, ONE)[0], WEIGHTS + 1)
