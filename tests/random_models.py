"""Random ONNX models in which any operand may be a weight, an input, a view or another result.

A model is built backward: a recipe is asked for a tensor of some shape, and asks for its operands.
So kernels meet the strides, widths and free sizes that a test of one operator does not give them.
A size is a number, or the name of a free size.
"""

from math import prod
from random import Random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIZES = [
    *[1] * 6,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    24,
    32,
    33,
    48,
    64,
    65,
    70,
    96,
    97,
    128,
    130,
    250,
]
"""They lie on both sides of the widths of vectors, register tiles and blocks of keys."""
FREE = {"n": [1, 2, 3, 5], "m": [1, 2, 7, 20, 21, 66, 100]}
"""The values that each free size takes."""
MOST_CELLS = 60_000


def cells(shape):
    return prod(max(FREE[size]) if size in FREE else size for size in shape)


def with_size(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


class Unsuited(Exception):
    """A recipe cannot make this shape."""


def require(condition):
    if not condition:
        raise Unsuited


class RandomModel:
    """Each recipe takes a shape, a type and a function that makes operands, and gives a name."""

    def __init__(self, seed):
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.made = [], [], {}, []
        self.has_free_sizes = self.random.random() < 0.4
        shape = ()
        for _ in range(self.pick(2, 2, 3, 3, 4, 4, 4)):
            shape = (self.size(shape), *shape)
        last = self.node("Identity", self.tensor(shape, "float32", self.pick(2, 3, 4, 4, 5)))
        inner = [name for name, _, dtype in self.made if name[0] == "t" and dtype == "float32"]
        self.outputs = [last, *self.random.sample(inner, min(len(inner), self.pick(0, 0, 1)))]

    def proto(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x)), shape)
            for name, (shape, x) in self.inputs.items()
        ]
        outputs = [helper.make_tensor_value_info(x, TensorProto.FLOAT, None) for x in self.outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self):
        """Inputs at new free sizes."""
        sizes = {name: self.pick(*values) for name, values in FREE.items()}
        return {
            name: self.noise([sizes.get(size, size) for size in shape], dtype)
            for name, (shape, dtype) in self.inputs.items()
        }

    def pick(self, *choices):
        return self.random.choice(choices)

    def size(self, *beside, is_fixed=False):
        """A size that keeps each of the shapes `beside` it small enough."""
        free = [*FREE] * 3 if self.has_free_sizes and not is_fixed else []
        room = max(MOST_CELLS // max(map(cells, beside)), 1)
        return self.pick(*(size for size in SIZES + free if cells([size]) <= room))

    def fixed_axis(self, shape, least=1):
        require(axes := [n for n, size in enumerate(shape) if size not in FREE and size >= least])
        return self.pick(*axes)

    def noise(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return self.numbers.uniform(-1.7, 1.7, shape).astype(dtype)
        return self.numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)

    def node(self, kind, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"t{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results[0]

    def constant(self, value):
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def tensor(self, shape, dtype, depth):
        twins = [name for name, *kind in self.made if kind == [shape, dtype]]
        if twins and self.random.random() < 0.3:
            return self.pick(*twins)

        def operand(shape, dtype=dtype):
            return self.tensor(tuple(shape), dtype, depth - self.pick(1, 1, 1, 2, 9))

        recipes = [*MOVERS, *(COMPUTERS if dtype == "float32" else ())]
        while True:
            is_leaf = depth <= 0 or cells(shape) > 2 * MOST_CELLS or self.random.random() < 0.01
            try:
                name = (RandomModel.leaf if is_leaf else self.pick(*recipes))(
                    self, shape, dtype, operand
                )
            except Unsuited:
                continue
            self.made.append((name, shape, dtype))
            return name

    def leaf(self, shape, dtype, _):
        if not self.inputs or FREE.keys() & set(shape) or self.random.random() < 0.55:
            self.inputs[name := f"x{len(self.inputs)}"] = shape, dtype
            return name
        form = self.pick("plain", "plain", "float16", "int8") if dtype == "float32" else "plain"
        if form == "int8":
            return self.node("DequantizeLinear", self.noise(shape, form), 1 / 70, np.int8(3))
        if form == "float16":
            return self.node("Cast", self.noise(shape, form), to=TensorProto.FLOAT)
        return self.constant(self.noise(shape, dtype))

    def transpose(self, shape, _, operand):
        require(shape)
        order = self.random.sample(range(len(shape)), len(shape))
        source = [shape[order.index(axis)] for axis in range(len(shape))]
        return self.node("Transpose", operand(source), perm=order)

    def slice(self, shape, _, operand):
        axis, start, step = self.fixed_axis(shape), self.pick(0, 1, 16), self.pick(1, 1, 1, 2, -1)
        span = (shape[axis] - 1) * abs(step) + 1
        x = operand(with_size(shape, axis, start + span + self.pick(0, 3)))
        ends = (
            (start, start + span)
            if step > 0
            else (start + span - 1, start - 1 if start else -(2**31))
        )
        return self.node("Slice", x, [ends[0]], [ends[1]], [axis], [step])

    def concat(self, shape, _, operand):
        axis = self.fixed_axis(shape, 2)
        first = self.pick(*(n for n in (1, 16, 32, shape[axis] // 2) if n < shape[axis]))
        parts = (operand(with_size(shape, axis, n)) for n in (first, shape[axis] - first))
        return self.node("Concat", *parts, axis=axis)

    def expand(self, shape, _, operand):
        axis = self.fixed_axis(shape, 2)
        target = with_size((1,) * len(shape), axis, shape[axis])
        return self.node("Expand", operand(with_size(shape, axis, 1)), target)

    def reshape(self, shape, _, operand):
        axis = self.fixed_axis(shape)
        require(len(shape) < 5)
        if axis == len(shape) - 2 and shape[-1] not in FREE:
            merged = operand((*shape[:-2], shape[-2] * shape[-1]))
            return self.node("Reshape", merged, [*[0] * axis, *shape[-2:]])
        if axis == len(shape) - 1:
            factor = self.pick(*(n for n in (1, 2, 3, 4, 16) if shape[-1] % n == 0))
            split = operand((*shape[:-1], factor, shape[-1] // factor))
            return self.node("Reshape", split, [*[0] * axis, -1])
        return self.node("Squeeze", operand((*shape[:axis], 1, *shape[axis:])), [axis])

    def pad(self, shape, dtype, operand):
        axis = self.fixed_axis(shape, 5)
        before, after = self.pick((1, 1), (0, 2), (1, 0))
        x = operand(with_size(shape, axis, shape[axis] - before - after))
        mode = self.pick("constant", "constant", "edge", "reflect")
        return self.node("Pad", x, [before, after], np.zeros((), dtype), [axis], mode=mode)

    def gather(self, shape, _, operand):
        axis = self.fixed_axis(shape)
        extent = self.size(with_size(shape, axis, 1), is_fixed=True)
        indices = self.numbers.integers(-extent, extent, shape[axis])
        return self.node("Gather", operand(with_size(shape, axis, extent)), indices, axis=axis)

    def stretchable(self, shape):
        kept = shape[self.pick(0, 0, *range(len(shape) + 1)) :]
        return tuple(self.pick(size, size, 1) for size in kept)

    def unary(self, shape, _, operand):
        return self.node(self.pick("Relu", "Tanh", "Sigmoid", "Erf", "HardSwish"), operand(shape))

    def binary(self, shape, _, operand):
        pair = self.random.sample([operand(shape), operand(self.stretchable(shape))], 2)
        return self.node(self.pick("Add", "Add", "Mul", "Sub", "Max"), *pair)

    def along_an_axis(self, shape, _, operand):
        require(shape)
        axis, kind = self.random.randrange(len(shape)), self.pick("Softmax", "CumSum")
        if kind == "Softmax":
            return self.node(kind, operand(shape), axis=axis)
        return self.node("Mul", self.node(kind, operand(shape), axis, reverse=self.pick(0, 1)), 0.1)

    def reduce(self, shape, _, operand):
        require(len(shape) < 5)
        axis, kind = self.random.randint(0, len(shape)), self.pick("ReduceMean", "ReduceMax")
        x = operand((*shape[:axis], self.size(shape), *shape[axis:]))
        return self.node(kind, x, [axis], keepdims=0)

    def layer_norm(self, shape, _, operand):
        require(shape and shape[-1] not in FREE)
        parts = operand(shape), operand(shape[-1:]), operand(shape[-1:])
        return self.node("LayerNormalization", *parts, epsilon=0.1)

    def product(self, shape, _, operand):
        require(len(shape) >= 2)
        *batch, rows, columns = shape
        other = self.stretchable(tuple(batch))
        depth = self.size((*batch, rows), (*other, columns))
        shapes, dtype = (
            [(*batch, rows, depth), (*other, depth, columns)],
            self.pick("uint8", "int8"),
        )
        if self.random.random() < 0.75:
            sums, scale = self.node("MatMul", *map(operand, shapes)), 1.0
        else:
            parts = operand(shapes[0], "uint8"), operand(shapes[1], dtype)
            zeros = self.noise((), "uint8"), self.noise((), dtype) * self.pick(False, True)
            sums = self.node("MatMulInteger", *parts, *zeros)
            sums, scale = self.node("Cast", sums, to=TensorProto.FLOAT), 1e-4
        return self.node("Mul", sums, scale / cells([depth]) ** 0.5)

    def four_bit_product(self, shape, _, operand):
        require(len(shape) >= 2 and shape[-1] not in FREE)
        block, count, columns = self.pick(16, 32, 64), self.pick(1, 2, 3), shape[-1]
        x = operand((*shape[:-1], block * count))
        codes = self.noise((columns, count, block // 2), "uint8")
        sizes = {"K": block * count, "N": columns, "bits": 4, "block_size": block}
        scales = self.noise(columns * count) / 40
        return self.node("MatMulNBits", x, codes, scales, domain="com.microsoft", **sizes)

    def attention(self, shape, _, operand):
        require(len(shape) >= 3 and shape[-1] not in FREE)
        *batch, queries, width = shape
        keys = self.size((*batch, queries), (*batch, width))
        depth = self.size((*batch, queries), (*batch, keys), is_fixed=True)
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        turned = self.node("Transpose", operand((*batch, keys, depth)), perm=order)
        scores = self.node("MatMul", operand((*batch, queries, depth)), turned)
        scores = self.node("Mul", scores, depth**-0.5)
        if self.pick(False, True):
            scores = self.node("Add", scores, operand(self.stretchable((*batch, queries, keys))))
        weights = self.node("Softmax", scores, axis=-1)
        return self.node("MatMul", weights, operand((*batch, keys, width)))

    def window(self, sizes, is_dilated):
        """The attributes of a window whose output has `sizes`, and the sizes of its input."""
        taps = self.pick(1, 2, 3, 3, 3, 5)
        is_plain = FREE.keys() & set(sizes) or self.pick(False, True)
        stride, dilation = (1, 1) if is_plain else (self.pick(1, 2), self.pick(1, 1 + is_dilated))
        span = (taps - 1) * dilation + 1
        pads = [(span - 1) // 2, span // 2] if is_plain or self.pick(False, True) else [0, 0]
        extents = [n if is_plain else (n - 1) * stride + span - sum(pads) for n in sizes]
        attributes = {"kernel_shape": [taps], "strides": [stride], "dilations": [dilation]}
        attributes = {name: values * len(sizes) for name, values in attributes.items()}
        return attributes | {"pads": [n for n in pads for _ in sizes]}, extents

    def convolution(self, shape, _, operand):
        require(3 <= len(shape) <= 5 and shape[1] not in FREE)
        (batch, channels, *sizes), dtype = shape, self.pick("uint8", "int8")
        attributes, extents = self.window(sizes, is_dilated=True)
        groups = self.pick(1, 1, 1, channels, 2 - channels % 2)
        taps = attributes["kernel_shape"]
        beside = (batch, groups, *extents), (channels, *taps)
        depth = 1 if groups == channels > 1 else self.size(*beside, is_fixed=True)
        shapes = (batch, depth * groups, *extents), (channels, depth, *taps)
        if self.random.random() < 0.8:
            sums, scale = self.node("Conv", *map(operand, shapes), group=groups, **attributes), 1.0
        else:
            parts = operand(shapes[0], "uint8"), operand(shapes[1], dtype)
            zeros = self.noise((), "uint8"), self.noise((), dtype) * self.pick(False, True)
            sums = self.node("ConvInteger", *parts, *zeros, group=groups, **attributes)
            sums, scale = self.node("Cast", sums, to=TensorProto.FLOAT), 1e-4
        return self.node("Mul", sums, scale / (depth * prod(taps)) ** 0.5)

    def pool(self, shape, _, operand):
        require(3 <= len(shape) <= 5)
        attributes, extents = self.window(shape[2:], is_dilated=False)
        kind = self.pick("MaxPool", "AveragePool")
        return self.node(kind, operand((*shape[:2], *extents)), **attributes)

    def upsampling(self, shape, _, operand):
        require(len(shape) == 4 and all(size not in FREE for size in shape[1:]))
        batch, channels, height, width = shape
        require(height % 2 == width % 2 == 0)
        small, kind = (height // 2, width // 2), self.pick("Resize", "Shuffle", "ConvTranspose")
        if kind == "Resize":
            x, mode = operand((batch, channels, *small)), self.pick("nearest", "linear")
            return self.node(kind, x, "", np.float32([1, 1, 2, 2]), mode=mode)
        if kind == "Shuffle":
            x, mode = operand((batch, 4 * channels, *small)), self.pick("DCR", "CRD")
            return self.node("DepthToSpace", x, blocksize=2, mode=mode)
        depth, taps = self.size((batch, *small), (channels, 16), is_fixed=True), self.pick(2, 4)
        parts = operand((batch, depth, *small)), operand((depth, channels, taps, taps))
        sums = self.node(kind, *parts, strides=[2, 2], pads=[taps // 2 - 1] * 4)
        return self.node("Mul", sums, 1 / (depth**0.5 * taps))

    def recurrence(self, shape, _, operand):
        require(len(shape) == 3 and shape[-1] not in FREE and shape[-1] < 100)
        (steps, batch, units), (kind, gates) = shape, self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        depth = self.size((steps, batch), (gates * units,), is_fixed=True)
        # Small weights keep a rounding error from growing at every step.
        weights = (
            self.node("Mul", self.node("Tanh", operand((1, gates * units, n))), 0.7 / n)
            for n in (depth, units)
        )
        x, direction = operand((steps, batch, depth)), self.pick("forward", "reverse")
        states = self.node(kind, x, *weights, hidden_size=units, direction=direction)
        return self.node("Squeeze", states, [1])


MOVERS = [
    *(RandomModel.transpose, RandomModel.transpose, RandomModel.slice, RandomModel.concat),
    *(RandomModel.expand, RandomModel.reshape, RandomModel.pad, RandomModel.gather),
]
COMPUTERS = [
    *(RandomModel.unary, RandomModel.binary, RandomModel.binary, RandomModel.along_an_axis),
    *(RandomModel.reduce, RandomModel.layer_norm, RandomModel.four_bit_product),
    *(RandomModel.attention, RandomModel.pool, RandomModel.upsampling, RandomModel.recurrence),
    *[RandomModel.product, RandomModel.convolution] * 3,
]
