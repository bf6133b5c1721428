import numpy as np
import pytest

from tests.formats.onnx.calls import Call, Stored, noise
from tests.matching import assert_matches
from tilert import ModelError

STEPS, BATCH, FEATURES, SIZE = 4, 3, 2, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
every_kind = pytest.mark.parametrize("op_type", GATES)


def network(op_type, direction="forward", lengths=None, steps=STEPS, layout=0, **attributes):
    """With every optional input."""
    ways, width = 1 + (direction == "bidirectional"), GATES[op_type] * SIZE
    x, hidden, cell = noise(steps, BATCH, FEATURES), *noise(2, ways, BATCH, SIZE)
    if layout:
        x, hidden, cell = (item.swapaxes(0, 1) for item in (x, hidden, cell))
    weights = noise(ways, width, FEATURES), noise(ways, width, SIZE) / 2, noise(ways, 2 * width)
    extras = [cell, noise(ways, 3 * SIZE)] if op_type == "LSTM" else []
    inputs = x, *map(Stored, weights), lengths and np.array(lengths, np.int32), hidden, *extras
    attributes = {"direction": direction, "hidden_size": SIZE, "layout": layout} | attributes
    return Call(op_type, *inputs, outputs=2 + bool(extras), **attributes)


@every_kind
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [2, 4, 1]])
def test_directions_and_lengths_match_onnx_runtime(op_type, direction, lengths):
    network(op_type, direction, lengths).assert_as_onnx_runtime()


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("LSTM", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("GRU", {"activations": ["Softsign", "Elu"], "activation_alpha": [0.4]}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": [
                    "HardSigmoid",
                    "Relu",
                    "ScaledTanh",
                    "Tanh",
                    "LeakyRelu",
                    "Softplus",
                ],
                "activation_alpha": [0.3, 0.8, 0.1],
                "activation_beta": [0.4, 0.6],
            },
        ),
    ],
)
def test_attributes_match_onnx_runtime(op_type, attributes):
    network(op_type, **attributes).assert_as_onnx_runtime()


@every_kind
def test_the_batch_first_layout_only_moves_axes(op_type):
    y, *states = network(op_type, "bidirectional", [2, 4, 1]).run()
    expected = [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in states)]
    moved = network(op_type, "bidirectional", [2, 4, 1], layout=1).run()
    for ours, theirs in zip(moved, expected, strict=True):
        assert_matches(ours, theirs)


@every_kind
def test_an_empty_sequence_ends_in_a_state_of_zeros(op_type):
    y, hidden, *_ = network(op_type, steps=0).run()
    assert y.shape == (0, 1, BATCH, SIZE)
    assert_matches(hidden, np.zeros((1, BATCH, SIZE), np.float32))


@pytest.mark.parametrize("op_type", GATES)
def test_a_sequence_of_length_zero_matches_onnx_runtime(op_type):
    network(op_type, "bidirectional", [0, *[2] * (BATCH - 1)]).assert_as_onnx_runtime()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "up"}, "direction"),
        ({"hidden_size": 4}, "hidden size"),
        ({"activations": ["Tanh"]}, "2 activations"),
        ({"activations": ["Tanh", "Cube"]}, "Cube"),
        ({"lengths": [1, 2]}, "sequence_lens"),
    ],
)
def test_bad_nodes_are_refused(attributes, message):
    with pytest.raises(ModelError, match=message):
        network("GRU", **attributes).run()
