"""A fault raises the class that ONNX Runtime raises, which is also the one that a Session does."""

import builtins
import pickle
from functools import partial

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real_state

from tests.ort.both import RELU, X, onnx_bytes
from tests.releases import needs
from tilert import InputError, MemoryLimitError, ModelError, TilertError, UnsupportedError, ort
from tilert.ort.capi import onnxruntime_pybind11_state as state
from tilert.ort.exceptions import also

ADD = onnx_bytes("(float[n] x, float[m] z) => (float[n] y) { y = Add(x, z) }")
GATHER = onnx_bytes("(float[n] x, int64[m] i) => (float[m] y) { y = Gather(x, i) }")


def loading(source):
    return lambda module: module.InferenceSession(source)


def loading_node(node):
    return loading(onnx_bytes(f"(float[2] x, float[3] z) => (float[2] y) {{ y = {node} }}"))


def running(feed, model=RELU, names=None, terminate=False):
    def run(module):
        options = module.RunOptions()
        options.terminate, options.log_severity_level = terminate, 4
        module.InferenceSession(model).run(names, feed, options)

    return run


def binding(module, output=None, feed=X, name="x"):
    session = module.InferenceSession(RELU)
    bound = session.io_binding()
    bound.bind_cpu_input(name, feed)
    if output is not None:
        bound.bind_ortvalue_output("y", module.OrtValue.ortvalue_from_numpy(output))
    session.run_with_iobinding(bound)


FAULTS = {
    "no file": (loading("absent.onnx"), ModelError),
    "not a model": (loading(b"junk, and more junk"), ModelError),
    "not a model's file": (loading(__file__), ModelError),
    "no bytes": (loading(b""), ModelError),
    "a number for a model": (loading(3), InputError),
    "an unknown operator": (loading_node("Strange(x)"), UnsupportedError),
    "an unknown domain's operator": (loading_node("my.Strange(x)"), UnsupportedError),
    "an undefined tensor": (loading_node("Relu(q)"), ModelError),
    "too many operands": (loading_node("Relu(x, x)"), ModelError),
    "a missing attribute": (loading_node("Cast(x)"), ModelError),
    "fixed shapes that do not agree": (loading_node("Add(x, z)"), ModelError),
    "a missing input": (running({}), InputError),
    "None for an input": (running({"x": None}), InputError),
    "an unknown input": (running({"x": X, "z": X}), InputError),
    "an unknown output": (running({"x": X}, names=["q"]), InputError),
    "a wrong type": (running({"x": X.astype(np.int32)}), InputError),
    "a wrong size": (running({"x": X.T}), InputError),
    "a ragged list": (running({"x": [[1], [1, 2]]}), InputError),
    "shapes that do not agree": (running({"x": [1, 2], "z": [1, 2, 3]}, ADD), InputError),
    "an index out of range": (running({"x": X[0], "i": [7]}, GATHER), InputError),
    "terminate": (running({"x": X}, terminate=True), InputError),
    "binding an unknown input": (partial(binding, name="q"), InputError),
    "binding a list": (partial(binding, feed=[[1, 2]]), InputError),
    "binding no output": (binding, InputError),
    "a buffer of a wrong size": (partial(binding, output=np.zeros((3, 2), "f")), InputError),
    "a buffer of a wrong type": (partial(binding, output=np.zeros((1, 2), "d")), InputError),
    "a value on a GPU": (lambda x: x.OrtValue.ortvalue_from_numpy(X, "cuda"), UnsupportedError),
    "a missing entry": (lambda x: x.RunOptions().get_run_config_entry("a"), InputError),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_raises_both_classes_and_can_be_pickled(fault):
    if fault in ("None for an input", "shapes that do not agree"):
        needs(onnxruntime="1.32")
    program, own = FAULTS[fault]
    with pytest.raises(Exception) as theirs:  # noqa: PT011
        program(onnxruntime)
    kind = getattr(builtins if theirs.type.__module__ == "builtins" else state, theirs.typename)
    with pytest.raises(kind) as ours:
        program(ort)
    assert isinstance(ours.value, own)
    copy = pickle.loads(pickle.dumps(ours.value))
    assert (type(copy), str(copy)) == (ours.type, str(ours.value))


def test_every_exception_class_of_onnx_runtime_is_a_tilert_error():
    classes = [x for x in vars(real_state).values() if isinstance(x, type)]
    names = [x.__name__ for x in classes if issubclass(x, Exception)]
    assert "InvalidArgument" in names
    assert [x for x in names if not issubclass(getattr(state, x, object), TilertError)] == []


def test_an_error_keeps_its_attributes():
    error = pickle.loads(pickle.dumps(also(state.Fail, MemoryLimitError("too little", 12))))
    assert (str(error), error.smallest_limit) == ("too little", 12)
