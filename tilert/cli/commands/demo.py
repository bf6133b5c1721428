"""`tilert demo`: builds MobileNet v1 with random weights, then checks and times it."""

from math import prod, sqrt

import numpy as np

from tilert.builder.graph import GraphBuilder
from tilert.builder.recorder import Tensor
from tilert.cli.commands.bench import show_scaling
from tilert.cli.commands.verify import check
from tilert.cli.console import show
from tilert.cli.options import Execution, Runs
from tilert.formats import open_model
from tilert.region import Array

IMAGE = (1, 224, 224, 3)
CLASSES = 1000
BLOCKS = (
    *((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)),
    *[(512, 1)] * 5,
    *((1024, 2), (1024, 1)),
)
"""MobileNet v1's separable convolutions, as (output channels, stride)."""


def demo(*, runs: Runs = 10, execution: Execution) -> None:
    """Run, check and time MobileNet v1, with no file and no network."""
    show("MobileNet v1 at 224x224, made with tilert.Graph.")
    show("Its weights and its input are seeded random numbers, so the scores mean nothing.\n")
    random = np.random.default_rng(0)
    model = open_model(mobilenet(random))
    inputs = {"image": random.standard_normal(IMAGE, np.float32)}
    check(model, inputs, execution)
    show()
    show_scaling(model, inputs, execution, runs)


def mobilenet(random: np.random.Generator) -> GraphBuilder:
    def weights(*shape: int, inputs: int) -> Array:
        """Scaled so that the signal neither fades nor saturates."""
        return random.standard_normal(shape, np.float32) * sqrt(2 / inputs)

    def convolve(x: Tensor, channels: int, size: int, stride: int) -> Tensor:
        taps = (size, size, x.shape[-1])
        filters, bias = weights(channels, *taps, inputs=prod(taps)), weights(channels, inputs=200)
        return g.conv2d(x, filters, bias, stride=stride, padding="same", activation="relu6")

    g = GraphBuilder()
    x = convolve(g.input("image", IMAGE), 32, 3, 2)
    for channels, stride in BLOCKS:
        filters, bias = weights(1, 3, 3, x.shape[-1], inputs=9), weights(x.shape[-1], inputs=200)
        x = g.depthwise_conv2d(x, filters, bias, stride=stride, padding="same", activation="relu6")
        x = convolve(x, channels, 1, 1)
    features = g.mean(x, (1, 2))
    logits = features @ weights(x.shape[-1], CLASSES, inputs=x.shape[-1])
    g.output(logits, "logits")
    g.output(g.softmax(logits), "scores")
    return g
