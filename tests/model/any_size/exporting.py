"""Writes one network as an exporter would: with its sizes free, or folded into numbers."""

import operator

import numpy as np
from onnx import TensorProto, helper, numpy_helper

END = 2**63 - 1


class Size:
    """A number that comes from a shape. `name` is its tensor, unless it has been folded."""

    def __init__(self, exporter, value, name=None):
        self.exporter, self.value, self.name = exporter, value, name

    def _apply(self, op, function, other):
        value = function(self.value, getattr(other, "value", other))
        if self.name is None:
            return Size(self.exporter, value)
        return Size(self.exporter, value, self.exporter.node(op, self.name, [other]))

    def __add__(self, other):
        return self._apply("Add", operator.add, other)

    def __sub__(self, other):
        return self._apply("Sub", operator.sub, other)

    def __mul__(self, other):
        return self._apply("Mul", operator.mul, other)

    def __floordiv__(self, other):
        return self._apply("Div", operator.floordiv, other)

    def __mod__(self, other):
        return self._apply("Mod", operator.mod, other)


class Tensor:
    """`shape` is the one that it has at the size of the export."""

    def __init__(self, exporter, name, shape):
        self.exporter, self.name, self.shape = exporter, name, tuple(shape)

    def sizes(self):
        return [self.size(axis) for axis in range(len(self.shape))]

    def size(self, axis):
        e = self.exporter
        name = e.node("Shape", self.name, start=axis, end=axis + 1) if e.is_free else None
        return Size(e, self.shape[axis], name)


class Exporter:
    def __init__(self, shape, *, is_free):
        self.is_free, self._nodes, self._weights = is_free, [], []
        self._random = np.random.default_rng(0)
        self.input = Tensor(self, "x", shape)

    def node(self, op, *inputs, **attributes):
        """Inputs are names, Tensors, arrays, or lists of integers and Sizes."""
        names = [self._name(x) for x in inputs]
        name = f"{op}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def add(self, op, shape, *inputs, **attributes):
        """A node whose output has `shape`, which may hold Sizes."""
        return Tensor(self, self.node(op, *inputs, **attributes), values(shape))

    def weights(self, *shape):
        return (self._random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype("f")

    def scalar(self, size):
        """A Size as a float."""
        if size.name is None:
            return np.float32([size.value])
        return self.node("Cast", size.name, to=TensorProto.FLOAT)

    def model(self, output):
        shape = [f"n{axis}" if self.is_free else n for axis, n in enumerate(self.input.shape)]
        ports = [("x", shape), (output.name, None)]
        given, made = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in ports)
        graph = helper.make_graph(self._nodes, "g", given, made, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

    def _name(self, x):
        if isinstance(x, str | Tensor):
            return getattr(x, "name", x)
        if isinstance(x, list) and any(getattr(size, "name", None) for size in x):
            parts = [getattr(size, "name", None) or [size] for size in x]
            return self.node("Concat", *parts, axis=0)
        array = np.array(values(x), np.int64) if isinstance(x, list) else x
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return self._weights[-1].name


def values(sizes):
    return [getattr(size, "value", size) for size in sizes]


def conv(x, channels=4, stride=1, pad=1):
    e, (n, c, *lengths) = x.exporter, x.shape
    shape = [n, channels, *((size + 2 * pad - 3) // stride + 1 for size in lengths)]
    return e.add(
        "Conv", shape, x, e.weights(channels, c, 3, 3), pads=[pad] * 4, strides=[stride] * 2
    )


def reshape(x, *sizes):
    shape = np.empty(x.shape, bool).reshape(values(sizes)).shape
    return x.exporter.add("Reshape", shape, x, list(sizes))


def transpose(x, *order):
    return x.exporter.add("Transpose", [x.shape[axis] for axis in order], x, perm=order)


def crop(x, axis, start, stop, step=1):
    shape = list(x.shape)
    shape[axis] = len(range(shape[axis])[slice(*values([start, stop, step]))])
    return x.exporter.add("Slice", shape, x, [start], [stop], [axis], [step])


def pad(x, top, bottom, left, right):
    n, c, h, w = x.shape
    shape = n, c, h + sum(values([top, bottom])), w + sum(values([left, right]))
    return x.exporter.add("Pad", shape, x, [0, 0, top, left, 0, 0, bottom, right])


def resize(x, height, width):
    sizes = [x.size(0), x.size(1), height, width]
    return x.exporter.add("Resize", sizes, x, "", "", sizes, mode="linear")


def upscale(x):
    n, c, h, w = x.shape
    return x.exporter.add("Resize", (n, c, 2 * h, 2 * w), x, "", np.float32([1, 1, 2, 2]))


def combine(op, first, second):
    shape = np.broadcast_shapes(first.shape, getattr(second, "shape", ()))
    return first.exporter.add(op, shape, first, second)


def concat(first, second, axis=1):
    shape = list(first.shape)
    shape[axis] += second.shape[axis]
    return first.exporter.add("Concat", shape, first, second, axis=axis)


def mean(x):
    return x.exporter.add("GlobalAveragePool", (*x.shape[:2], 1, 1), x)
