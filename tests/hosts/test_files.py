"""Damaged and enormous files, through a Session."""

import cProfile

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilert
from bench import soak
from tests.formats.onnx.calls import Call, Stored, ints, noise
from tests.formats.onnx.models import parse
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
    assert max(folded) == constant.LARGEST
