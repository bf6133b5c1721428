"""What PyTorch exports for atan2 gives what PyTorch computes."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.calls import noise, run_in_onnx_runtime
from tests.formats.onnx.models import parse
from tests.matching import assert_matches

ATAN2 = """
    slope = Div(y, x) a = Atan(slope) up = Add(a, pi) down = Sub(a, pi) above = Greater(y, zero)
    turned = Where(above, up, down) left = Less(x, zero) angle = Where(left, turned, a)
"""
POINTS = np.array([-2, -0.0, 0, 3])


def exported(dtype="float32", nodes=ATAN2, pi=np.pi):
    name = {"float32": "float"}.get(dtype, dtype)
    text = f"({name}[4,1] y, {name}[4] x) => ({name}[4,4] angle) {{ {nodes} }}"
    inputs = {"y": POINTS[:, None].astype(dtype), "x": POINTS.astype(dtype)}
    return parse(text, pi=np.array(pi, dtype), zero=np.zeros((), dtype)), inputs


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_it_is_right_on_the_axes_and_at_the_origin(dtype):
    model, inputs = exported(dtype)
    assert_matches(tilert.Session(model, workers=0).run(inputs)[0], np.arctan2(*inputs.values()))


@pytest.mark.parametrize(
    "change",
    [
        {"pi": 3.14},
        {"nodes": ATAN2.replace("Greater(y", "Greater(x")},
        {"nodes": ATAN2.replace("up, down", "down, up")},
    ],
)
def test_any_other_formula_is_computed_as_written(change):
    model, inputs = exported(**change)
    assert_matches(tilert.reference.run(model, inputs)[0], run_in_onnx_runtime(model, inputs)[0])


def test_a_negative_first_bin_has_the_phase_plus_pi():
    model = parse(
        f"""(float[1,100,1] signal) => (float[1,17,11] angle)
        <int64 step = {{5}}, int64 size = {{20}}, int64 real = {{0}}, int64 imaginary = {{1}}> {{
            z = STFT(signal, step, "", size)
            x = Gather<axis=3>(z, real) y = Gather<axis=3>(z, imaginary) {ATAN2}
        }}""",
        pi=np.float32(np.pi),
        zero=np.float32(0),
    )
    signal = noise(1, 100, 1) - 3
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], 20, 1)[:, ::5]
    angle = tilert.Session(model, workers=0, kernels="numpy").run(signal)[0]
    assert (angle[..., 0] == np.float32(np.pi)).all()
    assert_matches(angle, np.angle(np.fft.rfft(frames.astype(float))).astype(np.float32))
