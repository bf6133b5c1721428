"""Loading: what is accepted, and that all else is refused with the right error."""

import pickle
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilert
import tilert.onnx_backend
import tilert.ort
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.running import run_everywhere
from tilert.formats import limits, open_model
from tilert.model.base import Options
from tilert.ops.base import TensorSpec

X = np.float32([1, -2, 3])
FREE = "(float[n] x) => (float[n] y)"


def model_of(nodes, **settings):
    """Its size is free, so that loading does not trace it."""
    return parse(f"{FREE} {{ {nodes} }}", **settings)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x)", "has 1 inputs"),
        ("y = Relu(x, x)", "has 2 inputs"),
        ("y, z = Relu(x)", "has 2 outputs"),
        ("y = Gemm(x, , x)", "input B is missing"),
        ("y = Concat(x, x)", '"axis" is missing'),
        ("y = Concat<axis = 0.0>(x, x)", '"axis" must be int'),
        ("y = Concat<axis = 0, axis = 0>(x, x)", "attribute twice"),
        ("y = Clip<min = 0.0>(x)", 'no attribute "min" in opset 21'),
        ("y = Cast<to = 99>(x)", "not an element type"),
        ("y = Relu(z)", 'needs "z", which nothing makes'),
        ("z = Relu(x)", 'an output needs "y"'),
        ("y = Relu(x) y = Relu(x)", 'two tensors are called "y"'),
        ("y = Relu(z) z = Relu(y)", "needs its own output"),
        ("y = Swish(x)", "opset 21 does not have"),
    ],
)
def test_an_invalid_graph_is_refused_at_load(nodes, message):
    with pytest.raises(tilert.ModelError, match=message):
        tilert.load(model_of(nodes))


def test_one_error_lists_all_that_is_missing():
    nodes = """
        a = my.First(x)
        b = Relu<slope = 1, bend = 2>(a)
        c = my.Outer(b)
        y = If(c) <then_branch = t() => (float[n] z) { z = my.InBranch(x) },
                   else_branch = e() => (float[n] z) { z = Cast<to = 15>(w) }>
    """
    outer = '<domain: "my", opset_import: ["my" : 1]> Outer(p) => (q) { q = my.InFunction(p) }'
    with pytest.raises(tilert.UnsupportedError) as caught:
        tilert.load(model_of(nodes, functions=outer, w=np.ones(2, "complex64")))
    for item in ("First", "InBranch", "InFunction", "slope", "bend", "complex64", "complex128"):
        assert item in str(caught.value)


def test_an_opset_from_the_future_is_unsupported():
    with pytest.raises(tilert.UnsupportedError, match="opset 999"):
        tilert.load(model_of("y = Relu(x)", opset=999))


def test_old_opsets_work_where_the_meaning_is_unchanged():
    nodes = "z = Relu<consumed_inputs = [0]>(x) y = Add<broadcast = 1>(z, one)"
    (y,) = run_everywhere(model_of(nodes, opset=1, one=np.float32(1)), X)
    assert y.tolist() == [2, 1, 4]
    for changed in ("y = Add<broadcast = 1, axis = 0>(x, x)", "y = PRelu(x, x)", "y = Dropout(x)"):
        with pytest.raises(tilert.UnsupportedError):
            tilert.load(model_of(changed, opset=6))


def test_nodes_out_of_order_are_sorted():
    assert run_everywhere(model_of("y = Add(z, x) z = Relu(x)"), X)[0].tolist() == [2, -2, 6]


def test_a_weight_that_is_also_listed_as_an_input_is_a_constant():
    model = tilert.load(parse("(float[3] w, float[3] x) => (float[3] y) { y = Mul(w, x) }", w=X))
    assert [port.name for port in model.inputs] == ["x"]
    assert_matches(run_everywhere(model, X)[0], X * X)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_weight_is_filled_with_zeros(indices):
    model = parse("(float[3] x) => (float[2, 3] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(X[:2], "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, (2, 3)))
    assert run_everywhere(model, X)[0].tolist() == [[1, -1, 3], [1, -2, 1]]
    model.graph.sparse_initializer[0].dims[1] = 2
    with pytest.raises(tilert.ModelError, match="outside its shape"):
        tilert.load(model)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dims", [[4999], [5001], [-5000], [2**40, 2**40]])
def test_a_weight_must_have_as_much_data_as_its_shape_says(dims, raw):
    model, data = model_of("y = Add(x, w)"), np.zeros(5000, "float32")
    weight = helper.make_tensor("w", onnx.TensorProto.FLOAT, data.shape, data, raw=raw)
    weight.dims[:] = dims
    model.graph.initializer.append(weight)
    with pytest.raises(tilert.ModelError, match='"w" has'):
        tilert.load(model)


def test_only_the_nodes_that_an_output_needs_are_traced():
    model = tilert.load(model_of("a = Relu(x) b = Tanh(x) y = Add(a, a)"))
    specs = [TensorSpec(X.shape, X.dtype)]
    nodes = model.trace(specs).nodes
    assert [(node.op, node.outputs[0].name) for node in nodes] == [("Relu", "a"), ("Add", "y")]
    assert [node.op for node in model.trace(specs, names=["b"]).nodes] == ["Tanh"]


