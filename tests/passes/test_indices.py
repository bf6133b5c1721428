"""Slice assignments, and gathers and scatters whose indices keep near a line."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.inspection import run_inspected
from tests.matching import assert_same_bits
from tests.planning import program_of, run
from tests.problems import arrays
from tilert.dtypes import FLOAT32, INT64
from tilert.errors import InputError
from tilert.graph.core import Graph, elementwise
from tilert.kernels.numpy import indexing as kernels
from tilert.lowering import compose, indexing
from tilert.lowering.functions import divide, where
from tilert.ops.base import TensorSpec
from tilert.ops.indexing import Gather, Range, Scatter
from tilert.passes import optimise
from tilert.passes.linear_bounds import linear_bounds
from tilert.reference.interpreter import Interpreter
from tilert.scheduler.problem import Target

STEPS = {
    "shift": lambda x, n: x + n,
    "scale": lambda x, n: x * n,
    "mirror": lambda x, n: n - x,
    "halve": lambda x, n: divide(x, x.graph.constant(abs(n) + 1, INT64)),
    "wrap": lambda x, n: elementwise("mod", x, abs(n) + 1),
    "clip": lambda x, n: compose.clip(x, n, n + 40),
    "at least": lambda x, n: compose.clip(x, n),
    "from the end": lambda x, n: where(x < 0, x + n, x),
    "stretch": lambda x, n: compose.cast(compose.cast(x, FLOAT32) * (n / 7) + 0.5, INT64),
    "floor": lambda x, n: compose.cast(elementwise("floor", compose.cast(x, FLOAT32) / 3), INT64),
    "frames": lambda x, n: compose.unsqueeze(x, [-1]) + indexing.arange(x.graph, abs(n) + 1),
    "flatten": lambda x, n: compose.reshape(x, (-1,)),
    "pairs": lambda x, n: compose.reshape(x, (-1, 2 - x.spec.size % 2)),
    "transpose": lambda x, n: compose.transpose(x),
    "slice": lambda x, n: compose.sliced(x, {0: slice(None, None, n or 1)}),
    "column": lambda x, n: compose.unstack(compose.stack([x, -x], -1), -1)[n % 2],
}


def evaluated(value, *inputs):
    return Interpreter(list(inputs)).evaluate(value.graph, [value])[0]


def operators(graph):
    optimise(graph, None)
    return [x.op for x in graph.computed()]


def check(graph, inputs):
    """Runs it in small tiles that see only their footprints."""
    expected = evaluated(graph.outputs["y"], *inputs)
    (actual,) = run_inspected(program_of(graph, Target(0, None, expected.size // 7 + 1)), inputs)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("folded", [False, True])
@given(steps=st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(-9, 9)), max_size=4))
def test_every_cell_lies_within_its_bounds(folded, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Range, "foldable", folded)
        x = indexing.arange(Graph(), 90)
        for name, number in steps:
            x = STEPS[name](x, number)
    if bounds := linear_bounds(x):
        cells = evaluated(x).astype(object)
        line = sum(
            n.astype(object) * s for n, s in zip(np.indices(x.shape), bounds.slopes, strict=True)
        )
        assert bounds.least <= cells.min() <= cells.max() <= bounds.greatest
        assert bounds.low <= np.min(cells - line) <= np.max(cells - line) <= bounds.high
    else:
        assert not folded


@given(data=st.data(), combiner=st.sampled_from(["replace", "add", "maximum"]))
def test_a_scatter_over_a_grid_of_ranges_is_an_assignment(data, combiner):
    graph, shape = Graph(), (5, 9, 3)
    ranges = [
        data.draw(st.slices(size).map(range(size).__getitem__).filter(len))
        for size in shape[: data.draw(st.integers(1, 3))]
    ]
    grid = np.stack(np.meshgrid(*ranges, indexing="ij"), -1)
    grid = grid - np.array(shape[: len(ranges)]) * data.draw(st.booleans())
    grid = grid.swapaxes(0, -2) if data.draw(st.booleans()) else grid
    inputs = [data.draw(arrays(x)) for x in (shape, grid.shape[:-1] + shape[len(ranges) :])]
    x, updates = (graph.input(f"x{n}", TensorSpec(x.shape, x.dtype)) for n, x in enumerate(inputs))
    graph.outputs["y"] = indexing.scatter_nd(x, graph.constant(grid), updates, combiner)
    check(graph, inputs)
    assert not any(isinstance(op, Scatter) for op in operators(graph))


@pytest.mark.parametrize("scatters", [False, True], ids=["gather", "scatter"])
@given(data=st.data(), slope=st.sampled_from([0.3, 1, 2.5, -1.5]))
def test_indices_near_a_line_reach_only_a_band(scatters, data, slope):
    graph, noise = Graph(), abs(data.draw(arrays((100,), "int64")))
    cells = (np.arange(100) * abs(slope)).astype(INT64)[:: 1 if slope > 0 else -1] + noise
    inputs = [data.draw(arrays((size, 2))) for size in (270, 100)]
    x, updates = (graph.input(f"x{n}", TensorSpec(x.shape, x.dtype)) for n, x in enumerate(inputs))
    indices = {0: graph.constant(cells[:, None])}
    graph.outputs["y"] = (
        indexing.put(x, indices, updates) if scatters else indexing.take(x, indices)
    )
    check(graph, inputs)
    (op,) = operators(graph)
    assert isinstance(op, Gather | Scatter)
    assert len(op.bands) == 1


@pytest.mark.parametrize("scatters", [False, True], ids=["gather", "scatter"])
def test_a_range_that_runs_past_the_end_is_still_refused(scatters):
    graph = Graph()
    x = graph.input("x", TensorSpec((5000,), FLOAT32))
    indices = {0: indexing.arange(graph, 5000) + 1}
    graph.outputs["y"] = indexing.put(x, indices, x) if scatters else indexing.take(x, indices)
    with pytest.raises(InputError, match="index 5000 is out of range"):
        run(program_of(graph, Target(0)), [np.ones(5000, FLOAT32)])


def test_a_scatter_in_batches_lets_the_last_update_win(monkeypatch):
    monkeypatch.setattr(kernels, "SCATTER_BATCH", 8)
    graph, random = Graph(), np.random.default_rng(0)
    inputs = [
        random.random((5, 3), FLOAT32),
        random.random((40, 3), FLOAT32),
        random.integers(0, 5, (40, 1)),
    ]
    x, updates, cells = (
        graph.input(f"x{n}", TensorSpec(x.shape, x.dtype)) for n, x in enumerate(inputs)
    )
    graph.outputs["y"] = indexing.put(x, {0: cells}, updates)
    check(graph, inputs)
