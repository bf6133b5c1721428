"""Small models that reach every family of kernels, with the digests of their outputs.

Each digest was seen on AVX-512, AVX2 and NEON. A change that rounds differently must replace it:
the failing test shows the new one. Then run `make test-arm`, to see that NEON still agrees.
"""

import re
from hashlib import sha256
from math import prod
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper, parser

TENSOR = re.compile(r"(\w+)\[([\d, ]+)\] (\w+)")


class Case(NamedTuple):
    digest: str
    inputs: str
    weights: str
    """Declarations such as "float[4, 3] w". Their numbers are made up from their names."""
    outputs: str
    nodes: str

    def model(self):
        model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
            case ({self.inputs}) => ({self.outputs}) {{ {self.nodes} }}""")
        for name, cells in _made_up(self.weights).items():
            if cells.dtype.kind == "f" and cells.ndim > 1:  # Layers then keep their inputs' size.
                cells = cells * cells.dtype.type(1 / np.sqrt(prod(cells.shape[1:])))
            model.graph.initializer.append(numpy_helper.from_array(cells, name))
        return model

    def feeds(self):
        return _made_up(self.inputs)


def _made_up(declarations):
    """Bytes, or floats from -2 to 2. NumPy's distributions may differ by version; its bits not."""
    arrays = {}
    for kind, sizes, name in TENSOR.findall(declarations):
        dtype = np.dtype({"float": "float32"}.get(kind, kind))
        shape = [int(size) for size in sizes.split(",")]
        bits = np.random.PCG64(list(name.encode())).random_raw(prod(shape)).reshape(shape)
        cells = (bits >> np.uint64(40)) / 2**22 - 2 if dtype.kind == "f" else bits
        arrays[name] = cells.astype(dtype)
    return arrays


def digest_of(outputs):
    """A NaN's sign and payload differ between CPUs, so no case has one."""
    assert all(np.isfinite(x).all() and x.any() for x in outputs.values())
    return sha256(b"".join(x.tobytes() for x in outputs.values())).hexdigest()[:16]


SAME = "pads = [1, 1, 1, 1]"
HALVED = "kernel_shape = [2, 2], strides = [2, 2]"
UNARY = "Exp Sigmoid Tanh Erf Sin Cos Tan Atan Sinh Cosh Asinh Softplus Elu Mish Softmax LogSoftmax"
WITHIN_ONE = "Asin Acos Atanh"


def _functions(x):
    """Nodes that join every elementary function of `x` as `all_x`."""
    calls = [f"{op}({x})" for op in UNARY.split()]
    calls += [f"{op}(unit_{x})" for op in WITHIN_ONE.split()]
    calls += [f"Log(big_{x})", f"Acosh(big_{x})", f"Pow(big_{x}, unit_{x})", f"Sin(huge_{x})"]
    names = [f"{x}_{number}" for number in range(len(calls))]
    return (
        f"unit_{x} = Softsign({x}) size_{x} = Abs({x}) big_{x} = Exp(size_{x}) "
        f"square_{x} = Mul(big_{x}, big_{x}) huge_{x} = Exp(square_{x}) "
        + " ".join(f"{name} = {call}" for name, call in zip(names, calls, strict=True))
        + f" all_{x} = Concat<axis = 0>({', '.join(names)}) "
    )


