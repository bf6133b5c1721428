import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.formats.tflite.cases import CASES, real, weights
from tests.formats.tflite.files import Operator, Tensor, computed, litert, options, packed, write
from tests.matching import assert_matches
from tilert import ModelError, RunTimeout, Session, UnsupportedError, load, reference
from tilert.formats.tflite.registry import IMPORTERS

TESTED_BY_NAME = {
    *("IF", "WHILE", "STABLEHLO_COMPOSITE", "RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"),
    *("QUANTIZE", "DENSIFY", "Convolution2DTransposeBias"),
    *("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
}


def assert_matches_litert(data, inputs, kernels="BUILTIN_REF"):
    """Both by the reference, and cut into small tiles."""
    expected = litert(data, inputs, kernels)
    with Session(data, workers=0, kernels="numpy", max_tile_elements=64) as session:
        for results in reference.run(data, inputs), session.run(inputs):
            for actual, wanted in zip(results.values(), expected, strict=True):
                assert_matches(actual, wanted)


@pytest.mark.parametrize("operator", CASES, ids=lambda operator: operator.kind)
def test_an_operator_matches_litert(operator):
    # LiteRT's reference kernel for this one leaves out its window's last cell.
    kernels = "AUTO" if operator.kind == "LOCAL_RESPONSE_NORMALIZATION" else "BUILTIN_REF"
    assert_matches_litert(*operator.alone(), kernels)


def test_every_importer_has_a_test():
    assert {name for name, _ in IMPORTERS} == {case.kind for case in CASES} | TESTED_BY_NAME


@pytest.mark.parametrize(
    ("padding", "size", "shape"), [(1, 2, (8, 12)), (1, 4, (8, 12)), (2, 3, (9, 13))]
)
def test_mediapipes_transposed_convolution_matches_litert(padding, size, shape):
    inputs = [real(1, 4, 6, 3), weights(2, size, size, 3), weights(2)]
    settings, outputs = struct.pack("<3i", padding, 2, 2), [computed(shape=(1, *shape, 2))]
    operator = Operator("Convolution2DTransposeBias", inputs, settings, outputs)
    assert_matches_litert(*operator.alone(), "AUTO")


@pytest.mark.parametrize("lengths", [[1, 16], [4, 8]])
@pytest.mark.parametrize("last", ["COMPLEX_ABS", "REAL", "IMAG"])
def test_a_spectrum_can_be_reshaped_and_made_real(lengths, last):
    x, spectrum, flat, y = real(3, 2, 11), computed("complex64"), computed("complex64"), computed()
    operators = [
        Operator("RFFT2D", [x, lengths], outputs=[spectrum]),
        Operator("RESHAPE", [spectrum, [3, -1]], outputs=[flat]),
        Operator(last, [flat], outputs=[y]),
    ]
    assert_matches_litert(write(([x], operators, [y])), (x.array,))
    with pytest.raises(UnsupportedError, match="type complex64"):
        load(write(([x], operators, [flat])))


def subgraph(operator, inputs=None):
    return inputs or operator.fed, [operator], operator.outputs


@pytest.mark.parametrize("condition", [False, True])
def test_a_branch_follows_its_condition(condition):
    flag, x = Tensor(np.array([condition])), real(2, 3)
    choice = Operator("IF", [flag, x], options("If", thenSubgraphIndex=1, elseSubgraphIndex=2))
    branches = (subgraph(Operator(kind, [real(2, 3)])) for kind in ("NEG", "EXP"))
    assert_matches_litert(write(subgraph(choice), *branches), (flag.array, x.array))


def test_a_composite_runs_its_decomposition():
    x = real(2, 3)
    settings = options("StableHLOComposite", name="odml.negate", compositeAttributes=[0, 0, 1])
    settings.decompositionSubgraphIndex = 1
    composite = Operator("STABLEHLO_COMPOSITE", [x], settings, [computed(shape=(2, 3))])
    data = write(subgraph(composite), subgraph(Operator("NEG", [real(2, 3)])))
    assert_matches(reference.run(data, x.array)[0], -x.array)
    assert_matches_litert(data, (x.array,))


@pytest.mark.parametrize("shape", [(3, 5), (1, 2)], ids=str)
@pytest.mark.parametrize("size", [[5, 9], [3, 5], [1, 2]], ids=str)
def test_nearest_neighbours_with_both_flags_match_litert(shape, size):
    settings = options("ResizeNearestNeighbor", alignCorners=True, halfPixelCenters=True)
    operator = Operator("RESIZE_NEAREST_NEIGHBOR", [real(2, *shape, 4), size], settings)
    assert_matches_litert(*operator.alone())


def test_padding_at_the_end_of_a_buffer_is_ignored():
    addend = weights(5)
    padded = Tensor(addend, stored=True, data=addend.tobytes() + bytes(12))
    assert_matches_litert(*Operator("ADD", [real(5), padded], options("Add")).alone())


def test_custom_options_may_lie_behind_the_flatbuffer():
    detector = next(x for x in CASES if x.kind == "TFLite_Detection_PostProcess")
    data, inputs = detector.alone()
    model, offset = schema.ModelT.InitFromPackedBuf(data), 2 * len(data)
    (entry,) = model.subgraphs[0].operators
    entry.customOptions = None
    entry.largeCustomOptionsOffset, entry.largeCustomOptionsSize = offset, len(detector.options)
    assert_matches_litert(packed(model).ljust(offset, b"\0") + detector.options, inputs)
    with pytest.raises(ModelError, match="cut off"):
        load(packed(model))


def doubling_loop(step):
    """Doubles its second input while a counter, which starts at its first, is below 4."""
    count, x = Tensor(np.int32([0])), real(2, 3)
    indices = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    outputs = [computed("int32", shape=(1,)), computed(shape=(2, 3))]
    more = Operator("LESS", [count, [4]], outputs=[computed("bool", shape=(1,))])
    counting = Operator("ADD", [count, [step]], options("Add"), outputs[:1])
    doubling = Operator("ADD", [x, x], options("Add"), outputs[1:])
    loop = subgraph(Operator("WHILE", [count, x], indices, outputs))
    return write(loop, subgraph(more, [count, x]), ([count, x], [counting, doubling], outputs))


@pytest.mark.parametrize("start", [1, 9])
def test_a_loop_runs_while_its_condition_holds(start):
    assert_matches_litert(doubling_loop(1), (np.int32([start]), weights(2, 3)))


@pytest.mark.parametrize("steps", [66, 10_001])
def test_a_loop_takes_any_number_of_steps_with_the_same_plans(steps, plans):
    with Session(doubling_loop(1), workers=0) as session:
        session.run((np.int32([1]), weights(2, 3)))
        plans.clear()
        inputs = np.int32([4 - steps]), np.float32([[0, 1e-30, -1e-30]] * 2)
        results = [np.nan_to_num(x) for x in session.run(inputs).values()]  # as LiteRT saturates
        np.testing.assert_equal(results, litert(doubling_loop(1), inputs))
    assert not plans


def test_a_weight_that_a_loop_passes_on_stays_a_constant(plans):
    count, matrix, x = Tensor(np.int32([0])), real(3, 3), real(2, 3)
    stored = Tensor(np.linalg.qr(weights(3, 3))[0], stored=True)
    indices = options("While", condSubgraphIndex=1, bodySubgraphIndex=2)
    outputs = [computed("int32", shape=(1,)), computed(shape=(3, 3)), computed(shape=(2, 3))]
    more = Operator("LESS", [count, [70]], outputs=[computed("bool", shape=(1,))])
    counting = Operator("ADD", [count, [1]], options("Add"), outputs[:1])
    turning = Operator("FULLY_CONNECTED", [x, matrix, None], options("FullyConnected"), outputs[2:])
    body = [count, matrix, x], [counting, turning], [outputs[0], matrix, outputs[2]]
    loop = subgraph(Operator("WHILE", [count, stored, x], indices, outputs))
    data = write(loop, subgraph(more, [count, matrix, x]), body)
    assert_matches_litert(data, (np.int32([0]), x.array))
    assert all(spec.shape != (3, 3) for plan in plans for spec in plan.inputs.values())


def test_a_timeout_ends_an_endless_loop():
    with Session(doubling_loop(0), workers=0) as session, pytest.raises(RunTimeout):
        session.run(([0], weights(2, 3)), timeout=0.2)
