"""Damaged and enormous files, through a Session."""

import cProfile
import os
import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilert
from bench import soak
from tests.formats.onnx.calls import Call, Stored, ints, noise
from tests.formats.onnx.models import parse
from tests.formats.tflite.cases import real
from tests.formats.tflite.files import Operator, Tensor, computed, options
from tilert.formats import limits
from tilert.graph import constant
from tilert.graph.core import ancestors
from tilert.ops.base import TensorSpec

LINKS = {
    "fused": ["Relu", "Neg"],
    "stages": ["Softmax"],
    "views": ["Transpose", "Identity"],
    "windows": ["MaxPool"],
    "residual": ["Add", "Softmax"],
}


def chain(kinds, length):
    nodes = []
    for number in range(length):
        kind = kinds[number % len(kinds)]
        inputs = [f"x{number}", *["x0"] * (kind == "Add")]
        window = {"kernel_shape": [3, 3], "pads": [1] * 4} if kind == "MaxPool" else {}
        nodes.append(helper.make_node(kind, inputs, [f"x{number + 1}"], **window))
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [1, 4, 4, 1])]
        for n in (0, length)
    )
    graph = helper.make_graph(nodes, "chain", first, last)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def calls_to_plan(model):
    with cProfile.Profile() as profile:
        tilert.Session(model, workers=2).plan()
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("kinds", LINKS.values(), ids=LINKS)
def test_the_work_of_loading_and_planning_grows_as_a_chain_s_length(kinds):
    _, short, long = (calls_to_plan(chain(kinds, length)) for length in (4, 100, 400))
    assert long < 4.5 * short


@pytest.mark.slow
@pytest.mark.parametrize("kinds", LINKS.values(), ids=LINKS)
def test_a_chain_of_50_000_nodes_runs(kinds):
    with tilert.Session(chain(kinds, 50_000), workers=0) as session:
        assert np.isfinite(session.run(np.ones((1, 4, 4, 1), np.float32))[0]).all()


def test_a_mutated_file_gives_a_result_or_a_tilert_error():
    verdict = soak.mutations(240)
    assert verdict.holds, verdict.figures


@pytest.mark.parametrize("kernels", ["native", "numpy"])
@pytest.mark.parametrize(
    "window",
    [
        {"pads": [0, 2**31, 0, 0]},
        {"strides": [2**63 - 1, 1]},
        {"kernel_shape": [1, 1], "dilations": [2**62, 1]},
        {"kernel_shape": [2**40, 1], "pads": [2**39, 0, 2**39, 0]},
    ],
)
def test_an_absurd_window_is_refused(window, kernels):
    call = Call("AveragePool", noise(1, 2, 4, 4), **{"kernel_shape": [2, 2]} | window)
    with pytest.raises(tilert.UnsupportedError, match="more than their axis"):
        tilert.Session(call.model(), workers=0, kernels=kernels).run(call.inputs)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_output_larger_than_the_machine_is_refused(workers):
    call = Call("Expand", noise(1), Stored(ints(2**21, 2**21)))
    with tilert.Session(call.model(), workers=workers) as session:
        with pytest.raises(tilert.MemoryLimitError, match=r"16\.0 TiB"):
            session.run(call.inputs)


def test_an_axis_that_would_need_enormous_tables_is_refused():
    call = Call("Expand", noise(1), Stored(ints(2**24)))
    with pytest.raises(tilert.UnsupportedError, match="at most 4,194,304 pieces"):
        tilert.Session(call.model(), max_tile_elements=1).plan()


def test_a_constant_that_keeps_doubling_stops_being_folded():
    doublings = " ".join(f"w{n + 1} = Concat<axis = 0>(w{n}, w{n})" for n in range(30))
    text = f"(float[1] x) => (float[n] y) {{ {doublings} y = Add(x, w30) }}"
    graph = tilert.load(parse(text, w0=noise(8))).trace([TensorSpec((1,), np.dtype("float32"))])
    folded = [x.spec.size for x in ancestors(graph.outputs.values()) if x.constant]
    assert constant.SMALL < max(folded) <= 1 << 20


def test_too_many_nodes_are_refused_at_load(monkeypatch):
    monkeypatch.setattr("tilert.formats.limits.NODES", 100)
    with pytest.raises(tilert.UnsupportedError, match="at most 100 nodes"):
        tilert.load(chain(["Relu"], 101))


def test_subgraphs_that_nest_too_deeply_are_refused():
    body = "y0 = Relu(x)"
    for n in range(limits.DEPTH + 1):
        deep = f"then_branch = a() => (float[1] y{n}) {{ {body} }}"
        shallow = f"else_branch = b() => (float[1] z{n}) {{ z{n} = Relu(x) }}"
        body = f"y{n + 1} = If(c) <{deep}, {shallow}>"
    with pytest.raises(tilert.UnsupportedError, match="24 levels"):
        tilert.load(parse(f"(float[1] x, bool c) => (float[1] y{n + 1}) {{ {body} }}"))


def test_a_subgraph_that_calls_itself_is_refused():
    flag, x = Tensor(np.array([True])), real(2)
    itself = Operator("IF", [flag, flag, x], options("If"), [computed(shape=(2,))])
    with pytest.raises(tilert.UnsupportedError, match="24 levels"):
        tilert.Session(itself.alone()[0], workers=0).run((flag.array, x.array))


def test_a_checkpoint_is_named_without_being_read_or_unpickled(tmp_path):
    class Telltale:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "unpickled",)

    path = tmp_path / "model.pt"
    path.write_bytes(pickle.dumps(Telltale()))
    os.truncate(path, 1 << 40)  # sparse
    with pytest.raises(tilert.ModelError, match="PyTorch checkpoint"):
        tilert.load(path)
    path.unlink()
    assert not list(tmp_path.iterdir())
