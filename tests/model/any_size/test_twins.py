"""A fixed-size export under `any_size` equals its twin with free sizes, or is refused."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilert
from tests.matching import assert_matches
from tests.model.any_size.blocks import (
    DOUBTFUL,
    FOLLOWED,
    padded_to_a_multiple_of_16,
    padded_to_a_multiple_of_the_stride,
)
from tests.model.any_size.exporting import Exporter, conv, resize
from tilert import InputError

DECLARED = (1, 2, 24, 40)
OTHERS = [(1, 2, 40, 24), (1, 2, 48, 80), (3, 2, 32, 16), (3, 2, 24, 40), (1, 2, 24, 8)]


def exported(blocks, shape, *, is_free, back_to_input=False):
    exporter = Exporter(shape, is_free=is_free)
    x = exporter.input
    for block in blocks:
        x = block(x)
    if back_to_input:
        x = resize(conv(x, stride=2), exporter.input.size(2), exporter.input.size(3))
    return tilert.load(exporter.model(x), any_size=not is_free)


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def run(model, shape):
    return tilert.reference.run(model, noise(shape))[0]


@pytest.mark.parametrize("declared", [DECLARED, (2, 2, 16, 16)], ids=str)
@pytest.mark.parametrize("block", FOLLOWED, ids=lambda block: block.__name__)
def test_what_clearly_stands_for_a_size_follows_it(block, declared):
    fixed, free = (exported([block], declared, is_free=x) for x in (False, True))
    for shape in OTHERS:
        assert_matches(run(fixed, shape), run(free, shape))


@pytest.mark.parametrize(
    "block", [*DOUBTFUL, padded_to_a_multiple_of_16], ids=lambda block: block.__name__
)
def test_what_may_stand_for_a_size_is_refused_by_the_nodes_name(block):
    fixed, free = (exported([block], DECLARED, is_free=x) for x in (False, True))
    assert_matches(run(fixed, DECLARED), run(free, DECLARED))
    shape = (1, 2, 45, 59) if block.__name__ == "padded_and_cropped_back" else (1, 2, 44, 60)
    with pytest.raises(InputError, match=r'node "[A-Z]\w+\d" .*stored for the size'):
        run(fixed, shape)


@st.composite
def resized(draw, shape):
    """Other sizes, among them the portrait of a landscape and near misses."""
    n, c, h, w = shape
    lengths = st.integers(2, 12).map(lambda n: 4 * n) | st.integers(8, 48)
    near = st.tuples(st.integers(h - 1, h + 1), st.integers(w - 1, w + 1))
    sizes = draw(st.tuples(lengths, lengths) | near | st.sampled_from([(w, h), (2 * h, w // 2)]))
    return draw(st.sampled_from([n, n, 1, 3])), c, *sizes


@settings(max_examples=5 * settings.default.max_examples)
@given(
    st.lists(st.sampled_from(FOLLOWED * 3 + DOUBTFUL), min_size=1, max_size=4),
    st.sampled_from([(1, 2, 32, 32), (1, 1, 32, 64), (2, 3, 48, 32), (1, 4, 64, 32)]),
    st.booleans(),
    st.data(),
)
def test_a_random_network_equals_its_free_twin_or_is_refused(blocks, declared, back, data):
    # The file cannot tell a feature map that was padded by 0 from a layer's border of 0.
    assume(padded_to_a_multiple_of_the_stride not in blocks[1:])
    shape = data.draw(resized(declared))
    try:
        fixed, free = (
            exported(blocks, declared, is_free=x, back_to_input=back) for x in (False, True)
        )
        run(free, declared)
        expected = run(free, shape)
    except ValueError:  # the network itself does not work at one of the two sizes
        assume(False)
    try:
        actual = run(fixed, shape)
    except InputError:
        return
    assert_matches(actual, expected)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("nafnet", [(1, 3, 96, 64), (1, 3, 32, 48), (2, 3, 80, 16)]),
        ("rrdb_x2", [(1, 3, 96, 64), (1, 3, 18, 50), (2, 3, 34, 10)]),
        ("smp_unet", [(1, 4, 160, 128), (1, 4, 64, 96), (2, 4, 96, 32)]),
    ],
)
def test_a_real_export_equals_its_free_twin(models, name, shapes):
    free = tilert.Session(models / f"exported/{name}.onnx", workers=0, any_size=True)
    fixed = tilert.Session(models / f"exported/{name}_fixed.onnx", workers=0, any_size=True)
    for x in map(noise, shapes):
        assert_matches(fixed.run(x)[0], free.run(x)[0])


def test_a_real_export_with_stored_masks_is_refused(models):
    session = tilert.Session(models / "exported/swinir_fixed.onnx", workers=0, any_size=True)
    with pytest.raises(InputError, match=r'node ".*Reshape.*stored for the size'):
        session.run(noise((1, 3, 96, 64)))
