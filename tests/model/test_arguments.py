"""Arguments of the wrong kind are InputErrors, at every front door."""

import numpy as np
import pytest

import tilert
import tilert.ort
from tests.formats.onnx.models import parse

MODEL = parse("(float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
X = np.float32([-1, 2])

DOORS = {
    "session": lambda x, names: tilert.Session(MODEL, workers=0).run(x, outputs=names)["y"],
    "reference": lambda x, names: tilert.reference.run(MODEL, x, outputs=names)["y"],
    "ort": lambda x, names: tilert.ort.InferenceSession(MODEL).run(names, {"x": x})[0],
}


class Unconvertible:
    def __array__(self, *_, **__):
        raise RuntimeError("detach it first")


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("value", [Unconvertible(), [Unconvertible()]], ids=["alone", "in a list"])
def test_an_input_that_fails_to_convert_is_named_with_its_reason(door, value):
    with pytest.raises(tilert.InputError, match='"x" is not an array: detach it first'):
        DOORS[door](value, None)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("names", [5, True, b"y", [["y"]], ["y", 0], [None], [X]], ids=repr)
def test_outputs_that_are_not_names_are_refused(door, names):
    with pytest.raises(tilert.InputError, match="outputs takes a tensor's name or a list of names"):
        DOORS[door](X, names)


@pytest.mark.parametrize("names", ["y", ("y",), {"y"}, np.array(["y"])], ids=repr)
def test_any_collection_of_names_selects_outputs(names):
    assert DOORS["reference"](X, names).tolist() == [0, 2]
