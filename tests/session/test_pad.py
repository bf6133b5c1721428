"""Sizes that a network cannot take."""

import pickle

import numpy as np
import onnx.parser
import pytest

import tilert
from bench.workloads import WORKLOADS
from tests.matching import assert_matches
from tilert import InputError

POOL = "MaxPool<kernel_shape=[4,4], strides=[4,4]>"
NEEDS_FOURS = f'low = {POOL}(x) high = Resize(low, "", four) sum = Concat<axis=1>(x, high)'


def network(body, shape="N,1,H,W"):
    constants = "<float[4] four = {1,1,4,4}, float[4] two = {1,1,2,2}, float[1,2,3,3] w = {" + (
        ",".join(["1"] * 18) + "}>"
    )
    text = f"g (float[{shape}] x) => (float[] y) {constants} {{ {NEEDS_FOURS} {body} }}"
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def mirrored(x, *sizes):
    widths = [(0, size - given) for size, given in zip(sizes, x.shape[2:], strict=True)]
    return np.pad(x, [(0, 0), (0, 0), *widths], "reflect")


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("y = Relu(sum)", (13, 18)),
        ('y = Resize(sum, "", two)', (26, 36)),
        (f"y = {POOL}(sum)", (4, 5)),
        ("y = Conv(sum, w)", (11, 16)),
        ("y = GlobalAveragePool(sum)", (1, 1)),
    ],
    ids=["same", "multiple", "fraction", "shrunk", "global"],
)
@pytest.mark.parametrize("shape", ["N,1,H,W", "1,1,16,20"])
def test_the_result_is_that_of_the_mirrored_input_cropped(body, kept, shape):
    x, session = noise(1, 1, 13, 18), tilert.Session(network(body, shape), max_tile_elements=50)
    expected = session.run(mirrored(x, 16, 20))["y"][..., : kept[0], : kept[1]]
    assert_matches(session.run(x[0, 0], pad=True)["y"], expected)
    assert session.plan(x.shape, pad=True).outputs["y"].shape == expected.shape


def test_outputs_are_cropped_along_the_axes_that_follow_the_input():
    session = tilert.Session(network("y = Transpose<perm=[3,0,2,1]>(sum)"))
    assert session.run(noise(3, 1, 13, 15), pad=True)["y"].shape == (15, 3, 13, 2)


def test_a_size_that_fits_is_left_alone():
    session, x = tilert.Session(network("y = GlobalAveragePool(sum)")), noise(1, 1, 8, 12)
    np.testing.assert_array_equal(session.run(x, pad=True)["y"], session.run(x)["y"])


def test_an_input_shorter_than_its_padding_is_mirrored_again():
    session, x = tilert.Session(network("y = Relu(sum)")), noise(1, 1, 1, 2)
    expected = session.run(mirrored(x, 4, 4))["y"][..., :1, :2]
    assert_matches(pickle.loads(pickle.dumps(session)).run(x, pad=True)["y"], expected)


def test_the_error_names_the_node_and_the_nearest_sizes():
    session = tilert.Session(WORKLOADS["unet"]())
    nearest = r"\(1, 3, 96, 64\) or \(1, 3, 104, 64\)\. pad=True"
    with pytest.raises(InputError, match=rf'(?s)node "Concat\d+".*{nearest}'):
        session.plan((1, 3, 100, 64))
    assert session.plan((1, 3, 100, 61), pad=True).outputs["y"].shape == (1, 1, 100, 61)


def test_a_volume_is_padded_on_every_side():
    plan = tilert.Session(WORKLOADS["unet3d"]()).plan((3, 9, 17, 30), pad=True)
    assert plan.outputs["y"].shape == (1, 1, 9, 17, 30)


def test_channels_are_never_padded():
    session = tilert.Session(network("y = Conv(sum, w)", "N,C,H,W"))
    with pytest.raises(InputError, match="Padding does not help"):
        session.run(noise(1, 3, 8, 8), pad=True)
    with pytest.raises(InputError) as refusal:
        session.run(noise(1, 3, 8, 8))
    assert "pad=" not in str(refusal.value)


def test_a_fixed_size_is_padded_up_to_but_not_beyond():
    session = tilert.Session(network("y = Relu(sum)", "1,1,16,20"))
    with pytest.raises(InputError, match="pad=True"):
        session.run(noise(1, 1, 12, 20))
    with pytest.raises(InputError, match="any_size=True"):
        session.run(noise(1, 1, 17, 20), pad=True)


def test_a_trained_network_at_any_size_is_padded(models):
    session = tilert.Session(models / "unet2d_nuclei.onnx", any_size=True, workers=0)
    x = noise(1, 1, 21, 30)
    expected = session.run(mirrored(x, 24, 32))[0][..., :21, :30]
    assert_matches(session.run(x[0, 0], pad=True)[0], expected)
