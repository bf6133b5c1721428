"""`tilert.Graph`: a method for each operator with which users build a network."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, TypeAlias

from tilert.builder import layers, nesting
from tilert.builder.custom import CustomOperator, checked_operator
from tilert.builder.recorder import Recorder, Tensor
from tilert.builder.visitors import to_dot, visit_all
from tilert.errors import InputError, ModelError
from tilert.model.arguments import by_port
from tilert.model.base import Model, Options
from tilert.ops.base import require

Operand: TypeAlias = Any
"""A value of this graph, or an array or number, which stands for a constant."""
Pair: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | Sequence[Sequence[int]]
Axes: TypeAlias = int | Sequence[int] | None
Name: TypeAlias = str | None


class GraphBuilder:
    """A network, built a node at a time. Images are (batch, height, width, channels).

    Every value has its `shape` and `dtype` at once, and a bad node raises ModelError where it is
    added, leaving the graph as it was.
    """

    def __init__(self) -> None:
        self._recorder = Recorder()

    def input(self, name: str, shape: Sequence[int], dtype: Any = "float32") -> Tensor:
        """`dtype` is anything that NumPy takes for one, or "string"."""
        return self._recorder.input(name, shape, dtype)

    def output(self, value: Tensor, name: Name = None) -> None:
        self._recorder.output(value, name)

    def conv2d(
        self,
        x: Operand,
        filter: Operand,
        bias: Operand = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        dilation: Pair = 1,
        groups: int = 1,
        activation: str | None = None,
        name: Name = None,
    ) -> Tensor:
        """`filter` is (output channels, height, width, input channels of a group)."""
        operands = (x, filter) if bias is None else (x, filter, bias)
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return self._recorder.one("conv2d", operands, name, activation=activation, **settings)

    def depthwise_conv2d(
        self,
        x: Operand,
        filter: Operand,
        bias: Operand = None,
        *,
        stride: Pair = 1,
        padding: Padding = "valid",
        dilation: Pair = 1,
        activation: str | None = None,
        name: Name = None,
    ) -> Tensor:
        """`filter` is (1, height, width, M x input channels); channel c reads channel c // M."""
        operands = (x, filter) if bias is None else (x, filter, bias)
        settings = {"stride": stride, "padding": padding, "dilation": dilation}
        return self._recorder.one(
            "depthwise_conv2d", operands, name, activation=activation, **settings
        )

    def average_pool2d(
        self,
        x: Operand,
        window: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        activation: str | None = None,
        name: Name = None,
    ) -> Tensor:
        """Padded cells do not count. Without a stride, windows lie side by side."""
        settings = {"window": window, "stride": stride, "padding": padding}
        return self._recorder.one("average_pool2d", [x], name, activation=activation, **settings)

    def l2_pool2d(
        self,
        x: Operand,
        window: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        activation: str | None = None,
        name: Name = None,
    ) -> Tensor:
        """The root of each window's mean square."""
        settings = {"window": window, "stride": stride, "padding": padding}
        return self._recorder.one("l2_pool2d", [x], name, activation=activation, **settings)

    def max_pool2d(
        self,
        x: Operand,
        window: Pair,
        *,
        stride: Pair | None = None,
        padding: Padding = "valid",
        activation: str | None = None,
        name: Name = None,
    ) -> Tensor:
        settings = {"window": window, "stride": stride, "padding": padding}
        return self._recorder.one("max_pool2d", [x], name, activation=activation, **settings)

    def relu(self, x: Operand, *, name: Name = None) -> Tensor:
        return self._recorder.one("relu", [x], name)

    def relu6(self, x: Operand, *, name: Name = None) -> Tensor:
        return self._recorder.one("relu6", [x], name)

    def tanh(self, x: Operand, *, name: Name = None) -> Tensor:
        return self._recorder.one("tanh", [x], name)

    def logistic(self, x: Operand, *, name: Name = None) -> Tensor:
        return self._recorder.one("logistic", [x], name)

    sigmoid = logistic

    def sqrt(self, x: Operand, *, name: Name = None) -> Tensor:
        return self._recorder.one("sqrt", [x], name)

    def round(self, x: Operand, *, name: Name = None) -> Tensor:
        """Halves go to the even neighbour."""
        return self._recorder.one("round", [x], name)

    def clip(
        self, x: Operand, min: Operand = None, max: Operand = None, *, name: Name = None
    ) -> Tensor:
        operands = [operand for operand in (x, min, max) if operand is not None]
        return self._recorder.one("clip", operands, name, has_low=min is not None)

    def cast(self, x: Operand, dtype: Any, *, name: Name = None) -> Tensor:
        return self._recorder.one("cast", [x], name, dtype=layers.as_dtype(dtype))

    def softmax(self, x: Operand, axis: int = -1, *, name: Name = None) -> Tensor:
        return self._recorder.one("softmax", [x], name, axis=axis)

    def sum(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, name: Name = None
    ) -> Tensor:
        return self._recorder.one("sum", [x], name, axis=axis, keepdims=keepdims)

    def mean(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, name: Name = None
    ) -> Tensor:
        return self._recorder.one("mean", [x], name, axis=axis, keepdims=keepdims)

    def max(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, name: Name = None
    ) -> Tensor:
        return self._recorder.one("max", [x], name, axis=axis, keepdims=keepdims)

    def min(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, name: Name = None
    ) -> Tensor:
        return self._recorder.one("min", [x], name, axis=axis, keepdims=keepdims)

    def where(self, condition: Operand, x: Operand, y: Operand, *, name: Name = None) -> Tensor:
        """`x` where the condition holds, and else `y`."""
        dtype = next((value.dtype for value in (x, y) if isinstance(value, Tensor)), None)
        return self._recorder.many("where", [condition, x, y], name, [None, dtype, dtype])[0]

    def std(
        self, x: Operand, axis: Axes = None, *, keepdims: bool = False, name: Name = None
    ) -> Tensor:
        return self._recorder.one("std", [x], name, axis=axis, keepdims=keepdims)

    def argmax(
        self, x: Operand, axis: int | None = None, *, keepdims: bool = False, name: Name = None
    ) -> Tensor:
        return self._recorder.one("argmax", [x], name, axis=axis, keepdims=keepdims)

    def pad(
        self,
        x: Operand,
        pad_width: Any,
        mode: str = "constant",
        *,
        constant_values: Operand = None,
        name: Name = None,
    ) -> Tensor:
        """The modes are NumPy's "constant", "edge", "reflect", "symmetric" and "wrap"."""
        operands = [x] if constant_values is None else [x, constant_values]
        return self._recorder.one("pad", operands, name, pad_width=pad_width, mode=mode)

    def resize2d(
        self, x: Operand, size: Pair, *, mode: str = "nearest", name: Name = None
    ) -> Tensor:
        """`mode` is "nearest", "bilinear" or "bicubic". Pixels are sampled at their centres."""
        return self._recorder.one("resize2d", [x], name, size=size, mode=mode)

    def reshape(self, x: Operand, shape: Pair, *, name: Name = None) -> Tensor:
        return self._recorder.one("reshape", [x], name, shape=shape)

    def transpose(self, x: Operand, axes: Axes = None, *, name: Name = None) -> Tensor:
        return self._recorder.one("transpose", [x], name, axes=axes)

    def concat(self, values: Sequence[Operand], axis: int, *, name: Name = None) -> Tensor:
        return self._recorder.one("concat", list(values), name, axis=axis)

    def split(
        self,
        x: Operand,
        num_splits: int | None = None,
        *,
        axis: int = 0,
        size_splits: Sequence[int] | None = None,
        name: Name = None,
    ) -> list[Tensor]:
        """Cuts `x` into `num_splits` equal pieces, or by `size_splits`, where one may be -1."""
        settings = {"num_splits": num_splits, "size_splits": size_splits, "axis": axis}
        return self._recorder.many("split", [x], name, None, **deepcopy(settings))

    def reduce_join(
        self,
        x: Operand,
        axis: Axes = None,
        *,
        separator: str | bytes = "",
        keep_dims: bool = False,
        name: Name = None,
    ) -> Tensor:
        """Joins strings. The first axis listed varies fastest; None joins all, row by row."""
        settings = {"axis": axis, "separator": separator, "keep_dims": keep_dims}
        return self._recorder.one("reduce_join", [x], name, **settings)

    def dummy(self, x: Operand, shape: Sequence[int], *, name: Name = None) -> Tensor:
        """Zeros, or empty strings, of the type of `x` and the given shape."""
        return self._recorder.one("dummy", [x], name, shape=shape)

    def call(self, model: Model, inputs: Any, *, name: Name = None) -> list[Tensor]:
        """Adds what `tilert.load` returned. Its outputs can be picked by position or by name.

        `inputs` is a dict, a tuple in the model's order, or one value for a model with one input.
        """
        require(isinstance(model, Model), f"call takes what tilert.load returns, not {model!r:.60}")
        require(model.inputs, "a model without inputs cannot be called")
        if isinstance(inputs, list) and any(isinstance(x, Tensor) for x in inputs):
            inputs = tuple(inputs)
        try:
            operands = by_port(model.inputs, inputs)
        except InputError as error:
            raise ModelError(str(error)) from None
        dtypes = [port.dtype for port in model.inputs]
        outputs = self._recorder.many("call", operands, name, dtypes, model=model)
        return nesting.Results(outputs, [port.name for port in model.outputs])

    def apply(self, op: CustomOperator, *values: Operand, name: Name = None) -> Tensor:
        """Applies what `tilert.custom_op` returned. Arrays keep their own types."""
        op = checked_operator(op, "the operator")
        return self._recorder.many("custom", values, name, [None] * len(values), op=op)[0]

    def accept(self, visitor: Any) -> None:
        """For each node in order, calls `visitor.visit_<op>(node)` or else `visitor.visit`."""
        visit_all(self._recorder.nodes, visitor)

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return to_dot(self._recorder.nodes, *self._recorder.ends())

    def __repr__(self) -> str:
        return f"<tilert.Graph of {len(self._recorder.nodes)} nodes>"


def snapshot(builder: GraphBuilder, options: Options) -> Model:
    """The graph as it now stands. Nodes added later do not change it."""
    return builder._recorder.model(options)
