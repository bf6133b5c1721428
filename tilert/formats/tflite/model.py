"""A TFLite file as a Model: it reads the ports at load, and traces the nodes for each shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tilert.errors import ModelError, UnsupportedError
from tilert.formats.names import unused_name
from tilert.formats.tflite.complex_numbers import without_complex
from tilert.formats.tflite.operators.random import RANDOM_OPERATORS
from tilert.formats.tflite.records import Operator, Subgraph, read_subgraphs
from tilert.formats.tflite.registry import IMPORTERS
from tilert.formats.tflite.signatures import aliases, note_on_others, read_signatures
from tilert.formats.tflite.tensors import TensorRecord
from tilert.formats.tflite.tracer import TfliteTracer
from tilert.graph.core import Graph, Value
from tilert.model.any_size.model import SizedModel
from tilert.model.base import Options, Port
from tilert.ops.base import require
from tilert.pickling import reduced
from tilert.region import Sizes
from tilert.storage.mapping import Mapping
from tilert.storage.stash import borrowed, give_back, stash

RESOURCE_OPERATORS = frozenset({"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"})
RESOURCE_ADVICE = (
    ".\nThe model has resource variables, which keep state from one run to the next, and a Session "
    "keeps none. Convert it with its state as inputs and outputs, or with its variables frozen."
)


class TfliteModel(SizedModel):
    def __init__(self, data: bytes | Mapping, options: Options) -> None:
        """`data` is a file's bytes, or the stash that another model has made of them."""
        self._data = data if isinstance(data, Mapping) else stash([(0, data)], len(data)) or data
        self._subgraphs = [without_complex(subgraph) for subgraph in read_subgraphs(self._data)]
        reachable = _reachable(self._subgraphs)
        _refuse_missing(reachable, options)
        kinds = {operator.kind for subgraph in reachable for operator in subgraph.operators}
        self.is_random = not RANDOM_OPERATORS.isdisjoint(kinds - options.custom_ops.keys())
        main = self._subgraphs[0]
        self._tensors = {x.name: x for operator in main.operators for x in operator.outputs}
        outputs, taken = [], {x.name for x in main.tensors} - {x.name for x in main.outputs}
        for tensor in main.outputs:  # The file may list one tensor twice.
            outputs.append(_port(tensor, unused_name(tensor.name, taken), tensor.signature))
            self._tensors[outputs[-1].name] = tensor
        inputs = [_port(tensor, tensor.name, tensor.signature or ()) for tensor in main.inputs]
        super().__init__(*self._with_signatures(inputs, outputs), options)
        if isinstance(self._data, Mapping):
            give_back(self._data)

    def _with_signatures(
        self, inputs: list[Port], outputs: list[Port]
    ) -> tuple[list[Port], list[Port]]:
        """Gives the ports their names in the main subgraph's signatures. A tensor's name wins."""
        main, signatures = self._subgraphs[0], read_signatures(self._data)
        self.naming_note = note_on_others(signatures)
        own = [signature for signature in signatures if signature.subgraph == 0]
        taken = aliases([x.inputs for x in own], main.tensors, {port.name for port in inputs})
        given = aliases([x.outputs for x in own], main.tensors, self._tensors)
        self._tensors |= {name: tensor for tensor, names in given.items() for name in names}

        def named(port: Port, names: tuple[str, ...]) -> Port:
            return replace(port, aliases=names)

        return (
            list(map(named, inputs, (taken.pop(x, ()) for x in main.inputs))),
            list(map(named, outputs, (given.pop(x, ()) for x in main.outputs))),
        )

    def lower(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        tracer = TfliteTracer(self._subgraphs, self.options)
        return tracer.call(graph, 0, inputs, [self._tensors[name] for name in names])

    def tensor_names(self) -> Sequence[str]:
        return list(self._tensors)

    def with_options(self, options: Options) -> Self:
        return type(self)(self._data, options)

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._data
        if isinstance(data, Mapping):
            data = borrowed(np.frombuffer(data, np.uint8)).tobytes()
        return reduced("tflite", data, self.options)


def _port(tensor: TensorRecord, name: str, shape: Sizes | None) -> Port:
    if not tensor.quantisation:
        return Port(name, shape, tensor.dtype)
    arrays = tensor.quantisation.scale.array(), tensor.quantisation.zero_point.array()
    along = (-1, *[1] * (len(tensor.shape) - tensor.quantisation.axis - 1))
    scale, zero_point = (x.reshape(along) if x.ndim else x.item() for x in arrays)
    return Port(name, shape, tensor.dtype, scale, zero_point)


def _reachable(subgraphs: Sequence[Subgraph]) -> list[Subgraph]:
    """The main subgraph, which is the first, and all that it can call."""
    order, seen = [0], {0}
    for index in order:
        for operator in subgraphs[index].operators:
            called = {n for key, n in operator.options.items() if key.endswith("_subgraph")}
            valid = all(0 < n < len(subgraphs) for n in called)
            require(valid, f'node "{operator.name}" calls a subgraph that the file does not have')
            order += called - seen
            seen |= called
    return [subgraphs[index] for index in order]


def _refuse_missing(subgraphs: Sequence[Subgraph], options: Options) -> None:
    missing: set[str] = set()
    for subgraph in subgraphs:
        missing |= {x.lacking for x in (*subgraph.inputs, *subgraph.outputs) if x.lacking}
        for operator in subgraph.operators:
            missing.update(_missing(operator, options))
    if missing:
        has_state = any(x.kind in RESOURCE_OPERATORS for y in subgraphs for x in y.operators)
        advice = RESOURCE_ADVICE if has_state else ""
        raise UnsupportedError(f"tilert does not support {', '.join(sorted(missing))}{advice}")


def _missing(operator: Operator, options: Options) -> Iterator[str]:
    """Names what tilert lacks for this operator: types, options, or the operator itself."""
    lacking = [x.lacking for x in (*operator.inputs, *operator.outputs) if x and x.lacking]
    yield from lacking
    if operator.kind in options.custom_ops:
        return
    if importer := IMPORTERS.get((operator.kind, operator.is_custom)):
        unread = operator.options.keys() - importer.options
        yield from (f"option {name} of {operator.kind}" for name in unread)
        try:
            if not lacking:
                importer.check_inputs(operator.inputs)
        except ModelError as error:
            raise ModelError(f'node "{operator.name}" ({operator.kind}): {error}') from None
    elif not options.stand_in:
        yield f"{'custom ' if operator.is_custom else ''}operator {operator.kind}"
