"""The serial reference, which tests and `tilert verify` compare results with.

It walks the graph as traced, before any pass, with whole tensors. Each operator is computed in
float64 by the plainest NumPy that states its definition, then rounded to its declared type. It
shares the importers with a Session, so it cannot reveal a mistake in those.
"""

from collections.abc import Sequence
from typing import Any

from tilert.formats import open_model
from tilert.graph.draws import check_seed, run_key
from tilert.model.arguments import Outputs, fed_options, input_arrays, output_names, spelled_like
from tilert.model.wrappers import wrapped
from tilert.ops.base import TensorSpec
from tilert.reference.interpreter import Interpreter
from tilert.storage.guard import guarding

__all__ = ["run"]


def run(
    model: Any, inputs: Any, *, outputs: Sequence[str] | None = None, seed: int | None = None
) -> Outputs:
    """Takes the model and inputs that a Session does, and gives outputs of the same form.

    With a `seed`, it draws the random numbers of the first run of a Session with that seed.
    """
    check_seed(seed)
    loaded = open_model(model)
    loaded = wrapped(loaded, pad=False, dequantize=False, fed=fed_options(loaded, inputs))
    arrays = input_arrays(loaded, inputs)
    interpreter = Interpreter(arrays + [run_key(seed, 0)] * loaded.is_random)
    specs = [TensorSpec(array.shape, array.dtype) for array in arrays]
    with guarding(arrays):
        names = output_names(loaded, outputs)
        graph = loaded.trace(specs, interpreter.evaluate, names, interpreter.repeat)
        results = spelled_like(arrays, interpreter.evaluate(graph, list(graph.outputs.values())))
        return Outputs(
            {name: x.copy() for name, x in zip(graph.outputs, results, strict=True)}, loaded.outputs
        )
