"""Custom operators."""

import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.formats.onnx.models import parse
from tests.matching import assert_matches
from tests.problems import arrays, shapes
from tests.running import built, run_everywhere

IMAGE = np.arange(30, dtype="float32").reshape(5, 6) % 7
SCALED = "(float[5, 6] x) => (float[5, 6] y) { y = my.Scale<factor = 3.0>(x) }"


@given(data=st.data(), shape=shapes(1, 3, 1, 5))
def test_tiles_with_halos_give_the_untiled_result(data, shape):
    halo = [data.draw(st.none() | st.integers(0, 2)) for _ in shape]

    def blur(x):
        for axis, cells in enumerate(halo):
            reach = x.shape[axis] if cells is None else cells
            index = np.arange(x.shape[axis])
            near = np.abs(index[:, None] - index) <= reach
            x = np.moveaxis(np.moveaxis(x, axis, -1) @ (near / near.sum(0)), -1, axis)
        return x

    array = data.draw(arrays(shape))
    y = built(lambda g, x: g.apply(tilert.custom_op(blur, halo=halo), x), array)
    assert_matches(y, blur(array).astype("float32"))


def test_the_function_sees_tiles_and_only_whole_uncut_axes():
    seen = set()
    op = tilert.custom_op(lambda x: seen.add(x.shape) or x, halo=(1, None))
    built(lambda g, x: g.apply(op, x), IMAGE)
    assert seen == {(5, 6), (2, 6), (3, 6)}


def test_a_lambda_with_a_closure_runs_in_workers():
    offset = np.arange(6, dtype="float32")
    op = tilert.custom_op(lambda x: x + offset, halo=(0, None))
    assert_matches(built(lambda g, x: g.apply(op, x), IMAGE, workers=2), IMAGE + offset)


def test_uncut_axes_may_change_size_and_the_type_may_differ():
    op = tilert.custom_op(
        lambda x: x.argsort(axis=1, kind="stable")[:, :2],
        halo=(0, None),
        shape=lambda shape: (shape[0], 2),
        dtype="int64",
    )
    assert_matches(
        built(lambda g, x: g.apply(op, x), IMAGE), IMAGE.argsort(1, kind="stable")[:, :2]
    )


def test_without_a_halo_even_the_rank_may_change():
    op = tilert.custom_op(np.median, shape=lambda _: ())
    assert built(lambda g, x: g.apply(op, x), IMAGE) == np.median(IMAGE)


def test_further_inputs_broadcast_and_keep_their_types():
    op, mask = tilert.custom_op(lambda x, m: np.where(~m, x, 0), halo=1), IMAGE[0] > 2
    assert_matches(built(lambda g, x: g.apply(op, x, mask), IMAGE), IMAGE * ~mask)


def test_the_function_may_overwrite_its_tile():
    op, array = tilert.custom_op(lambda x: np.negative(x, out=x), halo=1), IMAGE.copy()
    assert not built(lambda g, x: g.apply(op, x) + x, array).any()
    assert_matches(array, IMAGE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[1:], r"returned shape \(4, 6\).*\(5, 6\) is needed"),
        (lambda x: x > 0, "returned bool.*dtype="),
        (lambda x: None, "returned NoneType"),
    ],
)
def test_a_wrong_result_is_named(function, message):
    with pytest.raises(tilert.WorkerError, match=message):
        built(lambda g, x: g.apply(tilert.custom_op(function), x), IMAGE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"halo": (1,)}, "does not have 2 axes"),
        ({"halo": 0, "shape": lambda _: (5, 3)}, "cannot go from 6 to 3"),
        ({"halo": 0, "shape": lambda _: (30,)}, "cannot go from"),
        ({"shape": lambda: ()}, "shape function failed"),
    ],
)
def test_an_operator_that_does_not_fit_its_input_is_refused(settings, message):
    with pytest.raises(tilert.ModelError, match=message):
        built(lambda g, x: g.apply(tilert.custom_op(abs, **settings), x), IMAGE)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: tilert.custom_op("median"),
        lambda: tilert.custom_op(abs, halo=(0, -1)),
        lambda: tilert.custom_op(abs, halo=0.5),
        lambda: tilert.custom_op(abs, shape=(2, 3)),
        lambda: tilert.load(parse(SCALED), custom_ops={"my::Scale": abs}),
    ],
)
def test_bad_settings_are_refused(misuse):
    with pytest.raises(tilert.InputError):
        misuse()


def test_attributes_of_an_onnx_node_arrive_as_keywords_and_the_model_pickles():
    op = tilert.custom_op(lambda x, factor: x * factor, halo=0)
    model = pickle.loads(pickle.dumps(tilert.load(parse(SCALED), custom_ops={"my::Scale": op})))
    assert_matches(run_everywhere(model, IMAGE)[0], IMAGE * 3)


def test_an_attribute_that_the_function_does_not_take_is_refused():
    with pytest.raises(tilert.UnsupportedError, match='"factor" of my::Scale'):
        tilert.load(parse(SCALED), custom_ops={"my::Scale": tilert.custom_op(lambda x: x)})


def test_a_function_that_cannot_be_pickled_still_runs_in_the_caller():
    lock = threading.Lock()
    op = tilert.custom_op(lambda x: x + lock.locked())
    assert_matches(built(lambda g, x: g.apply(op, x), IMAGE), IMAGE)
    with pytest.raises(tilert.InputError, match="workers=0"):
        pickle.dumps(op)
