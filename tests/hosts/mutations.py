"""Damages small ONNX and TFLite files, and runs them under caps on memory and time.

python -m tests.hosts.mutations FIRST END    prints each seed, and what became of its file
"""

import faulthandler
import resource
import subprocess
import sys
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import numpy_helper

import tilert
from tests.formats.onnx import suite
from tests.formats.onnx.calls import Call, Stored, floats, ints, noise
from tests.formats.tflite.cases import CASES
from tests.formats.tflite.test_operators import doubling_loop

ADDRESS_SPACE = 4 << 30
FILE_BYTES = 256 << 20
RUN_SECONDS = 1
HANG_SECONDS = 30
LARGEST_INPUT = 10**6
"""Elements. A file that declares more is only planned."""
EDGES = [0, 1, 2, 3, 5, 17, -1, -2, 1000, 2**16, 2**24, 2**31 - 1, -(2**31)]
WIDE_EDGES = [*EDGES, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]


def outcomes(seeds):
    """Counts of "result" and of each error's name, and what is wrong for each seed at fault."""
    counts, faults, first = Counter(), {}, seeds.start
    while first < seeds.stop:
        command = [sys.executable, "-m", __spec__.name, str(first), str(seeds.stop)]
        child = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
        assert child.stdout, child.stderr
        for line in child.stdout.splitlines():
            seed, _, outcome = line.partition(" ")
            outcome = outcome or f"fault: exit code {child.returncode}: {child.stderr[:1500]}"
            counts[outcome.partition(":")[0]] += 1
            if outcome.startswith("fault"):
                faults[int(seed)] = outcome
            first = int(seed) + 1
    return counts, faults


def layers():
    """With stored weights, as native kernels need."""
    x, bias = noise(1, 8, 9, 9), Stored(noise(8))
    window = {"pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1]}
    for groups in 1, 2, 8:
        filters = Stored(noise(8, 8 // groups, 3, 3))
        yield Call("Relu", Call("Conv", x, filters, bias, group=groups, **window))
    yield Call("Conv", noise(1, 3, 9, 9), Stored(noise(8, 3, 3, 3)), **window)
    yield Call("Conv", noise(1, 32, 12, 12), Stored(noise(32, 32, 3, 3)), **window)
    yield Call("ConvTranspose", x, Stored(noise(8, 4, 2, 2)), output_padding=[0, 0], **window)
    padded = Call("Pad", x, Stored(ints(0, 0, 1, 1, 0, 0, 1, 1)))
    for kind in "MaxPool", "AveragePool":
        yield Call(kind, padded, kernel_shape=[3, 3], ceil_mode=0, **window)
    for mode in "nearest", "linear":
        yield Call("Resize", x, None, Stored(floats(1, 1, 2, 2)), mode=mode)
        yield Call("Resize", x, None, None, Stored(ints(1, 8, 5, 14)), mode=mode)
    yield Call("Softmax", Call("Gemm", noise(3, 8), Stored(noise(8, 8)), bias, transB=1), axis=1)
    yield Call("Slice", padded, *map(Stored, (ints(1), ints(7), ints(2), ints(2))))


@cache
def families():
    """Lists of a file's bytes and its inputs."""
    nodes = []
    for case in suite.cases().values():
        inputs = [suite.as_array(x) for x in case.data_sets[0][0]]
        is_small = all(isinstance(x, np.ndarray) and x.size < 2000 for x in inputs)
        if is_small and "expanded" not in case.name:
            nodes.append((case.model.SerializeToString(), inputs))
    return (
        [(call.model().SerializeToString(), list(call.inputs.values())) for call in layers()],
        nodes,
        [(doubling_loop(1), []), *(operator.alone() for operator in CASES)],
    )


def damage_bytes(data, random):
    damaged = bytearray(data)
    for _ in range(random.randint(1, 3)):
        place = random.randrange(len(data) - 4)
        if random.random() < 0.5:
            damaged[place] = random.randrange(256)
        else:
            damaged[place & ~3 : (place & ~3) + 4] = np.int32(random.choice(EDGES)).tobytes()
    return bytes(damaged)


def damage_array(array, random):
    array = np.array(array)
    if array.size and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            edge = np.int64(random.choice(WIDE_EDGES)).astype(array.dtype)
        array.flat[random.randrange(array.size)] = edge
    return array


def damage_numbers(data, inputs, random):
    """Leaves the protobuf intact, so that the damage goes deep."""
    model, inputs = onnx.load_from_string(data), list(inputs)
    attributes = [x for node in model.graph.node for x in node.attribute]
    sizes = [size for x in model.graph.input for size in x.type.tensor_type.shape.dim]
    places = [*attributes * 4, *model.graph.initializer, *sizes[-2:], *range(len(inputs))]
    for place in random.choices(places, k=random.randint(1, 3)) if places else ():
        edge = random.choice(WIDE_EDGES)
        if isinstance(place, int):
            inputs[place] = damage_array(inputs[place], random)
        elif isinstance(place, onnx.TensorProto):
            array = damage_array(numpy_helper.to_array(place), random)
            place.CopyFrom(numpy_helper.from_array(array, place.name))
        elif not isinstance(place, onnx.AttributeProto):
            place.dim_value = edge
        elif place.ints:
            for index in random.choices(range(len(place.ints)), k=random.randint(1, 4)):
                place.ints[index] = edge
        elif place.type == place.INT:
            place.i = edge
    return model.SerializeToString(), inputs


def mutation(seed):
    random, family = Random(seed), families()[seed % 3]
    data, inputs = random.choice(family)
    if random.random() < 0.05:
        return data[: random.randrange(len(data))], inputs
    if data[4:8] == b"TFL3" or random.random() < 0.25:
        return damage_bytes(data, random), inputs
    return damage_numbers(data, inputs, random)


def exercise(data, inputs, kernels):
    """In a worker, so that a timeout can end what is merely slow."""
    with tilert.Session(data, workers=1, kernels=kernels, memory_limit="128MiB") as session:
        shapes = [tuple(2 if n is None else n for n in x.shape or ()) for x in session.inputs]
        if max((np.prod(shape, dtype=float) for shape in shapes), default=0) > LARGEST_INPUT:
            session.plan()
            return
        arrays = [np.ones(shape, x.dtype) for shape, x in zip(shapes, session.inputs, strict=True)]
        for number, (array, given) in enumerate(zip(arrays, inputs, strict=False)):
            arrays[number] = given if given.shape == array.shape else array
        session.run(tuple(arrays), timeout=RUN_SECONDS)


def outcome(seed):
    """A WorkerError is a fault: a crash, or an exception that a kernel's checks let through."""
    try:
        exercise(*mutation(seed), "native" if seed % 5 else "numpy")
    except Exception as error:
        if isinstance(error, tilert.TilertError) and not isinstance(error, tilert.WorkerError):
            return type(error).__name__
        return f"fault: {traceback.format_exc(-4)[-1500:]!r}"
    return "result"


def main(first, end):
    families()
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))
    with tilert.Session(Call("Relu", floats(1)).model(), workers=1) as keeps_the_worker:
        keeps_the_worker.run(floats(1))
        for seed in range(first, end):
            print(seed, end=" ", flush=True)
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            print(outcome(seed), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
