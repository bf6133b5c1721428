"""The objects that the stored pickles hold. They use only names that every release has."""

import numpy as np

import tilert
import tilert.ort
from tests.formats.onnx.models import parse
from tests.formats.tflite import files

IMAGE = np.sin(np.arange(72, dtype="float32")).reshape(1, 6, 6, 2)
WORDS = np.array([["a", "b"], ["c", "é"]], object)
SETTINGS = {
    "workers": 0,
    "memory_limit": "256MiB",
    "kernels": "numpy",
    "winograd": False,
    "max_tile_elements": 5000,
}


def scaled(x, factor=2):
    """A pickle names this function, whereas a lambda's code would suit only one Python version."""
    return x * factor


def same_shape(shape):
    return shape


def ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape), dtype="float32").reshape(shape)


def custom_op():
    return tilert.custom_op(scaled, halo=(0, 1, 1, None), shape=same_shape, dtype="float32")


def onnx_file(node="my.Scale<factor=3.0>"):
    nodes = f"a = Add(x, w) y = {node}(a)"
    text = f"(float[1,6,6,2] x) => (float[1,6,6,2] y) {{ {nodes} }}"
    return parse(text, w=ramp(2)).SerializeToString()


def tflite_file():
    x, total, y = files.Tensor(IMAGE), files.computed(), files.computed(shape=IMAGE.shape)
    add = files.Operator("ADD", [x, ramp(2)], files.options("Add"), [total])
    return files.write(([x], [add, files.Operator("Scale", [total], b"", [y])], [y]))


def onnx_model():
    return tilert.load(onnx_file(), custom_ops={"my::Scale": custom_op()})


def tflite_model():
    return tilert.load(tflite_file(), custom_ops={"Scale": custom_op()})


def graph():
    """A graph that uses every method and operator of the builder."""
    g = tilert.Graph()
    x, words = g.input("x", IMAGE.shape), g.input("words", WORDS.shape, "string")
    large = np.arange(4200).reshape(2, 2100) % 7  # Constants this large are held another way.
    values = [
        g.conv2d(x, ramp(4, 3, 3, 1), ramp(4), padding="same", groups=2, activation="relu1"),
        g.depthwise_conv2d(x, ramp(1, 2, 2, 4), stride=(1, 2), dilation=2),
        g.average_pool2d(x, 2, padding=((1, 0), (0, 1))),
        g.l2_pool2d(x, 3, stride=1),
        g.max_pool2d(x, (2, 3), activation="relu"),
        *(g.relu(x), g.relu6(x * 9), g.tanh(x), g.logistic(x), g.sqrt(x + 2), g.round(x / 0.3)),
        *(1 - x, -x, x < 0.5, x >= 0.25, g.sum(x @ large, -1)),
        *(g.clip(x, -0.5), g.clip(x, max=0.5), g.cast(x * 9, "int8"), g.softmax(x, 1)),
        *(g.mean(x, (1, 2), keepdims=True), g.max(x, 2), g.std(x), g.argmax(x, 1)),
        g.pad(x, ((0, 0), (1, 2), (0, 0), (0, 0)), constant_values=7),
        g.resize2d(x, (4, 9), mode="bilinear"),
        g.transpose(g.reshape(x, (8, -1)), (1, 0), name="turned"),
        g.concat(g.split(x, size_splits=[1, -1], axis=1)[::-1], 1),
        *g.split(x, 2, axis=3),
        g.reduce_join(g.concat([words, [["!"], ["?"]]], 1), 1, separator="-"),
        g.dummy(x, (2, 3)),
        g.apply(custom_op(), x),
        g.call(onnx_model(), x)[0],
        g.call(tflite_model(), x)[0],
    ]
    for position, value in enumerate(values):
        g.output(value, f"y{position}")
    return g


def cases():
    """By name, an object to pickle, the model that it computes, and inputs for it."""
    resized = tilert.load(onnx_model(), any_size=True)
    larger = np.tile(IMAGE, (1, 2, 1, 1))
    return {
        "graph_session": (tilert.Session(graph(), **SETTINGS), graph(), (IMAGE, WORDS)),
        "onnx_session": (tilert.Session(resized, **SETTINGS), resized, larger),
        "tflite_session": (
            tilert.Session(tflite_model(), workers=1, kernels="numpy"),
            tflite_model(),
            IMAGE,
        ),
        "model": (onnx_model(), onnx_model(), IMAGE),
    }


def cases_without_a_stable_form():
    """Their pickles name private classes in every release, but those of version 1 must load."""
    ort_session = tilert.ort.InferenceSession(onnx_file("Neg"))
    return {
        "graph": (graph(), graph(), (IMAGE, WORDS)),
        "ort_session": (ort_session, onnx_file("Neg"), {"x": IMAGE}),
    }
