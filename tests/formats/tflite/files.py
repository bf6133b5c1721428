"""Writes small TFLite files with LiteRT's own schema, and runs them in LiteRT."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass(eq=False)
class Tensor:
    """Fed to the model, unless it is `stored`. For a computed one, `array` gives the type."""

    array: np.ndarray
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    stored: bool = False
    fields: dict = field(default_factory=dict)
    """Of the schema's Tensor, to set as they are."""
    data: bytes | None = None


def computed(dtype="float32", *quantisation, shape=(), **fields):
    return Tensor(np.zeros(shape, dtype), *quantisation, fields=fields)


def variable(*shape):
    return computed(shape=shape, isVariable=True)


def options(name, /, **fields):
    return getattr(schema, f"{name}OptionsT")(**fields)


@dataclass
class Operator:
    """Inputs that are plain arrays or lists are stored. Options that are bytes make it custom."""

    kind: str
    inputs: list
    options: object = None
    outputs: list = field(default_factory=lambda: [computed()])
    intermediates: list = field(default_factory=list)

    def __post_init__(self):
        self.inputs = [x if isinstance(x, Tensor | None) else _stored(x) for x in self.inputs]

    @property
    def fed(self):
        given = (x for x in self.inputs if x and not x.stored and "isVariable" not in x.fields)
        return list(dict.fromkeys(given))

    def alone(self):
        """A model of just this operator, and its inputs."""
        return write((self.fed, [self], self.outputs)), tuple(x.array for x in self.fed)


def _stored(contents):
    array = np.asarray(contents)
    if not isinstance(contents, np.ndarray | np.generic):
        array = array.astype({"i": np.int32, "f": np.float32}[array.dtype.kind])
    return Tensor(array, stored=True)


def write(*subgraphs):
    """Each subgraph is (inputs, operators, outputs)."""
    model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()])
    model.subgraphs = [_subgraph(model, *subgraph) for subgraph in subgraphs]
    return packed(model)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _subgraph(model, inputs, operators, outputs):
    used = [*inputs, *(x for op in operators for x in (*op.inputs, *op.outputs) if x), *outputs]
    used += (x for operator in operators for x in operator.intermediates)
    places = {tensor: index for index, tensor in enumerate(dict.fromkeys(used))}

    def indices(tensors):
        return [places.get(tensor, -1) for tensor in tensors]

    tensors = [_tensor(model, tensor, index) for tensor, index in places.items()]
    subgraph = schema.SubGraphT(tensors, indices(inputs), indices(outputs), [])
    for operator in operators:
        entry = schema.OperatorT(
            len(model.operatorCodes), indices(operator.inputs), indices(operator.outputs)
        )
        entry.intermediates = indices(operator.intermediates)
        code = getattr(schema.BuiltinOperator, operator.kind, schema.BuiltinOperator.CUSTOM)
        name = operator.kind if isinstance(operator.options, bytes) else None
        version = 2 if operator.kind == "BROADCAST_TO" else 1
        model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), name, version, code))
        if name:
            entry.customOptions = list(operator.options)
        elif isinstance(operator.options, schema.StableHLOCompositeOptionsT):
            entry.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
            entry.builtinOptions2 = operator.options
        elif operator.options:
            member = getattr(schema.BuiltinOptions, type(operator.options).__name__[:-1])
            entry.builtinOptionsType, entry.builtinOptions = member, operator.options
        subgraph.operators.append(entry)
    return subgraph


def _tensor(model, tensor, index):
    array = tensor.array
    code = getattr(
        schema.TensorType, "STRING" if array.dtype == object else array.dtype.name.upper()
    )
    entry = schema.TensorT(list(array.shape), code, name=f"t{index}")
    if tensor.stored:
        entry.buffer = len(model.buffers)
        model.buffers.append(
            schema.BufferT(np.frombuffer(tensor.data or array.tobytes(), np.uint8))
        )
    if tensor.scale is not None:
        scale, zero_point = np.broadcast_arrays(np.atleast_1d(tensor.scale), tensor.zero_point)
        entry.quantization = schema.QuantizationParametersT(
            scale=scale.tolist(), zeroPoint=zero_point.tolist(), quantizedDimension=tensor.axis
        )
    vars(entry).update(tensor.fields)
    return entry


def litert(data, inputs, kernels="BUILTIN_REF"):
    """The outputs, in order. "AUTO" is the default set of kernels."""
    resolver = OpResolverType[kernels]
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    ports = interpreter.get_input_details()
    for port, array in zip(ports, inputs, strict=True):
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    for port, array in zip(ports, inputs, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [np.array(interpreter.get_tensor(x["index"])) for x in interpreter.get_output_details()]