CASES = {
    "convolutions": Case(
        "240c43aa19cbdd8e",
        "float[1, 3, 56, 56] x",
        """float[32, 3, 7, 7] stem, float[32, 32, 3, 3] large, float[64, 32, 3, 3] middle,
        float[40, 64, 3, 3] small, float[64, 64, 3, 3] tiny, float[40, 1, 3, 3] depthwise,
        float[40, 1, 5, 5] dilated, float[40, 5, 2, 2] up, float[40] scale, float[40] shift,
        float[10, 40] classes, float[24, 8, 3, 3] grouped""",
        "float[] logits, float[] mask, float[] deep, float[] groups",
        f"""a = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, stem) b = Relu(a)
        c = Conv<{SAME}>(b, large) d = MaxPool<{HALVED}>(c) groups = Conv<group = 4>(d, grouped)
        e = Conv<{SAME}>(d, middle) f = AveragePool<{HALVED}>(e) g = Conv<{SAME}>(f, small)
        fewer = MaxPool<{HALVED}, ceil_mode = 1>(f) deep = Conv<{SAME}>(fewer, tiny)
        h = Conv<group = 40, {SAME}>(g, depthwise) i = HardSwish(h)
        twice = Constant<value_floats = [1.0, 1.0, 3.0, 3.0]>()
        j = Resize<mode = "cubic">(i, , twice) k = InstanceNormalization(j, scale, shift)
        l = Conv<group = 40, dilations = [2, 2], pads = [4, 4, 4, 4]>(k, dilated)
        m = LRN<size = 3>(l) n = ConvTranspose<strides = [2, 2]>(m, up) mask = Softmax<axis = 1>(n)
        o = GlobalAveragePool(l) p = Flatten(o) q = Gemm<transB = 1>(p, classes)
        logits = Softmax(q)""",
    ),
    "attention": Case(
        "78e8e3ba27546c8a",
        "float[1, 203, 48] x, float[1, 1, 48] token",
        """float[48, 48] w, float[48, 4] down, float[4, 48] up, float[48, 300] wide, float[48] gain,
        float[48, 48] query""",
        "float[] words, float[] step",
        """change = MatMul(down, up) merged = Add(w, change) a = LayerNormalization(x, gain)
        q = MatMul(a, query) k = MatMul(a, merged)
        b = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, a)
        c = Gelu(b) d = MatMul(c, wide) words = Softmax(d)
        one = MatMul(token, query) step = com.microsoft.MultiHeadAttention<num_heads = 2>(one, k, a)
        """,
    ),
    "recurrences": Case(
        "8b9f619a60e0025e",
        "float[30, 2, 12] x",
        """float[2, 80, 12] w, float[2, 80, 20] r, float[2, 160] b, float[1, 210, 12] gru_w,
        float[1, 210, 70] gru_r""",
        "float[] lstm, float[] gru, float[] totals",
        """lstm = LSTM<hidden_size = 20, direction = "bidirectional">(x, w, r, b)
        gru = GRU<hidden_size = 70>(x, gru_w, gru_r) time = Constant<value_int = 0>()
        totals = CumSum(gru, time)""",
    ),
    "8 bits": Case(
        "f60c61fb6e621f19",
        "float[1, 24, 9, 9] x, float[7, 100] rows",
        "int8[20, 24, 3, 3] filters, int8[100, 37] matrix",
        "float[] image, float[] products",
        f"""step = Constant<value_float = 0.016>() coarse = Constant<value_float = 0.4>()
        zero = Constant<value = uint8 {{120}}>() a = QuantizeLinear(x, step, zero)
        b = DequantizeLinear(a, step, zero) w = DequantizeLinear(filters, step)
        c = Conv<{SAME}>(b, w) d = QuantizeLinear(c, coarse, zero)
        image = DequantizeLinear(d, coarse, zero)
        e, scale, offset = DynamicQuantizeLinear(rows) f = MatMulInteger(e, matrix, offset)
        g = Cast<to = 1>(f) products = Mul(g, scale)""",
    ),
    "4 bits and float16": Case(
        "a112f211bd589697",
        "float[9, 128] x, float[1, 128] row, float16[9, 128] half",
        "uint8[37, 4, 16] codes, float[148] scales, float16[128, 37] halves",
        "float[] many_0, float[] one_0, float[] many_4, float[] one_4, float16[] narrow",
        "a = MatMul(half, halves) narrow = Tanh(a) "
        + " ".join(
            f"""{name}_{level} = com.microsoft.MatMulNBits
            <K = 128, N = 37, bits = 4, block_size = 32, accuracy_level = {level}>
            ({source}, codes, scales)"""
            for name, source in (("many", "x"), ("one", "row"))
            for level in (0, 4)
        ),
    ),
    "functions": Case(
        "98e1b99347d872f7",
        "float[3, 50] x, double[3, 50] z",
        "",
        "float[] all_x, double[] all_z",
        _functions("x") + _functions("z"),
    ),
    "constants": Case(
        "32c8f2e1a5ca12d9",
        "float[1, 1] x, double[1, 1] z",
        """float[300] row, double[300] long_row, float[1, 6, 30, 30] image,
        float[6, 1, 3, 3] depthwise, float[70, 6, 3, 3] filters, double[80, 80] matrix""",
        "float[] narrow, double[] wide, float[] convolved, double[] product",
        _functions("row")
        + _functions("long_row")
        + """narrow = Mul(x, all_row) wide = Mul(z, all_long_row)
        a = Conv<group = 6>(image, depthwise) b = Conv(a, filters) c = ReduceL2(b) d = Div(b, c)
        convolved = Mul(x, d) e = MatMul(matrix, matrix) product = Mul(z, e)""",
    ),
    "noise and long sums": Case(
        "66fd2f32849010a5",
        "float[3, 70000] x, float[70000, 2] z",
        "",
        "float[] noise, float[] mean, float[] product, int32[] whole",
        """noise = RandomNormalLike<seed = 1.0>(x) mean = ReduceMean(x) product = MatMul(x, z)
        huge = Constant<value_float = 2e9>() scaled = Mul(z, huge) whole = Cast<to = 6>(scaled)""",
    ),
}
