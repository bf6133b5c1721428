"""Signatures: the names by which TensorFlow's and LiteRT's callers know inputs and outputs.

The converter calls a tensor "serving_default_image:0" or "StatefulPartitionedCall:1", and keeps the
author's "image" or "scores" in a signature. Each signature belongs to one subgraph.
"""

from collections.abc import Container, Sequence
from mmap import mmap
from typing import NamedTuple

from tilert.formats.tflite.flatbuffer import Flatbuffer, Table
from tilert.formats.tflite.tensors import TensorRecord


class Signature(NamedTuple):
    name: str
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]
    """Both give the index of the tensor for each name."""


def read_signatures(data: bytes | mmap) -> list[Signature]:
    def names(table: Table, slot: int) -> dict[str, int]:
        return {entry.text(0): entry.scalar(1, "I") for entry in table.tables(slot)}

    tables = Flatbuffer(data).root().tables(7)
    return [Signature(x.text(2), x.scalar(4, "I"), names(x, 0), names(x, 1)) for x in tables]


def aliases(
    sides: Sequence[dict[str, int]], tensors: Sequence[TensorRecord], taken: Container[str]
) -> dict[TensorRecord, tuple[str, ...]]:
    """The names that the inputs, or the outputs, of some signatures give to each of `tensors`.

    A name is left out if it is `taken`, or if two signatures mean different tensors by it.
    """
    meanings: dict[str, set[int]] = {}
    for name, index in (pair for side in sides for pair in side.items()):
        meanings.setdefault(name, set()).add(index)
    found: dict[TensorRecord, tuple[str, ...]] = {}
    for name, (index, *others) in meanings.items():
        if name and name not in taken and not others and index < len(tensors):
            found[tensors[index]] = (*found.get(tensors[index], ()), name)
    return found


def note_on_others(signatures: Sequence[Signature]) -> str:
    """What an error about an unknown name adds, if some signatures are of other subgraphs."""
    if not (others := [f'"{x.name}"' for x in signatures if x.subgraph]):
        return ""
    return (
        f"\ntilert runs the file's first subgraph, and not its signature {' or '.join(others)}. "
        "To run such a one, convert it into a file of its own."
    )
