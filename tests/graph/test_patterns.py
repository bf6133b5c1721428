"""The pattern matcher."""

import numpy as np

from tilert.graph.core import Graph, elementwise
from tilert.graph.patterns import anything, constant, either, match, node
from tilert.lowering import compose
from tilert.ops.base import TensorSpec
from tilert.ops.reductions import Reduce

graph = Graph()
a, b = (graph.input(name, TensorSpec((2, 3), np.dtype("float32"))) for name in "ab")
x, y = anything("x"), anything("y")


def test_names_are_bound_to_the_values_in_their_places():
    total = compose.reduce(difference := a - b, "sum", [1])
    found = match(node(Reduce, node("subtract", x, y, name="d")), total)
    assert found == {"x": a, "y": b, "d": difference}


def test_a_name_that_occurs_twice_is_one_value():
    square = node("multiply", x, x)
    assert match(square, a * a) == {"x": a}
    assert match(square, a * b) is None


def test_the_operator_its_arity_and_the_condition_must_all_hold():
    root = elementwise("sqrt", a)
    assert match(node("sqrt"), root) == {}
    for other in node("exp"), node(Reduce), node("sqrt", x, y), node("sqrt", where=lambda _: False):
        assert match(other, root) is None


def test_an_alternative_that_fails_leaves_no_names_behind():
    scaled = either(node("multiply", x, constant("by")), node("multiply", constant("by"), x))
    product = 2 * a
    assert match(scaled, product) == {"by": product.inputs[0], "x": a}
    assert match(scaled, a * b) is None
