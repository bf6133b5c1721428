"""Protobuf's wire format: enough to find the fields of a message without reading their contents.

A field is a tag, which holds its number and wire type, and then a value. A value of the delimited
type is a length and that many bytes: text, packed numbers or another message.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}
"""The bytes of a value, for the wire types that have a fixed size."""
MAX_VARINT_BYTES = 10


class Field(NamedTuple):
    number: int
    span: range
    """Its bytes in the file, from its tag on."""
    contents: range | None
    """The bytes that follow its length, if it is delimited."""


def fields(file: BinaryIO, message: range) -> Iterator[Field]:
    """The fields of the message that lies at `message`. Raises DecodeError if it is malformed."""
    start = message.start
    while start < message.stop:
        file.seek(start)
        head = file.read(2 * MAX_VARINT_BYTES)
        tag, used = _varint_at(head, 0)
        number, wire_type, length = tag >> 3, tag & 7, 0
        if not number or wire_type not in (VARINT, DELIMITED, *FIXED_BYTES):
            raise DecodeError("a bad tag")
        if wire_type in FIXED_BYTES:
            used += FIXED_BYTES[wire_type]
        else:
            value, used = _varint_at(head, used)
            length = value if wire_type == DELIMITED else 0
        if (stop := start + used + length) > message.stop:
            raise DecodeError("a field is longer than its message")
        contents = range(stop - length, stop) if wire_type == DELIMITED else None
        yield Field(number, range(start, stop), contents)
        start = stop


def read(file: BinaryIO, span: range) -> bytes:
    file.seek(span.start)
    if len(data := file.read(len(span))) < len(span):
        raise DecodeError("the file is cut off")
    return data


def delimited(number: int, contents: bytes) -> bytes:
    """A whole field that holds `contents`."""
    return _varint(number << 3 | DELIMITED) + _varint(len(contents)) + contents


def _varint(value: int) -> bytes:
    """Seven bits to a byte, lowest first. Each byte but the last has its top bit set."""
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _varint_at(data: bytes, start: int) -> tuple[int, int]:
    """The number that starts at `start`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[start : start + MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("a number does not end")
