"""A few uses of every operator, in floats and plain integers."""

from itertools import product

import numpy as np
from flatbuffers import flexbuffers

from tests.formats.tflite.files import Operator, Tensor, computed, options, variable

RANDOM = np.random.default_rng(0)
SAME, VALID = 0, 1
NONE, RELU, RELU1, RELU6, TANH = range(5)


def weights(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def real(*shape):
    return Tensor(np.asarray(3 * weights(*shape), np.float32))


def positive(*shape):
    return Tensor(np.abs(weights(*shape)) + 0.1)


def whole(*shape, low=-9, high=9):
    return Tensor(RANDOM.integers(low, high, shape, np.int32))


def flags(*shape):
    return Tensor(RANDOM.random(shape) < 0.5)


def case(kind, inputs, table=None, /, gives="float32", outputs=1, **fields):
    types = [gives] * outputs if isinstance(gives, str) else gives
    return Operator(kind, inputs, table and options(table, **fields), list(map(computed, types)))


def elementwise():
    for kind in (
        *("ABS", "NEG", "SIGN", "CEIL", "FLOOR", "EXP", "SIN", "COS", "SQUARE", "ZEROS_LIKE"),
        *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LOGISTIC", "TANH", "ELU", "HARD_SWISH"),
    ):
        yield case(kind, [real(3, 7)])
    for kind in ("LOG", "SQRT", "RSQRT"):
        yield case(kind, [positive(3, 7)])
    yield case("ROUND", [Tensor(np.arange(-3, 3, 0.25, np.float32))])
    for kind, activation in product(("ADD", "SUB", "MUL", "DIV"), (NONE, RELU, RELU1, RELU6)):
        fused = {"fusedActivationFunction": activation}
        yield case(kind, [real(2, 1, 5), positive(3, 5)], kind.title(), **fused)
    for kind in ("MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE", "PRELU"):
        yield case(kind, [real(2, 3, 4, 5), real(1, 1, 5)])
    for kind in ("ADD", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM"):
        table = kind.title() if len(kind) == 3 else None
        yield case(kind, [whole(9, 4), [-4, -1, 2, 3]], table, gives="int32")
    for kind in ("BITWISE_XOR", "RIGHT_SHIFT"):
        yield case(kind, [whole(9, 3), [0, 1, 3]], gives="int32")
    yield case("POW", [positive(3, 4), real(4)])
    yield case("POW", [real(3, 4), 3.0])
    yield case("ATAN2", [real(3, 4), real(3, 4)])
    yield case("ADD_N", [real(3, 4), real(3, 4), real(3, 4)])
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield case(kind, [whole(9, 4, low=0, high=3), whole(4, low=0, high=3)], gives="bool")
    for kind in ("LOGICAL_AND", "LOGICAL_OR"):
        yield case(kind, [flags(5, 4), flags(4)], gives="bool")
    yield case("LOGICAL_NOT", [flags(9)], gives="bool")
    yield case("LEAKY_RELU", [real(3, 7)], "LeakyRelu", alpha=0.2)
    for approximate in (False, True):
        yield case("GELU", [real(3, 7)], "Gelu", approximate=approximate)
    yield case("SELECT", [Tensor(np.arange(4) > 1), real(4, 4), real(4, 4)])
    yield case("SELECT_V2", [Tensor(np.arange(4) > 1), real(4, 4), real(4, 1)])
    for gives in ("int32", "bool", "int64"):
        yield case("CAST", [real(9)], gives=gives)
    yield case("CAST", [whole(9)])
    yield case("DEQUANTIZE", [weights(9).astype(np.float16)])


def windows():
    for padding, (down, across) in product((SAME, VALID), ((1, 1), (2, 3))):
        moves = {"padding": padding, "strideH": down, "strideW": across}
        spaced = {"dilationHFactor": 3 - down, "fusedActivationFunction": down, **moves}
        x = real(2, 9, 8, 4)
        yield case("CONV_2D", [x, weights(6, 3, 2, 4), weights(6)], "Conv2D", **spaced)
        yield case("CONV_2D", [x, weights(6, 3, 2, 2), weights(6)], "Conv2D", **moves)
        inputs = [x, weights(1, 3, 2, 8), weights(8)]
        yield case("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", depthMultiplier=2, **spaced)
        for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"):
            yield case(kind, [x], "Pool2D", filterHeight=3, filterWidth=2, **moves)
        for size in (2, 3, 4):
            extents = [-(-(n - padding * (size - 1)) // s) for n, s in ((9, down), (8, across))]
            inputs = [[2, 9, 8, 5], weights(5, size, size, 3), real(2, *extents, 3), weights(5)]
            yield case("TRANSPOSE_CONV", inputs, "TransposeConv", **moves)
        inputs = [real(1, 7, 9, 8, 2), weights(2, 3, 2, 2, 4), weights(4)]
        yield case("CONV_3D", inputs, "Conv3D", strideD=2, dilationDFactor=2, **spaced)
        extents = [-(-(n - padding) // s) for n, s in ((7, 2), (9, down), (8, across))]
        inputs = [[1, 7, 9, 8, 4], weights(2, 2, 2, 4, 3), real(1, *extents, 3), weights(4)]
        yield case("CONV_3D_TRANSPOSE", inputs, "Conv3D", strideD=2, **moves)
    wide = {"filterHeight": 1000, "filterWidth": 10, "strideH": 3, "strideW": 1}
    yield case("AVERAGE_POOL_2D", [real(1, 5, 4, 2)], "Pool2D", **wide)
    for keep in (False, True):
        inputs = [real(2, 3, 8), weights(5, 8), weights(5) if keep else None]
        yield case("FULLY_CONNECTED", inputs, "FullyConnected", keepNumDims=keep)
    for left, right in product((False, True), repeat=2):
        inputs = [real(2, 1, 4, 4), real(3, 4, 4)]
        yield case("BATCH_MATMUL", inputs, "BatchMatMul", adjX=left, adjY=right)


def reductions():
    for kind, keep in product(("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), (0, 1)):
        yield case(kind, [real(2, 3, 2, 5), [1, -2, 1]], "Reducer", keepDims=keep)
    yield case("MEAN", [whole(9, 4), 1], "Reducer", gives="int32")
    for kind in ("REDUCE_ANY", "REDUCE_ALL"):
        yield case(kind, [flags(9, 2), [1]], "Reducer", gives="bool")
    yield case("ARG_MAX", [whole(9, 9), -1], "ArgMax", gives="int64", outputType=4)
    yield case("ARG_MIN", [real(4, 5), [0]], "ArgMin", gives="int32", outputType=2)
    for exclusive, reverse in product((False, True), repeat=2):
        yield case("CUMSUM", [real(4, 5), -2], "Cumsum", exclusive=exclusive, reverse=reverse)
    yield case("SOFTMAX", [real(2, 3, 9)], "Softmax", beta=0.7)
    yield case("LOG_SOFTMAX", [real(3, 9)])
    yield case("L2_NORMALIZATION", [Tensor(weights(3, 9) * np.float32([[1], [0], [1]]))], "L2Norm")
    settings = {"radius": 2, "bias": 1.5, "alpha": 0.1, "beta": 0.75}
    table = "LocalResponseNormalization"
    yield case("LOCAL_RESPONSE_NORMALIZATION", [real(1, 2, 3, 7)], table, **settings)


def shapes():
    x = real(2, 4, 6, 8)
    yield case("RESHAPE", [x, [3, -1, 4]])
    yield case("RESHAPE", [x], "Reshape", newShape=[-1, 16])
    yield case("RESHAPE", [real(1, 1)], "Reshape", newShape=[0])
    yield case("RESHAPE", [x, Tensor(np.int32([48, 8]))])
    for axes in ([], [-2]):
        yield case("SQUEEZE", [real(1, 3, 1, 2)], "Squeeze", squeezeDims=axes)
    yield case("EXPAND_DIMS", [x, -1])
    yield case("TRANSPOSE", [x, [2, 0, 3, 1]])
    yield case("CONCATENATION", [x, real(2, 4, 1, 8)], "Concatenation", axis=-2)
    yield case("PACK", [x, real(2, 4, 6, 8)], "Pack", valuesCount=2, axis=-2)
    yield case("UNPACK", [x], "Unpack", outputs=4, num=4, axis=1)
    yield case("SPLIT", [2, x], "Split", outputs=3, numSplits=3)
    yield case("SPLIT_V", [x, [2, -1, 3], -1], "SplitV", outputs=3, numSplits=3)
    widths = [[0, 0], [1, 2], [3, 0], [0, 1]]
    yield case("PAD", [x, widths])
    yield case("PADV2", [x, widths, 1.5])
    for mode in (0, 1):
        yield case("MIRROR_PAD", [x, widths], "MirrorPad", mode=mode)
    yield case("TILE", [x, [2, 1, 3, 1]])
    yield case("BROADCAST_TO", [real(3, 1), [2, 3, 4]])
    yield case("BROADCAST_ARGS", [[3, 1], [2, 1, 4]], gives="int32")
    yield case("FILL", [[2, 3], real()])
    yield case("SHAPE", [x], "Shape", gives="int32", outType=2)
    yield case("RANK", [x], gives="int32")
    yield case("DEPTH_TO_SPACE", [x], "DepthToSpace", blockSize=2)
    yield case("SPACE_TO_DEPTH", [x], "SpaceToDepth", blockSize=2)
    yield case("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 1], [0, 3]]])
    yield case("SPACE_TO_BATCH_ND", [real(2, 7, 3), [4], [[0, 1]]])
    yield case("BATCH_TO_SPACE_ND", [real(12, 2, 3, 2), [2, 3], [[1, 0], [2, 1]]])
    for size, (corners, centres) in product(([7, 15], [3, 1]), ((0, 0), (1, 0), (0, 1))):
        sampling = {"alignCorners": corners, "halfPixelCenters": centres}
        yield case("RESIZE_BILINEAR", [x, size], "ResizeBilinear", **sampling)
        yield case("RESIZE_NEAREST_NEIGHBOR", [x, size], "ResizeNearestNeighbor", **sampling)


def indexing():
    x = real(3, 4, 5, 6)
    yield case("SLICE", [x, [0, 1, 2, 3], [2, -1, 3, 1]])
    for begin, end, steps, masks in [
        ([0, -3, 4, 1], [9, -1, 0, 6], [2, 1, -2, 3], {}),
        ([1, 2], [2, 1], [1, -1], {"beginMask": 2, "endMask": 3}),
        ([-1, 2, 0], [0, 3, 4], [1, 1, 2], {"shrinkAxisMask": 3}),
        ([0, 1], [0, 4], [1, 1], {"ellipsisMask": 1}),
        ([1, 0, 0, 2], [3, 0, 0, 3], [1] * 4, {"newAxisMask": 2, "ellipsisMask": 4}),
        ([1, 1, 2, 3], [1, 2, 2, 2], [1] * 4, {"offset": True}),
    ]:
        yield case("STRIDED_SLICE", [x, begin, end, steps], "StridedSlice", **masks)
    yield case("REVERSE_V2", [x, [1, 2]])
    yield case("GATHER", [x, whole(2, 3, low=0, high=5)], "Gather", axis=-2)
    yield case("GATHER", [x, whole(3, 2, low=0, high=5)], "Gather", axis=2, batchDims=-1)
    yield case("EMBEDDING_LOOKUP", [whole(4, low=0, high=7), weights(7, 3)])
    yield case("GATHER_ND", [x, whole(5, 2, low=0, high=3)])
    yield case("SCATTER_ND", [whole(9, 2, low=0, high=2), real(9, 3), [2, 2, 3]])
    yield case("DYNAMIC_UPDATE_SLICE", [x, real(3, 2, 2, 1), Tensor(np.int32([1, 1, 9, -2]))])
    for axis in (-1, 1):
        yield case("ONE_HOT", [whole(3, 4, low=-1, high=6), 5, 2.0, -1.0], "OneHot", axis=axis)
    yield case("RANGE", [9, -2, -3], gives="int32")
    yield case("RANGE", [0.0, 0.7, 0.1])


def selection():
    yield case("TOPK_V2", [whole(3, 9, low=0, high=4), 5], gives=["int32", "int32"])
    yield case("WHERE", [flags(3, 4)], gives="int64")
    corners = RANDOM.integers(0, 3, (30, 2))
    boxes = Tensor(np.hstack([corners, corners + RANDOM.integers(1, 4, (30, 2))]).astype("f"))
    for most in (3, 40):  # Whole corners make overlaps of exactly one half.
        inputs = [boxes, real(30), most, 0.5, -1.0]
        yield case("NON_MAX_SUPPRESSION_V4", inputs, gives=["int32", "int32"])
        yield case("NON_MAX_SUPPRESSION_V5", [*inputs, 0.0], gives=["int32", "float32", "int32"])
    # The fast kind must fill its lists here, since LiteRT leaves their ends uninitialised.
    for regular, floor in (False, 0.5), (True, 0.5), (True, 7.0):
        settings = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
        settings |= {"nms_score_threshold": floor, "nms_iou_threshold": 0.3, "num_classes": 3}
        settings |= {"max_detections": 10, "max_classes_per_detection": 1}
        settings |= {"use_regular_nms": regular, "detections_per_class": 4}
        inputs = [real(1, 40, 4), real(1, 40, 4), positive(40, 4).array]
        outputs, packed = [computed() for _ in range(4)], bytes(flexbuffers.Dumps(settings))
        yield Operator("TFLite_Detection_PostProcess", inputs, packed, outputs)


def lstm(*, time_major=False, extras=False, coupled=False):
    """`extras` are peepholes, clipping, a projection and layer normalisation."""
    units, width = 6, 3 if extras else 6

    def each_gate(*shape, count=4, given=True):
        return [weights(*shape) if given and (n or not coupled) else None for n in range(count)]

    inputs = [real(5, 2, 4), *each_gate(units, 4), *each_gate(units, width)]
    inputs += [*each_gate(units, count=3, given=extras), *each_gate(units)]
    inputs += [weights(width, units), weights(width)] if extras else [None, None]
    batch = 2 if time_major else 5
    inputs += [variable(batch, width), variable(batch, units), *each_gate(units, given=extras)]
    settings = {"fusedActivationFunction": TANH, "cellClip": 0.9 * extras, "projClip": 1.2 * extras}
    table = "UnidirectionalSequenceLSTM"
    return case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, timeMajor=time_major, **settings)


def recurrent():
    yield lstm()
    yield lstm(time_major=True, extras=True)
    yield lstm(coupled=True, extras=True)
    inputs = [real(2, 5, 4), weights(3, 4), weights(3, 3), weights(3), variable(2, 3)]
    yield case("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, "SequenceRNN", fusedActivationFunction=TANH)


FAMILIES = elementwise, windows, reductions, shapes, indexing, selection, recurrent
CASES = [operator for family in FAMILIES for operator in family()]
