"""Restoration and audio models as PyTorch exports them, with free sizes."""

import numpy as np
import onnxruntime
import pytest

import tilert
from tests.matching import assert_matches, assert_same_bits

HOUR = 57_600_000
SLOW = pytest.mark.slow
"""These have many different kernels to compile."""


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("swinir", (1, 3, 200, 264)),
        ("sr_attention", (1, 4, 512, 768)),
        ("tasnet_cln", (1, 1, 400_000)),
        ("demucs_lstm", (1, 1, 2_560_000)),
        ("lstm", (3, 2000, 64)),
        pytest.param("swinir_dynamo", (1, 3, 200, 264), marks=SLOW),
        pytest.param("tasnet", (1, 1, 400_000), marks=SLOW),
        pytest.param("restormer", (1, 3, 320, 424), marks=SLOW),
        pytest.param("nafnet", (1, 3, 400, 528), marks=SLOW),
        pytest.param("span", (1, 3, 201, 263), marks=SLOW),
        pytest.param("rrdb_x2", (1, 3, 200, 262), marks=SLOW),
        pytest.param("smp_unet", (1, 4, 512, 640), marks=SLOW),
        pytest.param("monai_unet", (1, 1, 96, 64, 128), marks=SLOW),
        pytest.param("nearest_x4", (1, 3, 401, 263), marks=SLOW),
    ],
)
def test_it_matches_onnx_runtime_with_the_same_bits_under_a_limit(models, name, shape):
    path, x = models / "exported" / f"{name}.onnx", np.random.default_rng(0).random(shape, "f")
    peer = onnxruntime.InferenceSession(path)
    (expected,) = peer.run(None, {peer.get_inputs()[0].name: x})
    with tilert.Session(path, workers=0) as roomy:
        assert_matches(whole := roomy.run(x)[0], expected, 1e-3)
    with tilert.Session(path, workers=2, memory_limit="16MiB") as tight:
        assert_same_bits(tight.run(x)[0], whole)


@pytest.mark.parametrize(
    ("name", "shape", "gibibytes"),
    [
        ("swinir_dynamo", (1, 3, 3000, 4000), 3.5),
        ("sr_attention", (1, 4, 6144, 6144), 0.5),
        ("tasnet", (1, 1, HOUR), 6.5),
        ("demucs_lstm", (1, 1, HOUR), 1),
    ],
)
def test_a_large_input_needs_little_disk(models, name, shape, gibibytes):
    path = models / "exported" / f"{name}.onnx"
    plan = tilert.Session(path, workers=2, memory_limit="256MiB").plan(shape)
    assert plan.peak_bytes <= 256 << 20
    assert plan.disk_bytes <= gibibytes * 2**30
