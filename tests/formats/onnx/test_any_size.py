"""What `any_size` does to sizes that a file stores."""

import numpy as np
import pytest

import tilert
from tests.formats.onnx.models import parse


def output_shape(nodes, shape, **numbers):
    weights = {name: np.int64(value) for name, value in numbers.items()}
    proto = parse(f"(float[1, 2, 8, 8] x) => (float[] y) {{ {nodes} }}", **weights)
    with tilert.Session(proto, workers=0, any_size=True) as session:
        return session.run(np.ones(shape, "float32"))[0].shape


def test_a_stored_batch_size_follows_the_input_but_no_other_size_does():
    assert output_shape("y = Reshape(x, s)", (3, 2, 8, 8), s=[1, 128]) == (3, 128)
    with pytest.raises(tilert.InputError, match='node "y"'):
        output_shape("y = Reshape(x, s)", (1, 2, 8, 9), s=[1, 128])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Resize<axes = [2, 3]>(x, , , size)",
        "front = Shape<end = 2>(x) all = Concat<axis = 0>(front, size) y = Resize(x, , , all)",
    ],
)
def test_a_resize_to_a_stored_size_is_refused_if_its_input_has_changed(nodes):
    assert output_shape(nodes, (3, 2, 8, 8), size=[16, 16]) == (3, 2, 16, 16)
    for width in (7, 12, 16):
        with pytest.raises(tilert.InputError, match=r'node "y" \(Resize.*stored'):
            output_shape(nodes, (1, 2, 8, width), size=[16, 16])


@pytest.mark.parametrize("width", [9, 12])
def test_a_resize_to_a_computed_size_follows_the_input_even_if_it_rounds_to_the_stored_one(width):
    nodes = "all = Shape(x) half = Div(all, by) y = Resize(x, , , half)"
    assert output_shape(nodes, (1, 2, 8, width), by=[1, 1, 2, 2]) == (1, 2, 4, width // 2)
