"""A Patchwise is its body, interpreted on one patch after another."""

import numpy as np

from tilert.ops.patchwise import Patchwise
from tilert.reference.define import define
from tilert.region import Array, Tile


@define.register
def _patchwise(op: Patchwise, *inputs: Array) -> Array:
    from tilert.reference.interpreter import Interpreter  # which imports all definitions

    out, graph = np.empty(*op.infer()), op.body.graph
    for result, patches in op.patches(Tile.of(out), *map(Tile.of, inputs)):
        result[...] = Interpreter(patches).evaluate(graph, list(graph.outputs.values()))[0]
    return out
