import numpy as np
import pytest
from hypothesis import given
from onnx import numpy_helper, parser

import tilert
from bench.workloads import WORKLOADS
from tests.matching import assert_matches
from tests.networks import networks
from tests.planning import program_of, run, traced
from tests.running import run_everywhere
from tilert.ops.movers import Mover, Transpose
from tilert.scheduler.problem import Target


def onnx_model(signature, body, **shapes):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {signature} {{{body}}}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.uniform(0.5, 1.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def calls(model, shape=None, **settings):
    return list(tilert.Session(model, workers=0, **settings).plan(shape).calls())


@given(networks())
def test_passes_change_nothing_but_rounding(network):
    graph, inputs = traced(network)
    plain, optimised = (run(program_of(graph, Target(0), on), inputs) for on in (False, True))
    for actual, expected in zip(optimised, plain, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("kernels", ["native", "numpy"])
def test_batch_norm_residual_and_activation_end_up_in_the_convolution(kernels):
    model = onnx_model(
        "(float[1,4,6,6] x) => (float[1,4,6,6] y)",
        """c = Conv<pads=[1,1,1,1]>(x, w, b)
           n = BatchNormalization(c, scale, shift, mean, variance)
           s = Add(n, x)
           y = Relu(s)""",
        w=(4, 4, 3, 3),
        **dict.fromkeys(["b", "scale", "shift", "mean", "variance"], 4),
    )
    (fused,) = [c for c in calls(model, kernels=kernels) if not isinstance(c.op, Mover)]
    assert [step.function for step in fused.op.epilogue.program] == ["add", "add", "relu"]
    assert len(fused.label.names) == 4
    run_everywhere(model, np.random.default_rng(1).standard_normal((1, 4, 6, 6)), kernels=kernels)


def test_a_scale_is_not_folded_into_a_convolution_that_others_read():
    model = onnx_model(
        "(float[1,2,3,3] x) => (float[1,2,3,3] c, float[1,2,3,3] y)",
        "c = Conv(x, w)  y = Mul(c, scale)",
        w=(2, 2, 1, 1),
        scale=(2, 1, 1),
    )
    c, y = run_everywhere(model, np.ones((1, 2, 3, 3)))
    assert not np.allclose(c, y)


@pytest.mark.parametrize(("name", "count"), [("mobilenet_v2", 1), ("unet", 1)])
def test_a_channels_first_network_is_transposed_only_at_its_ends(name, count):
    planned = calls(WORKLOADS[name](), (1, 3, 224, 224))
    assert sum(isinstance(call.op, Transpose) for call in planned) == count


def test_constants_are_folded():
    g = tilert.Graph()
    g.output(g.input("x", (4, 90)) @ g.transpose(g.tanh(np.ones((70, 90), np.float32)) * 2))
    assert len(calls(g)) == 1


def test_an_infinite_scale_is_not_folded_into_filters():
    model = onnx_model(
        "(float[1,2,1,1] x) => (float[1,1,1,1] y)", "c = Conv(x, w)  y = Mul(c, s)", w=(1, 2, 1, 1)
    )
    model.graph.initializer.append(numpy_helper.from_array(np.float32(np.inf), "s"))
    (y,) = run_everywhere(model, np.reshape([9.0, -1.0], (1, 2, 1, 1)))
    assert y.item() == np.inf


def test_a_constant_that_keeps_growing_is_left_to_the_tiles():
    g = tilert.Graph()
    grown = g.tanh(np.ones((100, 100), np.float32))
    for _ in range(12):
        grown = g.concat([grown, grown], axis=0)
    g.output(g.input("x", (1,)) + grown)
    places = [place for call in calls(g) for place in call.places]
    assert max(x.spec.nbytes for x in places if isinstance(x.buffer, bytes)) < 16 << 20
