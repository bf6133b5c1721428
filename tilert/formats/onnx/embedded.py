"""Copies the weights that an ONNX file embeds to a stash, without ever holding them in memory.

Protobuf would copy every weight as it parses. So the file is first rewritten at the level of its
wire format: each large tensor becomes an external one, whose location is the model's stash.
"""

from collections.abc import Iterator
from io import SEEK_END
from mmap import mmap
from typing import Any, BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from tilert.formats.onnx import wire
from tilert.formats.onnx.external import STASH, ExternalWeights
from tilert.graph.constant import SMALL
from tilert.region import round_up
from tilert.storage.stash import stash, suits_stash

LARGE_BYTES = 8 * SMALL
"""A tensor of up to this many bytes stays in the proto, since it may be read at once anyway."""
ALIGNMENT = 64
"""Each tensor starts at a multiple of this many bytes in the stash. In the file it is unaligned."""
MAX_DEPTH = 100
"""The deepest nesting of messages that Protobuf parses."""

_INNER: dict[Any, dict[int, Any]] = {
    ModelProto: {
        ModelProto.GRAPH_FIELD_NUMBER: GraphProto,
        ModelProto.FUNCTIONS_FIELD_NUMBER: FunctionProto,
    },
    FunctionProto: {FunctionProto.NODE_FIELD_NUMBER: NodeProto},
    GraphProto: {
        GraphProto.NODE_FIELD_NUMBER: NodeProto,
        GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto,
    },
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {
        AttributeProto.T_FIELD_NUMBER: TensorProto,
        AttributeProto.G_FIELD_NUMBER: GraphProto,
    },
}
"""For each kind of message, the fields that lead to weights, and the kind that each one holds."""
_HOLDERS = b"Constant", b"If", b"Loop", b"Scan"
"""The operators whose attributes are searched for weights. Any other may be expanded from ONNX's
definition of it, by a reader that all models share and that therefore has no stash."""
_PACKED_TYPES = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: TensorProto.DOUBLE,
}
"""The lists of numbers whose bytes are those of `raw_data`, and the type for which they are."""


class Slimmed(NamedTuple):
    """A model whose large weights lie in a stash."""

    proto: ModelProto
    stash: mmap


def slimmed(file: BinaryIO) -> Slimmed | None:
    """None if the weights are few, if no folder takes them, or if the file is damaged."""
    if not suits_stash(size := file.seek(0, SEEK_END)):
        return None
    rewriter = _Rewriter(file)
    try:
        proto = ModelProto.FromString(rewriter.message(ModelProto, range(size), MAX_DEPTH))
    except DecodeError:
        return None
    mapping = stash(file, rewriter.moved)
    return None if mapping is None else Slimmed(proto, mapping)


def serialised(proto: ModelProto, external: ExternalWeights) -> bytes:
    """The bytes of the model that `proto` was slimmed from."""
    if external.stash is None:
        return proto.SerializeToString()
    whole = ModelProto()
    whole.CopyFrom(proto)
    for tensor in _tensors(whole):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if entries.get("location") == STASH:
            tensor.raw_data = bytes(external.locate(tensor, int(entries["length"]))())
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return whole.SerializeToString()


class _Rewriter:
    """Gives the bytes of messages without their large weights, and notes where those lie."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, 0
        self.moved: dict[int, range] = {}
        """The bytes of the file that belong at each offset of the stash."""

    def message(self, kind: Any, span: range, depth: int) -> bytes:
        """The message at `span`, searched for weights up to `depth` messages further in."""
        if kind is TensorProto:
            return self._tensor(span)
        if not depth or (kind is NodeProto and not self._is_holder(span)):
            return wire.read(self._file, span)
        parts, start = list[bytes](), span.start
        for number, field, contents in wire.fields(self._file, span):
            if contents and len(contents) > LARGE_BYTES and number in _INNER[kind]:
                inner = self.message(_INNER[kind][number], contents, depth - 1)
                parts += self._between(start, field.start), wire.delimited(number, inner)
                start = field.stop
        return b"".join([*parts, self._between(start, span.stop)])

    def _is_holder(self, node: range) -> bool:
        return any(
            contents and wire.read(self._file, contents) in _HOLDERS
            for number, _, contents in wire.fields(self._file, node)
            if number == NodeProto.OP_TYPE_FIELD_NUMBER
        )

    def _tensor(self, span: range) -> bytes:
        """A tensor whose contents are not one large run of plain bytes is left as it is."""
        for number, field, contents in wire.fields(self._file, span):
            if contents and len(contents) > LARGE_BYTES:
                rest = self._between(span.start, field.start) + self._between(field.stop, span.stop)
                if not _is_sole_contents(number, tensor := TensorProto.FromString(rest)):
                    break
                entries = {"location": STASH, "offset": self._end, "length": len(contents)}
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = TensorProto.EXTERNAL
                self.moved[self._end] = contents
                self._end += round_up(len(contents), ALIGNMENT)
                return tensor.SerializeToString()
        return wire.read(self._file, span)

    def _between(self, start: int, stop: int) -> bytes:
        return wire.read(self._file, range(start, stop))


def _is_sole_contents(number: int, rest: TensorProto) -> bool:
    """Whether the field `number` holds all the cells of a tensor whose other fields are `rest`."""
    is_external = rest.data_location == TensorProto.EXTERNAL or rest.external_data
    if is_external or rest.HasField("raw_data") or rest.float_data or rest.double_data:
        return False
    if number == TensorProto.RAW_DATA_FIELD_NUMBER:
        return rest.data_type != TensorProto.STRING
    return rest.data_type == _PACKED_TYPES.get(number)


def _tensors(proto: ModelProto) -> Iterator[TensorProto]:
    """The initialisers and the tensors in attributes, in subgraphs and functions too."""
    yield from proto.graph.initializer
    pending = [proto.graph.node, *(function.node for function in proto.functions)]
    while pending:
        for attribute in (attribute for node in pending.pop() for attribute in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from attribute.g.initializer
                pending.append(attribute.g.node)
