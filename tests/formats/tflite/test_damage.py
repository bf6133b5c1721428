"""Whatever happens to a file, the outcome is a result or a TilertError."""

import os
from contextlib import suppress

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.formats.tflite.cases import CASES, weights
from tests.formats.tflite.files import Operator, Tensor, computed, packed
from tests.formats.tflite.test_operators import doubling_loop
from tests.formats.tflite.test_weights import integer_form, sparse
from tilert import ModelError, TilertError, load, reference
from tilert.graph.core import NeedsData, ancestors
from tilert.ops.base import TensorSpec

MUTATIONS = int(os.environ.get("TILERT_MUTATIONS", "600"))
LARGEST_RUN = 10**5
"""A damaged size can make a valid model that is merely huge. Such a one is only traced."""


@pytest.fixture(scope="module")
def files():
    convolution = next(case for case in CASES if case.kind == "CONV_2D")
    operators = [*{case.kind: case for case in CASES}.values(), integer_form(convolution, "int8")]
    operators.append(Operator("DENSIFY", [sparse(np.triu(weights(4, 6)), (2, 2))]))
    return [doubling_loop(1), *(operator.alone()[0] for operator in operators)]


def mutated(data, random):
    damaged = bytearray(data)
    for _ in range(random.integers(1, 4)):
        place = random.integers(8, len(data) - 4)
        if random.random() < 0.5:
            damaged[place] = random.integers(256)
        else:
            word = random.choice([0, 1, 2, 3, 5, -1, -2, 2**31 - 1, -(2**31)])
            damaged[place & ~3 : (place & ~3) + 4] = np.int32(word).tobytes()
    return bytes(damaged)


def exercise(data):
    model = load(data)
    specs = [
        TensorSpec(tuple(2 if n is None else n for n in x.shape), x.dtype) for x in model.inputs
    ]
    sizes = [spec.size for spec in specs]
    with suppress(NeedsData):
        values = ancestors(model.trace(specs).outputs.values(), folded=False)
        sizes += [max((x.spec.size, *x.shape)) for x in values]
        sizes += [slide.span for x in values for slide in getattr(x.op, "window", ())]
    if max(sizes, default=0) <= LARGEST_RUN:
        reference.run(model, tuple(np.ones(*spec) for spec in specs))


def test_a_mutated_file_gives_a_result_or_a_tilert_error(files, monkeypatch):
    monkeypatch.setattr("tilert.formats.limits.ITERATIONS", 30)
    monkeypatch.setattr("tilert.formats.tflite.operators.control.ENDLESS", 30)
    refused = 0
    for seed in range(MUTATIONS):
        try:
            exercise(mutated(files[seed % len(files)], np.random.default_rng(seed)))
        except TilertError:
            refused += 1
    assert 0.2 < refused / MUTATIONS < 0.9


@pytest.mark.parametrize("name", ["STRING", "BOOL", "INT4", "UINT64", "BFLOAT16"])
@pytest.mark.parametrize("only_outputs", [False, True])
def test_tensors_of_an_unusual_type_give_a_result_or_a_tilert_error(files, name, only_outputs):
    refused = 0
    for data in files[1:]:
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        main = model.subgraphs[0]
        for index in main.outputs if only_outputs else [*main.inputs, *main.outputs]:
            main.tensors[index].type = getattr(schema.TensorType, name)
        try:
            exercise(packed(model))
        except TilertError:
            refused += 1
    assert refused


def test_the_zeros_of_strings_are_empty():
    words = Tensor(np.array(["a", "bc"], object))
    data, inputs = Operator("ZEROS_LIKE", [words], outputs=[computed(object)]).alone()
    assert reference.run(data, inputs)[0].tolist() == ["", ""]


def test_a_file_cut_anywhere_is_refused(files):
    for data in files[0], files[-1]:
        for length in range(8, len(data) - 4, 3):
            with pytest.raises(ModelError, match="damaged or cut off"):
                load(data[:length])
