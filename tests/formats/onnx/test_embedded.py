"""Weights inside the model's own file, which loading moves to a stash."""

import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_same_bits
from tests.releases import needs
from tests.running import run_everywhere
from tests.systems import needs_fork
from tilert.formats.onnx.embedded import LARGE_BYTES
from tilert.storage import stash

WEIGHTS = np.arange(20_001, dtype="float32")
ONE = np.float32([1])
ADD = "(float[1] x) => (float[N] y) { y = Add(x, w) }"


@pytest.fixture(autouse=True)
def small_stashes(monkeypatch):
    monkeypatch.setattr(stash, "MIN_STASH_BYTES", 1)


def set_weights(node):
    node.attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHTS))


def in_initialiser():
    return parse(ADD, odd=np.zeros(LARGE_BYTES + 1, "uint8"), w=WEIGHTS)


def in_constant_node():
    model = parse("(float[1] x) => (float[N] y) { w = Constant<value = float {0}>() y = Add(x, w)}")
    set_weights(model.graph.node[0])
    return model


def in_function():
    body = "f (x) => (y) { w = Constant<value = float {0}>() y = Add(x, w) }"
    function = f'<domain: "my", opset_import: ["" : 21]> {body}'
    model = parse("(float[1] x) => (float[N] y) { y = my.f(x) }", functions=function)
    set_weights(model.functions[0].node[0])
    return model


def in_branch():
    model = parse(
        """(float[1] x) => (float[N] y) {
            c = Cast<to = 9>(x)
            y = If(c) <then_branch = a () => (float[N] p) { p = Add(x, w) },
                       else_branch = b () => (float[N] q) { q = Neg(x) }>
        }"""
    )
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


@pytest.mark.parametrize("make", [in_initialiser, in_constant_node, in_function, in_branch])
def test_weights_leave_the_proto_and_survive_pickling(make):
    proto = make()
    for model in tilert.load(proto), pickle.loads(pickle.dumps(tilert.load(proto))):
        assert model.proto.ByteSize() < 1000
        assert_same_bits(tilert.reference.run(model, ONE)[0], WEIGHTS + 1)
    assert proto == make()


def test_the_file_is_not_needed_after_loading(tmp_path):
    onnx.save(in_initialiser(), path := tmp_path / "model.onnx")
    model = tilert.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    path.unlink()
    for source in model, tilert.load(model, any_size=True):
        assert_same_bits(run_everywhere(source, ONE)[0], WEIGHTS + 1)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64", ml_dtypes.int4, ml_dtypes.uint2])
def test_each_type_is_read_back(dtype):
    opset = 21
    if dtype == ml_dtypes.uint2:
        needs(onnx="1.20")
        opset = 25
    cells = np.random.default_rng(0).integers(-2, 2, 200_001).astype(dtype)
    graph = "(float[1] x) => (float[N] y) { f = Cast<to = 1>(w) y = Mul(x, f) }"
    model = tilert.load(parse(graph, opset=opset, w=cells))
    assert model.proto.ByteSize() < 1000
    assert_same_bits(tilert.reference.run(model, ONE)[0], cells.astype("float32"))


def test_weights_stay_in_memory_if_no_folder_takes_them(tmp_path, monkeypatch):
    monkeypatch.setattr(stash, "disk_backed_folder", lambda: tmp_path / "absent")
    data = in_initialiser().SerializeToString()
    assert_same_bits(tilert.reference.run(data, ONE)[0], WEIGHTS + 1)


def test_a_weight_of_the_wrong_length_is_refused():
    proto = parse(ADD, w=WEIGHTS)
    proto.graph.initializer[0].dims[0] += 1
    with pytest.raises(tilert.ModelError, match='"w" has 80004 bytes'):
        tilert.load(proto)


def test_a_damaged_file_fares_as_it_does_without_a_stash(monkeypatch):
    def outcome(data, min_stash_bytes):
        monkeypatch.setattr(stash, "MIN_STASH_BYTES", min_stash_bytes)
        try:
            return tilert.reference.run(data, ONE)[0].tobytes()
        except (tilert.ModelError, tilert.UnsupportedError, tilert.InputError) as error:
            return type(error)

    data, random = parse(ADD, w=WEIGHTS).SerializeToString(), np.random.default_rng(0)
    first = data.index(WEIGHTS.tobytes())
    for position in (*range(first), *range(first + WEIGHTS.nbytes, len(data))):
        changed = data[:position] + random.bytes(1) + data[position + 1 :]
        for damaged in changed, data[:position]:
            assert outcome(damaged, 1) == outcome(damaged, 1 << 30)


def test_a_session_of_a_graph_that_calls_the_model_can_be_pickled():
    g = tilert.Graph()
    g.output(g.call(tilert.load(in_initialiser()), g.input("x", (1,)))[0], "y")
    session = pickle.loads(pickle.dumps(tilert.Session(g, workers=0)))
    assert_same_bits(session.run(ONE)["y"], WEIGHTS + 1)


@needs_fork
def test_a_forked_child_reads_the_weights_that_its_parent_loaded():
    session = tilert.Session(in_initialiser(), workers=0, kernels="numpy")
    if not (child := os.fork()):
        is_right = False
        try:
            is_right = np.array_equal(session.run(ONE)["y"], WEIGHTS + 1)
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(session.run(ONE)["y"], WEIGHTS + 1)
