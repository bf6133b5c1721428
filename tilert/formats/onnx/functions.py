"""Functions: filling in a call's attributes."""

from collections.abc import Iterable

import onnx

from tilert.formats.onnx.tensors import text_of
from tilert.ops.base import require


def signature(node: onnx.NodeProto) -> bytes:
    """The node without its names. Calls with one signature share one expansion."""
    call = onnx.NodeProto(attribute=node.attribute)
    call.op_type, call.domain, call.overload = map(
        text_of, (node.op_type, node.domain, node.overload)
    )
    call.input.extend(name and f"input{index}" for index, name in enumerate(node.input))
    call.output.extend(name and f"output{index}" for index, name in enumerate(node.output))
    return call.SerializeToString()


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    """The function's nodes with the call's attributes, and only the outputs that it names."""
    require(len(call.input) <= len(function.input), f"it takes {len(function.input)} inputs")
    require(not any(call.output[len(function.output) :]), f"it has {len(function.output)} outputs")
    given = {
        attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)
    }
    graph = onnx.GraphProto(node=function.node, value_info=function.value_info)
    for name in function.input:
        graph.input.add(name=text_of(name))
    for name, wanted in zip(function.output, call.output, strict=False):
        graph.output.add(name=wanted and text_of(name))
    _fill(graph.node, given)
    return graph


def _fill(nodes: Iterable[onnx.NodeProto], given: dict[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            name, reference = attribute.name, attribute.ref_attr_name
            if not reference:
                _fill(attribute.g.node, given)
            elif reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = text_of(name)
            else:
                del node.attribute[position]
