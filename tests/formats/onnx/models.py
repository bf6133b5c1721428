"""Small ONNX models, from ONNX's text syntax."""

import onnx
import onnx.parser


def parse(graph, *, opset=21, functions="", **weights):
    """`graph` is `(inputs) => (outputs) { nodes }`. The domain `my` is there for anything else."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {graph} {functions}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model
