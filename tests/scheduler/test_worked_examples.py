"""The worked examples in the scheduler's docstrings are true."""

import re

import numpy as np

from tilert.graph.core import Graph, elementwise
from tilert.kernels.window import Slide
from tilert.lowering import compose
from tilert.ops.base import TensorSpec
from tilert.ops.windowed import Conv
from tilert.scheduler import arena, cost, strips
from tilert.scheduler.aliases import Aliases
from tilert.scheduler.chain import Chain, Link, NodeInfo, Strips

FLOAT32 = np.dtype("float32")


def two_convolutions(side):
    image, filters = TensorSpec((1, side, side, 16), FLOAT32), TensorSpec((16, 3, 3, 16), FLOAT32)
    info = NodeInfo(Conv((Slide(3, 1, 1, 1, 1),) * 2), (image, image, filters), native=False)
    return Chain(2, (Link(info, (0, 1)), Link(info, (2, 1))))


def test_the_table_of_a_rolling_buffer():
    tiling = strips.lay_out(two_convolutions(8), Strips((1, 1, 1, 1), axis=1, step=2))
    shift, first, second = tiling.calls

    def rows(boxes, step):
        start, size, _ = boxes.spans((0, step, 0, 0))[1]
        return f"{start}-{start + size - 1}" if size > 1 else f"{start}" * size

    columns = *second.boxes[:2], shift.boxes[0], first.boxes[0]
    table = [[rows(boxes, step) for boxes in columns] for step in range(tiling.steps)]
    lines = re.findall(r"^\| \d .*", strips.__doc__, re.MULTILINE)
    assert table == [[cell.strip() for cell in line.split("|")[2:6]] for line in lines]
    assert tiling.scratch_bytes == 4 * 8 * 16 * 4


def test_two_strips_share_a_column_of_the_tensor_between():
    tiling = strips.lay_out(two_convolutions(64), Strips((1, 1, 2, 1), axis=1, step=4))
    *_, first, second = tiling.calls
    assert [x.largest()[2] for x in (second.boxes[0], *first.boxes[:2])] == [32, 33, 34]
    assert tiling.scratch_bytes == 6 * 33 * 64


def test_each_separate_stretch_of_a_box_costs_extra():
    whole = TensorSpec((16, 16), FLOAT32)
    assert cost.traffic_bytes((4, 8), whole) == 128 + 4 * cost.PARTIAL_ROW_BYTES
    assert cost.traffic_bytes((4, 16), whole) == 256 + cost.PARTIAL_ROW_BYTES


def test_tensors_that_are_never_in_use_together_share_a_slot():
    lifetimes = [arena.Lifetime(*each) for each in [(256, 0, 1), (128, 1, 2), (192, 2, 3)]]
    assert arena.allocate_in_slots(lifetimes) == ([0, 256, 0], 384)


def test_the_parts_and_a_slice_of_a_concatenation_lie_inside_it():
    x = Graph().input("x", TensorSpec((4, 8), FLOAT32))
    a, b = elementwise("relu", x), elementwise("tanh", x)
    y = compose.concat([a, b], 1)
    z = compose.sliced(y, {0: slice(1, 3)})
    aliases = Aliases([y], [x, a, b, y, z], {}, ())
    assert [aliases.homes[v] for v in (a, b, y, z)] == [(y, (n, (16, 1))) for n in (0, 8, 0, 16)]
    assert aliases.work == [a, b]
