"""Records the calls that build a `tilert.Graph`, and keeps the names of its tensors distinct."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from tilert.builder import layers
from tilert.builder.nesting import Sketch
from tilert.builder.recording import RecordedCall, Recording
from tilert.dtypes import FLOAT32, FLOAT64, DType, kind
from tilert.errors import ModelError
from tilert.graph.arithmetic import Arithmetic
from tilert.graph.constant import Constant, held
from tilert.graph.core import Node, Value, convert
from tilert.model.base import Options, Port
from tilert.ops.base import TensorSpec, require

Operands: TypeAlias = Sequence[Any]
"""A node's inputs: Tensors, and arrays or numbers, which stand for constants."""
DTypes: TypeAlias = Sequence[DType | None] | None
"""For each operand, the type that it takes if it is a constant, or None for its own type. Without
such a list, constants take the type of the first Tensor."""


class Tensor(Arithmetic):
    """A value in a graph that is being built."""

    def __init__(self, recorder: "Recorder", name: str, spec: TensorSpec) -> None:
        self._recorder = recorder
        self.name = name
        self.shape, self.dtype = spec

    def __repr__(self) -> str:
        return f"<{self.name}: {TensorSpec(self.shape, self.dtype)}>"

    def __getitem__(self, key: Any) -> "Tensor":
        return self._recorder.one("slice", [self], None, key=key)

    __iter__ = None
    """Python would otherwise iterate by indexing, and add a node for each row."""

    def __matmul__(self, other: Any) -> "Tensor":
        return self._operate("matmul", self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return self._operate("matmul", other, self)

    def _operate(self, function: str, *operands: Any) -> "Tensor":
        if function == "divide":
            dtypes = [self.dtype if kind(self.dtype) == "f" else FLOAT64] * 2
            return self._recorder.many(function, operands, None, dtypes)[0]
        return self._recorder.one(function, operands, None)


class Recorder:
    """Lowers each call as it is made, which checks it, and keeps it for later traces."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._graph = Sketch()
        self._values: dict[str, Value] = {}
        self._calls: list[RecordedCall] = []
        self._names: set[str] = set()
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}

    def input(self, name: str, shape: Any, dtype: Any) -> Tensor:
        self._check_name(name)
        spec = TensorSpec(
            layers.integers(shape, f'a size of input "{name}"'), layers.as_dtype(dtype)
        )
        require(min(spec.shape, default=0) >= 0, f'input "{name}" has a negative size: {shape}')
        self._values[name] = self._graph.input(name, spec)
        self._names.add(name)
        self._inputs[name] = Tensor(self, name, spec)
        return self._inputs[name]

    def output(self, tensor: Tensor, name: str | None) -> None:
        require(isinstance(tensor, Tensor), f"an output must be a value, not {tensor!r:.60}")
        self._check_owner(tensor)
        name = tensor.name if name is None else name
        require(isinstance(name, str), f"a name must be text, not {name!r}")
        require(name not in self._outputs, f'there already is an output called "{name}"')
        self._outputs[name] = tensor

    def one(self, op: str, operands: Operands, name: str | None, /, **settings: Any) -> Tensor:
        """Records a node with one output. Settings are copied, so the caller may change them."""
        return self.many(op, operands, name, None, **deepcopy(settings))[0]

    def many(
        self, op: str, operands: Operands, name: str | None, dtypes: DTypes, /, **settings: Any
    ) -> list[Tensor]:
        """Records a node with any number of outputs. Settings are kept without a copy."""
        if name is None:
            numbered = (f"{op}_{number}" for number in count(len(self._calls)))
            name = next(candidate for candidate in numbered if candidate not in self._names)
        self._check_name(name)
        first = next((x.dtype for x in operands if isinstance(x, Tensor)), None)
        typed = zip(operands, dtypes or [first] * len(operands), strict=True)
        arguments = tuple(self._argument(name, *operand) for operand in typed)
        call = RecordedCall(name, op, layers.LOWERINGS[op], arguments, settings)

        values = {x: self._values[x] for x in call.arguments if isinstance(x, str)}
        given = len(values)
        lowered = call.replay(self._graph, values)
        made = dict(list(values.items())[given:])
        fresh = len(made) == len(lowered.outputs) and self._names.isdisjoint(made)
        require(fresh, f'the outputs of "{name}" need names that are taken, such as "{name}:0"')

        self._values |= made
        self._names |= {name, *made}
        self._calls.append(call)
        outputs = [Tensor(self, output, value.spec) for output, value in made.items()]
        inputs = zip(operands, lowered.inputs, strict=True)
        shown = tuple(x if isinstance(x, Tensor) else value for x, value in inputs)
        self.nodes.append(Node(name, op, shown, tuple(outputs), lowered.detail))
        return outputs

    def ends(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The graph's inputs and its outputs, each by name."""
        return self._inputs, self._outputs

    def model(self, options: Options) -> Recording:
        """The graph as it now stands, as a Model that later calls do not change."""
        require(self._outputs, "the graph has no outputs: mark a value with g.output(value, name)")
        inputs = [Port(name, x.shape, x.dtype) for name, x in self._inputs.items()]
        outputs = [Port(name, x.shape, x.dtype) for name, x in self._outputs.items()]
        tensors = {name: name for name in self._values}
        tensors |= {name: x.name for name, x in self._outputs.items()}
        return Recording(inputs, outputs, self._calls, tensors, options)

    def _argument(self, node: str, operand: Any, dtype: DType | None) -> str | Constant:
        if isinstance(operand, Tensor):
            self._check_owner(operand)
            return operand.name
        try:
            return held(convert(operand, dtype or _natural_type(operand), ModelError))
        except ValueError as error:
            raise ModelError(f'node "{node}": {error}') from None

    def _check_name(self, name: str) -> None:
        require(isinstance(name, str), f"a name must be text, not {name!r}")
        require(name not in self._names, f'the name "{name}" is taken')

    def _check_owner(self, tensor: Tensor) -> None:
        require(tensor._recorder is self, f'"{tensor.name}" belongs to another graph')


def _natural_type(contents: Any) -> DType:
    """The type of a constant that has no Tensor to follow. Python's floats become float32."""
    dtype = layers.as_dtype(np.asarray(contents).dtype)
    return FLOAT32 if kind(dtype) == "f" and not hasattr(contents, "dtype") else dtype
