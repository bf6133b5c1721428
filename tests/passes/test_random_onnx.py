"""Random channels-first graphs, made of the patterns that passes look for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import tilert
from tests.matching import assert_matches
from tests.planning import HOST, program_of, run
from tests.problems import arrays
from tilert.ops.base import TensorSpec
from tilert.scheduler.problem import Target


class Sketch:
    """Each pattern takes a tensor and its shape, and gives another of four axes."""

    def __init__(self, draw):
        self.draw, self.nodes, self.weights = draw, [], []

    def node(self, op_type, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def noise(self, *shape):
        return self.draw(arrays(shape))

    def conv(self, x, shape):
        width, (n, c, h, w) = self.draw(st.integers(1, 20)), shape
        filters = self.noise(width, c, 3, 3) / np.sqrt(9 * c)
        return self.node("Conv", x, filters, self.noise(width), pads=[1] * 4), (n, width, h, w)

    def batch_norm(self, x, shape):
        statistics = [self.noise(shape[1]) for _ in range(3)]
        return self.node("BatchNormalization", x, *statistics, 1 + self.noise(shape[1]) ** 2), shape

    def pad(self, x, shape):
        n, c, h, w = shape
        fill = self.draw(st.sampled_from([0.0, 0.0, 1.0]))
        return self.node("Pad", x, [0, 0, 1, 0, 0, 0, 1, 2], fill), (n, c, h + 2, w + 2)

    def pool(self, x, shape):
        kind = self.draw(st.sampled_from(["MaxPool", "AveragePool"]))
        return self.node(kind, x, kernel_shape=[3, 3], pads=[1] * 4), shape

    def broadcast(self, x, shape):
        sizes = [self.draw(st.sampled_from([1, size])) for size in shape]
        operand = self.noise(*sizes[self.draw(st.integers(0, 4)) :])
        kind = self.draw(st.sampled_from(["Add", "Mul", "Sub", "Max"]))
        return self.node(kind, *self.draw(st.permutations([x, operand]))), shape

    def transpose(self, x, shape):
        order = self.draw(st.permutations(range(4)))
        return self.node("Transpose", x, perm=order), tuple(shape[axis] for axis in order)

    def reshape(self, x, shape):
        n, c, h, w = shape
        new = self.draw(st.sampled_from([(n, c, 1, h * w), (n, 1, c * h, w), (1, n * c, w, h)]))
        return self.node("Reshape", x, new), new

    def gate(self, x, shape):
        return self.node("Mul", x, self.node("Sigmoid", self.node("GlobalAveragePool", x))), shape

    def residual(self, x, shape):
        return self.node("Add", x, self.node("Tanh", self.pool(x, shape)[0])), shape

    def concat(self, x, shape):
        axis = self.draw(st.integers(0, 3))
        doubled = tuple(size * (2 if n == axis else 1) for n, size in enumerate(shape))
        return self.node("Concat", self.node("Relu", x), x, axis=axis), doubled

    def layer_norm(self, x, shape):
        return self.node("LayerNormalization", x, self.noise(shape[-1]), epsilon=0.1), shape

    def softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.draw(st.integers(-4, 3))), shape


PATTERNS = [
    *(Sketch.conv, Sketch.conv, Sketch.batch_norm, Sketch.pad, Sketch.pool, Sketch.broadcast),
    *(Sketch.transpose, Sketch.reshape, Sketch.gate, Sketch.residual, Sketch.concat),
    *(Sketch.layer_norm, Sketch.softmax),
]


@st.composite
def onnx_models(draw):
    sketch, shape = Sketch(draw), tuple(draw(st.integers(1, n)) for n in (2, 9, 9, 9))
    x, declared = draw(arrays(shape)), helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    tensors = ["x"]
    for pattern in draw(st.lists(st.sampled_from(PATTERNS), min_size=2, max_size=8)):
        name, shape = pattern(sketch, tensors[-1], shape)
        tensors.append(name)
    names = {tensors[-1], *draw(st.lists(st.sampled_from(tensors[1:]), max_size=1))}
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in sorted(names)
    ]
    graph = helper.make_graph(sketch.nodes, "random", [declared], outputs, sketch.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), x


@pytest.mark.parametrize(("isa", "passes"), [(None, False), (None, True), (HOST, True)])
@given(onnx_models())
def test_the_answer_is_the_reference_s_with_passes_on_and_off(isa, passes, drawn):
    model, x = tilert.load(drawn[0]), drawn[1]
    program = program_of(model.trace([TensorSpec(x.shape, x.dtype)]), Target(2, isa), passes)
    expected = tilert.reference.run(model, x).values()
    for actual, answer in zip(run(program, [x]), expected, strict=True):
        assert_matches(actual, answer)
