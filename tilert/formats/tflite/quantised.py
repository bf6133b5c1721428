"""What the integers of an operator's quantised inputs stand for.

Mostly they stand for what their tensor declares. But LiteRT's kernels never look at some of the
declared scales and zero points, so files exist in which those are missing or wrong. A model was
tested with what LiteRT computes, and so the same parameters are ignored here.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilert.dtypes import BOOL, INT8, kind
from tilert.formats.tflite.records import Operator
from tilert.formats.tflite.registry import Sees
from tilert.formats.tflite.tensors import Quantisation, TensorRecord
from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.lowering.quantisation import dequantise
from tilert.ops.base import require


class Layer(NamedTuple):
    """The positions, among an operator's inputs, of its weights and of what goes with them."""

    weights: tuple[int, ...]
    biases: tuple[int, ...] = ()
    """The nth bias is added to the product of the activations and the nth weights."""
    activations: int = 0
    ignores_int8_zero_point: bool = False
    """Whether LiteRT takes int8 weights to be symmetric even beside integer activations."""


LAYERS = {
    "CONV_2D": Layer((1,), (2,)),
    "DEPTHWISE_CONV_2D": Layer((1,), (2,), ignores_int8_zero_point=True),
    "TRANSPOSE_CONV": Layer((1,), (3,), activations=2, ignores_int8_zero_point=True),
    "FULLY_CONNECTED": Layer((1,), (2,)),
    "BATCH_MATMUL": Layer((1,)),
    "EMBEDDING_LOOKUP": Layer((1,)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Layer((1, 2)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Layer((*range(1, 12), 16), (12, 13, 14, 15)),
}
"""The operators that have weights. Only these can be hybrid."""


def input_values(
    operator: Operator,
    sees: Sees,
    stored: Callable[[TensorRecord], Value],
    real: Callable[[TensorRecord], Value],
) -> list[Value | None]:
    """The arguments of the operator's importer.

    `stored` gives the numbers that a tensor holds, and `real` dequantises them as it declares.
    """
    if operator.kind == "CONCATENATION" and all(x.dtype == np.int16 for x in operator.outputs):
        sees = Sees.OUTPUT_SCALE  # LiteRT rescales the pieces only if they have 8 bits.
    inputs = {position: x for position, x in enumerate(operator.inputs) if x}
    target = operator.outputs[0].quantisation if operator.outputs else None
    values: dict[int, Value] = {}
    if _works_on_integers(operator, sees):
        values = {position: stored(x) for position, x in inputs.items()}
    elif sees is Sees.OUTPUT_SCALE and target:
        values = {n: dequantised(stored(x), target) for n, x in inputs.items() if x.quantisation}
    elif not operator.is_custom and (layer := LAYERS.get(operator.kind)):
        values = _weights(operator, layer, inputs, stored) | _biases(layer, inputs, stored)
    values |= {position: real(x) for position, x in inputs.items() if position not in values}
    return [values.get(position) for position in range(len(operator.inputs))]


def dequantised(integers: Value, quantisation: Quantisation) -> Value:
    scale, zero_point, axis = quantisation
    return dequantise(integers, scale, zero_point, axis=axis)


def _works_on_integers(operator: Operator, sees: Sees) -> bool:
    """Whether the importer gets its inputs as they are stored."""
    if sees is Sees.STORED:
        return True
    if sees is Sees.CELLS:  # A hybrid EMBEDDING_LOOKUP gives floats.
        return not any(kind(x.dtype) == "f" for x in operator.outputs)
    tensors = [x for x in (*operator.inputs, *operator.outputs) if x]
    if sees is Sees.RESCALED_CELLS and not operator.options.get("activation"):
        data = [x.quantisation for x in tensors if x.quantisation or kind(x.dtype) == "f"]
        if all(found and found.agrees_with(data[0]) for found in data):
            return True
    # LiteRT's arithmetic on 32 and 64 bits is that of plain integers, whatever scale they declare.
    return all(x.dtype == BOOL or (kind(x.dtype) in "iu" and x.dtype.itemsize > 2) for x in tensors)


def _weights(
    operator: Operator,
    layer: Layer,
    inputs: dict[int, TensorRecord],
    stored: Callable[[TensorRecord], Value],
) -> dict[int, Value]:
    """The real values of the weights that LiteRT reads as signed, and without a zero point.

    A hybrid operator has such weights, and floats for everything else. The first hybrid models
    declare the weights as uint8.
    """
    quantised = {position for position, x in inputs.items() if x.quantisation}
    gives_floats = all(kind(x.dtype) == "f" for x in operator.outputs)
    is_hybrid = gives_floats and quantised <= set(layer.weights)
    values = {}
    for position, x in inputs.items():
        if position not in layer.weights or not x.quantisation:
            continue
        if (x.dtype == INT8 and layer.ignores_int8_zero_point) or (
            is_hybrid and x.dtype.itemsize == 1
        ):
            scale, _, axis = x.quantisation
            values[position] = dequantise(compose.cast(stored(x), INT8), scale, axis=axis)
    return values


def _biases(
    layer: Layer, inputs: dict[int, TensorRecord], stored: Callable[[TensorRecord], Value]
) -> dict[int, Value]:
    """The real values of integer biases.

    LiteRT adds a bias to the integer sum of activations times weights. So its scale is the
    product of theirs, whichever it declares.
    """
    scales = {position: x.quantisation.scale for position, x in inputs.items() if x.quantisation}
    values = {}
    for position, weights in zip(layer.biases, layer.weights, strict=False):
        bias = inputs.get(position)
        if bias and kind(bias.dtype) == "i" and {layer.activations, weights} <= scales.keys():
            require(not scales[layer.activations].spec.rank, "its input must have a single scale")
            integers = compose.reshape(stored(bias), [-1])
            constant = integers.graph.constant
            scale = constant(scales[layer.activations]) * constant(scales[weights])
            values[position] = dequantise(integers, scale)
    return values
