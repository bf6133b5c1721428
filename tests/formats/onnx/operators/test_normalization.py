import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import Call, Stored, noise
from tests.matching import assert_matches
from tilert.formats import open_model
from tilert.graph.core import ancestors
from tilert.ops.base import TensorSpec

X = noise(2, 6, 5, 4)


def parameters(*shape):
    """A scale, a bias, a mean and a variance."""
    return [np.abs(noise(*shape, seed=seed)) for seed in range(4)]


@pytest.mark.parametrize(
    "call",
    [
        Call("BatchNormalization", X, *parameters(6, 5, 4), spatial=0, opset=7),
        Call("BatchNormalization", noise(3, 6), *parameters(6), epsilon=0.1),
        Call("BatchNormalization", X, *parameters(6), training_mode=1, momentum=0.7, outputs=3),
        Call("InstanceNormalization", noise(2, 6, 3, 4, 5), *parameters(6)[:2]),
        Call("GroupNormalization", X, *parameters(6)[:2], num_groups=1),
        Call("GroupNormalization", X, *parameters(6)[:2], num_groups=3, epsilon=0.1),
        Call("LayerNormalization", X, noise(5, 4), axis=2, outputs=3),
        Call("RMSNormalization", X, noise(4), axis=1, opset=23),
        Call("MeanVarianceNormalization", X, axes=[1, 3]),
        Call("LpNormalization", X, axis=0, p=1),
        Call("LRN", X, size=5, alpha=0.5, beta=0.5, bias=2.0),
        Call("LRN", X, size=15, alpha=0.5),
    ],
)
def test_norms_match_onnx_runtime(call):
    call.assert_as_onnx_runtime()


def test_group_norm_of_opset_18_has_parameters_for_each_group():
    scale, bias = parameters(3)[:2]
    old = Call("GroupNormalization", X, scale, bias, num_groups=3, opset=18)
    new = Call("GroupNormalization", X, scale.repeat(2), bias.repeat(2), num_groups=3)
    assert_matches(old.run(), new.run())


@pytest.mark.parametrize(
    ("op_type", "size", "attributes"),
    [
        ("InstanceNormalization", 6, {}),
        ("GroupNormalization", 6, {"num_groups": 2}),
        ("LayerNormalization", 4, {}),
    ],
)
def test_a_large_mean_does_not_swamp_the_variance(op_type, size, attributes):
    def normalised(x):
        return Call(op_type, x, *parameters(size)[:2], **attributes).run()

    x = np.round(X * 8)
    assert_matches(normalised(x + 4096), normalised(x))
    assert normalised(x[:0]).shape == (0, 6, 5, 4)


def test_lp_normalization_takes_huge_tiny_and_zero_rows():
    x = np.array([[3e30, 4e30], [3e-30, 4e-30], [0, 0]], np.float32)
    expected = np.array([[0.6, 0.8], [0.6, 0.8], [0, 0]], np.float32)
    assert_matches(Call("LpNormalization", x).run(), expected)


@pytest.mark.parametrize(("groups", "is_group_norm"), [(1, True), (3, True), (4, False)])
def test_an_exported_group_norm_never_reshapes_the_image(groups, is_group_norm):
    grouped = Call("Reshape", X, Stored([0, groups, -1]))
    normalised = Call("InstanceNormalization", grouped, *map(Stored, parameters(groups)[:2]))
    call = Call("Reshape", normalised, Stored(X.shape))
    call.assert_as_onnx_runtime()

    graph = open_model(call.model()).trace([TensorSpec(X.shape, X.dtype)])
    large = [x for x in ancestors(graph.outputs.values()) if x.spec.size == X.size]
    assert all(x.shape == X.shape for x in large) == is_group_norm


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Call("BatchNormalization", X, *parameters(5)), "must have shape"),
        (Call("GroupNormalization", X, *parameters(6)[:2], num_groups=4), "groups"),
        (Call("LayerNormalization", X, noise(3, 1, 1, 1, 1)), "stretch"),
        (Call("LpNormalization", X, p=3), "1 or 2"),
    ],
)
def test_bad_nodes_are_refused(call, message):
    with pytest.raises(tilert.ModelError, match=message):
        call.run()


@pytest.mark.parametrize("size", [12, 13, 47, 2**17 + 1])
def test_a_wide_local_response_is_right_and_takes_few_nodes(size):
    x = noise(1, 2**16 if size > 100 else 40, 2, 1)
    call = Call("LRN", x, size=size, alpha=2.0, beta=1.0)
    totals = np.cumsum(np.pad(x.astype(float) ** 2, [(0, 0), (1, 0), (0, 0), (0, 0)]), 1)
    channels = np.arange(x.shape[1])
    low, high = (np.clip(channels + n, 0, x.shape[1]) for n in (-((size - 1) // 2), size // 2 + 1))
    expected = x / (1 + 2 / size * (totals[:, high] - totals[:, low]))
    model = open_model(call.model())
    assert len(ancestors(model.trace([TensorSpec(x.shape, x.dtype)]).outputs.values())) < 100
    with tilert.Session(model, workers=0) as session:
        assert_matches(*session.run(x).values(), expected.astype(np.float32))
