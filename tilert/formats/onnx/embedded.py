"""Moves the weights that an ONNX model embeds out of memory, to a stash.

Each large tensor becomes an external one, whose location is the model's stash.
"""

from collections.abc import Iterator
from contextlib import suppress
from mmap import mmap

from onnx import ModelProto, TensorProto

from tilert.errors import TilertError
from tilert.formats.onnx.external import STASH, ExternalWeights, point_to
from tilert.formats.onnx.tensors import stored_bytes
from tilert.graph.constant import SMALL
from tilert.region import round_up
from tilert.storage.stash import stash

LARGE_BYTES = 8 * SMALL
"""A tensor of up to this many bytes stays in the proto, since it may be read at once anyway."""
ALIGNMENT = 64
"""Each tensor starts at a multiple of this many bytes in the stash."""
_HOLDERS = "Constant", "If", "Loop", "Scan"
"""The operators whose attributes are searched for weights. Any other may be expanded from ONNX's
definition of it, by a reader that all models share and that therefore has no stash."""


def slimmed(proto: ModelProto) -> tuple[ModelProto, mmap | None]:
    """The model without its large weights, and their stash if one was made. It spoils `proto`."""
    large: list[tuple[TensorProto, int, int]] = []

    def pieces(tensors: list[TensorProto]) -> Iterator[tuple[int, bytes]]:
        offset = 0
        for tensor in tensors:
            if len(data := tensor.raw_data) > LARGE_BYTES:  # Each access makes a copy.
                large.append((tensor, offset, len(data)))
                yield offset, data
                offset += round_up(len(data), ALIGNMENT)

    stated = [(x, _stated_bytes(x)) for x in _tensors(proto) if _has_only_raw_data(x)]
    candidates = [tensor for tensor, nbytes in stated if nbytes > LARGE_BYTES]
    mapping = stash(pieces(candidates), sum(n for _, n in stated if n > LARGE_BYTES))
    if mapping is None:
        return proto, None
    for tensor, offset, length in large:
        point_to(tensor, STASH, offset, length)
    slim = ModelProto()  # Protobuf frees a cleared field only together with its whole message.
    slim.CopyFrom(proto)
    return slim, mapping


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


def _has_only_raw_data(tensor: TensorProto) -> bool:
    is_external = tensor.data_location == TensorProto.EXTERNAL or tensor.external_data
    return (
        tensor.HasField("raw_data") and not is_external and tensor.data_type != TensorProto.STRING
    )


def _stated_bytes(tensor: TensorProto) -> int:
    """What its shape and type call for. An invalid tensor is refused later, with the reason."""
    with suppress(TilertError):
        return stored_bytes(tensor)
    return 0


def _tensors(proto: ModelProto) -> Iterator[TensorProto]:
    """The initialisers and the tensors in attributes, in subgraphs and functions too."""
    yield from proto.graph.initializer
    pending = [proto.graph.node, *(function.node for function in proto.functions)]
    while pending:
        holders = (node for node in pending.pop() if node.op_type in _HOLDERS)
        for attribute in (attribute for node in holders for attribute in node.attribute):
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from attribute.g.initializer
                pending.append(attribute.g.node)
