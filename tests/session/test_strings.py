import pickle
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.problems import shapes
from tests.running import built
from tilert.dtypes import TEXT
from tilert.kernels.numpy.text import BATCH
from tilert.kernels.strings import text_array
from tilert.ops.text import LineUp
from tilert.runtime.context import RunContext

UNICODE = st.text(st.characters() | st.sampled_from("\0\ud83d\ude00a"), max_size=5)
SETTINGS = st.fixed_dictionaries(
    {
        "workers": st.integers(0, 3),
        "max_tile_elements": st.none() | st.integers(1, 20),
        "kernels": st.sampled_from(["auto", "numpy"]),
    }
)


def graph_of(make, *shapes):
    graph = tilert.Graph()
    made = make(graph, *(graph.input(f"x{n}", shape, "string") for n, shape in enumerate(shapes)))
    for value in made if isinstance(made, list) else [made]:
        graph.output(value)
    return graph


def run(make, x, **settings):
    with tilert.Session(graph_of(make, x.shape), **settings) as session:
        return list(session.run(x).values())


def observed(session, *inputs):
    """The plans that a run goes through."""
    context = RunContext(timed_plans=[])
    session._run_segments(list(inputs), tuple(port.name for port in session.outputs), context)
    return [timed.plan for timed in context.timed_plans]


@pytest.fixture(scope="module")
def warm_pool():
    with tilert.Session(graph_of(lambda g, x: g.reduce_join(x), (2,)), workers=3) as session:
        session.run(["a", "b"])
        yield


@st.composite
def texts(draw, strings, min_rank=0):
    shape = draw(shapes(min_rank, 3, max_size=4) | shapes(min_rank, 3, min_size=0, max_size=3))
    count = int(np.prod(shape))
    return text_array(draw(st.lists(strings, min_size=count, max_size=count)), shape)


@pytest.mark.usefixtures("warm_pool")
@pytest.mark.parametrize("strings", [UNICODE, st.binary(max_size=5)], ids=["str", "bytes"])
@given(data=st.data(), settings=SETTINGS, keep=st.booleans())
def test_a_join_matches_pythons_for_any_axes_cut_and_workers(strings, data, settings, keep):
    x = data.draw(texts(strings))
    separator = data.draw(strings if x.size else UNICODE)
    axes = data.draw(st.permutations(range(x.ndim)))[: data.draw(st.integers(0, x.ndim))]
    named = [axis - data.draw(st.sampled_from([0, x.ndim])) for axis in axes]

    expected = np.empty([1 if axis in axes else n for axis, n in enumerate(x.shape)], TEXT)
    for cell in np.ndindex(expected.shape):
        cells = product(*(range(x.shape[a]) if a in axes else [at] for a, at in enumerate(cell)))
        ordered = sorted(cells, key=lambda place: [place[axis] for axis in reversed(axes)])
        expected[cell] = separator.join(x[place] for place in ordered)
    expected = expected if keep else expected.squeeze(tuple(axes))

    def make(graph, value):
        return graph.reduce_join(value, named, separator=separator, keep_dims=keep)

    for result in (*run(make, x, **settings), tilert.reference.run(graph_of(make, x.shape), x)[0]):
        assert (result.shape, result.dtype) == (expected.shape, TEXT)
        assert result.tolist() == expected.tolist()


@pytest.mark.usefixtures("warm_pool")
@given(data=st.data(), x=texts(UNICODE, 1) | texts(st.binary(max_size=40), 1), settings=SETTINGS)
def test_movers_match_numpy(data, x, settings):
    order = data.draw(st.permutations(range(x.ndim)))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    edge = data.draw(st.integers(0, x.shape[axis]))

    def make(graph, value):
        head, tail = graph.split(value, size_splits=[edge, -1], axis=axis)
        turned = graph.transpose(value, order)
        return [head, tail, graph.concat([tail, head], axis), turned, graph.reshape(turned, x.size)]

    pieces, turned = np.split(x, [edge], axis), x.transpose(order)
    expected = [*pieces, np.concatenate(pieces[::-1], axis), turned, turned.reshape(-1)]
    results = run(make, x, **settings)
    assert [(y.shape, y.tolist()) for y in results] == [(y.shape, y.tolist()) for y in expected]


