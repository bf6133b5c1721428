from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.problems import STRATEGIES
from tests.running import run_everywhere
from tilert.builder.recording import RecordedCall, Recording
from tilert.dtypes import TEXT
from tilert.model.base import Options, Port
from tilert.ops.indexing import Gather, Scatter
from tilert.ops.movers import Mover


@pytest.mark.parametrize("op_type", [op for op in STRATEGIES if issubclass(op, Mover | Scatter)])
@settings(max_examples=10)
@given(data=st.data())
def test_every_operator_that_copies_cells_copies_strings(op_type, data):
    problem = data.draw(STRATEGIES[op_type])
    op = replace(problem.op, combiner="replace") if op_type is Scatter else problem.op
    cells = {Gather: 1, Scatter: 2}.get(op_type, len(problem.inputs))
    texts = [np.array(x.astype(str), TEXT) for x in problem.inputs[:cells]]
    inputs = {f"x{n}": x for n, x in enumerate([*texts, *problem.inputs[cells:]])}
    ports = [Port(name, x.shape, x.dtype) for name, x in inputs.items()]
    call = RecordedCall(
        "y", "copy", lambda *values: values[0].graph.add(op, *values), tuple(inputs)
    )
    model = Recording(ports, [Port("y", None, TEXT)], [call], {"y": "y"}, Options())
    run_everywhere(model, inputs, kernels="numpy")
