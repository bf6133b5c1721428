"""What ONNX's own definitions say of a node: whether it is valid, and which version it is."""

from functools import lru_cache
from typing import Any

import onnx
from onnx import defs, helper
from onnx.checker import ValidationError
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError, infer_shapes

from tilert.errors import ModelError, UnsupportedError
from tilert.ops.base import require

NEWEST_OPSET = 29
"""The importers were written against this one. Operators that change after it are refused."""
DEFAULT_OPSET = min(NEWEST_OPSET, defs.onnx_opset_version())
"""The newest that the installed onnx defines too. It serves where a model names none."""

OLDEST_OPSETS = {
    "Cast": 6,
    "Concat": 4,
    "GRU": 7,
    "GlobalLpPool": 2,
    "LSTM": 7,
    "LpPool": 2,
    "PRelu": 7,
    "Pad": 2,
    "RNN": 7,
    "Reshape": 5,
    "Selu": 6,
    "Split": 2,
    "Tile": 6,
    "Upsample": 7,
}
"""The operators that meant something else in an opset below 7."""

EARLY_OPERATORS = {"LayerNormalization": 17}
"""ONNX Runtime's optimiser writes these into models that are older than their opset."""

ONCE_EXPERIMENTAL = {"MeanVarianceNormalization": 9, "ThresholdedRelu": 10}
"""Before these opsets they were experimental operators, whose schemas ONNX has dropped."""

Option = OpSchema.FormalParameterOption


@lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """None for an operator that ONNX does not define."""
    if not defs.has(op_type, domain) or 0 < opset < ONCE_EXPERIMENTAL.get(op_type, 0):
        return None
    if not domain and opset > defs.onnx_opset_version():
        remedy = f" with onnx {onnx.__version__} (upgrade onnx)" if opset <= NEWEST_OPSET else ""
        raise UnsupportedError(f"opset {opset}{remedy}")
    require(0 < opset < 2**31, f"{opset} is not an opset")
    try:
        schema = defs.get_schema(op_type, max(opset, EARLY_OPERATORS.get(op_type, 0)), domain)
    except defs.SchemaError:
        raise ModelError(f"opset {opset} does not have this operator yet") from None
    if schema.since_version > NEWEST_OPSET or opset < OLDEST_OPSETS.get(op_type, 0):
        raise UnsupportedError(f"operator {op_type} of opset {opset}")
    return schema


def check_node(node: onnx.NodeProto, schema: OpSchema) -> None:
    """Raises ModelError for a wrong arity, or a missing or mistyped attribute."""
    for role, names, least, most in (
        ("inputs", node.input, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.min_output, schema.max_output),
    ):
        bound = f"at least {least}" if len(names) < least else f"at most {most}"
        require(least <= len(names) <= most, f"it has {len(names)} {role}, but takes {bound}")
    formals = schema.inputs
    for position, name in enumerate(node.input):
        formal = formals[min(position, len(formals) - 1)]
        require(name or formal.option == Option.Optional, f"its input {formal.name} is missing")
    types = {attribute.name: attribute.type for attribute in node.attribute}
    for name, formal_attribute in schema.attributes.items():
        if name in types:
            expected: Any = formal_attribute.type
            require(types[name] == int(expected), f'"{name}" must be {expected.name.lower()}')
        else:
            require(not formal_attribute.required, f'its attribute "{name}" is missing')


def modern_attributes(attributes: dict[str, Any], op_type: str, schema: OpSchema) -> dict[str, Any]:
    """Without those of opsets below 7 that only ask for what later opsets do anyway."""
    if schema.domain or schema.since_version >= 7:
        return attributes
    known = schema.attributes
    if "is_test" in known and not attributes.get("is_test"):
        raise UnsupportedError(f"{op_type} in training mode")
    implied = {"consumed_inputs", "is_test", "broadcast"} & known.keys()
    return {name: value for name, value in attributes.items() if name not in implied}


@lru_cache(maxsize=4096)
def takes_only_tensors(schema: OpSchema) -> bool:
    return all(name.startswith("tensor") for formal in schema.inputs for name in formal.types)


def has_definition(schema: OpSchema) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    return bool(schema.all_function_opset_versions)  # type: ignore[attr-defined]


def definition(
    schema: OpSchema, opset: int, node: onnx.NodeProto, types: list[bytes]
) -> onnx.FunctionProto:
    """The function that `node` stands for, given the serialised types of its inputs."""
    source: Any = schema  # onnx's type stubs lack these members
    versions = sorted(source.all_function_opset_versions)
    version = max((version for version in versions if version <= opset), default=versions[0])
    if version in source.function_opset_versions:
        data = source.get_function_with_opset_version(version)
    else:
        try:
            data = source.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (InferenceError, RuntimeError, ValidationError) as error:
            raise ModelError(str(error)) from None
    require(data, "its inputs or attributes do not suit it")
    function = onnx.FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


def typed_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The model's outputs. People add one by its name alone, to look at a tensor inside."""
    if all(map(_is_typed, model.graph.output)):
        return list(model.graph.output)
    try:
        graph = infer_shapes(model).graph
    except (InferenceError, ValidationError, ValueError):
        graph = model.graph
    infos = filter(_is_typed, (*graph.input, *graph.value_info, *graph.output))
    types = {info.name: info.type.tensor_type.elem_type for info in infos}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}

    def typed(name: str) -> onnx.ValueInfoProto:
        advice = "declare it, or leave the file as it was and ask for the tensor with outputs="
        require(types.get(name), f'the type of output "{name}" cannot be inferred: {advice}')
        return helper.make_tensor_value_info(name, types[name], None)

    return [info if _is_typed(info) else typed(info.name) for info in model.graph.output]


def _is_typed(info: onnx.ValueInfoProto) -> bool:
    form = info.type.WhichOneof("value")
    return bool(info.type.tensor_type.elem_type if form == "tensor_type" else form)
