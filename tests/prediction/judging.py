"""Small networks, and ONNX Runtime as their judge."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

RANDOM = np.random.default_rng(0)


def network(signature, body, **shapes):
    """The bytes of an ONNX model, with seeded weights of these shapes."""
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model, random = (
        onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"),
        np.random.default_rng(1),
    )
    for name, shape in shapes.items():
        weights = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), name))
    return model.SerializeToString()


def convolutions(given=1, made=2, sizes="1,{},H,W", rank=2, pad=1):
    """Two convolutions of 3 taps an axis, with 8 channels between them."""
    conv, ones = f"Conv<pads={[pad] * 2 * rank}>", (3,) * rank
    free = ",".join(f"o{axis}" for axis in range(rank + 2))
    return network(
        f"(float[{sizes.format(given)}] x) => (float[{free}] y)",
        f"h = {conv}(x, a) r = Relu(h) y = {conv}(r, b)",
        a=(8, given, *ones),
        b=(made, 8, *ones),
    )


def judged(model, x, *, any_size=False):
    model = onnx.load_from_string(model if isinstance(model, bytes) else Path(model).read_bytes())
    for port in (*model.graph.input, *model.graph.output) if any_size else ():
        port.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {session.get_inputs()[0].name: np.asarray(x, np.float32)})[0]


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_labels(labels, scores):
    """Each label has the best of the scores on the first axis, or one within rounding of it."""
    assert labels.shape == scores.shape[1:]
    chosen = np.take_along_axis(scores, labels[None].astype(int), 0)[0]
    assert (scores.max(0) - chosen).max() <= 1e-4 * np.abs(scores).max()