def test_a_model_survives_pickling_and_changes_to_its_source():
    proto = model_of("y = Mul(x, w)", w=np.full(5000, 2, "float32"))
    model = tilert.load(proto)
    proto.Clear()
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert set(tilert.reference.run(copy, X[2:])[0]) == {6}


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"x{index + 1} = Relu(x{index})" for index in range(3000))
    model = model_of(f"x0 = Relu(x) {nodes} y = Relu(x3000)")
    assert tilert.reference.run(model, X)[0].tolist() == [1, 0, 3]


def test_too_many_axes_are_refused():
    sizes = ", ".join("1" * (limits.RANK + 1))
    with pytest.raises(tilert.UnsupportedError, match="at most 32 axes"):
        tilert.load(parse(f"(float[{sizes}] x) => (float[n] y) {{ y = Relu(x) }}"))
    with pytest.raises(tilert.UnsupportedError, match="at most 32 axes"):
        tilert.reference.run(model_of("y = Reshape(x, s)", s=np.ones(40, "int64")), X[:1])


def test_a_tensor_of_absurd_size_is_refused():
    with pytest.raises(tilert.UnsupportedError, match="elements in a tensor"):
        tilert.reference.run(model_of("y = Expand(x, s)", s=np.int64([2**62, 3])), X)


def test_dummies_take_the_declared_shape_or_else_the_first_inputs():
    text = """(float[3] x) => (int64[2, 2] y, float[3] z, float[3] known) {
        y, inner = my.Unknown(x)
        z = Relu(inner)
        known = Relu(x)
    }"""
    model = open_model(parse(text), Options(stand_in=True))
    outputs = model.trace([TensorSpec(X.shape, X.dtype)]).outputs
    assert [str(outputs[name].spec) for name in "yz"] == ["int64 (2, 2)", "float32 (3,)"]
    assert tilert.reference.run(model, X, outputs=["known"])[0].tolist() == [1, 0, 3]
    with pytest.raises(tilert.UnsupportedError, match="my::Unknown"):
        tilert.reference.run(model, X, outputs=["z"])


def test_a_damaged_file_gives_a_result_or_a_tilert_error():
    nodes = """
        a = Conv<pads = [1, 1], strides = [1]>(x, w)
        b = my.Twice(a)
        n = Constant<value = int64 {2}>()
        c = Loop(n, , b) <body = l(int64 i, bool go, float[] v) => (bool on, float[] u) {
            on = Identity(go)
            u = Add(v, a)
        }>
        d = Softmax<axis = 1>(c)
        y = Reshape(d, s)
    """
    twice = '<domain: "my", opset_import: ["" : 21]> Twice(p) => (q) { q = Add(p, p) }'
    weights = {"w": np.ones((2, 1, 3), "float32"), "s": np.int64([2, -1])}
    model = parse(
        f"(float[1, 1, 3] x) => (float[2, 3] y) {{ {nodes} }}", functions=twice, **weights
    )
    intact, seeded, refused = model.SerializeToString(), random.Random(0), 0
    assert tilert.reference.run(intact, X)[0].shape == (2, 3)
    for _ in range(1000):
        data = bytearray(intact[: seeded.choice([None] * 9 + [seeded.randrange(1, len(intact))])])
        data[seeded.randrange(len(data))] = seeded.choice([0, 1, 2, 7, seeded.randrange(256)])
        try:
            tilert.reference.run(data, X)
        except tilert.TilertError:
            refused += 1
    assert 500 < refused < 1000


@pytest.mark.parametrize("declared", [onnx.TypeProto(), helper.make_tensor_type_proto(0, None)])
def test_an_output_added_by_name_alone_gets_its_type(declared):
    proto = model_of("signs = Less(x, w) y = Where(signs, w, x)", w=np.float32([0]))
    proto.graph.output.extend(helper.make_value_info(name, declared) for name in ("signs", "w"))
    session = tilert.Session(proto, workers=0)
    assert [port.dtype for port in session.outputs] == [np.float32, bool, np.float32]
    assert_matches(session.run(X)["signs"], X < 0)


def test_an_output_whose_type_nothing_tells_is_refused():
    proto = model_of("z = com.microsoft.Gelu(x) y = Relu(z)")
    proto.graph.output.add(name="z")
    with pytest.raises(tilert.ModelError, match='type of output "z"'):
        tilert.load(proto)


@pytest.mark.parametrize("any_size", [False, True])
def test_an_output_that_is_listed_twice_has_both_positions(any_size):
    graph = "(float[2] x) => (float[2] y, float[2] y, float[2] z) { y = Relu(x) z = Neg(x) }"
    model, x = tilert.load(parse(graph), any_size=any_size), np.float32([-1, 2])
    with tilert.Session(model, workers=0, kernels="numpy") as session:
        for results in session.run(x), tilert.reference.run(model, x):
            assert [results[n].tolist() for n in range(3)] == [[0, 2], [0, 2], [1, -2]]
            assert list(results) == [port.name for port in session.outputs]
            assert results["y"] is results[0]
            assert not np.shares_memory(results[0], results[1])


def test_the_front_doors_give_an_output_as_often_as_it_is_listed():
    model = parse("(float[2] x) => (float[2] y, float[2] y) { y = Relu(x) }")
    x, expected = np.float32([-1, 2]), [[0, 2], [0, 2]]
    session = tilert.ort.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    assert names == ["y", "y"]
    for wanted in None, names:
        assert [y.tolist() for y in session.run(wanted, {"x": x})] == expected
    assert [y.tolist() for y in tilert.onnx_backend.run_model(model, [x], workers=0)] == expected