def test_strings_of_several_heaps_mix_in_any_order():
    def make(graph, x, y):
        first, second = graph.reduce_join(x, 0), graph.reduce_join(y, 1, separator="+")
        one = graph.concat([first, ["k"], graph.reshape(y, -1)], 0)
        other = graph.concat([second, graph.reshape(x, -1), first], 0)
        both = graph.concat([other, one], 0)
        return [both, graph.reduce_join(both, separator=" ")]

    both, joined = built(make, np.array([["a", "b"], ["c", "d"]]), np.array([["é", "f"]]))
    assert joined.item() == " ".join(both) == "é+f a b c d ac bd ac bd k é f"


@pytest.mark.parametrize("separator", ["", "ab", "s" * (BATCH + 5)], ids=len)
def test_long_strings_and_long_runs_of_empty_ones_cross_tiles_and_batches(separator):
    empties = [""] * (2 if len(separator) > BATCH else 2 * BATCH)
    words = ["é", *empties, "0123456" * BATCH, "\0", *empties, "z"]
    x = text_array(words, [-1])
    settings = {"workers": 0, "max_tile_elements": 3 * BATCH + 1}
    joined, same = run(lambda g, x: [g.reduce_join(x, separator=separator), x], x, **settings)
    assert joined.item() == separator.join(words)
    assert same.tolist() == words


def test_movers_move_no_bytes():
    def make(graph, x):
        return graph.transpose(graph.concat(graph.split(x, 2)[::-1], 1))

    with tilert.Session(graph_of(make, (4, 3)), workers=0) as session:
        (plan,) = observed(session, np.full((4, 3), "word", TEXT))
        assert {place.spec.dtype.name for call in plan.calls() for place in call.places} == {
            "int64"
        }
        assert session.plan().complete
        assert list(session.plan().outputs.values()) == [((6, 2), TEXT)]


@pytest.mark.usefixtures("warm_pool")
def test_one_read_serves_all_joins_and_workers_share_a_single_long_result():
    def make(graph, x):
        return graph.reduce_join(graph.reduce_join(x, 0, name="columns"), name="all")

    x = np.full((2, 50), "word", TEXT)
    x[1, 7] = "x" * 2_000_000
    with tilert.Session(graph_of(make, x.shape), workers=2) as session:
        assert not session.plan(x).complete
        assert not session.plan((2, 50)).complete
        _, plan = observed(session, x)
    jobs = (job for stage in plan.stages for job in stage if isinstance(job.calls[0].op, LineUp))
    shared = {job.calls[0].label.names: job.tiles >= 2 for job in jobs}
    assert shared == {("columns",): True, ("all",): True}


def test_texts_of_about_one_length_share_their_plans():
    with tilert.Session(
        graph_of(lambda graph, x: graph.reduce_join(x), (2,)), workers=0
    ) as session:
        inputs = [np.array(["a" * n, "é"], TEXT) for n in range(1000, 1030)]
        assert len({plan for x in inputs for plan in observed(session, x)}) <= 6
        assert [session.run(x)[0].item() for x in inputs] == ["".join(x) for x in inputs]


def test_a_session_with_strings_can_be_pickled_and_takes_lists():
    session = tilert.Session(graph_of(lambda graph, x: graph.reduce_join(x), (2,)), workers=0)
    assert pickle.loads(pickle.dumps(session)).run(["a\0", "b\0"])[0].item() == "a\0b\0"
    with pytest.raises(tilert.InputError, match="takes strings, but holds NoneType"):
        session.run(["a", None])


def test_what_cannot_be_lowered_is_unsupported_and_names_its_node():
    graph = graph_of(lambda g, x: g.apply(tilert.custom_op(np.copy), x, name="mine"), (2,))
    with pytest.raises(tilert.UnsupportedError, match=r'"mine".*strings'):
        tilert.Session(graph, workers=0).run(["a", "b"])
