"""Random ONNX graphs whose sizes are free, and which compute their shapes as exporters' do."""

import numpy as np
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

CHANNELS = 8
END = 2**63 - 1


class Sketch:
    """Each pattern takes a tensor of (batch, CHANNELS, height, width), and gives another."""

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

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def noise(self, *shape):
        return np.random.default_rng(len(self.nodes)).standard_normal(shape) / 4

    def size(self, x, axis):
        return self.node("Gather", self.node("Shape", x), [axis])

    def shape(self, *sizes):
        return self.node("Concat", *(x if isinstance(x, str) else [x] for x in sizes), axis=0)

    def strided(self, x):
        padding = self.one_of({"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}, {})
        filters, strides = self.noise(CHANNELS, CHANNELS, 3, 3), self.one_of([1, 1], [1, 2], [2, 2])
        return self.node("Conv", x, filters, strides=strides, **padding)

    def pooled(self, x):
        kind = self.one_of("MaxPool", "AveragePool")
        return self.node(kind, x, kernel_shape=[3, 3], pads=[1] * 4, strides=[1, self.one_of(1, 2)])

    def padded(self, x):
        """Up to a multiple of 4, as image models do."""
        missing = self.node("Mod", self.node("Neg", self.size(x, 3)), [4])
        widths = self.shape(0, 0, 1, 0, 0, 0, 0, missing)
        return self.node("Pad", x, widths, mode=self.one_of("constant", "edge"))

    def sliced(self, x):
        half = self.node("Div", self.size(x, 3), [2])
        start, stop = self.one_of(([1], [END]), ([0], [6]), ([-3], [END]), (half, [-1]))
        return self.node("Slice", x, start, stop, [3], [self.one_of(1, 2)])

    def clamped(self, x):
        """A size that is the lesser of two, and a shape that a comparison chooses."""
        height, width = self.size(x, 2), self.size(x, 3)
        stop = self.node("Where", self.node("Less", height, width), height, [3])
        return self.node("Slice", x, [0], self.node("Min", stop, [5]), [3])

    def merged(self, x):
        """Pixels become tokens for a product, and pixels again."""
        tokens = self.node("Reshape", x, [0, CHANNELS, -1])
        mixed = self.node(
            "MatMul", self.node("Transpose", tokens, perm=[0, 2, 1]), self.noise(8, 8)
        )
        restored = self.node("Transpose", mixed, perm=[0, 2, 1])
        return self.node("Reshape", restored, self.node("Shape", x), allowzero=1)

    def folded(self, x):
        """Two free axes become one for good."""
        pixels = self.node("Mul", self.size(x, 2), self.size(x, 3))
        return self.node(
            "Reshape", x, self.shape(self.size(x, 0), CHANNELS, 1, pixels), allowzero=1
        )

    def broadcast(self, x):
        """The second input has a size of 1, or of the width, or else it does not fit."""
        return self.node(self.one_of("Add", "Mul"), x, "row")

    def positioned(self, x):
        width = self.node("Squeeze", self.size(x, 3))
        angles = self.node("Cast", self.node("Range", 0, width, 1), to=TensorProto.FLOAT)
        return self.node("Add", x, self.node("Sin", angles))

    def scaled(self, x):
        width = self.node("Cast", self.size(x, 3), to=TensorProto.FLOAT)
        return self.node("Div", x, self.node("Sqrt", self.node("Add", width, 1.0)))

    def resized(self, x):
        method = {"mode": self.one_of("nearest", "linear")}
        if self.draw(st.booleans()):
            return self.node("Resize", x, "", [1.0, 1.0, 2.0, 1.5], **method)
        sizes = self.shape(self.size(x, 0), CHANNELS, self.size("x", 3), self.size("x", 2))
        return self.node("Resize", x, "", "", sizes, **method)

    def attended(self, x):
        """The width is a head's depth in one form, and its count of tokens in the other."""
        order = self.one_of([0, 1, 2, 3], [0, 2, 3, 1])
        rows = self.node("Transpose", x, perm=order)
        scores = self.node("MatMul", rows, self.node("Transpose", rows, perm=[0, 1, 3, 2]))
        mixed = self.node("MatMul", self.node("Softmax", scores), rows)
        return self.node("Transpose", mixed, perm=np.argsort(order).tolist())

    def appended(self, x):
        return self.node("Concat", x, self.node("Tanh", x), axis=self.one_of(0, 2, 3))

    def centred(self, x):
        return self.node("Sub", x, self.node("ReduceSum", x, self.one_of([3], [2, 3], [0])))

    def assigned(self, x):
        """`x[..., 1:] = -x[..., :-1]`, as a scatter over a grid of ranges."""
        updates = self.node("Neg", self.node("Slice", x, [0], [-1], [3]))
        columns, shape = [], self.node("Shape", updates)
        for axis in range(4):
            cells = self.node("Range", int(axis == 3), self.node("Squeeze", self.size(x, axis)), 1)
            along = self.node("Reshape", cells, [-1, *[1] * (3 - axis)])
            columns.append(self.node("Unsqueeze", self.node("Expand", along, shape), [-1]))
        return self.node("ScatterND", x, self.node("Concat", *columns, axis=-1), updates)

    def selected(self, x):
        """The width is a count of cells in the second input, which only a run can tell."""
        found = self.node("NonZero", self.node("Greater", "row", 0.0))
        return self.node("Slice", x, [0], self.size(found, 1), [3])


PATTERNS = [
    *(Sketch.strided, Sketch.pooled, Sketch.padded, Sketch.sliced, Sketch.clamped, Sketch.merged),
    *(Sketch.folded, Sketch.broadcast, Sketch.positioned, Sketch.scaled, Sketch.resized),
    *(Sketch.attended, Sketch.appended, Sketch.centred, Sketch.assigned, Sketch.selected),
]


@st.composite
def free_graphs(draw, patterns=PATTERNS):
    sketch, x = Sketch(draw), "x"
    for pattern in draw(st.lists(st.sampled_from(patterns), min_size=1, max_size=4)):
        x = pattern(sketch, x)
    shapes = {"x": ["batch", CHANNELS, "height", "width"], "row": ["length"], x: None}
    *inputs, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items())
    graph = helper.make_graph(sketch.nodes, "free", inputs, [y], sketch.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@st.composite
def free_shapes(draw):
    """The batch, the height and the width, and the length of the second input."""
    sides = st.one_of(st.integers(2, 24), st.integers(2, 24), st.integers(0, 2))
    batch, height, width = draw(st.sampled_from([2, 3, 1])), draw(sides), draw(sides)
    return batch, height, width, draw(st.sampled_from([width, width, 1, 5]))


def inputs_of(sizes):
    batch, height, width, length = sizes
    random = np.random.default_rng(sizes)
    x = random.standard_normal((batch, CHANNELS, height, width), np.float32)
    return {"x": x, "row": random.standard_normal(length, np.float32)}
