"""What is fuzzed. A target takes any bytes, and must return or raise a TilertError.

Each may write to the empty folder that it is given, and no input can name a file outside it.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import onnx

import tilert
from tests.formats.onnx.models import parse
from tests.fuzz import mutators
from tilert import storage
from tilert.cli.inputs import input_shapes
from tilert.cli.results import read_labels
from tilert.dtypes import FLOAT32, TEXT
from tilert.formats import limits
from tilert.formats.onnx.operators.linear import einstein_sum
from tilert.formats.onnx.patterns import compile_pattern
from tilert.formats.tflite.flexbuffer import read_numbers
from tilert.formats.tflite.records import read_subgraphs
from tilert.formats.tflite.signatures import read_signatures
from tilert.graph.core import Graph, ancestors
from tilert.model.base import Port
from tilert.ops.base import TensorSpec
from tilert.prediction.options import Options
from tilert.reference.interpreter import Interpreter
from tilert.runtime.copies import copy_out
from tilert.session.settings import parse_bytes
from tilert.storage.metadata import Grid

LONGEST_BYTES = 8192
"""Of a seed, and of any input that is made from one."""
LARGEST_TENSOR = 20_000
"""In elements. A model or a file with a larger tensor is opened, but its cells are not computed."""
MOST_STEPS = 30
"""Of loops, which a valid model may repeat without end."""
MOST_NODES = 2000
"""In a trace. It stands in for `limits.NODES`, which takes a valid model many seconds to reach."""
FREE_BYTES = 256 << 20
"""The memory that seems to be free. It is the one bound on the size of a compressed picture."""
FINER_GRID = Grid(Fraction(3), Fraction(1, 2))


class Skipped(Exception):
    """An input is not followed to its end: it is costly by right, or might name another folder."""


def require_small(*specs):
    if any(max((spec.size, *spec.shape)) > LARGEST_TENSOR for spec in specs):
        raise Skipped


def require_inside(name):
    if name.startswith("/") or ".." in name:
        raise Skipped


def flatbuffer(data, _):
    read_signatures(data)
    read_subgraphs(data)


def flexbuffer(data, _):
    read_numbers(data)


def model(source, _):
    """Loads a model of either format, and has the reference run it on ones."""
    evaluate, calls = Interpreter.evaluate, count()

    def evaluate_if_cheap(interpreter, graph, values):
        if next(calls) > MOST_STEPS:
            raise Skipped
        for x in ancestors(values, folded=False):
            spans = tuple(slide.span for slide in getattr(x.op, "window", ()))
            samples = (getattr(x.op, "samples", 1),) * 2
            require_small(x.spec, *(TensorSpec(n, x.dtype) for n in (spans, x.shape + samples)))
        return evaluate(interpreter, graph, values)

    with (
        patch.multiple(limits, ITERATIONS=MOST_STEPS, NODES=MOST_NODES),
        patch.object(Interpreter, "evaluate", evaluate_if_cheap),
    ):
        loaded = tilert.load(source)
        specs = [
            TensorSpec(tuple(2 if n is None else n for n in x.shape or ()), x.dtype)
            for x in loaded.inputs
        ]
        require_small(*specs, *(x._replace(shape=tuple(filter(None, x.shape))) for x in specs))
        ones = (np.full(x.shape, "a" if x.dtype == TEXT else 1, x.dtype) for x in specs)
        tilert.reference.run(loaded, tuple(ones))


def external_weights(data, folder):
    """`data` is a TensorProto. It becomes a weight of a model beside the file `weights.bin`."""
    proto = parse("() => (float[n] y) { y = Identity(w) }")
    if (tensor := mutators.parsed(onnx.TensorProto, data)) is None:
        raise Skipped
    for entry in tensor.external_data:
        require_inside(entry.value if isinstance(entry.value, str) else text(entry.value))
    tensor.name = "w"
    proto.graph.initializer.append(tensor)
    (folder / "weights.bin").write_bytes(bytes(range(256)))
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    model(folder / "model.onnx", folder)


def text(data):
    """As Python decodes the arguments of a command."""
    return data.decode(errors="surrogateescape")


def equation(data, _):
    """Each operand has the axes that its term asks for, and two for an ellipsis."""
    graph, terms = Graph(), text(data).partition("->")[0].replace(" ", "").split(",")
    shapes = ([1 + ord(x) % 3 for x in term.replace("...", "ab")] for term in terms)
    specs = [TensorSpec(tuple(shape), FLOAT32) for shape in shapes]
    for spec in specs:
        limits.check_tensor(spec)
    operands = (graph.input(f"x{n}", spec) for n, spec in enumerate(specs))
    einstein_sum(None, *operands, equation=text(data))


def pattern(data, _):
    compile_pattern(text(data))


def option(data, folder):
    """`data` is an option's name, a space and its text. For `labels`, that is the file's."""
    name, _, value = data.partition(b" ")
    if name == b"labels":
        (folder / "labels.txt").write_bytes(value)
        read_labels(folder / "labels.txt")
    elif name == b"memory_limit":
        parse_bytes(text(value))
    elif name == b"shape":
        input_shapes([Port("x", (None, 3, None, None), FLOAT32)], text(value).split(" "))
    elif text(name) in vars(Options()):
        Options.checked(**{text(name): text(value)})
    else:
        raise Skipped


def copy(path, suffix):
    """Reads a file, and writes it with its metadata, as a result on another grid would be."""
    cells, metadata, _ = storage.describe(path)
    require_small(TensorSpec(cells.shape, cells.dtype))
    array = np.array(cells, cells.dtype.newbyteorder("="), order="C")
    metadata = replace(metadata, grids=dict.fromkeys(metadata.axes, FINER_GRID))
    with storage.Writer() as writer:
        place = path.with_name(f"y{suffix}")
        copy_out(array, writer.slot(place, "y", array.shape, array.dtype, metadata))
        writer.publish()


def tiff(data, folder):
    if b"FileName" in data:  # By this attribute, an OME-TIFF names its further files.
        raise Skipped
    (folder / "x.tif").write_bytes(data)
    with patch("psutil.virtual_memory", return_value=SimpleNamespace(available=FREE_BYTES)):
        copy(folder / "x.tif", ".ome.tif" if b"OME" in data else ".tif")


SUFFIXES = (".npy", ".npz", ".nii", ".wav")


def array_file(data, folder):
    """The last byte chooses among SUFFIXES."""
    suffix = SUFFIXES[sum(data[-1:]) % len(SUFFIXES)]
    (path := folder / f"x{suffix}").write_bytes(data[:-1])
    copy(path, suffix)


def ome_zarr(data, folder):
    """`data` has the attributes of a group, in JSON. The group holds the arrays `0` and `1`."""
    try:
        attributes = json.loads(data)
    except (ValueError, RecursionError):
        raise Skipped from None
    for holder, key in mutators.json_places([attributes]):
        if isinstance(holder[key], str):
            require_inside(holder[key])
    root = folder / "x.zarr"
    for name, shape in ("0", [2, 4, 6]), ("1", [2, 2, 3]):
        array = {"shape": shape, "chunks": shape, "dtype": "|u1", "fill_value": 1, "order": "C"}
        array |= {"zarr_format": 2, "compressor": None, "filters": None}
        (root / name).mkdir(parents=True)
        (root / name / ".zarray").write_text(json.dumps(array))
    (root / ".zgroup").write_text('{"zarr_format": 2}')
    (root / ".zattrs").write_bytes(data)
    copy(root, ".ome.zarr")


class Target(NamedTuple):
    run: Callable[[bytes, Path], object]
    share: int
    """Of a campaign's time, in percent."""
    mutate: Callable | None = None
    """A mutator that knows the format. It takes turns with libFuzzer's own."""


TARGETS = {
    "flatbuffer": Target(flatbuffer, 8, mutators.overwrite_numbers),
    "flexbuffer": Target(flexbuffer, 2),
    "tflite": Target(model, 27, mutators.overwrite_numbers),
    "onnx": Target(model, 33, mutators.change_model),
    "external_weights": Target(external_weights, 3, mutators.change_tensor),
    "equation": Target(equation, 3, mutators.repeat_a_part),
    "pattern": Target(pattern, 2, mutators.repeat_a_part),
    "option": Target(option, 2, mutators.repeat_a_part),
    "tiff": Target(tiff, 10, mutators.overwrite_numbers),
    "array_file": Target(array_file, 5, mutators.overwrite_numbers),
    "ome_zarr": Target(ome_zarr, 5, mutators.change_json),
}
