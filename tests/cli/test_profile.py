"""`tilert profile`."""

import json
from pathlib import Path

import onnx

AWKWARD = 'a"b<c>[red]'


def test_a_name_stays_text_in_the_table_the_json_and_the_trace(tilert, model):
    model("(float[n, 4] x) => (float[n, 4] y)", "y = Softmax(x)")
    proto = onnx.load("model.onnx")
    proto.graph.node[0].name = AWKWARD
    onnx.save(proto, "model.onnx")
    line = "profile model.onnx --shape 3x4 --runs 2"
    assert f" {AWKWARD} " in tilert(line).out
    record = json.loads(tilert(line, "--json", "--trace", "trace.json").out)
    assert record["runs"] == 2
    assert [(node["names"], node["output"]) for node in record["nodes"]] == [([AWKWARD], [3, 4])]
    assert json.loads(Path("trace.json").read_text())["traceEvents"][-1]["name"] == AWKWARD


def test_unknown_operators_are_profiled_only_as_dummies(tilert, model):
    model("(float[4] x) => (float[4] y) <float[4] t>", "t = my.Magic(x) y = Relu(t)")
    assert "Magic" in tilert("profile model.onnx", code=2).err
    assert "Relu" in tilert("profile model.onnx --unsupported dummy").out


def test_a_trace_that_cannot_be_written_is_a_bad_call_that_keeps_the_table(tilert, model):
    model("(float[4] x) => (float[4] y)", "y = Relu(x)")
    outcome = tilert("profile model.onnx --trace missing/trace.json", code=2)
    assert "cannot write" in outcome.err
    assert "Relu" in outcome.out
