"""A model's own functions, and ONNX's definitions of operators."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.releases import needs
from tests.running import run_everywhere
from tilert.formats.onnx.registry import IMPORTERS
from tilert.ops.base import TensorSpec

X = np.float32([1, -2, 3])
HEADER = '<domain: "my", opset_import: ["" : 21, "my" : 1]>'


def calling(nodes, *functions):
    definitions = " ".join(f"{HEADER} {function}" for function in functions)
    return parse(f"(float[3] x) => (float[3] y) {{ {nodes} }}", functions=definitions)


def test_attributes_pass_through_calls_and_fall_back_on_defaults():
    model = calling(
        "a = my.Outer<by = 10.0>(x) b = my.Outer(x) y = Add(a, b)",
        "Outer<by>(x) => (y) { y = my.Scale<factor: float = @by>(x) }",
        """Scale<factor: float = 2.0>(x) => (y) {
            a = Constant<value_float: float = @factor>()
            y = Mul(x, a)
        }""",
    )
    assert_matches(run_everywhere(model, X)[0], X * 12)


def test_inputs_and_outputs_of_a_function_may_be_left_out():
    bounded = "Bounded(v, low, high) => (p, q) { p = Relu(v) q = Clip(v, low, high) }"
    model = calling('top = Constant<value = float {2}>() "", y = my.Bounded(x, , top)', bounded)
    assert run_everywhere(model, X)[0].tolist() == [1, -2, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("F(p) => (q) { q = my.F(p) }", "calls itself"),
        ("F(p) => (q) { q = Add(p, x) }", 'needs "x"'),
        ("F() => (q) { q = Constant<value = float {2}>() }", "takes 0 inputs"),
    ],
)
def test_an_invalid_function_is_refused(function, message):
    with pytest.raises(tilert.ModelError, match=message):
        tilert.load(calling("y = my.F(x)", function))


@pytest.mark.parametrize(
    ("levels", "nodes", "message"),
    [(20, "r = my.F{0}(p) q = my.F{0}(r)", "250,000 nodes"), (500, "q = my.F{0}(p)", "24 levels")],
)
def test_functions_that_expand_too_far_are_refused(levels, nodes, message):
    nested = [f"F{level}(p) => (q) {{ {nodes.format(level + 1)} }}" for level in range(levels)]
    with pytest.raises(tilert.UnsupportedError, match=message):
        tilert.load(calling("y = my.F0(x)", *nested, f"F{levels}(p) => (q) {{ q = Relu(p) }}"))


def test_a_node_that_onnxs_definition_rejects_is_a_model_error():
    needs(onnx="1.24")
    text = "(uint32[2, 2] x) => (uint8[7, 2] y) { y = Unpack<axis = 5, bits = 5>(x, count) }"
    with pytest.raises(tilert.ModelError, match=r"Unpack.*axis"):
        tilert.load(parse(text, opset=29, count=np.int64(7)))


@pytest.mark.parametrize("node", ["LeakyRelu", "LeakyRelu<alpha = 0.5>", "Softmax<axis = 0>"])
def test_an_operator_without_an_importer_is_expanded_as_one_node(node, monkeypatch):
    proto, op_type = calling(f"y = {node}(x)"), node.partition("<")[0]
    expected = tilert.reference.run(proto, X)[0]
    monkeypatch.delitem(IMPORTERS, op_type)
    assert_matches(run_everywhere(proto, X)[0], expected)
    nodes = tilert.load(proto).trace([TensorSpec(X.shape, X.dtype)]).nodes
    assert [shown.op for shown in nodes] == [op_type]


@pytest.mark.parametrize("name", ["Scale", "factor", "value_float", "given", "made", "my"])
def test_a_name_that_is_not_utf_8_is_refused(name):
    body = "a = Constant<value_float: float = @factor>() made = Mul(given, a)"
    model = calling("y = my.Scale<factor = 2.0>(x)", f"Scale<factor>(given) => (made) {{ {body} }}")
    damaged = model.SerializeToString().replace(name.encode(), name[1:].encode() + b"\xff")
    with pytest.raises(tilert.ModelError, match="not UTF-8"):
        tilert.load(damaged)
