"""The random operators have their distributions. All draws are seeded, so no test is flaky."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy import stats

import tilert
from tests.formats.onnx.calls import Call, Stored, floats, noise
from tests.matching import assert_matches
from tilert import ModelError

COUNT = 40_000
LIKE = np.zeros((COUNT // 8, 8), np.float32)
UNLIKELY = 1e-4
"""A check fails if the right distribution would stray so far with less than this chance. There are
some 25 checks, so a sound generator fails one of them for about one seed in 400."""


def drawn(call, *types):
    """The outputs of a Session, which the reference agrees with."""
    model = call.model(*types)
    with tilert.Session(model, workers=0, kernels="numpy", seed=0) as session:
        outputs = list(session.run(call.inputs).values())
    expected = tilert.reference.run(model, call.inputs, seed=0).values()
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_matches(actual, wanted)
    return outputs if len(outputs) > 1 else outputs[0]


@pytest.mark.parametrize(
    ("call", "dtype", "distribution"),
    [
        (Call("RandomNormal", shape=LIKE.shape), "f4", stats.norm()),
        (Call("RandomNormalLike", LIKE, mean=3.0, scale=0.5), "f4", stats.norm(3, 0.5)),
        (Call("RandomUniform", shape=LIKE.shape, dtype=TensorProto.DOUBLE), "f8", stats.uniform()),
        (Call("RandomUniformLike", LIKE > 0, dtype=1, low=-2.0), "f4", stats.uniform(-2, 3)),
        (Call("RandomUniformLike", LIKE, low=-3e38, high=3e38), "f4", stats.uniform(-3e38, 6e38)),
    ],
)
def test_cells_are_independent_and_have_their_distribution(call, dtype, distribution):
    y = drawn(call, dtype)
    assert (y.shape, y.dtype) == (LIKE.shape, dtype)
    y = y.astype(float)
    assert stats.kstest(y.ravel(), distribution.cdf).pvalue > UNLIKELY
    for earlier, later in (y[:-1], y[1:]), (y[:, :-1], y[:, 1:]):
        assert stats.pearsonr(earlier.ravel(), later.ravel()).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("f2", 0, 1), (ml_dtypes.bfloat16, -1, 0), ("f4", 2**23, 2**23 + 2)]
)
def test_no_uniform_number_is_rounded_up_to_the_end_of_its_range(dtype, low, high):
    y = drawn(Call("RandomUniformLike", LIKE.astype(dtype), low=float(low), high=float(high)))
    assert y.dtype == dtype
    assert low <= y.min() < y.max() < high


@pytest.mark.parametrize("shape", [(), (1,), (5, 1, 1), (3, 0)])
def test_any_shape_is_filled(shape):
    y = drawn(Call("RandomNormalLike", np.zeros(shape, np.float32)))
    assert (y.shape, len(np.unique(y))) == (shape, y.size)


def test_bernoulli_gives_one_with_the_chance_in_each_cell():
    chances = np.tile(floats(0, 0.1, 0.7, 1), (COUNT, 1))
    y = drawn(Call("Bernoulli", chances, dtype=TensorProto.INT64), "i8")
    assert set(y.flat) == {0, 1}
    for ones, chance in zip(y.sum(0), chances[0], strict=True):
        assert stats.binomtest(ones, COUNT, float(chance)).pvalue > UNLIKELY


def test_multinomial_draws_by_the_softmax_of_the_finite_logits():
    logits = np.stack([np.log(floats(1, 2, 3, 4)), floats(1e30, -np.inf, np.nan, 1e30)])
    y = drawn(Call("Multinomial", logits, sample_size=COUNT), "i4")
    assert (y.shape, y.dtype, set(y[1])) == ((2, COUNT), np.int32, {0, 3})
    assert stats.chisquare(np.bincount(y[0]), np.arange(1, 5) * COUNT / 10).pvalue > UNLIKELY
    assert stats.binomtest(np.count_nonzero(y[1]), COUNT).pvalue > UNLIKELY


@pytest.mark.parametrize(("rate", "ratio"), [(None, 0.5), (np.float32(0.25), 0.25)])
def test_dropout_in_training_drops_its_share_and_scales_the_rest(rate, ratio):
    x = noise(COUNT)
    y, kept = drawn(Call("Dropout", x, rate, np.True_, outputs=2), "f4", "?")
    assert_matches(y, np.where(kept, x / (1 - ratio), 0))
    assert stats.binomtest(np.count_nonzero(~kept), COUNT, ratio).pvalue > UNLIKELY


def test_a_model_whose_dropout_never_trains_takes_no_key():
    model = Call("Dropout", noise(3), None, Stored(False)).model()
    assert list(tilert.Session(model).plan().inputs) == ["x0"]
    model.graph.input.append(helper.make_tensor_value_info("x1", TensorProto.BOOL, ()))
    y = tilert.reference.run(model, {"x0": np.ones(3, "f"), "x1": True}, seed=0)[0]
    assert set(y) <= {0, 2}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("RandomNormalLike", np.arange(3)), "floats, not int64"),
        (Call("RandomUniform", shape=[2, -1]), "negative size"),
        (Call("Multinomial", noise(3)), "a row for each batch"),
        (Call("Multinomial", noise(2, 3), sample_size=-1), "-1 samples"),
        (Call("Dropout", noise(3), np.float32(1), np.True_), "below 1"),
    ],
)
def test_bad_nodes_are_refused(call, message):
    with pytest.raises(ModelError, match=message):
        drawn(call, "f4")
