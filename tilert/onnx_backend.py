"""ONNX's backend interface, for its test suite and for programs written against it.

Keyword arguments are the settings of `tilert.Session`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from tilert.errors import InputError, UnsupportedError
from tilert.formats import load
from tilert.formats.onnx.schemas import DEFAULT_OPSET
from tilert.session import Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        self._names = [port.name for port in session.outputs]
        self._record = namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **settings: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict or one array. The result also takes names."""
        outputs = self.session.run(
            tuple(inputs) if isinstance(inputs, list) else inputs, **settings
        )
        return self._record(*(outputs[name] for name in self._names))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> bool:
    """False if loading shows that tilert lacks something which the model needs."""
    try:
        load(model, custom_ops=settings.get("custom_ops"))
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> Prepared:
    if not supports_device(device):
        raise InputError(f'tilert runs on the device "CPU", not on "{device}"')
    # ONNX's test runner passes a case's tolerances along with the settings.
    kept = {name: value for name, value in settings.items() if name not in ("atol", "rtol")}
    return Prepared(Session(model, **kept))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **settings: Any
) -> tuple[Any, ...]:
    prepared = prepare(model, device, **settings)
    with prepared.session:
        return prepared.run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int = DEFAULT_OPSET,
    **settings: Any,
) -> tuple[Any, ...]:
    """Runs one node. Its outputs' types follow from its inputs, so `outputs_info` is not needed."""
    if not isinstance(inputs, Mapping):
        names = [name for name in node.input if name]
        if len(names) != len(inputs):
            raise InputError(f"the node has {len(names)} inputs, but got {len(inputs)}")
        inputs = dict(zip(names, inputs, strict=True))
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    # A run gives each output the type that it has, whatever the model declares for it.
    results = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in node.output
        if name
    ]
    graph = helper.make_graph([node], "node", ports, results)
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid(node.domain, opset_version)]
    )
    return run_model(model, arrays, device, **settings)
