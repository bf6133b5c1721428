"""A TFLite file, read once into plain records whose every reference has been checked."""

from collections.abc import Mapping, Sequence
from mmap import mmap
from typing import Any, NamedTuple

from tilert.errors import ModelError
from tilert.formats.names import unused_name
from tilert.formats.tflite import schema
from tilert.formats.tflite.flatbuffer import Flatbuffer, Table
from tilert.formats.tflite.tensors import TensorRecord, read_tensor
from tilert.ops.base import require
from tilert.region import Array

SCHEMA_VERSION = 3
LEFT_OUT = -1
"""The index of an optional input that is not given."""


class Operator(NamedTuple):
    name: str
    """That of its first output: operators have none of their own."""
    kind: str
    is_custom: bool
    inputs: tuple[TensorRecord | None, ...]
    outputs: tuple[TensorRecord, ...]
    options: dict[str, Any]
    """Those that are not at their default. One that tilert cannot decode has no valid keyword."""


class Subgraph(NamedTuple):
    tensors: tuple[TensorRecord, ...]
    inputs: tuple[TensorRecord, ...]
    outputs: tuple[TensorRecord, ...]
    operators: tuple[Operator, ...]
    """Each comes after those that make its inputs."""


def read_subgraphs(data: bytes | mmap) -> list[Subgraph]:
    """The first is the model. The others are branches, loop bodies and further entry points."""
    model = Flatbuffer(data).root()
    version = model.scalar(0, "I")
    require(version == SCHEMA_VERSION, f"the TFLite file has version {version}, or is damaged")
    kinds = [_kind(table) for table in model.tables(1)]
    buffers = [_buffer(table) for table in model.tables(4)]
    subgraphs = [_subgraph(table, kinds, buffers) for table in model.tables(2)]
    require(subgraphs and subgraphs[0].outputs, "the TFLite file has no graph, or no outputs")
    return subgraphs


def _kind(table: Table) -> tuple[str, bool]:
    """The operator's name, and whether it is custom. Old files have only the one-byte code."""
    code = max(table.scalar(0, "b"), table.scalar(3, "i"))
    name = schema.OPERATORS.get(code, f"number {code}")
    return (table.text(1), True) if name == "CUSTOM" else (name, False)


def _buffer(table: Table) -> Array:
    """The weights of a model beyond 2 GB lie behind the flatbuffer, at an offset above 1."""
    offset = table.scalar(1, "Q")
    return table.file.view(offset, table.scalar(2, "Q"), "B") if offset > 1 else table.view(0, "B")


def _subgraph(
    table: Table, kinds: Sequence[tuple[str, bool]], buffers: Sequence[Array]
) -> Subgraph:
    tensors = _tensors(table.tables(0), {*table.integers(1), *table.integers(2)}, buffers)
    inputs, outputs = (tuple(_at(tensors, n) for n in table.integers(slot)) for slot in (1, 2))
    operators = tuple(_operator(entry, kinds, tensors) for entry in table.tables(3))
    subgraph = Subgraph(tensors, inputs, outputs, operators)
    _check_order(subgraph)
    return subgraph


def _tensors(
    tables: list[Table], ports: set[int], buffers: Sequence[Array]
) -> tuple[TensorRecord, ...]:
    """Names may be missing or repeated in a file. Inputs and outputs are first to keep theirs."""
    tensors: dict[int, TensorRecord] = {}
    taken: set[str] = set()
    for index in sorted(range(len(tables)), key=lambda index: index not in ports):
        name = unused_name(tables[index].text(3) or f"tensor_{index}", taken)
        try:
            tensors[index] = read_tensor(tables[index], name, buffers)
        except ModelError as error:
            raise ModelError(f'tensor "{name}": {error}') from None
    return tuple(tensors[index] for index in range(len(tables)))


def _at(tensors: Sequence[TensorRecord], index: int) -> TensorRecord:
    require(0 <= index < len(tensors), f"the TFLite file refers to a missing tensor, {index}")
    return tensors[index]


def _operator(
    table: Table, kinds: Sequence[tuple[str, bool]], tensors: Sequence[TensorRecord]
) -> Operator:
    code = table.scalar(0, "I")
    require(code < len(kinds), f"the TFLite file refers to a missing operator code, {code}")
    kind, is_custom = kinds[code]
    inputs = tuple(None if n == LEFT_OUT else _at(tensors, n) for n in table.integers(1))
    outputs = tuple(_at(tensors, n) for n in table.integers(2))
    options: dict[str, Any]
    if is_custom:
        options = {"custom_options": _custom_options(table)}
    else:
        options = _options(table, 3, schema.OPTIONS) | _options(table, 11, schema.OPTIONS_2)
    return Operator(outputs[0].name if outputs else kind, kind, is_custom, inputs, outputs, options)


def _custom_options(operator: Table) -> bytes:
    """In a model beyond 2 GB they lie behind the flatbuffer, as its weights do."""
    offset, size = operator.scalar(9, "Q"), operator.scalar(10, "Q")
    if offset <= 1:
        return operator.vector(5, "B").tobytes()
    options = operator.file.view(offset, size, "B")
    operator.file.spend(size)
    return options.tobytes()


def _options(
    operator: Table, union: int, layouts: Mapping[int, Sequence[schema.Field]]
) -> dict[str, Any]:
    """The slot `union` says which of `layouts` the table in the next slot has."""
    table, member = operator.table(union + 1), operator.scalar(union, "B")
    if not table or not member:
        return {}
    fields = dict(enumerate(layouts.get(member, ())))
    options: dict[str, Any] = {}
    for slot in table.slots:
        unknown = schema.Field(f"number {slot}", "B", default=None)
        name, code, choices, default = fields.get(slot, unknown)
        if not name:
            continue
        value: Any = table.integers(slot) if code == "[i]" else table.scalar(slot, code)
        if value == default:
            continue
        if choices is None or value in choices:
            options[name] = choices[value] if choices else value
        else:
            options[f"{name} = {value}"] = value
    return options


def _check_order(subgraph: Subgraph) -> None:
    made: set[TensorRecord] = set()

    def read(tensors: Sequence[TensorRecord | None]) -> None:
        for x in tensors:
            if x and not (x in made or x.constant or x.is_variable or x.lacking or 0 in x.shape):
                raise ModelError(f'tensor "{x.name}" is used before anything computes it')

    def write(tensors: Sequence[TensorRecord]) -> None:
        for x in tensors:
            require(x not in made, f'tensor "{x.name}" has two sources')
            made.add(x)

    write(subgraph.inputs)
    for operator in subgraph.operators:
        read(operator.inputs)
        write(operator.outputs)
    read(subgraph.outputs)
