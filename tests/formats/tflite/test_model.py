import pickle

import numpy as np
import pytest

from tests.formats.tflite.cases import lstm, real, weights
from tests.formats.tflite.files import Operator, Tensor, computed, litert, options, write
from tests.matching import assert_matches
from tilert import InputError, ModelError, UnsupportedError, custom_op, load, reference
from tilert.formats import open_model
from tilert.model.base import Options


def test_one_error_lists_all_that_is_missing():
    x, middle, y = real(2, 4), computed(), computed("complex128")
    shuffled = options("FullyConnected", weightsFormat=1, fusedActivationFunction=5)
    operators = [
        Operator("FULLY_CONNECTED", [x, weights(4, 4)], shuffled, [middle]),
        Operator("LSH_PROJECTION", [middle], options("LSHProjection", type=1)),
        Operator("FlexErf", [middle], b"", [y]),
    ]
    with pytest.raises(UnsupportedError) as raised:
        load(write(([x], operators, [y])))
    assert str(raised.value) == (
        "tilert does not support custom operator FlexErf, operator LSH_PROJECTION, "
        "option activation = 5 of FULLY_CONNECTED, option weights_format of FULLY_CONNECTED, "
        "type complex128"
    )


def with_unknown_operator():
    x, middle, y = real(2, 4), computed(), computed(shape=(2, 4))
    operators = [Operator("NEG", [x], None, [middle]), Operator("Triple", [middle], b"", [y])]
    return write(([x], operators, [y])), x.array


def test_a_stand_in_lets_the_rest_run():
    data, x = with_unknown_operator()
    model = open_model(data, Options(stand_in=True))
    assert_matches(reference.run(model, x, outputs=["t1"])[0], -x)
    with pytest.raises(UnsupportedError, match="depend on Triple"):
        reference.run(model, x)


def test_a_custom_operator_is_called_and_survives_pickling():
    data, x = with_unknown_operator()
    model = load(data, custom_ops={"Triple": custom_op(lambda x: 3 * x)})
    assert_matches(reference.run(pickle.loads(pickle.dumps(model)), x)[0], -3 * x)


def test_repeated_and_missing_names_become_distinct():
    x, first, second = real(2), computed(name="y"), computed(name="y")
    x.fields["name"] = None
    operators = [Operator("NEG", [x], None, [first]), Operator("ABS", [x], None, [second])]
    results = reference.run(
        write(([x], operators, [first, second, first, x])), {"tensor_0": [-1.0, 2]}
    )
    assert [y.tolist() for y in results.values()] == [[1, -2], [1, 2], [1, -2], [-1, 2]]
    assert next(iter(results)) == "y"


def test_a_signature_frees_sizes():
    x = real(1, 4, 4, 2)
    x.fields["shapeSignature"] = [-1, -1, 4, 2]
    data, _ = Operator("RESIZE_BILINEAR", [x, [3, 3]], options("ResizeBilinear")).alone()
    assert load(data).inputs[0].shape == (None, None, 4, 2)
    other = weights(2, 7, 4, 2)
    assert_matches(reference.run(load(data, any_size=True), other)[0], *litert(data, [other]))


@pytest.mark.parametrize("stored", [[1, 12], [1, -1]])
def test_with_any_size_a_stored_batch_follows_the_input(stored):
    data, _ = Operator("RESHAPE", [real(1, 3, 4), stored]).alone()
    x = weights(5, 3, 4)
    with pytest.raises(InputError, match="any_size=True"):
        reference.run(data, x)
    assert_matches(reference.run(load(data, any_size=True), x)[0], x.reshape(5, 12))


@pytest.mark.parametrize(
    "operator",
    [
        Operator("RESIZE_BILINEAR", [real(1, 4, 4, 2), [8, 8]]),
        Operator("RESHAPE", [real(1, 4, 4, 2), [1, 32]]),
        Operator(
            "TRANSPOSE_CONV",
            [[1, 8, 8, 3], weights(3, 2, 2, 2), real(1, 4, 4, 2)],
            options("TransposeConv", strideW=2, strideH=2),
        ),
    ],
    ids=lambda operator: operator.kind,
)
def test_with_any_size_no_other_stored_size_is_reinterpreted(operator):
    model = load(operator.alone()[0], any_size=True)
    assert len(reference.run(model, weights(3, 4, 4, 2))[0]) == 3
    with pytest.raises(InputError, match=rf'node "t\d" \({operator.kind} of'):
        reference.run(model, weights(1, 6, 4, 2))


def test_an_empty_sequence_gives_an_empty_result():
    model = load(lstm().alone()[0], any_size=True)
    assert reference.run(model, weights(5, 0, 4))[0].shape == (5, 0, 6)


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (Operator("ADD", [real(2)]), 'lacks its input "b"'),
        (Operator("ABS", [real(2), real(2)]), "too many"),
        (Operator("ABS", [real(2)], outputs=[computed("int32")]), "declared as int32"),
        (Operator("ABS", [Tensor(weights(3), stored=True, data=bytes(8))]), "8 bytes, not 12"),
        (Operator("ABS", [Tensor(np.int8([1]), 0.5, 200)]), "zero point is out of range"),
        (Operator("ABS", [Tensor(np.int8([1]), [0.5, 1])]), "2 scales do not suit"),
        (Operator("IF", [real()], options("If", thenSubgraphIndex=7)), "calls a subgraph"),
        (Operator("CONV_2D", [real(1, 3, 3, 1), weights(1, 1, 1, 1)]), "must be positive"),
    ],
)
def test_an_invalid_model_is_refused_at_load(operator, message):
    with pytest.raises(ModelError, match=message):
        load(operator.alone()[0])


def test_resource_variables_are_refused_with_advice():
    handle, y = computed(type=13), computed()
    operators = [Operator("VAR_HANDLE", [], outputs=[handle])]
    operators.append(Operator("READ_VARIABLE", [handle], outputs=[y]))
    with pytest.raises(UnsupportedError, match=r"(?s)READ_VARIABLE.*state as inputs and outputs"):
        load(write(([], operators, [y])))
