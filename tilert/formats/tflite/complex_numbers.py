"""Complex tensors, as pairs of real ones.

An audio model's spectrum is complex only between a Fourier transform and its magnitude, where it
is at most reshaped or sliced. Any other use stays as it is, and is refused at load.
"""

from dataclasses import replace

from tilert.formats.tflite.records import Operator, Subgraph
from tilert.formats.tflite.registry import IMPORTERS, Sees
from tilert.formats.tflite.tensors import TensorRecord

ON_PAIRS = ("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG")
"""Their importers take and give a complex tensor as its real part, then its imaginary part."""


def without_complex(subgraph: Subgraph) -> Subgraph:
    parts: dict[TensorRecord | None, tuple[TensorRecord, ...]] = {}
    operators: list[Operator] = []
    for operator in subgraph.operators:
        importer = IMPORTERS.get((operator.kind, operator.is_custom))
        selects_cells = importer and importer.sees in (Sees.CELLS, Sees.RESCALED_CELLS)
        moves = selects_cells and parts.keys() & operator.inputs
        if not (moves or operator.kind in ON_PAIRS):
            operators.append(operator)
            continue
        parts |= {x: _parts(x) for x in operator.outputs if x.lacking == "type complex64"}
        for chosen in (slice(0, 1), slice(1, 2)) if moves else (slice(0, 2),):
            inputs = (parts[x][chosen] if x in parts else (x,) for x in operator.inputs)
            outputs = (parts[x][chosen] if x in parts else (x,) for x in operator.outputs)
            operators.append(operator._replace(inputs=sum(inputs, ()), outputs=sum(outputs, ())))
    return subgraph._replace(operators=tuple(operators))


def _parts(tensor: TensorRecord) -> tuple[TensorRecord, ...]:
    return tuple(replace(tensor, name=f"{tensor.name}.{x}", lacking="") for x in ("real", "imag"))
