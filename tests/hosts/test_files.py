"""Damaged and enormous files, through a Session."""

import cProfile

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilert
from bench import soak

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
