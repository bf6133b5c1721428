"""Small ONNX models written as calls, and run every way that tilert can."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tests.formats.onnx.suite import EXECUTORS, in_tiny_tiles
from tests.matching import assert_matches


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def counting(*shape):
    """1, 2, 3 and so on."""
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def noise(*shape, dtype="float32", seed=0):
    """Seeded. Floats are about 1 in size; integers fill their type's range."""
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def run_in_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


class Stored:
    """An array that the model holds. Plain arrays are its inputs."""

    def __init__(self, array):
        self.array = np.asarray(array)


class Call:
    """A node. Its operands are arrays, Stored ones, other Calls, or None."""

    def __init__(self, op_type, *operands, outputs=1, opset=22, attributes=(), **more):
        attributes = dict(attributes, **more)
        self.nodes, self.inputs, self.weights, self.opset = [], {}, [], opset
        self.outputs = self._add(op_type, operands, outputs, attributes)
        self._call = (op_type, operands, outputs, attributes)

    def _add(self, op_type, operands, count, attributes):
        names = list(map(self._name, operands))
        outputs = [f"y{len(self.nodes)}_{index}" for index in range(count)]
        domain, _, op_type = op_type.rpartition("::")
        name = f"{op_type.lower()}_{len(self.nodes)}"
        node = helper.make_node(op_type, names, outputs, name, None, domain, **attributes)
        self.nodes.append(node)
        return outputs

    def _name(self, operand):
        if operand is None:
            return ""
        if isinstance(operand, Call):
            return self._add(*operand._call)[0]
        name = f"x{len(self.inputs) + len(self.weights)}"
        if isinstance(operand, Stored):
            self.weights.append(numpy_helper.from_array(operand.array, name))
        else:
            self.inputs[name] = np.asarray(operand)
        return name

    def model(self, *types):
        """`types` are those of the outputs; by default that of the first input."""
        declared = [_declare(name, x.dtype, x.shape) for name, x in self.inputs.items()]
        types = types or [next(iter(self.inputs.values())).dtype] * len(self.outputs)
        results = list(map(_declare, self.outputs, types))
        graph = helper.make_graph(self.nodes, "calls", declared, results, self.weights)
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def run(self, *types):
        """The output, or a list of several, on which all of tilert's executors agree."""
        model = self.model(*types)
        first, *others = (execute(model, self.inputs) for execute in EXECUTORS.values())
        for other in others:
            for name in self.outputs:
                assert_matches(other[name], first[name])
        results = [first[name] for name in self.outputs]
        return results if len(results) > 1 else results[0]

    def assert_as_onnx_runtime(self, *types):
        model = self.model(*types)
        ours = in_tiny_tiles(model, self.inputs)
        for name, expected in zip(
            self.outputs, run_in_onnx_runtime(model, self.inputs), strict=True
        ):
            assert_matches(ours[name], expected)


def _declare(name, dtype, shape=None):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )
