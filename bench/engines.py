"""tilert and its peers behind one interface, all in float32 with a given number of threads.

An engine takes a model and gives a function from inputs by name to a list of arrays that the
caller owns. Each is imported only in the process that uses it.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Inputs = dict[str, np.ndarray]
Run = Callable[[Inputs], list[np.ndarray]]

TILERT, ONNX_RUNTIME, OPENVINO, LITERT = "tilert", "ONNX Runtime", "OpenVINO", "LiteRT"


def open_tilert(model: Any, threads: int, **settings: Any) -> Run:
    import tilert

    session = tilert.Session(model, workers=threads, **settings)
    return lambda inputs: list(session.run(inputs).values())


def open_onnx_runtime(model: Any, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_openvino(model: Any, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # so that it reports to no one
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU has it
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may leave some of the given cores unused
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).to_tuple())


def open_litert(model: Any, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it logs into the table, and has no switch for it
    interpreter = Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    indices = {port["name"]: port["index"] for port in interpreter.get_input_details()}
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def run(inputs: Inputs) -> list[np.ndarray]:
        for name, array in inputs.items():
            interpreter.set_tensor(indices[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


ENGINES: dict[str, Callable[..., Run]] = {
    TILERT: open_tilert,
    ONNX_RUNTIME: open_onnx_runtime,
    OPENVINO: open_openvino,
    LITERT: open_litert,
}


def difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst error, as a share of the largest float output or of an integer type's range."""
    return max(_difference(*pair) for pair in zip(actual, expected, strict=True))


def _difference(actual: np.ndarray, expected: np.ndarray) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind not in "fiu":
        return 0.0 if np.array_equal(actual, expected) else np.inf
    error = float(np.abs(actual.astype(np.float64) - expected).max())
    if expected.dtype.kind != "f":
        return error / (np.iinfo(expected.dtype).max - np.iinfo(expected.dtype).min)
    return error / (float(np.abs(expected).max()) or 1) if np.isfinite(error) else np.inf
