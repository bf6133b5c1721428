import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.onnx.calls import Call, noise
from tests.matching import assert_matches
from tilert import ModelError, UnsupportedError

SIZES = {"a": 2, "b": 3, "c": 1, "D": 4, "e": 0}


@given(data=st.data())
def test_einsum_matches_numpy(data):
    terms = data.draw(st.lists(st.text("aabbcDDe", max_size=3), min_size=1, max_size=4))
    batch = st.sampled_from([(), (3,), (2, 1), (2, 3)] if data.draw(st.booleans()) else [()])
    inputs = [
        noise(*data.draw(batch), *map(SIZES.get, term), seed=seed)
        for seed, term in enumerate(terms)
    ]
    equation = ", ".join(f"...{term}" for term in terms)
    if data.draw(st.booleans()):
        letters = data.draw(st.permutations(sorted(set("".join(terms)))))
        equation += " -> " + "".join(letters[data.draw(st.integers(0, 2)) :]) + "..."
    actual = Call("Einsum", *inputs, equation=equation).run()
    assert_matches(actual, np.asarray(np.einsum(equation, *inputs)))


@pytest.mark.parametrize("equation", ["ij", "ijk,jk", "ij,ij", "ij,jk->z", "ij,jk->ii", "i.j,jk"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(ModelError):
        Call("Einsum", noise(2, 3), noise(3, 4), equation=equation).run()


def test_an_equation_of_a_million_letters_is_refused():
    with pytest.raises(ModelError, match="at most one ellipsis"):
        Call("Einsum", noise(2), equation="i" * 10**6 + "?").run()


def test_an_einsum_of_too_many_operands_is_refused():
    with pytest.raises(UnsupportedError, match="at most 64 operands"):
        Call("Einsum", *[noise(2)] * 65, equation=",".join("i" * 65)).run()


def test_integers_of_less_than_a_byte_multiply():
    a = np.array([[1, -2], [0, 1]], ml_dtypes.int4)
    assert Call("MatMul", a, a).run().tolist() == [[1, -4], [0, 1]]


def test_gemm_of_integers_is_exact_and_takes_fractional_factors():
    a, b, c = np.array([[2**30 + 1, 1]]), np.array([[2**30 + 1], [2]]), np.array([4])
    assert Call("Gemm", a, b, c).run().item() == (2**30 + 1) ** 2 + 6
    assert Call("Gemm", a % 8, b % 8, c, alpha=2.0, beta=0.5).run().item() == 8


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((2, 0), (0, 3)), ((0, 2, 3), (3,)), ((3,), (2, 1, 3, 4))]
)
def test_matmul_takes_vectors_and_empty_axes(left, right):
    a, b = noise(*left), noise(*right)
    assert_matches(Call("MatMul", a, b).run(), np.asarray(a @ b))


@pytest.mark.parametrize("length", [5, 8, 13])
@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_dft_cuts_and_pads_as_numpy_does(length, inverse, onesided):
    x = noise(8, 3, 1 if onesided and not inverse else 2)
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    transform = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    y = transform(signal, length, 0)
    expected = np.stack([y.real, y.imag] if np.iscomplexobj(y) else [y], -1).astype(np.float32)
    assert_matches(Call("DFT", x, length, 0, inverse=inverse, onesided=onesided).run(), expected)


@pytest.mark.parametrize(
    "call",
    [
        Call("STFT", noise(2, 50, 1), 7, noise(12)),
        Call("STFT", noise(2, 50, 1), 3, None, 9, onesided=0),
        Call("MelWeightMatrix", 40, 512, 16000, np.float32(20), np.float32(7600)),
        Call("Attention", noise(2, 6, 3, 4), *noise(2, 2, 2, 5, 4), opset=23, softcap=0.5),
    ],
)
def test_spectra_and_attention_match_onnx_runtime(call):
    call.assert_as_onnx_runtime(np.float32)
