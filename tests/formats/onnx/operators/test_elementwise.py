import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.formats.onnx.calls import Call, Stored, floats, noise
from tests.matching import assert_matches, assert_same_bits
from tests.releases import needs
from tilert import InputError, ModelError

ACTIVATIONS = [
    ("Relu", {}),
    ("Sigmoid", {}),
    ("Erf", {}),
    ("LeakyRelu", {"alpha": 1.5}),
    ("ThresholdedRelu", {"alpha": 0.3}),
    ("Elu", {"alpha": 0.7}),
    ("Selu", {"alpha": 0.7, "gamma": 2.0}),
    ("Celu", {"alpha": 0.7}),
    ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
    ("HardSwish", {}),
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
    ("Softplus", {}),
    ("Softsign", {}),
    ("Mish", {}),
    ("Shrink", {"bias": 0.2, "lambd": 0.8}),
]
every_activation = pytest.mark.parametrize(("op_type", "attributes"), ACTIVATIONS)


@every_activation
def test_activations_match_onnx_runtime(op_type, attributes):
    Call(op_type, noise(5, 40) * 3, **attributes).assert_as_onnx_runtime()


@every_activation
def test_activations_keep_nan_and_do_not_overflow(op_type, attributes):
    y = Call(op_type, floats(np.nan, -200, 200, -1e30, 1e30), **attributes).run()
    assert np.isnan(y[0])
    assert np.isfinite(y[1:]).all()


@every_activation
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_activations_take_scalars_and_empty_tensors(op_type, attributes, shape):
    assert Call(op_type, noise(*shape), **attributes).run().shape == shape


@pytest.mark.parametrize("op_type", ["Gelu", "Mish", "HardSwish", "Softsign"])
def test_a_narrow_float_is_rounded_once(op_type):
    x = noise(500, dtype="float16")
    expected = Call(op_type, x.astype(np.float32)).run().astype(np.float16)
    assert_same_bits(Call(op_type, x).run(), expected)


@pytest.mark.parametrize("place", [0, 7, 16, 34])
@pytest.mark.parametrize("op_type", ["Clip", "Max", "Min"])
def test_nan_spreads_from_any_input_and_any_place(op_type, place):
    x = noise(35)
    x[place] = np.nan
    low, high, nan = np.float32(-1), np.float32(1), np.float32("nan")
    assert np.isnan(Call(op_type, x, low, high).run()).tolist() == np.isnan(x).tolist()
    for others in ((nan, high), (low, nan)):
        assert np.isnan(Call(op_type, noise(35), *others).run()).all()


def test_integer_division_truncates_toward_zero_exactly():
    a, b = np.array([7, -7, 7, -7, 2**62 + 1]), np.array([2, 2, -2, -2, 1])
    assert Call("Div", a, b).run().tolist() == [3, -3, -3, 3, 2**62 + 1]


@pytest.mark.parametrize("exponent", [-1, -0.5, 0, 0.5, 1, 1.7, 2, 3, 4])
@pytest.mark.parametrize("shape", [(), (1, 1, 1)])
def test_constant_powers_match_onnx_runtime(exponent, shape):
    Call("Pow", noise(3, 9), Stored(np.full(shape, exponent, np.float32))).assert_as_onnx_runtime()


def test_a_negative_power_of_an_integer_truncates():
    y = Call("Pow", np.array([2, 1, -1, -1, 3]), np.array([-1, -5, -3, -2, 39])).run()
    assert y.tolist() == [0, 1, -1, 1, 3**39]


@pytest.mark.parametrize("op_type", ["Sum", "Mean", "Max", "Min"])
def test_variadic_operators_broadcast(op_type):
    a, b, c = np.broadcast_arrays(*(inputs := (noise(3, 1), noise(2, 1, 4), noise())))
    expected = getattr(np, op_type.lower())([a, b, c], axis=0)
    assert_matches(Call(op_type, *inputs).run(), expected)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"round_mode": "up"}, [2**-127, 1, 2, 2, 2**127, np.nan]),
        ({"round_mode": "down"}, [2**-127, 1, 1, 1, 2**127, np.nan]),
        ({"round_mode": "nearest", "saturate": 0}, [np.nan, 1, 1, 2, np.nan, np.nan]),
    ],
)
def test_a_cast_to_a_bare_exponent_rounds_as_asked(attributes, expected):
    x = floats(0, 1, 1.25, 1.5, np.inf, np.nan)
    y = Call("Cast", x, to=TensorProto.FLOAT8E8M0, opset=24, **attributes).run(
        ml_dtypes.float8_e8m0fnu
    )
    np.testing.assert_array_equal(y.astype(np.float64), np.array(expected, np.float64))


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4", "uint2"]


@pytest.mark.parametrize("source", NARROW)
def test_every_narrow_type_casts_to_every_other(source):
    needs(onnx="1.20")
    x = np.array([0, 1, 2, 3]).astype(getattr(ml_dtypes, source))
    for target in (*(getattr(ml_dtypes, name) for name in NARROW), np.uint64, np.float16):
        y = Call("CastLike", x, np.zeros(1, target), opset=25).run(target)
        assert (y.dtype, y.astype(np.float32).tolist()) == (target, [0, 1, 2, 3])


def test_a_bit_cast_to_another_width_is_refused():
    needs(onnx="1.21")
    with pytest.raises(ModelError, match="bits"):
        Call("BitCast", noise(3), to=TensorProto.INT64, opset=26).run()


def test_dividing_an_integer_by_zero_is_an_error():
    with pytest.raises(InputError, match="divided by zero"):
        Call("Div", np.array([1, 2]), np.array([1, 0])).run()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (Call("Add", noise(2), noise(3)), ModelError, "broadcast"),
        (Call("Add", noise(2), noise(2, dtype="float64")), ModelError, "one type"),
        (Call("PRelu", noise(3), noise(2, 3)), ModelError, "slope"),
        (Call("Gelu", noise(3), approximate="fast"), ModelError, "fast"),
    ],
)
def test_bad_nodes_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call.run()
