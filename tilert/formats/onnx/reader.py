"""From protobuf to Bodies. All that can be checked without shapes is checked here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, TypeAlias

import onnx
from onnx import helper
from onnx.defs import OpSchema

from tilert.builder.custom import CustomOperator, checked_operator
from tilert.errors import ModelError, UnsupportedError
from tilert.formats import limits
from tilert.formats.onnx import functions, schemas, stand_ins
from tilert.formats.onnx.body import Body, BodyNode
from tilert.formats.onnx.external import ExternalWeights
from tilert.formats.onnx.operators.random import may_draw
from tilert.formats.onnx.registry import IMPORTERS, Context, OnnxImporter
from tilert.formats.onnx.tensors import constant_of, dtype_of, port_of, sparse_constant_of, text_of
from tilert.graph.constant import Constant
from tilert.graph.core import Value
from tilert.model.base import Options, Port
from tilert.ops.base import TensorSpec, require
from tilert.sizes import map_sizes

Opsets: TypeAlias = dict[str, int]
Lower: TypeAlias = Callable[..., Any]

CLASSICAL_ADVICE = (
    "\nThe domain ai.onnx.ml is for classical machine learning, such as scikit-learn's trees and "
    "encoders, which tilert leaves out. Run the model with ONNX Runtime itself, or convert it to "
    "tensor operators, as Hummingbird does."
)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else text_of(name)


def full_name(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain_of(domain) else op_type


def opsets_of(entries: Iterable[onnx.OperatorSetIdProto]) -> Opsets:
    return {domain_of(entry.domain): entry.version for entry in entries}


class Reader:
    """Reads one model. What tilert lacks is collected, so that one error can list it all."""

    def __init__(
        self, options: Options, external: ExternalWeights, local: Iterable[onnx.FunctionProto] = ()
    ) -> None:
        self._external = external
        self._stand_in = options.stand_in
        self._custom = {
            full_name(*name.rpartition("::")[::2]): checked_operator(op, f"custom_ops[{name!r}]")
            for name, op in options.custom_ops.items()
        }
        self._local = {(full_name(f.domain, f.name), f.overload): f for f in local}
        self._expansions: dict[tuple[bytes, int], tuple[Body, int]] = {}
        self._calling: list[tuple[str, str]] = []
        self._missing: set[str] = set()
        self._depth = self._nodes = 0
        self.is_random = False
        """Whether any node so far may draw random numbers."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Adds an UnsupportedError raised inside to the list, and carries on."""
        try:
            yield
        except limits.Exceeded:
            raise
        except UnsupportedError as error:
            self._missing.add(str(error))

    def refuse_missing(self) -> None:
        if self._missing:
            message = f"tilert does not support {', '.join(sorted(self._missing))}"
            if any(item.startswith("operator") for item in self._missing):
                message += ". Supply an operator with custom_ops=, or export the model without it."
            if any(item.startswith("operator ai.onnx.ml::") for item in self._missing):
                message += CLASSICAL_ADVICE
            raise UnsupportedError(message)

    def body(self, graph: onnx.GraphProto, opsets: Opsets) -> Body:
        limits.check(self._depth, limits.DEPTH, "levels of subgraphs and functions")
        self._count(len(graph.node))
        self._depth += 1
        try:
            return self._body(graph, opsets)
        finally:
            self._depth -= 1

    def function(self, function: onnx.FunctionProto, call: onnx.NodeProto, opsets: Opsets) -> Body:
        graph = functions.instantiate(function, call)
        body = self.body(graph, opsets | opsets_of(function.opset_import))
        body.require_defined()
        return body

    def _body(self, graph: onnx.GraphProto, opsets: Opsets) -> Body:
        declared = {}
        for info in (*graph.value_info, *graph.output):
            with suppress(ModelError, UnsupportedError):  # these are only hints
                declared[info.name] = port_of(info)
        stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        stored += [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
        weights, steps = {name for name, _ in stored}, []
        for node in graph.node:
            if _is_plain_constant(node):
                stored.append((node.output[0], node.attribute[0].t))
            else:
                steps.append(self._step(node, opsets, declared))
        constants = {text_of(name): self._plain(tensor, opsets) for name, tensor in stored}
        require(len(constants) == len(stored), "two weights have the same name")
        inputs = tuple(text_of(info.name) for info in graph.input if info.name not in weights)
        outputs = tuple(text_of(info.name) for info in graph.output)
        listed = {info.name for info in graph.input}
        fixed = {name: x for name, x in constants.items() if name not in listed}
        self.is_random |= any(may_draw(step, fixed) for step in steps)
        return Body(inputs, outputs, constants, steps, declared)

    def _step(self, node: onnx.NodeProto, opsets: Opsets, declared: dict[str, Port]) -> BodyNode:
        domain, op_type = domain_of(node.domain), full_name(node.domain, text_of(node.op_type))
        inputs, outputs = tuple(map(text_of, node.input)), tuple(map(text_of, node.output))
        name = text_of(node.name) or next(filter(None, outputs), op_type)
        opset, schema = opsets.get(domain, 0), None
        attributes: dict[str, Any] = {}
        try:
            require(op_type, "it names no operator")
            attributes = {text_of(a.name): self._attribute(a, opsets) for a in node.attribute}
            require(len(attributes) == len(node.attribute), "it has an attribute twice")
            if op_type in self._custom:
                lower, attributes = _custom(self._custom[op_type], op_type, node, attributes), {}
            elif (op_type, node.overload) in self._local:
                lower, attributes = self._call(node, op_type, opsets, attributes), {}
            else:
                known = onnx.defs.has(node.op_type, domain)
                require(domain in opsets or not known, "the model imports no opset for it")
                schema = schemas.schema_of(domain, node.op_type, opset)
                lower, attributes = self._standard(node, op_type, schema, opset, attributes)
        except ModelError as error:
            raise ModelError(f'node "{name}" ({op_type}): {error}') from None
        except limits.Exceeded:
            raise
        except UnsupportedError as error:
            if not self._stand_in:
                self._missing.update(error.args)
            ports = [declared.get(output) for output in outputs]
            lower, attributes, schema = partial(stand_ins.lower, op_type, ports), {}, None

        variadic = schema and schema.outputs[-1].option == schemas.Option.Variadic
        subgraphs = {key: value for key, value in attributes.items() if isinstance(value, Body)}
        return BodyNode(
            name,
            op_type,
            opset,
            _trimmed(inputs),
            outputs if variadic else _trimmed(outputs),
            lower,
            {key: value for key, value in attributes.items() if key not in subgraphs},
            subgraphs,
            tensors_only=schemas.takes_only_tensors(schema) if schema else op_type in self._custom,
        )

    def _standard(
        self,
        node: onnx.NodeProto,
        op_type: str,
        schema: OpSchema | None,
        opset: int,
        attributes: dict[str, Any],
    ) -> tuple[Lower, dict[str, Any]]:
        """Its importer, or else ONNX's definition of it."""
        importer, allowed = IMPORTERS.get(op_type), None
        if schema:
            schemas.check_node(node, schema)
            attributes = schemas.modern_attributes(attributes, op_type, schema)
            allowed = schema.attributes.keys()
            if op_type == "Cast":
                dtype_of(attributes["to"])
        if importer and (defaults := importer.only_at):
            attributes = {k: v for k, v in attributes.items() if v != defaults.get(k)}
        unread = attributes.keys() - (importer.attributes if importer else ())
        if importer and not unread:
            for name in attributes.keys() - allowed if allowed is not None else ():
                raise ModelError(f'it has no attribute "{name}" in opset {opset}')
            _check_call(importer, op_type, schema, len(_trimmed(node.input)), attributes)
            return importer.function, attributes
        if schema and schemas.has_definition(schema):
            unread = attributes.keys() - schema.attributes.keys()
            if not unread:
                _refuse_captures(op_type, attributes)
                return partial(_expand, functions.signature(node)), {}
        elif not importer:
            raise UnsupportedError(f"operator {op_type}")
        raise _unread(op_type, unread)

    def _call(
        self, node: onnx.NodeProto, op_type: str, opsets: Opsets, attributes: dict[str, Any]
    ) -> Lower:
        """A function that the model itself defines."""
        identity, key = (op_type, node.overload), (functions.signature(node), self._depth)
        function = self._local[identity]
        require(identity not in self._calling, "the function calls itself")
        taken = {*function.attribute, *(default.name for default in function.attribute_proto)}
        if unread := attributes.keys() - taken:
            raise _unread(op_type, unread)
        _refuse_captures(op_type, attributes)
        if key in self._expansions:
            self._count(self._expansions[key][1])
        else:
            before = self._nodes
            self._calling.append(identity)
            self._expansions[key] = self.function(function, node, opsets), self._nodes - before
            self._calling.pop()
        return partial(_enter, self._expansions[key][0])

    def _attribute(self, attribute: onnx.AttributeProto, opsets: Opsets) -> Any:
        """Text becomes str, a list a tuple, a tensor a Constant and a graph a Body."""
        valid = attribute.type and not attribute.ref_attr_name
        require(valid, f'its attribute "{attribute.name}" has no value')
        value = helper.get_attribute_value(attribute)
        if isinstance(value, list):
            return tuple(self._plain(item, opsets) for item in value)
        return self._plain(value, opsets)

    def _plain(self, value: Any, opsets: Opsets) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        if isinstance(value, onnx.GraphProto):
            return self.body(value, opsets)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            with self.noting():
                if isinstance(value, onnx.TensorProto):
                    return constant_of(value, self._external)
                return sparse_constant_of(value, self._external)
        return value

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        limits.check(self._nodes, limits.NODES, "nodes")


def _is_plain_constant(node: onnx.NodeProto) -> bool:
    """Such nodes become weights, which cost a trace far less."""
    form = node.op_type, node.domain, len(node.input), len(node.output)
    value = [("value", onnx.AttributeProto.TENSOR)]
    return form == ("Constant", "", 0, 1) and [(a.name, a.type) for a in node.attribute] == value


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _unread(op_type: str, names: Iterable[str]) -> UnsupportedError:
    return UnsupportedError(*(f'attribute "{name}" of {op_type}' for name in names))


def _refuse_captures(op_type: str, attributes: dict[str, Any]) -> None:
    if any(isinstance(value, Body) and value.captures for value in attributes.values()):
        raise UnsupportedError(f"a subgraph of {op_type} that uses tensors from around it")


def _check_call(
    importer: OnnxImporter,
    op_type: str,
    schema: OpSchema | None,
    count: int,
    keywords: dict[str, Any],
) -> None:
    """Where no schema has vouched for the node, the importer's signature is the judge."""
    try:
        importer.signature.bind(*[None] * (1 + count), **keywords)
    except TypeError as error:
        if schema:
            raise UnsupportedError(f"this form of {op_type} ({error})") from None
        raise ModelError(str(error)) from None


def _custom(
    operator: CustomOperator, op_type: str, node: onnx.NodeProto, attributes: dict[str, Any]
) -> Lower:
    if len(_trimmed(node.output)) > 1:
        raise UnsupportedError(f"a custom operator with several outputs ({op_type})")
    unread = [k for k, v in attributes.items() if isinstance(v, Body) or not operator.takes(k)]
    if unread:
        advice = "give its function a keyword argument of that name"
        raise _unread(f"{op_type} ({advice})", unread)
    keywords = {k: v.array() if isinstance(v, Constant) else v for k, v in attributes.items()}
    bound = operator.with_keywords(keywords)
    return lambda _, *inputs: bound.lower(*(x for x in inputs if x is not None))


def _enter(body: Body, context: Context, *inputs: Any) -> list[Any]:
    return context.tracer.call(body, inputs, shown=True)


def _expand(signature: bytes, context: Context, *inputs: Value | None) -> list[Any]:
    specs = map_sizes(int, tuple(None if x is None else x.spec for x in inputs))
    return context.tracer.call(_expansion(signature, context.opset, specs), inputs, shown=False)


@lru_cache(maxsize=256)
def _expansion(signature: bytes, opset: int, specs: tuple[TensorSpec | None, ...]) -> Body:
    """ONNX's definition of a node, which may depend on the types and shapes of its inputs."""
    call = onnx.NodeProto.FromString(signature)
    schema = schemas.schema_of(domain_of(call.domain), call.op_type, opset)
    assert schema
    types = [
        helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(spec.dtype), spec.shape
        ).SerializeToString()
        if spec
        else b""
        for spec in (*specs, *[None] * (len(call.input) - len(specs)))
    ]
    reader = Reader(Options(), ExternalWeights(None))
    opsets = {"": schemas.DEFAULT_OPSET, schema.domain: opset}
    body = reader.function(schemas.definition(schema, opset, call, types), call, opsets)
    reader.refuse_missing()
    return body
