"""The numbers of TFLite's schema: operators, types, and the layout of each table of options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tilert.dtypes import TEXT, DType

_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY
    STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP STABLEHLO_CONCATENATE
    STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE STABLEHLO_CUSTOM_CALL
    STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
    STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH
    STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE
    STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA STABLEHLO_DOT_GENERAL
    STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT
    STABLEHLO_CBRT STABLEHLO_CASE
"""
OPERATORS = dict(enumerate(_OPERATORS.split()))

TYPES: dict[int, DType] = {
    0: np.dtype("float32"),
    1: np.dtype("float16"),
    2: np.dtype("int32"),
    3: np.dtype("uint8"),
    4: np.dtype("int64"),
    5: TEXT,
    6: np.dtype("bool"),
    7: np.dtype("int16"),
    9: np.dtype("int8"),
    10: np.dtype("float64"),
    12: np.dtype("uint64"),
    15: np.dtype("uint32"),
    16: np.dtype("uint16"),
    18: np.dtype(ml_dtypes.bfloat16),
}

PACKED_TYPES: dict[int, tuple[DType, int]] = {
    17: (np.dtype("int8"), 4),
    19: (np.dtype("int8"), 2),
    20: (np.dtype("uint8"), 4),
}
"""Types of weights that share bytes, lowest bits first: what each is widened to, and its bits."""

OTHER_TYPES = {8: "complex64", 11: "complex128", 13: "resource", 14: "variant"}


class Field(NamedTuple):
    name: str
    """The importer's keyword. Empty for a field that cannot change a result here."""
    code: str = "i"
    """A code of the `struct` module, or "[i]" for a vector of integers."""
    choices: Mapping[int, Any] | None = None
    """For an enumeration, the values that tilert supports, and what the importer gets."""
    default: int | None = 0


def _flag(name: str) -> Field:
    return Field(name, "?")


_ACTIVATION = Field("activation", "b", dict(enumerate([None, "relu", "relu1", "relu6", "tanh"])))
_PADDING = Field("padding", "b", {0: "same", 1: "valid"})
_STRIDES = Field("stride_w"), Field("stride_h")
_DILATIONS = Field("dilation_w", default=1), Field("dilation_h", default=1)
_CLIPS = Field("cell_clip", "f"), Field("projection_clip", "f")
_SAMPLING = _flag("align_corners"), _flag("half_pixel_centers")

_INTEGER_DETAIL = Field("")
"""How integer kernels round and accumulate. tilert computes the real values that they aim at."""
_RESTATED = Field("")
"""A size or type that the operator's tensors also give. As in LiteRT, theirs is the one used."""

OPTIONS: dict[int, tuple[Field, ...]] = {
    1: (_PADDING, *_STRIDES, _ACTIVATION, *_DILATIONS, _INTEGER_DETAIL),
    2: (_PADDING, *_STRIDES, _RESTATED, _ACTIVATION, *_DILATIONS),
    5: (_PADDING, *_STRIDES, Field("filter_w"), Field("filter_h"), _ACTIVATION),
    8: (
        _ACTIVATION,
        Field("weights_format", "b"),
        _flag("keep_num_dims"),
        _INTEGER_DETAIL,
        _INTEGER_DETAIL,
    ),
    9: (Field("beta", "f"),),
    10: (Field("axis"), _ACTIVATION),
    11: (_ACTIVATION, _INTEGER_DETAIL),
    12: (_ACTIVATION,),
    13: (Field("radius"), Field("bias", "f"), Field("alpha", "f"), Field("beta", "f")),
    15: (_RESTATED, _RESTATED, *_SAMPLING),
    17: (Field("new_shape", "[i]"),),
    19: (Field("block_size"),),
    21: (_ACTIVATION,),
    23: (Field("axis"), Field("batch_dims")),
    27: (_flag("keep_dims"),),
    28: (_ACTIVATION, _INTEGER_DETAIL),
    29: (_ACTIVATION,),
    30: (Field("squeeze_dims", "[i]"),),
    31: (_flag("time_major"), _ACTIVATION, _INTEGER_DETAIL),
    32: (
        *(Field(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink")),
        _flag("offset"),
    ),
    35: (Field("num_splits"),),
    37: (_RESTATED, _RESTATED),
    40: (_RESTATED,),
    49: (_PADDING, *_STRIDES, _ACTIVATION, _INTEGER_DETAIL),
    55: (_RESTATED,),
    57: (_RESTATED,),
    59: (Field("values_count"), Field("axis")),
    61: (Field("axis"),),
    64: (Field("num"), Field("axis")),
    71: (_ACTIVATION, *_CLIPS, _flag("time_major"), _INTEGER_DETAIL, _flag("diagonal_recurrence")),
    74: _SAMPLING,
    75: (Field("alpha", "f"),),
    77: (Field("mode", "b", {0: "reflect", 1: "symmetric"}),),
    79: (Field("num_splits"),),
    92: (Field("then_subgraph"), Field("else_subgraph")),
    93: (Field("condition_subgraph"), Field("body_subgraph")),
    94: (Field("block_size"),),
    101: (_flag("adj_x"), _flag("adj_y"), _INTEGER_DETAIL),
    102: (_flag("exclusive"), _flag("reverse")),
    106: (
        _PADDING,
        Field("stride_d"),
        *_STRIDES,
        _ACTIVATION,
        Field("dilation_d", default=1),
        *_DILATIONS,
    ),
    114: (Field("seed", "q"), Field("seed2", "q")),
    116: (_flag("approximate"),),
}
"""The fields of each member of the union BuiltinOptions, by slot."""

_FOR_DELEGATES = Field("")
"""A composite's name, attributes and version, which tell a delegate what it may replace."""

OPTIONS_2: dict[int, tuple[Field, ...]] = {
    21: (_FOR_DELEGATES, Field("decomposition_subgraph"), *[_FOR_DELEGATES] * 3),
}
"""The same for the union BuiltinOptions2, which newer operators use."""
