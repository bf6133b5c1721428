import numpy as np
import pytest

import tilert
from tests.releases import needs
from tests.running import built

A = np.array([list("pqr"), list("xyz")], object)
T = np.array(list("abcdefgh"), object).reshape(2, 2, 2)
EMPTY = np.empty((0, 3), object)


def join(x, *axis, **options):
    return built(lambda graph, value: graph.reduce_join(value, *axis, **options), x)


@pytest.mark.parametrize(
    ("x", "axis", "options", "expected"),
    [
        (A, 0, {}, ["px", "qy", "rz"]),
        (A, -1, {"separator": "-", "keep_dims": True}, [["p-q-r"], ["x-y-z"]]),
        (A, None, {}, "pqrxyz"),
        (A, [1, 0], {}, "pqrxyz"),
        (A, [0, 1], {}, "pxqyrz"),
        (A, [], {}, A.tolist()),
        (T, [0, 2], {}, ["aebf", "cgdh"]),
        (T, [2, 0], {}, ["abef", "cdgh"]),
        (np.array(["a", "", "b"]), 0, {"separator": "-"}, "a--b"),
        (EMPTY, 0, {"separator": "-"}, ["", "", ""]),
        (EMPTY, [0, 1], {"separator": "-"}, ""),
        (EMPTY, 1, {"separator": "-"}, []),
        (np.array("a", object), None, {"separator": "-"}, "a"),
    ],
)
def test_the_first_axis_varies_fastest_and_separators_go_between(x, axis, options, expected):
    result = join(x, axis, **options)
    assert (result.tolist(), result.shape) == (expected, np.shape(expected))


@pytest.mark.parametrize(
    ("dtype", "axis", "separator", "message"),
    [
        ("string", [1, -1], "", "twice"),
        ("string", 2, "", "out of range"),
        ("string", 0.5, "", "whole number"),
        ("string", 0, None, "separator"),
        ("float32", 0, "", "does not take float32"),
    ],
)
def test_an_invalid_join_is_refused_where_it_is_added(dtype, axis, separator, message):
    graph = tilert.Graph()
    with pytest.raises(tilert.ModelError, match=message):
        graph.reduce_join(graph.input("x", (2, 3), dtype), axis, separator=separator)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array(["é", "b"]), "é·b"),
        (np.array(["\ud83d", "\ude00\0"], object), "\ud83d·\ude00\0"),
        (np.array([b"a", b"\xff"]), b"a\xc2\xb7\xff"),
        (np.array([b"a\0", b"b"], object), b"a\0\xc2\xb7b"),
        (np.array(["é", b"b"], object), "é·b".encode()),
    ],
)
def test_bytes_give_bytes_and_str_gives_str(given, expected):
    assert join(given, separator="·").item() == expected


def test_numpys_strings_of_any_length_give_str():
    needs(numpy="2.0")
    assert join(np.array(["é", "b\0"], np.dtypes.StringDType()), separator="·").item() == "é·b\0"


def test_a_separator_of_bytes_is_utf8_if_it_can_be():
    assert join(A[0], separator=b"-").item() == "p-q-r"
    assert join(A[0], separator=b"\xff").item() == b"p\xffq\xffr"


def test_constants_padding_and_dummies_take_the_type_of_the_input():
    def make(graph, x):
        return graph.concat([graph.pad(x, (0, 1)), ["é"], graph.dummy(x, [1])], 0)

    assert built(make, np.array([b"a"])).tolist() == [b"a", b"", "é".encode(), b""]
