"""Whole models, in which kernels read views, weights of any form, and each other's results."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilert
from tests.formats.onnx.calls import Call, noise
from tests.matching import assert_matches, assert_same_bits
from tests.planning import FUSING_HERE
from tests.random_models import RandomModel


@settings(max_examples=2 * settings.default.max_examples)
@given(st.integers(0, 2**32), st.data())
def test_any_cut_and_instruction_set_gives_the_reference_s_answer_and_the_same_bits(seed, data):
    drawn = RandomModel(seed)
    model, results = tilert.load(drawn.proto()), []
    feeds = [drawn.feeds() for _ in range(3 if drawn.has_free_sizes else 1)]
    for cap in None, data.draw(st.sampled_from([100, 700, 5000])):
        with pytest.MonkeyPatch.context() as patch:
            if FUSING_HERE:
                patch.setenv("TILERT_ISA", data.draw(st.sampled_from(FUSING_HERE)))
            with tilert.Session(model, workers=0, max_tile_elements=cap) as session:
                results.append([session.run(inputs) for inputs in feeds])
    for inputs, whole, cut in zip(feeds, *results, strict=True):
        for name, expected in tilert.reference.run(model, inputs).items():
            assert_matches(whole[name], expected)
            assert_same_bits(cut[name], whole[name])


@pytest.mark.parametrize("columns", [25, 65, 128, 250])
@pytest.mark.parametrize(("kind", "dtype"), [("MatMul", "float32"), ("MatMulInteger", "uint8")])
def test_one_row_times_a_wide_matrix_that_is_an_input(kind, dtype, columns):
    row, matrix = noise(1, 12, dtype=dtype), noise(12, columns, dtype=dtype)
    with tilert.Session(Call(kind, row, matrix).model(), workers=0) as session:
        (y,) = session.run((row, matrix)).values()
    assert_matches(y, (row.astype(np.float64) @ matrix).astype(y.dtype))
