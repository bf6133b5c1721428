"""Mutators that keep a format's structure, so that the damage gets past its first checks.

Each takes an input and a `random.Random`, and returns a new input.
"""

import json
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from math import inf, nan

import onnx
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

INTEGERS = [*range(-4, 10), 17, 100, 255, 1000, 2**16, 2**24, 2**31 - 1, -(2**31)]
WIDE_INTEGERS = [*INTEGERS, *range(4), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, 1.0, -1.0, 2.5, 1e-40, 1e-9, 1e9, 3e38, -3e38, inf, -inf, nan]


def overwrite_numbers(data, random):
    """Moves no byte, so the offsets in a FlatBuffer or a TIFF stay valid."""
    changed = bytearray(data)
    for _ in range(random.randint(1, 3) if len(data) >= 4 else 0):
        width = random.choice([1, 2, 4, 4])
        place = random.randrange(len(data) // width) * width
        number = random.choice(
            [*INTEGERS, random.getrandbits(32), data[place] + 1, data[place] - 1]
        )
        changed[place : place + width] = (number % 256**width).to_bytes(width, "little")
    return bytes(changed)


def repeat_a_part(data, random):
    """Makes long numbers, deep nesting and long lists, which coverage alone does not reward."""
    start = random.randint(0, len(data))
    stop = start + random.randint(1, 3)
    return data[:start] + data[start:stop] * random.choice([0, 2, 3, 25, 70, 5000]) + data[stop:]


def parsed(message_type, data):
    with suppress(DecodeError):
        return message_type.FromString(data)
    return None


def _change_message(message_type, data, random):
    if (root := parsed(message_type, data)) is None:
        return data
    for _ in range(random.randint(1, 3)):
        messages = list(_messages(root))
        # Attributes and weights decide what an importer does, and most other messages are shapes.
        kinds = onnx.AttributeProto | onnx.TensorProto | onnx.NodeProto
        [message] = random.choices(messages, [4 if isinstance(x, kinds) else 1 for x in messages])
        with suppress(ValueError):  # The field cannot hold the value.
            _change_field(message, messages, random)
    return root.SerializeToString()


change_model = partial(_change_message, onnx.ModelProto)
change_tensor = partial(_change_message, onnx.TensorProto)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if hasattr(value, "add") else [value]:
                yield from _messages(item)


def _change_field(message, messages, random):
    """Sets, clears, adds or removes a value. It is mostly in a field that is present."""
    present = [field for field, _ in message.ListFields() if field.name != "name"]
    is_present = present and random.random() < 0.9
    field = random.choice(present if is_present else message.DESCRIPTOR.fields)
    old = getattr(message, field.name)
    if random.random() < 0.05:
        message.ClearField(field.name)
    elif hasattr(old, "append"):
        items, place = list(deepcopy(old)), random.randint(0, max(len(old) - 1, 0))
        removed, added = random.choice([(1, 1), (1, 1), (1, 1), (1, 0), (0, 1)])
        items[place : place + removed] = [_value(field, messages, random)] * added
        del old[:]
        old.extend(items)
    elif field.message_type:
        old.CopyFrom(_value(field, messages, random))
    else:
        setattr(message, field.name, _value(field, messages, random))


def _value(field, messages, random):
    """A value at an edge of the field's type, or one that occurs elsewhere in the model."""
    if field.message_type:
        kin = [x for x in messages if x.DESCRIPTOR is field.message_type]
        return deepcopy(random.choice(kin)) if kin else GetMessageClass(field.message_type)()
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return random.choice(FLOATS)
    if field.name in ("data_type", "elem_type", "version"):
        return random.randrange(28)
    if field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
        return random.choice(WIDE_INTEGERS)
    if field.name == "op_type":
        return random.choice(_operators())
    held = (value for x in messages for _, value in x.ListFields())
    words = [x for x in held if isinstance(x, str)]
    word = random.choice(["", str(random.choice(WIDE_INTEGERS)), *words])
    return word.encode() if field.type == field.TYPE_BYTES else word


@cache
def _operators():
    return sorted(schema.name for schema in onnx.defs.get_all_schemas())


def json_places(holder):
    """Each value in a list or a dict, at any depth, as its holder and its key there."""
    pending = [holder]
    for holder in pending:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])


def change_json(data, random):
    try:
        root = [json.loads(data)]
    except (ValueError, RecursionError):
        return data
    places = list(json_places(root))
    holder, key = random.choice(places)
    if holder is not root and random.random() < 0.2:
        del holder[key]
    else:
        others = [x[at] for x, at in places]
        values = random.choice([others, others, WIDE_INTEGERS, FLOATS, [None, "", ".", [], {}]])
        holder[key] = deepcopy(random.choice(values))
    return json.dumps(root[0]).encode()
