import tracemalloc

import numpy as np
import pytest
from onnx import parser

import tilert
from tests.running import run_everywhere


def pool(node, shape):
    signature = f"(float{list(shape)} x) => (float[{','.join('?' * len(shape))}] y)"
    header = '<ir_version: 9, opset_import: ["": 19]>'
    return parser.parse_model(f"{header} g {signature} {{ y = {node}(x) }}")


@pytest.mark.parametrize("kernels", ["native", "numpy"])
@pytest.mark.parametrize(
    "node",
    [
        "AveragePool<kernel_shape=[40,45]>",
        "AveragePool<kernel_shape=[40,30], strides=[1,9], ceil_mode=1>",
        "AveragePool<kernel_shape=[40,30], strides=[7,9], pads=[3,0,9,8], count_include_pad=1>",
        "MaxPool<kernel_shape=[35,45], strides=[4,1], pads=[1,0,2,0]>",
        "LpPool<kernel_shape=[40,30], strides=[1,9]>",
    ],
)
def test_a_large_window_gives_the_result_of_its_definition(node, kernels):
    x = np.random.default_rng(0).standard_normal((1, 2, 40, 45))
    run_everywhere(pool(node, x.shape), x, kernels=kernels)


@pytest.mark.parametrize("side", [512, 1024])
def test_a_large_window_fits_in_little_memory(side):
    model = pool(f"MaxPool<kernel_shape=[{side},{side}], strides=[512,512]>", (1, 16, 1024, 1024))
    assert tilert.Session(model, workers=2, memory_limit="16MiB").plan().peak_bytes <= 16 << 20


@pytest.mark.parametrize("length", [1, 5, 8, 9, 30, 300_000])
def test_a_mean_leaves_out_the_padding_at_both_ends(length):
    model = pool("AveragePool<kernel_shape=[6], strides=[2], pads=[2,5]>", (1, 1, length))
    with tilert.Session(model, workers=0) as session:
        np.testing.assert_array_equal(session.run(np.ones((1, 1, length)))["y"], 1)


def test_planning_a_mean_takes_no_memory_for_each_sample():
    length = 10_000_000
    model = pool("AveragePool<kernel_shape=[3], pads=[1,1]>", (1, 4, length))
    session = tilert.Session(model, workers=0, memory_limit="32MiB")
    tracemalloc.start()
    try:
        session.plan()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < length
