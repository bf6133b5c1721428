"""Split and Dummy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_same_bits
from tests.problems import arrays, dtypes, shapes
from tests.running import built, run_everywhere


@pytest.mark.parametrize(
    ("extent", "request_", "sizes", "starts"),
    [
        (12, {"num_splits": 3}, [4, 4, 4], [0, 4, 8]),
        (10, {"size_splits": [2, 3, -1]}, [2, 3, 5], [0, 2, 5]),
        (10, {"size_splits": [2, -1, 3]}, [2, 5, 3], [0, 2, 7]),
        (10, {"size_splits": [-1, 2, 3], "num_splits": 3}, [5, 2, 3], [0, 5, 7]),
        (5, {"size_splits": [5, -1]}, [5, 0], [0, 5]),
    ],
)
def test_pieces_have_the_sizes_and_starts_asked_for(extent, request_, sizes, starts):
    pieces = built(lambda g, x: g.split(x, **request_), np.arange(extent))
    expected = [list(range(start, start + n)) for start, n in zip(starts, sizes, strict=True)]
    assert [piece.tolist() for piece in pieces] == expected


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"num_splits": 3},
        {"num_splits": 0},
        {"num_splits": -2},
        {"num_splits": 2.0},
        {"size_splits": []},
        {"size_splits": [2, -1, -1]},
        {"size_splits": [2, 3, 4]},
        {"size_splits": [11, -1]},
        {"size_splits": [12, -2]},
        {"size_splits": [5, 5], "num_splits": 3},
        {"num_splits": 2, "axis": 1},
        {"num_splits": 2, "axis": -2},
    ],
    ids=str,
)
def test_an_invalid_request_is_refused(request_):
    g = tilert.Graph()
    with pytest.raises(tilert.ModelError, match="split"):
        g.split(g.input("x", (10,)), **request_)


def onnx_split(extent, count):
    names = [f"y{index}" for index in range(count)]
    outputs = ", ".join(f"float[?] {name}" for name in names)
    body = f"{', '.join(names)} = Split<num_outputs = {count}>(x)"
    return parse(f"(float[{extent}] x) => ({outputs}) {{ {body} }}")


def test_onnx_makes_only_the_last_piece_smaller():
    pieces = run_everywhere(onnx_split(10, 3), np.zeros(10, "float32"))
    assert [len(piece) for piece in pieces] == [4, 4, 2]
    with pytest.raises(tilert.ModelError, match="Split"):
        tilert.load(onnx_split(5, 4))


@given(data=st.data(), shape=shapes(1, 4, 0, 6), workers=st.integers(0, 2))
def test_split_is_slicing_and_concat_undoes_it(data, shape, workers):
    array = data.draw(arrays(shape, data.draw(dtypes("int8", "int64", "bool"))))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[axis]), max_size=4)))
    sizes = np.diff([0, *cuts, shape[axis]]).tolist()
    if data.draw(st.booleans()):
        sizes[data.draw(st.integers(0, len(cuts)))] = -1

    def split_and_join(g, x):
        pieces = g.split(x, size_splits=sizes, axis=axis)
        return [*pieces, g.concat(pieces, axis)]

    cap = data.draw(st.none() | st.integers(1, 50))
    results = built(split_and_join, array, workers=workers, max_tile_elements=cap)
    for actual, expected in zip(results, [*np.split(array, cuts, axis), array], strict=True):
        assert_same_bits(actual, expected)


@given(
    extent=st.integers(0, 6),
    sizes=st.lists(st.integers(-2, 4), max_size=4),
    axis=st.integers(-2, 1),
)
def test_a_request_is_refused_exactly_if_it_is_invalid(extent, sizes, axis):
    rest = extent - sum(size for size in sizes if size != -1)
    filled = [rest if size == -1 else size for size in sizes]
    valid = sizes and sizes.count(-1) < 2 and min(filled) >= 0 and sum(filled) == extent
    g = tilert.Graph()
    x = g.input("x", (extent,))
    if valid and axis in (-1, 0):
        assert [y.shape[0] for y in g.split(x, size_splits=sizes, axis=axis)] == filled
    else:
        with pytest.raises(tilert.ModelError):
            g.split(x, size_splits=sizes, axis=axis)


@pytest.mark.parametrize(
    ("array", "blank"), [(np.float32([1, 2]), 0), (np.int8([3]), 0), (np.array(["a"], object), "")]
)
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_a_dummy_is_blank_with_its_inputs_type_and_its_own_shape(array, blank, shape):
    y = built(lambda g, x: g.dummy(x, shape), array)
    assert_same_bits(y, np.full(shape, blank, array.dtype))


def test_a_dummy_needs_a_possible_shape():
    g = tilert.Graph()
    with pytest.raises(tilert.ModelError, match="not a shape"):
        g.dummy(g.input("x", (2,)), (-1,))
