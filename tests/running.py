"""Running a model in every way, with one result."""

import tilert
from tests.matching import assert_matches


def run_everywhere(model, inputs, **settings):
    """The reference's outputs as a list, once a Session has given them whole and in tiny tiles."""
    expected = tilert.reference.run(model, inputs)
    for tiling in ({}, {"max_tile_elements": 2}):
        with tilert.Session(model, **{"workers": 0, **tiling, **settings}) as session:
            actual = session.run(inputs)
        assert list(actual) == list(expected)
        for name in expected:
            assert_matches(actual[name], expected[name])
    return list(expected.values())


def built(make, *arrays, **settings):
    """What `make(graph, *values)` computes from `arrays`: one array, or a list of them."""
    graph = tilert.Graph()
    values = [graph.input(f"x{index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
    made = make(graph, *values)
    outputs = made if isinstance(made, list) else [made]
    for index, value in enumerate(outputs):
        graph.output(value, f"y{index}")
    results = run_everywhere(graph, arrays, **settings)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in outputs]
    return results if isinstance(made, list) else results[0]
