"""A graph of which only a part is asked for computes that part alone, with the same bits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.matching import assert_same_bits
from tests.networks import networks
from tests.planning import HOST, program_of, run, targets, traced
from tilert.lowering import compose
from tilert.scheduler import demand
from tilert.scheduler.problem import Target


@given(networks(), st.data())
def test_a_window_has_the_bits_of_the_whole(network, data):
    graph, inputs = traced(network)
    wholes, boxes = run(program_of(graph, Target(0, HOST)), inputs), []
    for name, y in graph.outputs.items():
        starts = [data.draw(st.integers(0, size - 1)) for size in y.shape]
        boxes.append(
            [
                slice(n, data.draw(st.integers(n + 1, size)))
                for n, size in zip(starts, y.shape, strict=True)
            ]
        )
        graph.outputs[name] = compose.sliced(y, dict(enumerate(boxes[-1])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demand, "WORTH_CROPPING", 2)
        program = program_of(graph, data.draw(targets(HOST, wholes[0].size)))
    for part, whole, box in zip(run(program, inputs), wholes, boxes, strict=True):
        assert_same_bits(part, whole[*box, ...])


def test_stored_tensors_are_only_as_large_as_the_window_needs():
    g = tilert.Graph()
    x = g.input("x", (1, 50_000, 50_000, 8))
    shared = g.conv2d(x, np.ones((8, 3, 3, 8)), padding="same")
    for name in "ab":
        g.output(
            g.conv2d(shared, np.ones((8, 3, 3, 8)) * ord(name), padding="same")[:, 999:1063, :64],
            name,
        )
    plan = tilert.Session(g, workers=2).plan()
    assert (plan.disk_bytes, plan.tiles < 100, plan.peak_bytes < 4 << 20) == (0, True, True)
