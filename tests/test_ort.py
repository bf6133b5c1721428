"""Programs written for ONNX Runtime see the same through `tilert.ort`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from PIL import Image, ImageDraw, ImageFont

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tilert import ort

FEED = {"x": np.float32([[1, -2, 3]]), "n": np.array(7)}

READ_PAGE = """
import json, sys, tilert
if sys.argv[2] == "tilert":
    sys.modules["onnxruntime"] = tilert.ort
from rapidocr_onnxruntime import RapidOCR
print(json.dumps([text for _, text, _ in RapidOCR()(sys.argv[1])[0]]))
"""


@pytest.fixture
def model():
    proto = parse("""(float[batch, 3] x, int64 n) => (float[batch, 3] y, int64 m) {
        y = Relu(x)
        m = Add(n, n)
    }""")
    helper.set_model_props(proto, {"alphabet": "abc"})
    proto.producer_name, proto.model_version = "someone", 3
    return proto.SerializeToString()


@pytest.mark.parametrize("names", [None, [], ["m"], ["m", "y"]])
def test_a_run_gives_a_list_in_the_order_asked_for(model, names):
    ours, theirs = (
        module.InferenceSession(model).run(names, FEED) for module in (ort, onnxruntime)
    )
    assert isinstance(ours, list)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_matches(actual, expected)


def test_a_session_describes_the_model_as_onnx_runtime_does(model):
    def describe(session):
        meta, ports = session.get_modelmeta(), session.get_inputs() + session.get_outputs()
        facts = meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map
        return facts, [(port.name, port.type, port.shape) for port in ports]

    assert describe(ort.InferenceSession(model)) == describe(onnxruntime.InferenceSession(model))


@pytest.mark.parametrize("name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_enums_have_onnx_runtimes_values(name):
    for member in getattr(ort, name):
        assert int(getattr(getattr(onnxruntime, name), member.name)) == member


def test_threads_become_workers_and_other_options_are_accepted(model, monkeypatch):
    asked = []
    monkeypatch.setattr(ort, "Session", lambda _, workers: asked.append(workers))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    ort.set_default_logger_severity(3)
    ort.disable_telemetry_events()
    for options.intra_op_num_threads in (0, 2):
        ort.InferenceSession(model, options, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert asked == [None, 2]
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_asking_only_for_a_gpu_warns_and_runs_on_the_cpu(model):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(model, providers=[("CUDAExecutionProvider", {})])
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]
    assert session.run(["m"], FEED, ort.RunOptions()) == [14]


def test_options_that_would_change_the_result_are_refused():
    with pytest.raises(tilert.UnsupportedError, match="custom_ops"):
        ort.SessionOptions().register_custom_ops_library("operators.so")
    with pytest.raises(tilert.UnsupportedError, match="weights"):
        ort.SessionOptions().add_initializer("w", None)


@pytest.mark.skipif(not find_spec("rapidocr_onnxruntime"), reason="RapidOCR is not installed")
def test_rapidocr_reads_the_same_text_as_on_onnx_runtime(tmp_path):
    lines = ["Tiles across workers", "Invoice 2041: 37.50 EUR", "The quick brown fox"]
    page = Image.new("RGB", (640, 320), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((30, 40 + 90 * row), line, "black", ImageFont.load_default(40))
    page.save(tmp_path / "page.png")

    def read(engine):
        command = [sys.executable, "-c", READ_PAGE, tmp_path / "page.png", engine]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    text = read("tilert")
    assert text == read("onnxruntime")
    assert "".join(text).replace(" ", "") == "".join(lines).replace(" ", "")
