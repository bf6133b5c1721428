import numpy as np
import pytest

from tests.formats.tflite.cases import real
from tests.formats.tflite.files import Operator, computed, write
from tests.matching import assert_matches
from tests.running import run_everywhere


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((2, 1, 9000), [1, 16384]), ((5, 6), [8192, 4]), ((2, 5, 11), [2, 8]), ((1, 7), [4, 8])],
)
def test_a_spectrum_of_any_length_matches_numpy(shape, lengths):
    x, spectrum, parts = real(*shape), computed("complex64"), [computed(), computed()]
    operators = [
        Operator("RFFT2D", [x, lengths], outputs=[spectrum]),
        Operator("REAL", [spectrum], outputs=parts[:1]),
        Operator("IMAG", [spectrum], outputs=parts[1:]),
    ]
    results = run_everywhere(write(([x], operators, parts)), x.array)
    expected = np.fft.rfft2(x.array.astype(np.float64), lengths).astype(np.complex64)
    assert_matches(results[0], expected.real)
    assert_matches(results[1], expected.imag)
