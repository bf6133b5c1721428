import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilert
from tests.formats.onnx.calls import Call, Stored, counting, floats, ints
from tests.problems import arrays, shapes
from tilert import InputError, ModelError

BORDERS = ["constant", "edge", "reflect", "wrap"]


def test_the_last_of_num_outputs_pieces_is_shorter():
    pieces = Call("Split", counting(10), num_outputs=3, outputs=3).run()
    assert [piece.tolist() for piece in pieces] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]


@pytest.mark.parametrize(
    "call",
    [
        Call("Split", counting(5), num_outputs=4, outputs=4),
        Call("Split", counting(6), num_outputs=2, outputs=3),
        Call("Split", counting(6), Stored(ints(3, 3)), outputs=3),
        Call("Slice", counting(6), *map(Stored, (ints(0), ints(3), ints(0), ints(0)))),
        Call("Slice", counting(6), Stored(ints(0)), Stored(ints(3, 4))),
        Call("Pad", counting(3), Stored(ints(-2, -2))),
        Call("Pad", counting(0), Stored(ints(1, 1)), mode="edge"),
        Call("Pad", counting(3), Stored(ints(1, 1)), mode="mirror"),
        Call("Tile", counting(3), Stored(ints(-1))),
        Call("Expand", counting(3), Stored(ints(2))),
        Call("Squeeze", counting(3), Stored(ints(0))),
        Call("Range", np.float32(0), np.float32(1), np.float32(0)),
        Call("Range", np.float32(0), np.float32("inf"), np.float32(1)),
    ],
    ids=lambda call: call.nodes[0].op_type,
)
def test_an_invalid_node_is_refused_by_name(call):
    with pytest.raises(ModelError, match=call.nodes[0].name):
        call.run()


def test_an_empty_input_adds_nothing_to_a_concat():
    assert Call("Concat", floats(), floats(1, 2), axis=0).run().tolist() == [1, 2]


def test_an_empty_tensor_can_be_padded():
    padded = Call("Pad", counting(0, 1), Stored(ints(1, 0, 0, 1)), np.float32(7))
    assert padded.run().tolist() == [[7, 7]]


@pytest.mark.parametrize("mode", BORDERS)
def test_text_can_be_padded(mode):
    x = np.array(["a", "", "ç"], object)
    expected = np.pad(x, (2, 1), mode, **({"constant_values": "-"} if mode == "constant" else {}))
    padded = Call("Pad", x, Stored(ints(2, 1)), np.array("-", object), mode=mode)
    assert padded.run().tolist() == expected.tolist()


def test_text_is_padded_with_empty_strings_by_default():
    padded = Call("Pad", np.array(["a"], object), Stored(ints(1, 0)))
    assert tilert.reference.run(padded.model(), padded.inputs)[0].tolist() == ["", "a"]


def test_a_crop_may_reach_into_the_other_sides_padding():
    assert Call("Pad", floats(1, 2), Stored(ints(-3, 4))).run().tolist() == [0, 0, 0]


@pytest.mark.parametrize("mode", BORDERS)
@given(data=st.data())
def test_padding_and_cropping_match_onnx_runtime(mode, data):
    x = data.draw(arrays(data.draw(shapes(min_rank=1, max_rank=3, min_size=5))))
    axes = data.draw(st.lists(st.integers(-x.ndim, -1), min_size=1, unique=True))
    pads = [data.draw(st.integers(-1, 2)) for _ in axes * 2]
    operands = (ints(*pads), np.float32(3), ints(*axes))
    Call("Pad", x, *map(Stored, operands), mode=mode).assert_as_onnx_runtime()


@given(start=st.integers(-8, 8), end=st.integers(-8, 8), step=st.sampled_from([-2, -1, 1, 3]))
def test_slices_clamp_as_onnx_runtime_does(start, end, step):
    operands = (ints(start), ints(end), ints(0), ints(step))
    Call("Slice", counting(5), *map(Stored, operands)).assert_as_onnx_runtime()


def test_a_range_of_large_integers_is_exact():
    bounds = map(np.int64, (2**60, 2**60 + 7, 3))
    assert Call("Range", *bounds).run().tolist() == [2**60, 2**60 + 3, 2**60 + 6]


@pytest.mark.parametrize("stored", [(1, 6), (1, -1)], ids=str)
def test_under_any_size_a_stored_batch_follows_the_input(stored):
    model = Call("Reshape", counting(1, 2, 3), Stored(ints(*stored))).model()
    y = tilert.reference.run(tilert.load(model, any_size=True), counting(4, 2, 3))[0]
    assert y.tolist() == counting(4, 6).tolist()


def test_under_any_size_no_other_stored_size_changes():
    model = Call("Reshape", counting(1, 2, 3), Stored(ints(1, 6))).model()
    with pytest.raises(InputError, match="reshape"):
        tilert.reference.run(tilert.load(model, any_size=True), counting(1, 4, 3))
