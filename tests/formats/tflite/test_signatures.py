"""Inputs and outputs answer to their names in a signature, beside those of their tensors."""

import pickle

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import tilert
from tests.formats.tflite.files import Operator, Tensor, computed, packed, write
from tilert import InputError

A, B = np.array([5, 7], "f"), np.array([1, 2], "f")
USUAL = "serving_default", 0, {"a": 1, "b": 0}, {"total": 3, "gap": 2}
"""A signature: its name, its subgraph, and the tensors of its inputs and of its outputs."""


def signed(data, *signatures):
    model = schema.ModelT.InitFromPackedBuf(data)
    model.signatureDefs = [
        schema.SignatureDefT(
            *([schema.TensorMapT(*pair) for pair in side.items()] for side in sides), name, subgraph
        )
        for name, subgraph, *sides in signatures
    ]
    return packed(model)


def model(*signatures):
    """The inputs are t0 = b and t1 = a, and the outputs t2 = a - b and t3 = a + b."""
    a, b = Tensor(A), Tensor(B)
    operators = [Operator("SUB", [a, b]), Operator("ADD", [a, b])]
    subgraph = [b, a], operators, [x.outputs[0] for x in operators]
    return signed(write(subgraph, subgraph), *signatures)


def session(data):
    return tilert.Session(data, workers=0, kernels="numpy")


def test_either_name_feeds_asks_and_looks_up():
    expected = Interpreter(model_content=model(USUAL)).get_signature_runner()(a=A, b=B)
    running = pickle.loads(pickle.dumps(session(model(USUAL))))
    assert [port.name for port in (*running.inputs, *running.outputs)] == ["t0", "t1", "t2", "t3"]
    for inputs in {"a": A, "b": B}, {"t1": A, "b": B}, (B, A):
        for y in running.run(inputs), tilert.reference.run(model(USUAL), inputs):
            assert list(y) == ["t2", "t3"]
            assert all(name in y and (y[name] == expected[name]).all() for name in expected)
    y = running.run((B, A), outputs=["total"])
    assert (list(y), y["t3"].tolist(), "gap" in y) == (["total"], [6, 9], False)


@pytest.mark.parametrize(("outputs", "name"), [(None, "gap"), (["gap"], "t2"), (["gap"], "gap")])
def test_either_name_says_where_a_result_goes(outputs, name):
    place = np.zeros(2, "f")
    assert session(model(USUAL)).run((B, A), outputs=outputs, into={name: place})["gap"] is place
    assert place.tolist() == [4, 5]


def test_an_output_is_dequantised_under_either_name():
    quantise = Operator("QUANTIZE", [Tensor(A)], outputs=[computed("int8", 0.5, 3)])
    data = signed(quantise.alone()[0], ("main", 0, {"x": 0}, {"q": 1}))
    assert session(data).run({"x": A}, outputs=["q"], dequantize=True)["q"].tolist() == [5, 7]
    y = tilert.predict(data, {"x": A}, {"q": None}, dequantize=True, workers=0, kernels="numpy")
    assert y["t1"].tolist() == [5, 7]


def test_both_names_of_one_tensor_are_refused():
    with pytest.raises(InputError, match='"a" and "t1" are two names'):
        session(model(USUAL)).run({"a": A, "t1": A, "b": B})
    with pytest.raises(InputError, match="two names"):
        session(model(USUAL)).run((B, A), into={"gap": A.copy(), "t2": B.copy()})


def test_a_tensors_own_name_wins_and_an_ambiguous_name_is_left_out():
    other = "other", 0, {"left": 1, "t1": 0}, {"gap": 3, "t3": 2, "missing": 9}
    running = session(model(USUAL, other))
    y = running.run({"left": A, "t0": B})
    assert (y["t3"].tolist(), "gap" in y, "missing" in y) == ([6, 9], False, False)
    assert running.run({"t1": A, "b": B})["total"].tolist() == [6, 9]


def test_a_name_from_another_subgraphs_signature_is_refused_with_the_reason():
    running = session(model(USUAL, ("decode", 1, {"u": 0, "v": 1}, {"w": 2})))
    with pytest.raises(InputError, match=r'(?s)"t0" or "b".*not its signature "decode"'):
        running.run({"u": A, "v": B})
    with pytest.raises(InputError, match='not its signature "decode"'):
        running.run((B, A), outputs=["w"])
