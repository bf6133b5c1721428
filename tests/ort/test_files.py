"""The options that promise a file write one: the model, and the profile."""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.ort.both import RELU, X, onnx_bytes
from tilert import ort
from tilert.ort import saving
from tilert.ort.exceptions import Fail


@pytest.mark.parametrize("source_is_external", [False, True])
@pytest.mark.parametrize("weights_file", [None, "weights.bin"])
def test_the_saved_model_runs_on_onnx_runtime_without_its_source(
    source_is_external, weights_file, tmp_path
):
    weight = np.arange(2**17, dtype=np.float32).reshape(2, -1)
    model = parse("(float[1, 2] x) => (float[1, n] y) { y = MatMul(x, w) }", w=weight)
    (folder := tmp_path / "source").mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=source_is_external)
    options = ort.SessionOptions()
    options.optimized_model_filepath = saved = str(tmp_path / "saved.onnx")
    if weights_file:
        options.add_session_config_entry(saving.WEIGHTS_FILE, weights_file)
    ort.InferenceSession(folder / "model.onnx", options)
    shutil.rmtree(folder)
    assert {x.name for x in tmp_path.iterdir()} == {"saved.onnx", weights_file} - {None}
    assert_matches(onnxruntime.InferenceSession(saved).run(None, {"x": X})[0], X @ weight)


def test_a_model_that_cannot_be_saved_is_an_error(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "no/a.onnx")
    with pytest.raises(Fail, match="No such"):
        ort.InferenceSession(RELU, options)


def test_onnx_runtimes_own_format_is_declined_and_the_session_works(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "a.ort")
    with pytest.warns(UserWarning, match="ONNX's format"):
        session = ort.InferenceSession(RELU, options)
    assert session.get_inputs()
    assert not list(tmp_path.iterdir())


def profiled(module, folder, model=RELU, **settings):
    options = module.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / module.__name__)
    return module.InferenceSession(model, options, **settings)


def test_a_profile_has_an_event_for_each_run_and_node(tmp_path):
    def summary(module):
        session = profiled(module, tmp_path)
        for _ in range(6):
            session.run(None, {"x": X})
        events = json.loads(Path(session.end_profiling()).read_text())
        assert session.end_profiling() == ""
        assert session.run(None, {"x": X})[0].tolist() == [[0, 2]]
        runs = [x for x in events if x["name"] == "model_run"]
        nodes = [x for x in events if x["cat"] == "Node" and x["name"].endswith("_kernel_time")]
        for run, node in zip(runs, nodes, strict=True):
            assert run["ts"] <= node["ts"] <= run["ts"] + run["dur"]
        return [(sorted(x), x["args"]["op_name"], x["args"]["provider"]) for x in nodes]

    assert summary(ort) == summary(onnxruntime)


def test_a_profile_is_written_when_its_session_is_dropped(tmp_path):
    profiled(ort, tmp_path).run(None, {"x": X})
    gc.collect()
    (path,) = tmp_path.iterdir()
    assert json.loads(path.read_text())[-1]["name"] == "model_run"


def test_a_profiled_run_still_refuses_dummy_nodes(tmp_path):
    model = onnx_bytes("(float[1, 2] x) => (float[1, 2] y) { y = my.Strange(x) }")
    with pytest.raises(tilert.UnsupportedError, match="Strange"):
        profiled(ort, tmp_path, model, unsupported="dummy").run(None, {"x": X})
