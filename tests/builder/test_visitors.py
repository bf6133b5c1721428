"""Visitors, and the drawing that one of them makes."""

import re
from types import SimpleNamespace

import tilert


def small_graph(name="halves"):
    g = tilert.Graph()
    left, right = g.split(g.relu(g.input("x", (4,)), name="first"), 2, name=name)
    g.output(g.concat([right, left], 0, name="last"), "y")
    return g


def test_nodes_are_visited_in_order_by_the_most_specific_method():
    seen = []
    small_graph().accept(
        SimpleNamespace(
            visit=lambda node: seen.append((node.name, node.op)),
            visit_split=lambda node: seen.append([x.shape for x in node.inputs + node.outputs]),
        )
    )
    assert seen == [("first", "relu"), [(4,), (2,), (2,)], ("last", "concat")]


def test_a_visitor_may_handle_only_some_operators():
    seen = []
    small_graph().accept(SimpleNamespace(visit_concat=seen.append))
    assert [[x.name for x in node.inputs] for node in seen] == [["halves:1", "halves:0"]]


def test_the_drawing_has_an_edge_for_each_use_of_a_tensor():
    dot = small_graph().to_dot()
    labels = dict(re.findall(r'(n\d+) \[shape=\w+, label="(\w+)', dot))
    edges = [f"{labels[a]}>{labels[b]}" for a, b in re.findall(r"(n\d+) -> (n\d+)", dot)]
    assert edges == ["x>first", "first>halves", "halves>last", "halves>last", "last>y"]


def test_a_name_stays_text_in_the_drawing():
    quoted = re.compile(r'"(?:[^"\\\n]|\\.)*"')
    plain = quoted.sub("", small_graph().to_dot())
    for name in ('a"b<c>[red]', "ends in \\", 'two\nlines"];'):
        assert quoted.sub("", small_graph(name).to_dot()) == plain
    assert r'label="a\"b<c>[red]\nsplit"' in small_graph('a"b<c>[red]').to_dot()
