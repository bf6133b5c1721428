"""The definition of a recurrent layer."""

import numpy as np

from tilert.ops.recurrence import Recurrence
from tilert.reference.define import define
from tilert.reference.definitions.elementwise import FORMULAS
from tilert.region import Array


@define.register
def _recurrence(op: Recurrence, initial: Array, *inputs: Array) -> Array:
    count = len(inputs) - op.cell.matrices
    steps, batch = np.broadcast_shapes(*(x.shape[:2] for x in (initial, *inputs[:count])))
    sequences = [np.broadcast_to(x, (steps, batch, x.shape[-1])) for x in inputs[:count]]
    states = [np.broadcast_to(initial[0], (batch, initial.shape[-1]))]
    for time in range(steps):
        slots = [states[-1], *(x[time] for x in sequences), *inputs[count:]]
        for function, sources, dtype, width, start in op.cell.steps:
            operands = [slots[source] for source in sources]
            if function == "product":
                result = np.einsum("bi,io->bo", *operands)
            elif function == "slice":
                result = operands[0][:, start : start + width]
            else:
                result = FORMULAS[function](*operands)
            slots.append(result.astype(float if dtype.kind == "f" else dtype))
        states.append(np.hstack([slots[slot] for slot in op.cell.state]))
    return np.stack(states[1:])
