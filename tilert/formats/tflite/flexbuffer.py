"""The options of a custom operator: a FlexBuffer that maps names to numbers."""

from tilert.formats.tflite.flatbuffer import Flatbuffer
from tilert.ops.base import require

_SIGNED, _UNSIGNED, _FLOAT, _MAP, _BOOL = 1, 2, 3, 9, 26
_CODES = {
    _SIGNED: {1: "b", 2: "h", 4: "i", 8: "q"},
    _UNSIGNED: {1: "B", 2: "H", 4: "I", 8: "Q"},
    _FLOAT: {4: "f", 8: "d"},
}
_DAMAGED = "its options are damaged"
_LONGEST_NAME = 256


def read_numbers(data: bytes) -> dict[str, float | None]:
    """None stands for a value that is no number. Offsets count backwards, from the end."""
    file = Flatbuffer(data)

    def number(position: int, width: int, kind: int = _UNSIGNED) -> int:
        require(width in _CODES[kind], _DAMAGED)
        value: int = file.scalar(position, _CODES[kind][width])
        return value

    def follow(position: int, width: int) -> int:
        return position - number(position, width)

    root_type, root_width = number(len(data) - 2, 1), number(len(data) - 1, 1)
    require(root_type >> 2 == _MAP, _DAMAGED)
    values, width = follow(len(data) - 2 - root_width, root_width), 1 << (root_type & 3)
    keys, key_width = follow(values - 3 * width, width), number(values - 2 * width, width)
    count = number(values - width, width)
    found: dict[str, float | None] = {}
    for index in range(count):
        kind = number(values + count * width + index, 1) >> 2
        kind = _UNSIGNED if kind == _BOOL else kind
        start = follow(keys + index * key_width, key_width)
        name = data[start : start + _LONGEST_NAME].partition(b"\0")[0].decode(errors="replace")
        found[name] = number(values + index * width, width, kind) if kind in _CODES else None
    return found
