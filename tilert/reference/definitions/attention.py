"""The definition of attention."""

import numpy as np

from tilert.ops.attention import Attention
from tilert.reference.define import define
from tilert.reference.definitions.elementwise import FORMULAS
from tilert.region import Array


@define.register
def _attention(op: Attention, queries: Array, keys: Array, values: Array, *rest: Array) -> Array:
    slots = [np.einsum("...qc,...kc->...qk", queries, keys), *rest]
    for step in op.program:
        result = np.asarray(FORMULAS[step.function](*(slots[slot] for slot in step.slots)))
        slots.append(result.astype(float if step.dtype.kind == "f" else step.dtype))
    scores = slots[-1] if op.program else slots[0]
    peaks = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peaks)
    weights /= weights.sum(-1, keepdims=True)
    zeroed = {"none": False, "hidden": peaks == -np.inf, "undefined": np.isnan(weights)}[op.zeroed]
    return np.einsum("...qk,...kc->...qc", np.where(zeroed, 0, weights), values)  # type: ignore[no-any-return]
