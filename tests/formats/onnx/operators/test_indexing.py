import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.formats.onnx.calls import Call, Stored, counting, floats, ints
from tests.formats.onnx.suite import EXECUTORS
from tests.problems import arrays, shapes
from tests.problems.indexing import indices_into
from tilert import InputError


@given(data=st.data(), shape=shapes(min_rank=1, max_size=4), picks=shapes(0, 2, 0, 3))
def test_a_gather_is_numpys_take(data, shape, picks):
    x, axis = data.draw(arrays(shape)), data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = data.draw(indices_into(shape[axis], picks))
    y = Call("Gather", x, data.draw(st.sampled_from([indices, Stored(indices)])), axis=axis).run()
    np.testing.assert_array_equal(y, x.take(indices, axis), strict=True)


@st.composite
def addresses(draw, extents, picks):
    return np.stack([draw(indices_into(n, picks)) for n in extents], -1).astype(np.int64)


@given(
    data=st.data(), batch=shapes(0, 1), extents=shapes(1, 3), rest=shapes(0, 1), picks=shapes(0, 3)
)
def test_gather_nd_matches_onnx_runtime(data, batch, extents, rest, picks):
    x, indices = (
        data.draw(arrays(batch + extents + rest)),
        data.draw(addresses(extents, batch + picks)),
    )
    Call("GatherND", x, indices, batch_dims=len(batch)).assert_as_onnx_runtime()


@given(data=st.data(), extents=shapes(1, 2), rest=shapes(0, 2), picks=shapes(0, 2))
def test_scatter_nd_matches_onnx_runtime(data, extents, rest, picks):
    x, updates = (data.draw(arrays(shape + rest)) for shape in (extents, picks))
    reduction = data.draw(st.sampled_from(["add", "mul", "max", "min"]))
    indices = data.draw(addresses(extents, picks))
    Call("ScatterND", x, indices, updates, reduction=reduction).assert_as_onnx_runtime()


def test_the_last_update_of_a_cell_wins():
    y = Call("ScatterElements", counting(7), ints(1, 5, -6, 1), floats(10, 20, 30, 40)).run()
    assert y.tolist() == [1, 40, 3, 4, 5, 20, 7]


@pytest.mark.parametrize("execute", EXECUTORS.values(), ids=EXECUTORS)
@pytest.mark.parametrize(
    "call",
    [
        Call("Gather", counting(3), ints(3)),
        Call("Gather", counting(0), ints(0)),
        Call("GatherElements", counting(3), ints(-4)),
        Call("GatherND", counting(2, 3), ints(0, 3)),
        Call("ScatterElements", counting(3), ints(2**40), floats(1)),
        Call("ScatterND", counting(2, 3), ints(2), floats(1, 2, 3)),
        Call("ReverseSequence", counting(3, 1), ints(4)),
        Call("ReverseSequence", counting(3, 1), ints(-1)),
        Call("TensorScatter", counting(1, 3, 1), counting(1, 2, 1), ints(2), opset=24),
    ],
    ids=lambda call: call.nodes[0].op_type,
)
def test_an_index_out_of_range_is_an_input_error(call, execute):
    with pytest.raises(InputError, match="out of range"):
        execute(call.model(), call.inputs)


def test_a_triangle_hides_nan_and_takes_any_diagonal():
    x = floats(1, 2, np.nan, 4).reshape(2, 2)
    assert Call("Trilu", x).run().tolist() == [[1, 2], [0, 4]]
    assert Call("Trilu", x, np.int64(2**63 - 1)).run().tolist() == [[0, 0], [0, 0]]
